"""torch's private pytree functions. Other libraries register their output classes with them."""

from typing import TYPE_CHECKING, Any

from torch_bridge._compat.probes import expect, find, probe

_MODULE = "torch.utils._pytree"
_registration_errors: list[Exception] = []


@probe("its pytree functions")
def TREES() -> None:
    for error in _registration_errors:
        raise error
    tree = {"a": [1, (2.0,)], "b": None}
    leaves, structure = tree_flatten(tree)
    expect(leaves == tree_leaves(tree) == [1, 2.0, None], "tree_flatten")
    expect(tree_unflatten(leaves, structure) == tree, "tree_unflatten")
    pairs = tree_leaves_with_path(tree, is_leaf=lambda x: type(x) is tuple)
    expect(
        pairs[2] == ((MappingKey("b"),), None) and keystr(pairs[1][0]) == "['a'][1]", "key paths"
    )
    expect(tree_flatten_with_path(tree) == (tree_leaves_with_path(tree), structure), "key paths")
    expect(tree_map(max, [1, (4,)], [2, (3,)]) == [2, (4,)], "tree_map")
    expect(tree_map_only(int, str, tree) == {"a": ["1", (2.0,)], "b": None}, "tree_map")


if TYPE_CHECKING:
    from torch.utils._pytree import TreeSpec
else:
    TreeSpec = find(f"{_MODULE}.TreeSpec")

MappingKey = TREES.function(f"{_MODULE}.MappingKey")
keystr = TREES.function(f"{_MODULE}.keystr")
tree_flatten = TREES.function(f"{_MODULE}.tree_flatten")
tree_flatten_with_path = TREES.function(f"{_MODULE}.tree_flatten_with_path")
tree_leaves = TREES.function(f"{_MODULE}.tree_leaves")
tree_leaves_with_path = TREES.function(f"{_MODULE}.tree_leaves_with_path")
tree_map = TREES.function(f"{_MODULE}.tree_map")
tree_map_only = TREES.function(f"{_MODULE}.tree_map_only")
tree_unflatten = TREES.function(f"{_MODULE}.tree_unflatten")


def register_pytree_node(*args: Any, **kwargs: Any) -> None:
    """Registers a class at import. If that fails, the other functions raise when they are used."""
    try:
        find(f"{_MODULE}.register_pytree_node")(*args, **kwargs)
    except Exception as error:
        _registration_errors.append(error)
