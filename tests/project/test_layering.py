"""The folders are layers: imports run in one direction, and `dp` has one door to the rest."""

import ast
import collections
import graphlib

import pytest

from tests.support import ROOT

# The only imports that run against the layers: a package, and two of its own parts.
UPWARD = {
    ("jaxattn", "_backends", "_testing"),  # The self-check compares with the reference.
    # verify runs both routes, and the other guards serve them.
    *(("torch_bridge._per_sample", "guards", x) for x in ("loop", "objective", "routes", "vmap")),
    ("torch_bridge._per_sample", "vmap", "objective"),
}


def imports_in(root):
    """Yields the dotted names of an importing module and of what it imports, also in functions."""
    for file in [*root.glob("jaxattn/**/*.py"), *root.glob("torch_bridge/**/*.py")]:
        importer = file.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                package = (*importer[:-level], *(module.split(".") if module else ()))
                yield from ((importer, (*package, *x.name.split("."))) for x in node.names)


def circle_in(imports, allowed=()):
    """Returns a circle among the folders and modules that share a parent, or None."""
    graph = collections.defaultdict(set)
    for importer, imported in imports:
        for depth, (own, other) in enumerate(zip(importer, imported, strict=False)):
            if own != other:
                if ((parent := ".".join(importer[:depth])), own, other) not in allowed:
                    graph[f"{parent}.{own}"].add(f"{parent}.{other}")
                break
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_folders_import_each_other():
    assert circle_in(imports_in(ROOT), UPWARD) is None


@pytest.mark.parametrize(
    "line", ["import jaxattn.b.z", "from jaxattn import b", "def f():\n from ..b.z import g"]
)
def test_a_circle_between_folders_is_found_though_no_modules_form_one(tmp_path, line):
    for name, source in {"a/x.py": line, "b/y.py": "from jaxattn.a.w import f"}.items():
        (file := tmp_path / "jaxattn" / name).parent.mkdir(parents=True)
        file.write_text(source)
    assert "jaxattn.a imports jaxattn.b" in circle_in(imports_in(tmp_path))


def test_the_engine_uses_the_per_sample_code_through_one_module():
    doors = {
        imported[:3]
        for importer, imported in imports_in(ROOT)
        if importer[:2] == ("torch_bridge", "dp")
        and imported[:2] == ("torch_bridge", "_per_sample")
    }
    assert doors == {("torch_bridge", "_per_sample", "for_engine")}


def test_only_the_adapters_and_the_trainer_import_a_framework():
    frameworks = {"accelerate", "lightning", "pytorch_lightning", "transformers", "trl"}
    importers = {
        importer[2]
        for importer, imported in imports_in(ROOT)
        if importer[:2] == ("torch_bridge", "dp") and frameworks & {imported[0], *imported[2:3]}
    }
    assert importers == {"_integrations", "_trainer"}
