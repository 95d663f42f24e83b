"""Clips each example's gradient and adds them up."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.gradients import Gradients, Squares, per_example

# A squared norm is trusted while its error is within this many eps of it: 1e-4 in float32.
MOST_ERROR = 840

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
        jnp.isfinite(squares.norm + squares.error)
        & (squares.error / MOST_ERROR <= squares.norm)
        & (squares.underflow <= eps * scale)
    )
    upper_bound = jnp.sqrt(squares.norm + eps * squares.error)
    weights = jnp.where(is_real & is_reliable, jnp.minimum(1, max_norm / upper_bound), 0)
    norms = jnp.where(is_real, jnp.sqrt(squares.norm), 0)

    def add_all() -> tuple[Sums, jax.Array]:
        return [g.weighted_sum(weights) for g in gradients], norms

    def add_with_care() -> tuple[Sums, jax.Array]:
        # A weight of zero alone would not remove NaN.
        sums = [g.weighted_sum(weights) for g in _keep(gradients, is_reliable)]
        return _add_directly(gradients, is_real & ~is_reliable, max_norm, sums, norms)

    return lax.cond(is_reliable.all(), add_all, add_with_care)


def _keep(gradients: Sequence[Gradients], is_kept: jax.Array) -> Sequence[Gradients]:
    return jax.tree.map(lambda x: jnp.where(per_example(is_kept, x), x, 0), gradients)


def _add_directly(
    gradients: Sequence[Gradients],
    is_pending: jax.Array,
    max_norm: jax.Array,
    sums: Sums,
    norms: jax.Array,
) -> tuple[Sums, jax.Array]:
    """Forms the gradients of the pending examples, one at a time."""

    def add_next(state: tuple[Sums, jax.Array, jax.Array]) -> tuple[Sums, jax.Array, jax.Array]:
        sums, norms, is_pending = state
        is_next = jnp.arange(len(norms)) == jnp.argmax(is_pending)
        # Indexing would gather a sharded batch. A sum sends one example.
        example = jax.tree.map(lambda x: x.sum(0, x.dtype)[None], _keep(gradients, is_next))
        clipped, norm = _clip_directly([g.first() for g in example], max_norm)
        sums = [total + part for total, part in zip(sums, clipped, strict=True)]
        return sums, jnp.where(is_next, norm, norms), is_pending & ~is_next

    return lax.while_loop(lambda state: state[2].any(), add_next, (sums, norms, is_pending))[:2]


def _clip_directly(gradient: Sums, max_norm: jax.Array) -> tuple[Sums, jax.Array]:
    """In units of the largest element, so that no square overflows or underflows."""
    gradient = lax.optimization_barrier(gradient)  # The norm must be of the very bits we add.
    tiny = jnp.finfo(max_norm.dtype).tiny
    unit = jnp.clip(jnp.stack([jnp.abs(x).max() for x in gradient]).max(), tiny, 1 / tiny)
    length = jnp.sqrt(jnp.stack([jnp.square(x / unit).sum() for x in gradient]).sum())
    norm, weight = unit * length, jnp.minimum(unit, max_norm / length)
    return [jnp.where(jnp.isfinite(norm), x / unit * weight, 0) for x in gradient], norm
