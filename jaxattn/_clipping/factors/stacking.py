"""Saves work across parameters: shared arrays stay one array, and small ones are stacked."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

STATIC = {"static": True}  # Marks a field of a pytree that is not an array.
_STACK_RATIO = 32  # A stack holds at most this many of the largest items that are stacked.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared:
    """A pytree with each of its arrays once, so that a transform keeps a shared array shared."""

    arrays: list[jax.Array]
    places: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # Of each leaf, in `arrays`.
    structure: Any = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, tree: Any) -> "Shared":
        leaves, structure = jax.tree.flatten(tree)
        distinct = {id(x): x for x in leaves}
        places = {key: place for place, key in enumerate(distinct)}
        return cls(list(distinct.values()), tuple(places[id(x)] for x in leaves), structure)

    def tree(self, arrays: Sequence[jax.Array] | None = None) -> Any:
        """The pytree, with `arrays` in place of its own if they are given."""
        arrays = self.arrays if arrays is None else arrays
        return self.structure.unflatten(arrays[place] for place in self.places)


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Sorts items into stacks of one type, so that a function runs once for each stack."""

    members: list[list[int]]  # For each stack, the places of its items.

    @classmethod
    def of(
        cls, function: Callable[..., jax.Array], items: Sequence[Any], most_bytes: int
    ) -> "Stacks":
        """An item stays alone if it and `function(item)` take more than `most_bytes`."""
        kinds = collections.defaultdict[Hashable, list[int]](list)
        for place, item in enumerate(items):
            leaves, structure = jax.tree.flatten(item)
            kinds[structure, *map(jax.typeof, leaves)].append(place)
        members = []
        for places in kinds.values():
            item = items[places[0]]
            arrays = jax.tree.leaves([item, jax.eval_shape(function, item)])
            size = max(1, sum(x.size * x.dtype.itemsize for x in arrays))
            count = _STACK_RATIO * most_bytes // size if size <= most_bytes else 1
            members += [places[start : start + count] for start in range(0, len(places), count)]
        return cls(members)

    def map(self, function: Callable[..., jax.Array], *arguments: Sequence[Any]) -> list[jax.Array]:
        """Like the built-in `map`, but with the results of each stack's items in one array."""

        def apply(places: list[int]) -> jax.Array:
            if len(places) == 1:
                return function(*(items[places[0]] for items in arguments))[None]
            stacked, axes = zip(*(_stack(items, places) for items in arguments), strict=True)
            return jax.vmap(function, axes, axis_size=len(places))(*stacked)

        return [apply(places) for places in self.members]

    def unstack(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """From one array for each stack to one for each item."""
        found: dict[int, jax.Array] = {}
        for places, result in zip(self.members, results, strict=True):
            found.update(zip(places, jnp.unstack(result), strict=True))
        return [found[place] for place in sorted(found)]

    @property
    def order(self) -> list[int]:
        """The items' places, as they come when the stacks' results are concatenated."""
        return [place for places in self.members for place in places]


def _stack(items: Sequence[Any], places: list[int]) -> tuple[Any, int | None]:
    """These items as one argument of `vmap`, and its mapped axis."""
    if all(items[place] is items[places[0]] for place in places):
        return items[places[0]], None
    return jax.tree.map(lambda *xs: jnp.stack(xs), *(items[place] for place in places)), 0
