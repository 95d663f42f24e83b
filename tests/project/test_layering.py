"""The folders are layers: imports run in one direction, and `dp` has one door to the rest."""

import ast
import collections

import pytest

from tests.support import ROOT

# The only imports that run against the layers: a package, and two of its own parts.
UPWARD = {
    ("jaxattn", "_backends", "_testing"),  # The self-check compares with the reference.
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
    """Returns a circle from a folder back to it, through its siblings, or None."""
    graph, folders = collections.defaultdict(set), set()
    for importer, imported in imports:
        folders.update(".".join(importer[:depth]) for depth in range(1, len(importer)))
        for depth, (own, other) in enumerate(zip(importer, imported, strict=False)):
            if own != other:
                if (".".join(parent := importer[:depth]), own, other) not in allowed:
                    graph[".".join((*parent, own))].add(".".join((*parent, other)))
                break
    for folder in sorted(folders):
        paths, seen = [[folder]], set()
        for path in paths:  # It grows, so the search is breadth first.
            if folder in graph[path[-1]]:
                return " imports ".join([*path, folder])
            paths += [[*path, x] for x in sorted(graph[path[-1]] - seen)]
            seen |= graph[path[-1]]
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
