"""Clips each example's gradient and adds them up: first the norms, then one weighted sum."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors import exact, rules
from jaxattn._clipping.factors.gradients import Gradients, arrange, keep, weighted_sum
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.norms import norms_and_weights
from jaxattn._clipping.factors.platforms import Platform, on_platform
from jaxattn._clipping.factors.rules import Rule
from jaxattn._clipping.factors.stacking import Stacks

Sums = list[jax.Array]
_State = tuple[Sums, jax.Array]  # The sums, and the examples' norms.


@jax.named_scope("jaxattn_clipping")  # Names these operations in a profile.
def clip_and_sum(
    gradients: Sequence[Gradients],
    is_real: jax.Array,
    max_norms: jax.Array,
    rule: Rule = "flat",
    grouping: Grouping | None = None,
    totals: Sums | None = None,
) -> tuple[Sums, jax.Array]:
    """Returns each parameter's clipped sum over the examples that are not padding, and the norms.

    `max_norms` has one bound for each norm of `grouping`. By default there is one norm, of the
    whole gradient. Given `totals`, it adds the sums to them in place. That saves memory the size of
    a gradient, and costs a pass over the factors.
    """
    grouping = grouping or Grouping.whole(len(gradients))
    run = functools.partial(_clip_and_sum, is_real, max_norms.reshape(-1), rule, grouping, totals)
    return on_platform(run, gradients, max_norms.dtype)


def stacks_to_sum(platform: Platform, gradients: Sequence[Gradients], weights: jax.Array) -> Stacks:
    """Decides which parameters to stack, so that one call of `weighted_sum` serves them all."""
    summed = functools.partial(weighted_sum, weights=weights)
    return Stacks.of(summed, gradients, platform.max_stacked_bytes)


def _clip_and_sum(
    is_real: jax.Array,
    max_norms: jax.Array,
    rule: Rule,
    grouping: Grouping,
    totals: Sums | None,
    platform: Platform,
    gradients: Sequence[Gradients],
) -> tuple[Sums, jax.Array]:
    squares, weights, is_trusted = norms_and_weights(platform, gradients, grouping, max_norms, rule)
    norms = jnp.sqrt(squares.sum(0))
    is_trusted &= jnp.isfinite(norms)
    norms = jnp.where(is_real, norms, 0)
    each = grouping.spread(keep(weights, 1, is_real & is_trusted))
    stacks = stacks_to_sum(platform, gradients, each[0])

    def arranged(sums: Sums) -> Sums:
        return list(map(arrange, gradients, stacks.unstack(sums)))

    def plus(earlier: Sums | None, sums: Sums) -> Sums:
        """Without `totals`, the sums stay stacked until the end."""
        if earlier is None:
            return sums
        sums = sums if totals is None else arranged(sums)
        return [x + y.astype(x.dtype) for x, y in zip(earlier, sums, strict=True)]

    def add_exactly(state: _State, is_this: jax.Array, formed: exact.Formed) -> _State:
        clipped, norm = _clip_exactly(formed, max_norms, rule, stacks, grouping)
        return plus(state[0], clipped), jnp.where(is_this, norm, state[1])

    def with_exact_path() -> _State:
        sums = stacks.map(functools.partial(weighted_sum, clean=_if_weighted), gradients, each)
        state, is_pending = (plus(totals, sums), norms), is_real & ~is_trusted
        return exact.for_each_pending(
            add_exactly, state, is_pending, gradients, stacks, grouping, max_norms.dtype
        )

    if totals is not None:  # `lax.cond` would copy the totals.
        return with_exact_path()
    # On a GPU this is the only host synchronisation, unless an example takes the exact path.
    sums, final_norms = lax.cond(
        is_trusted.all(),
        lambda: (stacks.map(weighted_sum, gradients, each), norms),
        with_exact_path,
    )
    # Outside the cond, XLA fuses these copies into whatever reads the sums.
    return arranged(sums), final_norms


def _if_weighted(x: jax.Array, axis: int, weights: jax.Array) -> jax.Array:
    return keep(x, axis, weights != 0)


def _clip_exactly(
    formed: exact.Formed, max_norms: jax.Array, rule: Rule, stacks: Stacks, grouping: Grouping
) -> tuple[Sums, jax.Array]:
    """One example's clipped gradient, or zeros if it is not finite, and its norm."""
    norm = exact.total_norm(formed.units * formed.lengths)
    weights = rules.exact_weights(rule, formed.lengths, formed.units, max_norms)
    units, scales = (exact.by_stack(x, stacks, grouping) for x in (formed.units, weights))
    clipped = [
        x / exact.along_stack(unit, x) * exact.along_stack(scale, x)
        for x, unit, scale in zip(formed.stacks, units, scales, strict=True)
    ]
    return [jnp.where(jnp.isfinite(norm), x, 0) for x in clipped], norm
