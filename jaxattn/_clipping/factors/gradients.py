"""One parameter's per-example gradients: dense, as two factors, or as factors computed in tiles.

In the shapes, g is the group (a layer of a scan, or an expert), b the example, t the row (such as a
token), and p and q the widths of the left and the right factor. Every array keeps the dtype in
which the loss computed it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors import products
from jaxattn._clipping.factors.layout import LEFT, RIGHT, Layout
from jaxattn._clipping.factors.stacking import STATIC
from jaxattn._core.varying import vary, varying_axes
from jaxattn._head import tiles
from jaxattn._head.softmax import LogitGrads, map_tokens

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
    """The gradient of a lookup: a product whose left rows are one-hot, and are held as indices."""

    indices: jax.Array  # [g, b, t], below p. In a tile of `Tiled`, p marks a row of another tile.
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiled:
    """The gradient of the weight of `linear_cross_entropy`, for one group.

    Its left factor is as large as the logits, and so is not stored. Each pass computes it again, a
    tile of the vocabulary at a time.
    """

    heads: list[tuple[LogitGrads, jax.Array]]  # Each call's left factor, and its right one.
    product: Product | None  # The weight's other uses.
    scatter: Scatter | None
    layout: Layout = dataclasses.field(metadata=STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    @property
    def vocabulary(self) -> int:
        return self.layout.size(LEFT)

    @property
    def is_formed(self) -> bool:
        """Whether to materialise each example's tile of the gradient, instead of Gram matrices."""
        size, rows = tiles.tile_size(self.vocabulary), sum(x.shape[2] for x in self._rights())
        looked_up = self.scatter.right.shape[2] if self.scatter else 0
        return rows >= min(size, self.layout.size(RIGHT)) or looked_up >= size

    def right(self) -> jax.Array:
        """The products' right rows, and then the scatter's."""
        return join_rows([*self._rights(), *([self.scatter.right] if self.scatter else [])])

    def left(self, tile: tiles.Tile) -> jax.Array:
        """Computes the columns of the left factor for one tile.

        The clipping bound holds only if every pass gets the same bits. So barriers keep XLA from
        fusing these operations with any that differ between passes.
        """
        lefts = []
        for grads, _ in self.heads:
            left = LogitGrads.tile(*lax.optimization_barrier((grads, tile)))
            lefts.append(lax.optimization_barrier(left.astype(grads.softmax.hidden.dtype)))
        if self.product:
            lefts.append(jnp.where(tile.owns(4), tile.take(self.product.left, 3), 0))
        return join_rows(lefts)

    def tile(self, tile: tiles.Tile) -> Factored | Dense:
        """The gradient of these rows of the weight, whose shape is `[1, tile.size, q]`."""
        left, right = self.left(tile), join_rows(self._rights())
        scatter = self.scatter and Scatter(tile.local(self.scatter.indices), self.scatter.right)
        if not self.is_formed:
            shape = 1, tile.size, right.shape[3]
            layout = Layout.of([LEFT, RIGHT], shape[1:])
            return Factored(Product(left, right), scatter, layout, shape)
        dtype = products.common_dtype(left, right)
        # In the other order, XLA's CPU back end would copy the larger factor.
        formed = products.multiply(right[0].astype(dtype), left[0].astype(dtype), 1, (0,))
        formed = lax.optimization_barrier(formed).mT
        if scatter:
            rows = scatter.right[0].astype(formed.dtype)
            formed = _add_rows(formed, scatter.indices[0], rows)
        return Dense(lax.optimization_barrier(formed)[None], 1)

    def _rights(self) -> list[jax.Array]:
        return [*(x for _, x in self.heads), *([self.product.right] if self.product else [])]


Gradients = Factored | Dense | Tiled


def map_examples(function: Callable[[jax.Array, int], jax.Array], gradients: Gradients) -> Any:
    """Applies `function(array, example_axis)` to each of the arrays."""
    axis = gradients.example_axis if isinstance(gradients, Dense) else 1
    return map_tokens(lambda x: function(x, axis), gradients)


def keep(x: jax.Array, axis: int, is_kept: jax.Array) -> jax.Array:
    """Zeroes the examples that are not kept. Multiplying by zero would not remove a NaN."""
    return jnp.where(lax.broadcast_in_dim(is_kept, x.shape, [axis]), x, jnp.zeros_like(x))


def over_groups(function: Callable[[Any], Any], factors: Any) -> Any:
    """Returns `function(factors)`. The function must treat the groups, on axis 0, independently.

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
    """Sums the examples' gradients times their weights. `arrange` gives it the parameter's shape.

    `clean(array, example_axis, weights)` is applied to each array just before it is read.
    """

    def cleaned(part: Gradients) -> Any:
        return map_examples(lambda x, axis: clean(x, axis, weights), part) if clean else part

    if isinstance(gradients, Dense):
        axis = gradients.example_axis
        return products.scale(cleaned(gradients).value, weights, axis).sum(axis)

    if isinstance(gradients, Tiled):

        def write(total: jax.Array, tile: tiles.Tile) -> jax.Array:
            return tile.put(total, weighted_sum(gradients.tile(tile), weights, clean), 1)

        zeros = jnp.zeros(gradients.layout.shape, weights.dtype)
        zeros = vary(zeros, varying_axes([gradients, weights]))
        return tiles.fold(write, zeros, gradients.vocabulary)

    def add_up(part: Factored) -> jax.Array:
        part = cleaned(part)
        product, scatter, groups = part.product, part.scatter, len(jax.tree.leaves(part)[0])
        if product:
            total = products.weighted_product(product.left, product.right, weights)
            total = total.astype(weights.dtype)
        else:
            total = jnp.zeros((groups, *part.layout.shape[1:]), weights.dtype)
        if scatter:
            total = _add_rows(total, scatter.indices, products.scale(scatter.right, weights, 1))
        return total

    return over_groups(add_up, gradients)


def arrange(gradients: Gradients, total: jax.Array) -> jax.Array:
    """Gives the result of `weighted_sum` the parameter's shape."""
    if isinstance(gradients, Dense):
        return total
    return gradients.layout.arrange(total, gradients.shape)


def _add_rows(tables: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    return jax.vmap(lambda x, i, rows: x.at[i].add(rows, mode="drop"))(tables, indices, rows)


def join_rows(arrays: Sequence[jax.Array]) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0]
    dtype = products.common_dtype(*arrays)
    return jnp.concatenate([x.astype(dtype) for x in arrays], 2)
