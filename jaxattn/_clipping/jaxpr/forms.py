"""Turns the forms that were read from a jaxpr into the arrays that `factors` computes with."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors import products
from jaxattn._clipping.factors.gradients import (
    Factored,
    Gradients,
    Product,
    Scatter,
    Tiled,
    join_rows,
)
from jaxattn._clipping.jaxpr.operands import Operand
from jaxattn._clipping.jaxpr.terms import Term
from jaxattn._clipping.jaxpr.uses import Form, Uses
from jaxattn._head.softmax import LogitGrads


def from_forms(forms: Sequence[Form]) -> list[Gradients]:
    """Converts the results of `cheapest_form`, once every array in them has an example axis."""
    matrices: dict[Hashable, jax.Array] = {}  # Layers that share an input share its matrix.

    def matrix(x: Operand) -> jax.Array:
        if (key := (id(x.value), x.view, x.loops, x.cuts)) not in matrices:
            matrices[key] = x.matrix()
        return matrices[key]

    def joined(terms: list[Any]) -> Any:
        """Concatenates the uses' rows. The Gram matrices then include their cross terms."""
        return jax.tree.map(lambda *xs: join_rows(xs), *terms) if terms else None

    def convert(form: Uses) -> Factored | Tiled:
        heads: list[tuple[LogitGrads, jax.Array]] = []
        stored, lookups = list[Product](), list[Scatter]()
        for term in form.terms:
            left, right = jax.tree.map(
                lambda x: matrix(x) if isinstance(x, Operand) else x,
                (term.left, term.right),
                is_leaf=lambda x: isinstance(x, Operand),
            )
            if term.is_head:
                heads.append((left, right))
            elif term.is_lookup:
                lookups.append(_scatter(term, left, right))
            else:
                stored.append(Product(left, right))
        product, scatter, layout = joined(stored), joined(lookups), form.terms[0].layout
        if not heads:
            scatter = scatter if product else _merge_repeats(scatter)
            return Factored(product, scatter, layout, form.shape)
        tiled = Tiled(heads, product, scatter, layout, form.shape)
        if scatter and tiled.is_formed:  # Each pass might add repeated rows in another order.
            return dataclasses.replace(tiled, scatter=_merge_repeats(scatter))
        return tiled

    return [convert(form) if isinstance(form, Uses) else form for form in forms]


def _scatter(lookup: Term, indices: jax.Array, right: jax.Array) -> Scatter:
    flat: Any = 0
    for column, extent in zip(jnp.unstack(indices, axis=-1), lookup.extents, strict=True):
        clamped = jnp.clip(column, 0, min(extent - 1, jnp.iinfo(column.dtype).max))
        flat = flat * extent + clamped.astype(int)
        if not lookup.clamps:
            right = jnp.where((clamped == column)[..., None], right, 0)
    return Scatter(flat, right)


def _merge_repeats(scatter: Scatter) -> Scatter:
    """Adds up each example's rows of one index. The norm is then that of the rows."""

    def merge(indices: jax.Array, rows: jax.Array) -> Scatter:
        ordered = jnp.sort(indices)
        firsts = jnp.searchsorted(ordered, indices, method="scan_unrolled")
        return Scatter(ordered, jnp.zeros_like(rows).at[firsts].add(rows))

    rows = scatter.right.astype(products.sum_dtype(scatter.right))
    return lax.optimization_barrier(jax.vmap(jax.vmap(merge))(scatter.indices, rows))
