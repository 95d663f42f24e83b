"""Saves work across parameters: shared arrays stay one array, and small ones are stacked."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

STATIC = {"static": True}  # Marks a field of a pytree that is not an array.
_STACK_RATIO = 32  # A stack takes at most this many times the size limit of one item.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared:
    """Holds a pytree's distinct arrays, so that `jit`, `vmap` or `scan` duplicates none of them."""

    arrays: list[jax.Array]
    places: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # Each leaf's index in `arrays`.
    structure: Any = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, tree: Any) -> "Shared":
        leaves, structure = jax.tree.flatten(tree)
        distinct = {id(x): x for x in leaves}
        places = {key: index for index, key in enumerate(distinct)}
        return cls(list(distinct.values()), tuple(places[id(x)] for x in leaves), structure)

    def tree(self, arrays: Sequence[jax.Array] | None = None) -> Any:
        """The pytree, with `arrays` in place of its own if they are given."""
        arrays = self.arrays if arrays is None else arrays
        return self.structure.unflatten(arrays[index] for index in self.places)


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Groups items of equal shapes and dtypes, so that one vmapped call serves each group."""

    members: list[list[int]]  # For each stack, the indices of its items.

    @classmethod
    def of(
        cls, function: Callable[..., jax.Array], items: Sequence[Any], max_bytes: int
    ) -> "Stacks":
        """An item stays alone if it and `function(item)` take more than `max_bytes`."""
        kinds = collections.defaultdict[Hashable, list[int]](list)
        for index, item in enumerate(items):
            leaves, structure = jax.tree.flatten(item)
            kinds[structure, *map(jax.typeof, leaves)].append(index)
        members = []
        for indices in kinds.values():
            item = items[indices[0]]
            arrays = jax.tree.leaves([item, jax.eval_shape(function, item)])
            size = max(1, sum(x.size * x.dtype.itemsize for x in arrays))
            count = _STACK_RATIO * max_bytes // size if size <= max_bytes else 1
            members += [indices[start : start + count] for start in range(0, len(indices), count)]
        return cls(members)

    def map(self, function: Callable[..., jax.Array], *arguments: Sequence[Any]) -> list[jax.Array]:
        """Like the built-in `map`, but with the results of each stack's items in one array."""

        def apply(indices: list[int]) -> jax.Array:
            if len(indices) == 1:
                return function(*(items[indices[0]] for items in arguments))[None]
            stacked, axes = zip(*(_stack(items, indices) for items in arguments), strict=True)
            return jax.vmap(function, axes, axis_size=len(indices))(*stacked)

        return [apply(indices) for indices in self.members]

    def unstack(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """From one array for each stack to one for each item."""
        by_index: dict[int, jax.Array] = {}
        for indices, result in zip(self.members, results, strict=True):
            by_index.update(zip(indices, jnp.unstack(result), strict=True))
        return [by_index[index] for index in sorted(by_index)]

    @property
    def order(self) -> list[int]:
        """The items' indices, in their order when the stacks' results are concatenated."""
        return [index for indices in self.members for index in indices]


def _stack(items: Sequence[Any], indices: list[int]) -> tuple[Any, int | None]:
    """These items as one argument of `vmap`, and its mapped axis."""
    if all(items[index] is items[indices[0]] for index in indices):
        return items[indices[0]], None
    return jax.tree.map(lambda *xs: jnp.stack(xs), *(items[index] for index in indices)), 0
