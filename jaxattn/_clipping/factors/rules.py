"""Turns norms into clipping weights, by a named rule or by the user's function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._core import clipping

Rule = str | Callable[[jax.Array], jax.Array]  # A function maps each norm to its weight.


def weights(
    rule: Rule, squares: clipping.SquaredNorms, max_norms: jax.Array, limits: Any, most_error: float
) -> tuple[jax.Array, jax.Array]:
    """The weights, `[norms, b]`, and the examples whose norms are certain enough to use them."""
    name = rule if isinstance(rule, str) else "flat"
    found, is_trusted = clipping.clipping_weights(jnp, squares, max_norms, limits, most_error, name)
    if isinstance(rule, str):
        return found, is_trusted
    value, error, underflow = squares
    largest_norms = jnp.sqrt(value + float(limits.eps) * error + underflow)
    found = _cut(rule(jnp.sqrt(value)), max_norms / largest_norms)
    return found, is_trusted & (abs(found) < float(limits.max) ** 0.5).all(0)  # Or it may overflow.


def direct_weights(
    rule: Rule, lengths: jax.Array, units: jax.Array, max_norms: jax.Array
) -> jax.Array:
    """The weights of a formed gradient that was divided by `units`, and then has these lengths."""
    if isinstance(rule, str):
        return clipping.direct_weight(jnp, lengths, max_norms, rule, units)
    return _cut(rule(units * lengths) * units, max_norms / lengths)


def _cut(chosen: jax.Array, most: jax.Array) -> jax.Array:
    """Keeps the bound, whatever the function returns."""
    cut = jnp.clip(chosen, -most, most)
    return jnp.where(jnp.isfinite(cut), cut, 0)
