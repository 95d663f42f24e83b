"""Walks over a vocabulary in tiles of one size."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

State = TypeVar("State")

# A tile's logits are then about as large as an activation, and its products are still efficient.
_MAX_ROWS = 1024
_ALIGNMENT = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tile:
    """Consecutive rows of the vocabulary.

    The last tile overlaps the one before it, because padding the vocabulary would copy the weight.
    """

    start: jax.Array
    first: jax.Array  # The rows before this one belong to the previous tile, and count as zeros.
    size: int = dataclasses.field(metadata={"static": True})

    def take(self, x: jax.Array, axis: int = 0) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def put(self, x: jax.Array, rows: jax.Array, axis: int = 0) -> jax.Array:
        """Writes the tile's rows. Tiles run last to first, so an overlap's owner writes it last."""
        return lax.dynamic_update_slice_in_dim(x, rows.astype(x.dtype), self.start, axis)

    def rows(self, rank: int) -> jax.Array:
        """Returns the rows' indices in the vocabulary, along the last of `rank` axes."""
        return lax.broadcast_to_rank(self.start + lax.iota(self.start.dtype, self.size), rank)

    def owns(self, rank: int) -> jax.Array:
        return self.rows(rank) >= self.first

    def local(self, indices: jax.Array) -> jax.Array:
        """Converts indices in the vocabulary to indices in the tile, or to `size` if outside it."""
        start, first = self.start.astype(indices.dtype), self.first.astype(indices.dtype)
        is_own = (first <= indices) & (indices < start + self.size)
        return jnp.where(is_own, indices - start, self.size)


def tile_size(vocabulary: int) -> int:
    count = -(-vocabulary // _MAX_ROWS)
    return min(vocabulary, -(-vocabulary // (count * _ALIGNMENT)) * _ALIGNMENT)


def fold(visit: Callable[[State, Tile], State], state: State, vocabulary: int) -> State:
    """Passes `state` through all tiles. The trip count is static, so a GPU needs no host sync."""
    size = tile_size(vocabulary)

    def step(state: State, first: jax.Array) -> tuple[State, None]:
        return visit(state, Tile(jnp.minimum(first, vocabulary - size), first, size)), None

    firsts = size * lax.iota(jnp.int32, -(-vocabulary // size))
    return lax.scan(step, state, firsts, reverse=True)[0]


def total(function: Callable[[Tile], Any], vocabulary: int) -> Any:
    """Adds up a pytree of each tile by Kahan's compensated sum, which does not drift."""
    function = jax.jit(function)  # So that it is traced once.

    def add(state: tuple[Any, Any], tile: Tile) -> tuple[Any, Any]:
        old, terms = state[0], jax.tree.map(jnp.subtract, function(tile), state[1])
        new = jax.tree.map(jnp.add, old, terms)
        return new, jax.tree.map(lambda new, old, term: (new - old) - term, new, old, terms)

    types = jax.eval_shape(function, Tile(jnp.int32(0), jnp.int32(0), tile_size(vocabulary)))
    zeros = jax.tree.map(jnp.zeros_like, types)
    return fold(add, (zeros, zeros), vocabulary)[0]
