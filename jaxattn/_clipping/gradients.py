"""One parameter's gradients for a batch of examples, held whole or as factors.

In the shapes, b is the example, g the group, t and s the row, and p and q the two sides.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.gram import SUM_ERROR, drift, gram
from jaxattn._clipping.layout import GROUP, LEFT, RIGHT, Layout
from jaxattn._clipping.uses import STATIC, Lookup, Operand, Uses

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Squares(NamedTuple):
    """Each example's squared norm, and what it takes to judge it. All are `[b]`."""

    norm: jax.Array
    error: jax.Array  # Of rounding in `norm`, in units of eps.
    underflow: jax.Array  # At most this much is missing from `norm`, in squares flushed to zero.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Whole:
    values: jax.Array

    def squares(self) -> Squares:
        norm = jnp.square(self.values).sum(range(1, self.values.ndim))
        underflow = jnp.finfo(norm.dtype).tiny * (self.values.size // len(norm))
        return Squares(norm, SUM_ERROR * norm, jnp.full_like(norm, underflow))

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        return _weighted(self.values, weights).sum(0)

    def first(self) -> jax.Array:
        return self.values[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    """The sum over rows of the outer products of `left` and `right`."""

    left: jax.Array  # [b, g, t, p]
    right: jax.Array  # [b, g, t, q]

    def left_gram(self) -> jax.Array:
        return gram(self.left, self.left)

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        left, right = self.left, self.right
        (b, g, t, p), q = left.shape, right.shape[3]
        if p <= q:  # Only the smaller factor is copied.
            left = _weighted(left, weights)
        else:
            right = _weighted(right, weights)
        if g > 1:
            return _einsum("bgtp,bgtq->gpq", left, right)
        # Given more than two axes, XLA's CPU back end makes slow transposed copies.
        left, right = left.reshape(b * t, p), right.reshape(b * t, q)
        return lax.dot_general(left, right, (((0,), (0,)), ((), ())), lax.Precision.HIGHEST)[None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scatter:
    """A product whose left rows are one-hot. It has one group."""

    indices: jax.Array  # [b, 1, t], all in bounds
    right: jax.Array  # [b, 1, t, q]

    def left_gram(self) -> jax.Array:
        return (self.indices[..., :, None] == self.indices[..., None, :]).astype(self.right.dtype)

    def add_to(self, total: jax.Array, weights: jax.Array) -> jax.Array:
        return total[0].at[self.indices].add(_weighted(self.right, weights))[None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    """The sum of a product and a scatter, of which one may be absent."""

    product: Product | None
    scatter: Scatter | None
    layout: Layout = dataclasses.field(metadata=STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)

    @property
    def _terms(self) -> list[Product | Scatter]:
        return [term for term in (self.product, self.scatter) if term]

    def squares(self) -> Squares:
        norm: Any = 0
        magnitude: Any = 0
        lefts, rights = [], []
        for term in self._terms:
            left, right = term.left_gram(), gram(term.right, term.right)
            norm += _inner(left, right)
            magnitude += _inner(abs(left), abs(right))
            lefts.append(_row_norms(left))
            rights.append(_row_norms(right))
        if self.product and self.scatter:
            indices = self.scatter.indices[:, :, None, :]
            left = jnp.take_along_axis(self.product.left, indices, 3, mode="promise_in_bounds")
            norm += 2 * _inner(left, gram(self.product.right, self.scatter.right))

        def squared_sum(rows: jax.Array) -> jax.Array:
            return jnp.square(rows.sum(2)).sum(1)

        left, right = jnp.concatenate(lefts, 2), jnp.concatenate(rights, 2)
        g, p, q = (float(self.layout.size(side)) for side in (GROUP, LEFT, RIGHT))
        flushed = p * squared_sum(right) + q * squared_sum(left) + g * p * q
        # An entry is off by a share of itself if rounding is biased, and of its rows' norms anyway.
        bias = SUM_ERROR + drift(self._terms[0].right)
        bias += drift(self.product.left) if self.product else 0
        error = bias * magnitude + squared_sum(left * right)
        return Squares(norm, error, jnp.finfo(norm.dtype).tiny * flushed)

    def weighted_sum(self, weights: jax.Array) -> jax.Array:
        if self.product:
            total = self.product.weighted_sum(weights)
        else:
            total = jnp.zeros((1, self.layout.size(LEFT), self.layout.size(RIGHT)), weights.dtype)
        if self.scatter:
            total = self.scatter.add_to(total, weights)
        return self.layout.arrange(total, self.shape)

    def first(self) -> jax.Array:
        """The gradient of a batch of one."""
        return self.weighted_sum(jnp.ones(1, self._terms[0].right.dtype))


Gradients = Whole | Factored


def from_form(form: Uses | jax.Array, dtype: Any) -> Gradients:
    """`form` is what `cheapest_form` gave, with an example axis in front of every array."""
    if not isinstance(form, Uses):
        return Whole(form.astype(dtype))
    g, p, q = (form.layout.size(side) for side in (GROUP, LEFT, RIGHT))

    def matrix(operand: Operand, rows: int, width: int) -> jax.Array:
        x, leading = operand.value, [1 + axis for axis in operand.group_axes + operand.row_axes]
        x = jnp.moveaxis(x, leading, range(1, 1 + len(leading)))
        return x.reshape(len(x), g, rows, width).astype(dtype)

    def joined(terms: list[Any]) -> Any:
        """More uses are more rows, and their cross terms are entries of the Gram matrices."""
        return jax.tree.map(lambda *xs: jnp.concatenate(xs, 2), *terms) if terms else None

    products = [
        Product(matrix(u.left, u.rows, p), matrix(u.right, u.rows, q)) for u in form.matmuls
    ]
    scatters = [_scatter(u, matrix(u.right, u.rows, q)) for u in form.lookups]
    return Factored(joined(products), joined(scatters), form.layout, form.shape)


def _scatter(use: Lookup, right: jax.Array) -> Scatter:
    indices = use.indices.reshape(len(right), 1, use.rows, len(use.extents))
    flat: Any = 0
    for column, extent in zip(jnp.unstack(indices, axis=-1), use.extents, strict=True):
        clamped = jnp.clip(column, 0, min(extent - 1, jnp.iinfo(column.dtype).max))
        flat = flat * extent + clamped.astype(int)
        if not use.clamps:
            right = jnp.where((clamped == column)[..., None], right, 0)
    return Scatter(flat, right)


def _inner(x: jax.Array, y: jax.Array) -> jax.Array:
    return (x * y).reshape(len(x), -1).sum(1)


def _row_norms(matrix: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.where(jnp.eye(matrix.shape[-1], dtype=bool)[None, None], matrix, 0).sum(-1))


def per_example(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values, like.shape, [0])


def _weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
    return x * per_example(weights, x)
