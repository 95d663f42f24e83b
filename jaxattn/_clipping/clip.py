"""Clips each example's gradient and adds them up."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.gradients import Gradients, Squares, per_example

# Beyond this ratio of a squared norm's terms to itself, Gram matrices have lost too many digits.
MAX_CANCELLATION = 512

Sums = list[jax.Array]


def clip_and_sum(
    gradients: Sequence[Gradients], is_real: jax.Array, max_norm: jax.Array
) -> tuple[Sums, jax.Array]:
    """The sum over the real examples, for each parameter, and every example's norm."""
    # Not a chain of additions, which XLA would copy into every use of the weights.
    squares = Squares(*jnp.stack([jnp.stack(g.squares()) for g in gradients]).sum(0))
    eps = jnp.finfo(max_norm.dtype).eps
    # A norm that is negligible beside the clip norm may underflow: zero gradients are common.
    scale = jnp.maximum(squares.norm, jnp.square(jnp.minimum(max_norm, 1)))
    is_reliable = (
        jnp.isfinite(squares.norm + squares.uncancelled)
        & (squares.uncancelled / MAX_CANCELLATION <= squares.norm)
        & (squares.underflow <= eps * scale)
    )
    upper_bound = jnp.sqrt(squares.norm + eps * squares.uncancelled)
    weights = jnp.where(is_real & is_reliable, jnp.minimum(1, max_norm / upper_bound), 0)
    sums = [g.weighted_sum(weights) for g in gradients]
    norms = jnp.where(is_real, jnp.sqrt(squares.norm), 0)

    def add_next(state: tuple[Sums, jax.Array, jax.Array]) -> tuple[Sums, jax.Array, jax.Array]:
        sums, norms, is_pending = state
        is_next = jnp.arange(len(norms)) == jnp.argmax(is_pending)
        example = jax.tree.map(functools.partial(_select, is_next), gradients)
        clipped, norm = _clip_directly([g.first() for g in example], max_norm)
        sums = [total + part for total, part in zip(sums, clipped, strict=True)]
        return sums, jnp.where(is_next, norm, norms), is_pending & ~is_next

    state = sums, norms, is_real & ~is_reliable
    sums, norms, _ = lax.while_loop(lambda state: state[2].any(), add_next, state)
    return sums, norms


def _select(is_chosen: jax.Array, x: jax.Array) -> jax.Array:
    """Indexing would gather a sharded batch. This sends one example."""
    return jnp.where(per_example(is_chosen, x), x, 0).sum(0, x.dtype, keepdims=True)


def _clip_directly(gradient: Sums, max_norm: jax.Array) -> tuple[Sums, jax.Array]:
    """In units of the largest element, so that no square overflows or underflows."""
    gradient = lax.optimization_barrier(gradient)  # The norm must be of the very bits we add.
    tiny = jnp.finfo(max_norm.dtype).tiny
    unit = jnp.clip(jnp.stack([jnp.abs(x).max() for x in gradient]).max(), tiny, 1 / tiny)
    length = jnp.sqrt(jnp.stack([jnp.square(x / unit).sum() for x in gradient]).sum())
    norm, weight = unit * length, jnp.minimum(unit, max_norm / length)
    return [jnp.where(jnp.isfinite(norm), x / unit * weight, 0) for x in gradient], norm
