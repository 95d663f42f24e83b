"""Each example's squared gradient norm. For factors it is a ghost norm, from Gram matrices."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._clipping.factors import products, rules
from jaxattn._clipping.factors.gradients import Dense, Factored, Gradients, Tiled, over_groups
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.platforms import Platform
from jaxattn._clipping.factors.rules import Rule
from jaxattn._clipping.factors.stacking import STATIC, Shared, Stacks
from jaxattn._core import clipping
from jaxattn._core.clipping import Arithmetic, SquaredNorms
from jaxattn._head import tiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Grams:
    """The Gram matrices of a gradient's two factors, each `[g, b, t, t]`."""

    left: jax.Array
    right: jax.Array
    widths: tuple[int, int] = dataclasses.field(metadata=STATIC)
    arithmetic: Arithmetic = dataclasses.field(metadata=STATIC)


def norms_and_weights(
    platform: Platform,
    gradients: Sequence[Gradients],
    grouping: Grouping,
    max_norms: jax.Array,
    rule: Rule,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the squared norms and clipping weights, `[norms, b]`, and a mask `[b]`.

    The mask is False for an example whose norm is too inexact, and which needs the exact path.
    """
    dtype, max_bytes = max_norms.dtype, platform.max_stacked_bytes
    plain: dict[int, Dense] = {}  # Arrays whose squared elements add up to the squared norm.
    by_groups = collections.defaultdict[int, dict[int, Factored]](dict)
    tiled: dict[int, Tiled] = {}
    for index, g in enumerate(gradients):
        if isinstance(g, Tiled):
            tiled[index] = g
        elif isinstance(g, Factored) and g.product:
            by_groups[g.layout.shape[0]][index] = g
        else:
            plain[index] = Dense(g.right(), 1) if isinstance(g, Factored) else g

    measure, arrays = functools.partial(_plain_norms, dtype=dtype), list(plain.values())
    stacks = Stacks.of(measure, arrays, max_bytes)
    parts, order = stacks.map(measure, arrays), [list(plain)[i] for i in stacks.order]
    factors = []
    for alike in by_groups.values():
        shared = Shared.of(list(alike.values()))
        factors += _floats(shared)
        stacked = over_groups(lambda part: _ghost_norms(platform, part.tree(), dtype), shared)
        parts.append(stacked.sum(0))
        order += alike
    for index, head in tiled.items():
        if head.is_formed:
            parts.append(_formed_tile_norms(head, dtype)[None])
        else:
            factors += _floats(head)
            parts.append(_ghost_tile_norms(platform, head).swapaxes(0, 1).astype(dtype))
        order.append(index)

    # Not a chain of additions, which XLA would copy into every use of the weights.
    squares = SquaredNorms(
        *jnp.unstack(grouping.select(order).reduce(jnp.concatenate(parts)), axis=1)
    )
    limits = jnp.finfo(dtype if all(x.dtype == jnp.float64 for x in factors) else jnp.float32)
    max_error = products.arithmetic(*factors).max_error
    weights, is_trusted = rules.weights(rule, squares, max_norms[:, None], limits, max_error)
    return squares.value, weights, is_trusted


@functools.partial(jax.jit, static_argnames="dtype")
def _plain_norms(dense: Dense, dtype: Any) -> jax.Array:
    """Returns the three fields of `SquaredNorms`, stacked as `[3, b]`."""
    x = dense.value
    value = jnp.square(x.astype(dtype)).sum([i for i in range(x.ndim) if i != dense.example_axis])
    underflow = jnp.finfo(dtype).tiny * (x.size // len(value))
    return jnp.stack([value, clipping.SUM_ERROR * value, jnp.full_like(value, underflow)])


def _ghost_norms(platform: Platform, gradients: Sequence[Factored], dtype: Any) -> jax.Array:
    """`SquaredNorms`, as `[g, parameters, 3, b]`, of parameters that have equally many groups."""
    pairs = [(g.product.left, g.right()) for g in gradients if g.product]
    factors = Shared.of(pairs)
    stacks = Stacks.of(platform.gram, factors.arrays, platform.max_stacked_bytes)
    matrices = factors.tree(stacks.unstack(stacks.map(platform.gram, factors.arrays)))
    parts = []
    for g, pair, (left, right) in zip(gradients, pairs, matrices, strict=True):
        if g.scatter:
            left = _with_lookups(left, _columns(pair[0], g.scatter.indices), g.scatter.indices)
        widths = pair[0].shape[3], pair[1].shape[3]
        parts.append(_Grams(left, right, widths, products.arithmetic(*pair)))
    stacks = Stacks.of(_from_grams, parts, platform.max_stacked_bytes)
    stacked = jnp.concatenate([x.astype(dtype) for x in stacks.map(_from_grams, parts)])
    return jnp.moveaxis(jnp.take(stacked, np.argsort(stacks.order), 0, mode="clip"), 2, 0)


def _formed_tile_norms(head: Tiled, dtype: Any) -> jax.Array:
    """`SquaredNorms`, as `[3, b]`, of exactly the tiles that `weighted_sum` adds."""
    return tiles.total(lambda tile: _plain_norms(head.tile(tile), dtype), head.vocabulary)


def _ghost_tile_norms(platform: Platform, head: Tiled) -> jax.Array:
    """`SquaredNorms`, as `[3, 1, b]`, from the sum of the tiles' Gram matrices."""
    right, scatter = head.right(), head.scatter

    def of_tile(tile: tiles.Tile) -> list[jax.Array]:
        left = head.left(tile)
        cross = [_columns(left, tile.local(scatter.indices))] if scatter else []
        return [platform.gram(left), *(x.astype(products.sum_dtype(x)) for x in cross)]

    left, *cross = tiles.total(of_tile, head.vocabulary)
    if scatter:
        left = _with_lookups(left, cross[0], scatter.indices)
    widths, arithmetic = (head.vocabulary, right.shape[3]), products.arithmetic(*_floats(head))
    return _from_grams(_Grams(left, platform.gram(right), widths, arithmetic))


def _floats(tree: Any) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def _columns(left: jax.Array, indices: jax.Array) -> jax.Array:
    """The inner products of the rows of `left` with the one-hot rows of these indices."""
    return jnp.take_along_axis(left, indices[:, :, None, :], 3, mode="fill", fill_value=0)


def _with_lookups(gram: jax.Array, cross: jax.Array, indices: jax.Array) -> jax.Array:
    """Extends a left factor's Gram matrix by the one-hot rows of these indices."""
    is_same = indices[..., :, None] == indices[..., None, :]
    cross = cross.astype(gram.dtype)
    return jnp.block([[gram, cross], [cross.mT, is_same.astype(gram.dtype)]])


@jax.jit
def _from_grams(part: _Grams) -> jax.Array:
    """`SquaredNorms`, as `[3, g, b]`."""
    dtype = products.common_dtype(part.left, part.right)
    grams = part.left.astype(dtype), part.right.astype(dtype)
    diagonals = _diagonal(grams[0]), _diagonal(grams[1])
    sums = clipping.gram_sums(jnp, grams, diagonals)
    return jnp.stack(clipping.ghost_norms(jnp, sums, diagonals, part.widths, part.arithmetic))


def _diagonal(x: jax.Array) -> jax.Array:
    *leading, rows, _ = x.shape
    return lax.slice_in_dim(x.reshape(*leading, rows * rows), 0, None, rows + 1, axis=-1)
