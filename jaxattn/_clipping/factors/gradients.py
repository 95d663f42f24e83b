"""One parameter's gradients for a batch of examples, held whole or as factors.

In the shapes, g is the group (a layer of a scan, or an expert), b the example, t the row, and p and
q the two sides. Every array keeps the dtype in which the loss computed it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors import products
from jaxattn._clipping.factors.layout import Layout
from jaxattn._clipping.factors.stacking import STATIC

_LOOP_BYTES = 2**17  # A group whose factors are larger than this gets its own step of a loop.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    """The sum over rows of the outer products of `left` and `right`."""

    left: jax.Array  # [g, b, t, p]
    right: jax.Array  # [g, b, t, q]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scatter:
    """A product whose left rows are one-hot."""

    indices: jax.Array  # [g, b, t], all in bounds
    right: jax.Array  # [g, b, t, q]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    """The sum of a product and a scatter, of which one may be absent.

    Where there is no product, no two of an example's non-zero rows have the same index.
    """

    product: Product | None
    scatter: Scatter | None
    layout: Layout = dataclasses.field(metadata=STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    def right(self) -> jax.Array:
        """The product's right rows, and then the scatter's."""
        return join_rows([term.right for term in (self.product, self.scatter) if term])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """A gradient that is held whole. Under `vmap` it gets an axis of examples at `example_axis`."""

    value: jax.Array
    example_axis: int = dataclasses.field(default=0, metadata=STATIC)


Gradients = Factored | Dense


def map_examples(function: Callable[[jax.Array, int], jax.Array], gradients: Gradients) -> Any:
    """Applies `function(array, example_axis)` to each of the arrays."""
    axis = gradients.example_axis if isinstance(gradients, Dense) else 1
    return jax.tree.map(lambda x: function(x, axis), gradients)


def keep(x: jax.Array, axis: int, is_kept: jax.Array) -> jax.Array:
    """Zeroes the other examples. A weight of zero would not remove a NaN."""
    return jnp.where(lax.broadcast_in_dim(is_kept, x.shape, [axis]), x, jnp.zeros_like(x))


def over_groups(function: Callable[[Any], Any], factors: Any) -> Any:
    """`function(factors)`, for a function that keeps the first axis, the groups, apart.

    Large groups go one at a time, so that the function's temporaries are those of one layer.
    """
    leaves = jax.tree.leaves(factors)
    groups = len(leaves[0])
    if groups == 1 or sum(x.size * x.dtype.itemsize for x in leaves) <= groups * _LOOP_BYTES:
        return function(factors)

    def one(group: Any) -> Any:
        return jax.tree.map(lambda x: x[0], function(jax.tree.map(lambda x: x[None], group)))

    return lax.map(one, factors)


@functools.partial(jax.jit, static_argnames="clean")
def weighted_sum(
    gradients: Gradients,
    weights: jax.Array,
    clean: Callable[[jax.Array, int, jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """The sum of the examples' gradients, each times its weight, for `arrange`.

    `clean(array, example_axis, weights)` is applied to each array just before it is read.
    """

    def cleaned(part: Gradients) -> Any:
        return map_examples(lambda x, axis: clean(x, axis, weights), part) if clean else part

    if isinstance(gradients, Dense):
        axis = gradients.example_axis
        return products.scale(cleaned(gradients).value, weights, axis).sum(axis)

    def add_up(part: Factored) -> jax.Array:
        part = cleaned(part)
        product, scatter, groups = part.product, part.scatter, len(jax.tree.leaves(part)[0])
        if product:
            total = products.weighted_product(product.left, product.right, weights)
            total = total.astype(weights.dtype)
        else:
            total = jnp.zeros((groups, *part.layout.shape[1:]), weights.dtype)
        if scatter:
            rows = products.scale(scatter.right, weights, 1)
            total = jax.vmap(lambda x, i, rows: x.at[i].add(rows))(total, scatter.indices, rows)
        return total

    return over_groups(add_up, gradients)


def arrange(gradients: Gradients, total: jax.Array) -> jax.Array:
    """Gives the result of `weighted_sum` the parameter's shape."""
    if isinstance(gradients, Factored):
        return gradients.layout.arrange(total, gradients.shape)
    return total


def join_rows(arrays: Sequence[jax.Array]) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0]
    dtype = products.common_dtype(*arrays)
    return jnp.concatenate([x.astype(dtype) for x in arrays], 2)
