"""A random projection of one parameter's per-example gradients: a count sketch.

The flattened gradient is cut into blocks of `dim` elements. Every element gets a random sign, every
block a random rotation, and the blocks are added up. So two elements share a bucket with a
probability of at most 1 / dim, and inner products vary no more than under a dense matrix of random
signs. The map depends only on the key and the parameter's size, and not on the gradient's form.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors.gradients import (
    Dense,
    Factored,
    Gradients,
    Scatter,
    arrange,
    map_examples,
    weighted_sum,
)
from jaxattn._head.softmax import is_head

_WORD = 32  # The signs that one random word holds.


class _Sketch(NamedTuple):
    """Element `(k + shifts[block]) % dim` of a block goes to bucket k, with sign `[block, k]`."""

    shifts: jax.Array  # [blocks]
    signs: jax.Array  # [blocks, words], one bit each
    dim: int

    @classmethod
    def draw(cls, key: jax.Array, size: int, dim: int) -> "_Sketch":
        blocks, (first, second) = -(-size // dim), jax.random.split(key)
        shifts = jax.random.randint(first, (blocks,), 0, dim, jnp.int32)
        return cls(shifts, jax.random.bits(second, (blocks, -(-dim // _WORD)), jnp.uint32), dim)

    def of_whole(self, x: jax.Array) -> jax.Array:
        """Projects one example's dense gradient to `[dim]`, without a scatter or atomics."""
        blocks, dim = len(self.shifts), self.dim
        x = jnp.pad(x.ravel(), (0, blocks * dim - x.size)).reshape(blocks, dim)
        buckets = lax.broadcasted_iota(jnp.int32, x.shape, 1)
        sources = buckets + self.shifts[:, None]
        sources = jnp.where(sources < dim, sources, sources - dim)
        x = jnp.take_along_axis(x, sources, 1, mode="promise_in_bounds")
        return _signed(x, jnp.repeat(self.signs, _WORD, 1)[:, :dim], buckets).sum(0)

    def of_elements(self, x: jax.Array, flat_indices: jax.Array) -> jax.Array:
        """Projects a sparse gradient, given as its values and their flat indices, to `[dim]`."""
        blocks = flat_indices // self.dim
        buckets = (flat_indices - self.shifts[blocks]) % self.dim
        signed = _signed(x, self.signs[blocks, buckets // _WORD], buckets)
        return jnp.zeros_like(x, shape=self.dim).at[buckets].add(signed)


@functools.partial(jax.jit, static_argnames=("dim", "dtype", "shards"))
def project(gradients: Gradients, key: jax.Array, dim: int, dtype: Any, shards: int) -> jax.Array:
    """Returns `[b, dim]`. Each of the batch's `shards` forms one example's gradient at a time."""
    if isinstance(gradients, Dense):
        axis, shape = gradients.example_axis, gradients.value.shape
        examples, size = shape[axis], math.prod(shape) // shape[axis]
    else:
        axis, examples, size = 1, gradients.right().shape[1], math.prod(gradients.shape)
    sketch = _Sketch.draw(key, size, dim)

    def of_example(example: Gradients) -> jax.Array:
        if (
            isinstance(example, Factored)
            and example.scatter
            and not example.product
            and size < 2**31
        ):
            return _of_lookups(example, example.scatter, sketch, dtype)
        one = map_examples(jnp.expand_dims, example)
        return sketch.of_whole(arrange(one, weighted_sum(one, jnp.ones(1, dtype))))

    def step(index: jax.Array) -> jax.Array:
        def take(x: jax.Array, axis: int) -> jax.Array:
            x = x.reshape(*x.shape[:axis], shards, examples // shards, *x.shape[axis + 1 :])
            return lax.dynamic_index_in_dim(x, index, axis + 1, keepdims=False)

        axes = jax.tree.map(lambda x: None if is_head(x) else axis, gradients, is_leaf=is_head)
        return jax.vmap(of_example, (axes,))(map_examples(take, gradients))

    return lax.map(step, jnp.arange(examples // shards)).swapaxes(0, 1).reshape(examples, dim)


def _of_lookups(example: Factored, scatter: Scatter, sketch: _Sketch, dtype: Any) -> jax.Array:
    """Projects only the rows that one example looked up, and never forms the table."""
    shape = scatter.right.shape  # [g, t, q]
    groups, columns = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 2))
    rows = lax.broadcast_in_dim(scatter.indices.astype(jnp.int32), shape, (0, 1))
    flat_indices = example.layout.flat_index(groups, rows, columns)
    return sketch.of_elements(scatter.right.astype(dtype), flat_indices)


def _signed(x: jax.Array, words: jax.Array, buckets: jax.Array) -> jax.Array:
    return jnp.where((words >> (buckets % _WORD).astype(words.dtype)) & 1, -x, x)
