"""The computations behind the methods of `FactoredGrads`. Each needs at least one parameter."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors import exact, inner_products, projection
from jaxattn._clipping.factors.clip import stacks_to_sum
from jaxattn._clipping.factors.gradients import Factored, Gradients, arrange, weighted_sum
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.norms import norms_and_weights
from jaxattn._clipping.factors.platforms import Platform, on_platform


def norms(gradients: Sequence[Gradients], *, grouping: Grouping, dtype: Any) -> jax.Array:
    """Returns `[norms, b]`. An example whose ghost norm is not trusted takes the exact path."""

    def correct(estimates: jax.Array, is_this: jax.Array, formed: exact.Formed) -> jax.Array:
        return jnp.where(is_this[None], (formed.units * formed.lengths)[:, None], estimates)

    def run(platform: Platform, gradients: Sequence[Gradients]) -> jax.Array:
        squares, is_trusted = _squared_norms(platform, gradients, grouping, dtype)
        stacks = stacks_to_sum(platform, gradients, squares[0])
        return exact.for_each_pending(
            correct, jnp.sqrt(squares), ~is_trusted, gradients, stacks, grouping, dtype
        )

    return on_platform(run, gradients, dtype)


def dot(gradients: Sequence[Gradients], direction: Sequence[jax.Array], *, dtype: Any) -> jax.Array:
    """Returns `[b]`."""
    pairs = zip(gradients, direction, strict=True)
    return jnp.stack([inner_products.dot(g, x.astype(dtype)) for g, x in pairs]).sum(0)


def gram(gradients: Sequence[Gradients], *, dtype: Any) -> jax.Array:
    """Returns `[b, b]`, which is exactly symmetric."""
    cheap: list[Factored] = []
    parts = []
    for g in gradients:
        if isinstance(g, Factored) and inner_products.prefers_ghost_gram(g):
            cheap.append(g)
        else:
            parts.append(inner_products.gram(g, dtype))
    if cheap:
        check = functools.partial(_squared_norms, grouping=Grouping.whole(len(cheap)), dtype=dtype)
        _, is_trusted = on_platform(check, cheap, dtype)
        parts.append(
            _where_trusted(
                is_trusted,
                _total([inner_products.ghost_gram(g.product, dtype) for g in cheap]),
                lambda: _total([inner_products.gram(g, dtype) for g in cheap]),
            )
        )
    total = _total(parts)
    return jnp.where(jnp.tri(len(total), dtype=bool), total, total.T)


def project(
    gradients: Sequence[Gradients], keys: jax.Array, *, dim: int, dtype: Any, shards: int
) -> jax.Array:
    """Returns `[b, dim]`. There is one key for each parameter."""
    pairs = zip(gradients, jnp.unstack(keys), strict=True)
    return _total([projection.project(g, key, dim, dtype, shards) for g, key in pairs])


def weighted_sums(
    gradients: Sequence[Gradients], weights: jax.Array, *, dtype: Any
) -> tuple[jax.Array, ...]:
    """Returns one array for each parameter, in its shape."""
    weights = weights.astype(dtype)

    def run(platform: Platform, gradients: Sequence[Gradients]) -> tuple[jax.Array, ...]:
        stacks = stacks_to_sum(platform, gradients, weights)
        add_up = functools.partial(weighted_sum, clean=_finite_unless_weighted)
        sums = stacks.map(add_up, gradients, [weights] * len(gradients))
        return tuple(map(arrange, gradients, stacks.unstack(sums)))

    return on_platform(run, gradients, dtype)


def _squared_norms(
    platform: Platform, gradients: Sequence[Gradients], grouping: Grouping, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Returns the squared norms, and which examples' norms are exact enough to clip to 1."""
    ones = jnp.ones(grouping.norms, dtype)
    squares, _, is_trusted = norms_and_weights(platform, gradients, grouping, ones, "flat")
    return squares, is_trusted


def _where_trusted(
    is_trusted: jax.Array, ghost: jax.Array, compute: Callable[[], jax.Array]
) -> jax.Array:
    """Takes the entries of untrusted examples from `compute`, and leaves all others unchanged."""
    are_trusted = is_trusted[:, None] & is_trusted[None]
    return lax.cond(
        is_trusted.all(), lambda: ghost, lambda: jnp.where(are_trusted, ghost, compute())
    )


def _total(parts: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, parts)


def _finite_unless_weighted(x: jax.Array, axis: int, weights: jax.Array) -> jax.Array:
    """Zeroes NaN and infinity in the examples whose weight is zero.

    Their finite values stay, because the derivative by that weight needs them.
    """
    return jnp.where(jnp.isfinite(x) | lax.broadcast_in_dim(weights != 0, x.shape, [axis]), x, 0)
