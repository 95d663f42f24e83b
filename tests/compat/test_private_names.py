"""Only torch_bridge/_compat may use another library's private names, because it probes them."""

import ast
from pathlib import Path

import pytest

import torch_bridge

PACKAGE = Path(torch_bridge.__file__).parent
OURS = ("jaxattn", "torch_bridge")
ALLOWED = {
    *("_replace", "_asdict", "_fields", "_make"),  # A named tuple's public methods.
    *("_window_size", "_bias"),  # xformers' masks. A missing one raises, and changes nothing.
    "_experts_implementation",  # transformers'. Without it, experts only run more slowly.
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.isidentifier()


def names_defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def private_names_in(tree, own):
    """Yields the line and name of each use. `own` are the attributes that our classes have."""
    libraries = {"torch", "jax"}
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                paths = [x.name for x in aliases if not x.name.startswith(OURS)]
            case ast.ImportFrom(str(module), aliases) if not module.startswith(OURS):
                paths = [f"{module}.{x.name}" for x in aliases]
            case ast.Attribute(owner, name):
                is_foreign = ast.unparse(owner).partition(".")[0] in libraries
                paths = [name] if is_foreign or name not in own else []
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                paths = [] if name in own else [name]
            case ast.Constant(str(text)) if text.startswith(("torch.", "jax.")):
                paths = [text]
            case _:
                continue
        names = [name for path in paths for name in path.split(".") if is_private(name)]
        yield from ((node.lineno, x) for x in names if x not in ALLOWED and "jaxattn" not in x)


def test_no_private_name_is_used_outside_the_compatibility_folder():
    trees = {
        path.relative_to(PACKAGE): ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py")
        if "_compat" not in path.parts
    }
    own = {name for tree in trees.values() for name in names_defined_in(tree)}
    assert len(trees) > 50
    uses = [(str(path), *use) for path, x in trees.items() for use in private_names_in(x, own)]
    assert uses == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.overrides import _pop_mode",
        "torch._C.DisableTorchFunction()",
        "torch.autograd._ours",
        "x._version",
        "getattr(node, '_forward_cls', None)",
        "sys.modules.get('torch.distributed._composable')",
    ],
)
def test_the_scan_finds(source):
    assert len(list(private_names_in(ast.parse(source), {"_ours"}))) == 1
