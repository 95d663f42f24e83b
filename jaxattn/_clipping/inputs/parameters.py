"""Which leaves of `params` are trained, their names, and trees that are shaped like `params`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._clipping.inputs import modules
from jaxattn._clipping.inputs.modules import Leaf, Structure

ARRAYS = (jax.Array, np.ndarray, np.generic)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """`params` without its values. `places`, `types` and `specs` describe the trained leaves."""

    structure: Structure
    all_names: tuple[str, ...]  # Dotted paths, such as "layers.0.kernel".
    places: tuple[int, ...]  # Indices among all leaves.
    types: tuple[jax.ShapeDtypeStruct, ...]
    specs: tuple[Any, ...]  # How each is sharded over explicit mesh axes.

    @property
    def names(self) -> list[str]:
        return [self.all_names[index] for index in self.places]

    def fill(self, trained: Iterable[Any], others: Sequence[Any] | None = None) -> Any:
        """A tree like `params`. Its other leaves are None, or come from a list of all leaves."""
        leaves = [None] * len(self.all_names) if others is None else list(others)
        for index, x in zip(self.places, trained, strict=True):
            leaves[index] = x
        return self.structure.unflatten(leaves)

    def read(self, tree: Any, what: str) -> list[jax.Array]:
        """The arrays for the trained leaves, by name, from a tree like `params`."""
        given = named_leaves(tree)
        if unknown := [name for name in given if name not in self.all_names]:
            raise ValueError(f"{what} has a leaf {unknown[0]!r}, and params has none of that name")
        for name, expected in zip(self.names, self.types, strict=True):
            if name not in given:
                raise ValueError(f"{what} must be a tree like params, but lacks {name!r}")
            if (shape := np.shape(given[name])) != expected.shape:
                raise ValueError(
                    f"{what} must have shape {expected.shape} at {name!r}, got {shape}"
                )
        return [jnp.asarray(given[name]) for name in self.names]


def split(params: Any, wrt: Any) -> tuple[Skeleton, list[jax.Array], list[Any]]:
    """Returns the skeleton, the trained leaves, and all leaves as the loss is to see them."""
    leaves, structure = modules.flatten(params)
    names, values = _names(leaves), [leaf.value for leaf in leaves]
    trained = {}
    for index, is_selected in enumerate(_selection(params, leaves, wrt)):
        x = values[index]
        if not (is_selected or leaves[index].is_parameter) or not isinstance(
            x, (*ARRAYS, float, complex)
        ):
            continue
        dtype = jax.typeof(x).dtype
        if is_selected and jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(
                f"params{''.join(f'[{key!r}]' for key in leaves[index].path)} is {dtype}: "
                "keep its real and imaginary parts as real parameters"
            )
        if jnp.issubdtype(dtype, jnp.floating):
            values[index] = jnp.asarray(x, dtype)  # Also if frozen: a tracer cannot index NumPy.
            if is_selected:
                trained[index] = values[index]
    if not trained:
        if wrt is not None:
            raise ValueError(f"wrt selects no floating-point array of params, got {wrt!r}")
        raise ValueError(f"params holds no floating-point array, got {jax.tree.map(type, params)}")
    weights = list(trained.values())
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in weights)
    specs = tuple(jax.typeof(x).sharding.spec for x in weights)
    return Skeleton(structure, names, tuple(trained), types, specs), weights, values


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves, _ = modules.flatten(tree)
    return dict(zip(_names(leaves), (leaf.value for leaf in leaves), strict=True))


def _names(leaves: Sequence[Leaf]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for leaf in leaves:
        name = ".".join(map(str, leaf.path)).replace("/", ".")
        while name in names:  # The key "a.b" and the nested keys "a", "b" would collide.
            name += "'"
        names[name] = None
    return tuple(names)


def _selection(params: Any, leaves: list[Leaf], wrt: Any) -> list[bool]:
    """For each leaf, whether to train it if it is floating-point."""
    if wrt is None:
        return [leaf.is_parameter for leaf in leaves]
    if any(leaf.variable is not None for leaf in leaves):
        return modules.nnx_selection(wrt, leaves)

    def select(spec: Any, subtree: Any) -> list[bool]:
        if not callable(spec) and not isinstance(spec, bool):
            raise TypeError(f"each leaf of wrt must be a bool or a function, got {spec!r}")
        return [bool(spec(x)) if callable(spec) else spec for x in jax.tree.leaves(subtree)]

    try:
        flags = jax.tree.leaves(jax.tree.map(select, wrt, params))
    except ValueError as error:
        raise ValueError(f"wrt must be a tree like params, or a prefix of it: {error}") from None
    return [flag and leaf.is_parameter for flag, leaf in zip(flags, leaves, strict=True)]
