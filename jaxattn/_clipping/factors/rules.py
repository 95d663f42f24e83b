"""Turns norms into clipping weights, by a named rule or by the user's function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._core import clipping

Rule = str | Callable[[jax.Array], jax.Array]  # A function maps each norm to its weight.


def weights(
    rule: Rule, squares: clipping.SquaredNorms, max_norms: jax.Array, limits: Any, max_error: float
) -> tuple[jax.Array, jax.Array]:
    """The weights, `[norms, b]`, and the examples whose norms are certain enough to use them."""
    name = rule if isinstance(rule, str) else "flat"
    chosen, is_trusted = clipping.clipping_weights(jnp, squares, max_norms, limits, max_error, name)
    if isinstance(rule, str):
        return chosen, is_trusted
    value, error, underflow = squares
    largest_norms = jnp.sqrt(value + float(limits.eps) * error + underflow)
    chosen = _clamped(rule(jnp.sqrt(value)), max_norms / largest_norms)
    # A very large weight could make a factor overflow.
    return chosen, is_trusted & (abs(chosen) < float(limits.max) ** 0.5).all(0)


def exact_weights(
    rule: Rule, lengths: jax.Array, units: jax.Array, max_norms: jax.Array
) -> jax.Array:
    """Returns the weights for a materialised gradient that was divided by `units`.

    `lengths` are its norms after that division.
    """
    if isinstance(rule, str):
        return clipping.exact_weight(jnp, lengths, max_norms, rule, units)
    return _clamped(rule(units * lengths) * units, max_norms / lengths)


def _clamped(chosen: jax.Array, limit: jax.Array) -> jax.Array:
    """Clamps the weights from the user's function, so that no example exceeds the clip norm."""
    cut = jnp.clip(chosen, -limit, limit)
    return jnp.where(jnp.isfinite(cut), cut, 0)
