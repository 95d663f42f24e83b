"""Inner products of one parameter's per-example gradients: with a direction and each other."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors.gradients import (
    Dense,
    Factored,
    Gradients,
    Product,
    Scatter,
    Tiled,
    over_groups,
)
from jaxattn._core.varying import vary, varying_axes
from jaxattn._head import tiles

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@jax.jit
def dot(gradients: Gradients, direction: jax.Array) -> jax.Array:
    """Each example's inner product with `direction`, as `[b]` in the dtype of `direction`."""
    dtype = direction.dtype
    if isinstance(gradients, Dense):
        terms = gradients.value.astype(dtype) * jnp.expand_dims(direction, gradients.example_axis)
        return terms.sum([axis for axis in range(terms.ndim) if axis != gradients.example_axis])

    if isinstance(gradients, Tiled):
        whole = gradients.layout.as_product(direction)
        return tiles.total(lambda x: dot(gradients.tile(x), x.take(whole, 1)), gradients.vocabulary)

    def in_groups(part: tuple[Factored, jax.Array]) -> jax.Array:
        factored, matrix = part
        pairs = []  # One factor, and the other's product with the direction.
        if product := factored.product:
            left, right = product.left.astype(dtype), product.right.astype(dtype)
            if left.shape[3] < right.shape[3]:  # The product has the width of the narrower one.
                pairs.append((left, _einsum("gbtq,gpq->gbtp", right, matrix)))
            else:
                pairs.append((right, _einsum("gbtp,gpq->gbtq", left, matrix)))
        if scatter := factored.scatter:
            rows = jax.vmap(lambda x, i: jnp.take(x, i, 0, fill_value=0))(matrix, scatter.indices)
            pairs.append((scatter.right.astype(dtype), rows))
        return functools.reduce(jnp.add, [(x * y).sum((2, 3)) for x, y in pairs])

    return over_groups(in_groups, (gradients, gradients.layout.as_product(direction))).sum(0)


def prefers_ghost_gram(gradients: Gradients) -> bool:
    """Whether `ghost_gram` takes fewer operations than `gram`."""
    if not isinstance(gradients, Factored) or gradients.scatter or not gradients.product:
        return False
    (_, b, t, p), q = gradients.product.left.shape, gradients.product.right.shape[3]
    return b * t * t * (p + q) < (t + b) * p * q


@functools.partial(jax.jit, static_argnames="dtype")
def ghost_gram(product: Product, dtype: Any) -> jax.Array:
    """The examples' `[b, b]` inner products, from those between all rows of the factors.

    Like a ghost norm, it is inexact for an example whose rows cancel.
    """
    left, right = product.left.astype(dtype), product.right.astype(dtype)
    g, b, t, p = left.shape
    # Each step pairs this many examples with all, so that its result is no larger than the factors.
    height = min(b, max(1, (p + right.shape[3]) // t))

    def strip(step: jax.Array) -> jax.Array:
        group, start = step // strips, jnp.minimum(step % strips * height, b - height)

        def inner(x: jax.Array) -> jax.Array:
            x = lax.dynamic_index_in_dim(x, group, keepdims=False)
            some = lax.dynamic_slice_in_dim(x, start, height)
            products = _einsum("ip,jp->ij", some.reshape(height * t, -1), x.reshape(b * t, -1))
            return products.reshape(height, t, b, t)

        rows = (inner(left) * inner(right)).sum((1, 3))
        rows = _without_overlap(rows, 0, start, step % strips * height)
        return lax.dynamic_update_slice_in_dim(jnp.zeros_like(rows, shape=(b, b)), rows, start, 0)

    strips = -(-b // height)
    return _add_up(strip, g * strips, b, left)


@functools.partial(jax.jit, static_argnames="dtype")
def gram(gradients: Gradients, dtype: Any) -> jax.Array:
    """The examples' `[b, b]` inner products, from their gradients, formed a block at a time."""
    if isinstance(gradients, Dense):
        return _gram_of(jnp.moveaxis(gradients.value, gradients.example_axis, 0).astype(dtype))
    if isinstance(gradients, Tiled):
        return tiles.total(lambda x: gram(gradients.tile(x), dtype), gradients.vocabulary)
    product, scatter, right = gradients.product, gradients.scatter, gradients.right()
    (g, p, q), (_, b, t, _) = gradients.layout.shape, right.shape
    if scatter and not product and b * t < p:
        scatter, p = _renumbered(scatter), b * t
    # A block of all examples is about as large as the factors, or as one example's gradient.
    height = min(p, max(1, p // b, t * (p + q) // q if product else t))
    blocks = -(-p // height)

    def block(step: jax.Array) -> jax.Array:
        first = step % blocks * height
        start = jnp.minimum(first, p - height)

        def of_group(x: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(x, step // blocks, keepdims=False)

        if product:
            left = lax.dynamic_slice_in_dim(of_group(product.left), start, height, 2)
            formed = _einsum(
                "btp,btq->bpq", left.astype(dtype), of_group(product.right).astype(dtype)
            )
        else:
            formed = jnp.zeros_like(right, dtype, (b, height, q))
        if scatter:
            add = functools.partial(_add_rows, start=start)
            formed = jax.vmap(add)(formed, of_group(scatter.indices), of_group(scatter.right))
        return _gram_of(_without_overlap(formed, 1, start, first))

    return _add_up(block, g * blocks, b, jnp.zeros_like(right, dtype, ()))


def _gram_of(x: jax.Array) -> jax.Array:
    x = x.reshape(len(x), -1)
    return _einsum("an,bn->ab", x, x)


def _add_rows(block: jax.Array, indices: jax.Array, rows: jax.Array, start: jax.Array) -> jax.Array:
    """Adds those rows that fall in the block, which begins at `start`."""
    target = block.at[indices - start.astype(indices.dtype)]
    return target.add(rows.astype(block.dtype), mode="drop", wrap_negative_indices=False)


def _renumbered(scatter: Scatter) -> Scatter:
    """Leaves out the rows of the table that no example looks up."""

    def ranks(indices: jax.Array) -> jax.Array:
        return jnp.searchsorted(jnp.sort(indices.ravel()), indices, method="scan_unrolled")

    return Scatter(jax.vmap(ranks)(scatter.indices), scatter.right)


def _without_overlap(x: jax.Array, axis: int, start: jax.Array, first: jax.Array) -> jax.Array:
    """Zeroes the part of a slice before `first`, which the previous slice has covered.

    Only the last slice has such a part. It starts early, to have the same size as the others.
    """
    return jnp.where(lax.broadcasted_iota(start.dtype, x.shape, axis) >= first - start, x, 0)


def _add_up(
    term: Callable[[jax.Array], jax.Array], count: int, size: int, like: jax.Array
) -> jax.Array:
    zeros = vary(jnp.zeros((size, size), like.dtype), varying_axes(like))
    return lax.scan(lambda total, step: (total + term(step), None), zeros, jnp.arange(count))[0]
