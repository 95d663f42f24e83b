"""The matrix products of the factors: Gram matrices, and the weighted sum over the examples.

A product may add its terms serially. Over 4,000 equal numbers that is off by 1e-5, which terms that
cancel then multiply, so Gram matrices are taken in chunks of the width.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.clipping import IEEE, TENSOR_CORES, Arithmetic

_CPU_SLICE = 1024  # Columns in one trip of a loop.
_GPU_SLICE_BYTES = 2**28  # The most that the chunks' Gram matrices take on a GPU at once.
_ALIGNMENT = 16  # Tensor cores are fastest where a chunk's width is a multiple of this.


def arithmetic(*factors: jax.Array) -> Arithmetic:
    """The coarsest of the factors' arithmetics. The CPU gets no 16-bit factors."""
    return TENSOR_CORES if any(x.dtype.itemsize == 2 for x in factors) else IEEE


def common_dtype(*arrays: jax.Array) -> Any:
    """A floating-point dtype that holds all of them exactly."""
    dtypes = {x.dtype for x in arrays}
    return dtypes.pop() if len(dtypes) == 1 else sum_dtype(arrays)


def sum_dtype(tree: Any) -> Any:
    """float32, or float64 if any leaf is."""
    is_double = any(x.dtype == jnp.float64 for x in jax.tree.leaves(tree))
    return jnp.float64 if is_double else jnp.float32


def multiply(x: jax.Array, y: jax.Array, contracted: int, batch: tuple[int, ...]) -> jax.Array:
    """Contracts one axis of two factors of one dtype, with sums in float32 or better."""
    # XLA splits a long sum into partial results of the result's dtype, so that must be wide too.
    # Products of 16-bit values are exact at the default precision, which uses tensor cores.
    precision = lax.Precision.DEFAULT if x.dtype.itemsize == 2 else lax.Precision.HIGHEST
    axes = ((contracted,), (contracted,)), (batch, batch)
    return lax.dot_general(x, y, axes, precision, sum_dtype(x))


def scale(x: jax.Array, weights: jax.Array, axis: int) -> jax.Array:
    """Each example along `axis` times its weight, in the weights' dtype."""
    return x.astype(weights.dtype) * lax.broadcast_in_dim(weights, x.shape, [axis])


def weighted_product(left: jax.Array, right: jax.Array, weights: jax.Array) -> jax.Array:
    """From `[g, b, t, p]`, `[g, b, t, q]` and `[b]` to `[g, p, q]`, the sum of `w * l.T @ r`."""
    (g, b, t, p), q, dtype = left.shape, right.shape[3], sum_dtype([left, right])
    is_16_bit = left.dtype.itemsize == right.dtype.itemsize == 2
    if p <= q:  # Only the smaller factor is copied.
        left = scale(left, weights.astype(dtype), 1)
    else:
        right = scale(right, weights.astype(dtype), 1)

    def parts(x: jax.Array) -> list[jax.Array]:
        # Given more than two axes, XLA's CPU back end makes slow transposed copies.
        x = x.reshape(b * t, -1) if g == 1 else x.reshape(g, b * t, -1)
        return _bfloat16_parts(x) if is_16_bit else [x.astype(dtype)]

    lefts, rights, batch = parts(left), parts(right), (0,) * (g > 1)
    # Two low parts are left out: their product is as small as what the split itself drops.
    pairs = [(x, y) for place, x in enumerate(lefts) for y in rights[: 2 - place]]
    terms = (multiply(x, y, len(batch), batch) for x, y in pairs)
    return functools.reduce(jnp.add, terms).reshape(g, p, q)


def _bfloat16_parts(x: jax.Array) -> list[jax.Array]:
    """A high and a low part that keep 16 bits of `x`. float16 lacks a small weight's range."""
    if x.dtype == jnp.bfloat16:
        return [x]
    x = x.astype(jnp.float32)
    # XLA drops a cast to bfloat16 and back, which would make the low part zero.
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return [part.astype(jnp.bfloat16) for part in (high, x - high)]


@jax.jit
def gram_on_cpu(x: jax.Array) -> jax.Array:
    """From `[g, b, t, p]` to `[g, b, t, t]`, with one product for each chunk."""
    # For one batched product, XLA's CPU back end first copies the factor, which doubles the time.
    if x.shape[3] < 8 * _CPU_SLICE:
        return _by_halves(x)
    return _in_slices(_by_halves, x, _CPU_SLICE)


@jax.jit
def gram_on_gpu(x: jax.Array) -> jax.Array:
    """From `[g, b, t, p]` to `[g, b, t, t]`, with one batched product for many chunks."""
    g, b, t, width = x.shape
    chunks = max(8, _GPU_SLICE_BYTES // max(1, 4 * b * g * t * t))
    columns = chunks * arithmetic(x).chunk
    return _at_once(x) if width <= columns else _in_slices(_at_once, x, columns)


def _by_halves(x: jax.Array) -> jax.Array:
    chunk = arithmetic(x).chunk
    if x.shape[3] <= chunk:
        return lax.optimization_barrier(multiply(x, x, 3, (0, 1)))
    half = -(-x.shape[3] // (2 * chunk)) * chunk
    return _by_halves(x[..., :half]) + _by_halves(x[..., half:])


def _at_once(x: jax.Array) -> jax.Array:
    width = x.shape[3]
    chunks = -(-width // arithmetic(x).chunk)
    if chunks <= 1:
        return multiply(x, x, 3, (0, 1))
    size = -(-width // (chunks * _ALIGNMENT)) * _ALIGNMENT
    x = jnp.pad(x, [(0, 0)] * 3 + [(0, chunks * size - width)])
    x = x.reshape(*x.shape[:3], chunks, size).swapaxes(2, 3)
    # Without the barrier, XLA would make this one long sum again.
    return lax.optimization_barrier(multiply(x, x, 4, (0, 1, 2))).sum(2)


def _in_slices(gram: Callable[[jax.Array], jax.Array], x: jax.Array, columns: int) -> jax.Array:
    """Adds up the slices by Kahan's compensated sum. The trip count is known, so no GPU waits."""
    slices = (x.shape[3] - 1) // columns
    rest = x.shape[3] - slices * columns

    def add(i: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total, excess = state
        term = gram(lax.dynamic_slice_in_dim(x, rest + i * columns, columns, 3)) - excess
        return total + term, (total + term - total) - term

    first = gram(x[..., :rest])
    return lax.fori_loop(0, slices, add, (first, jnp.zeros_like(first)))[0]
