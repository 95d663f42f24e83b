"""The compiled program that adds one microbatch's clipped gradients to a step's sums."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from jaxattn._clipping import program
from jaxattn._clipping.factors import clip
from jaxattn._clipping.factors.gradients import Dense
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.rules import Rule
from jaxattn._clipping.inputs.objective import Arrays, Traced
from jaxattn._clipping.inputs.placement import Placement
from jaxattn._clipping.jaxpr.tracing import Gradient


class Sums(NamedTuple):
    """What a step has added up so far. None of it has noise."""

    clipped: Arrays
    open_group: Arrays  # With `group_by`, what earlier microbatches added to this group's mean.
    centred_count: jax.Array  # For adaptive clipping: +1/2 per unclipped unit, -1/2 per clipped.


class Shared(NamedTuple):
    """The arguments that all microbatches of a step have in common."""

    consts: Arrays
    weights: Arrays
    bounds: Any
    key: jax.Array | None
    secret: Any  # Two secret words that are folded into the key, different for each step.


class Rows(NamedTuple):
    """The arguments that differ between the microbatches of a step."""

    examples: Arrays
    items: jax.Array  # The examples' indices in the data set.
    is_real: jax.Array
    group_share: Any  # One over the group's size.
    ends_group: Any


@dataclasses.dataclass(frozen=True)
class Program:
    """One microbatch's computation. Programs that compare equal share an executable."""

    gradient: Gradient = dataclasses.field(compare=False)
    fingerprint: Hashable  # Compared in place of `gradient`.
    placement: Placement
    rule: Rule
    grouping: Grouping
    shardings: tuple[Sharding | None, ...]  # Of the sums.
    replicated: Sharding | None
    by_group: bool

    def compiled(self) -> Callable[[Sums, Shared, Rows], tuple[Sums, Arrays]]:
        """Returns `add` under `jit`. It donates the old sums, and returns new ones and `aux`."""
        return _compiled(self)

    def add(self, sums: Sums, shared: Shared, rows: Rows) -> tuple[Sums, Arrays]:
        examples = [*rows.examples, *self._keys(shared, rows)]
        traced = Traced(self.gradient, self.placement, shared.consts, shared.weights, examples)
        if not self.by_group:
            options = program.Options(self.rule, self.grouping, None)
            added, (norms, _, *aux) = program.clipped_sum(
                traced, options, rows.is_real, shared.bounds
            )
            count = sums.centred_count + _centred_count(norms, rows.is_real, shared.bounds)
            return Sums(list(map(jnp.add, sums.clipped, added)), [], count), aux

        unclipped = program.Options("flat", Grouping.whole(len(shared.weights)), None)
        no_bound = jnp.full(1, jnp.inf)
        added, (norms, _, *aux) = program.clipped_sum(traced, unclipped, rows.is_real, no_bound)
        # One non-finite example drops its whole group, wherever the microbatches' borders fall.
        share = jnp.where(jnp.isfinite(norms).all(), rows.group_share, jnp.nan)
        mean = [x + share.astype(x.dtype) * y for x, y in zip(sums.open_group, added, strict=True)]
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, sums)
        with self.placement.context():
            add_group = self.placement.automatic(self._add_group, specs)
            return add_group(sums._replace(open_group=mean), rows.ends_group, shared.bounds), aux

    def _keys(self, shared: Shared, rows: Rows) -> Arrays:
        """Derives each example's key from its index in the data set.

        Its row in the batch will not do, because that depends on which others were sampled.
        """
        if (key := shared.key) is None:
            return []
        key = jax.random.fold_in(jax.random.fold_in(key, shared.secret[0]), shared.secret[1])
        with self.placement.context():
            return [jax.vmap(jax.random.fold_in, (None, 0))(key, rows.items)]

    def _add_group(self, sums: Sums, is_whole: jax.Array, bounds: jax.Array) -> Sums:
        """Clips the group's mean gradient as one example's, if this was its last microbatch."""
        clipped, places = list(sums.clipped), [i for i, x in enumerate(sums.clipped) if x.size]
        dtype = max((x.dtype for x in clipped), key=lambda dtype: dtype.itemsize)
        totals, norms = clip.clip_and_sum(
            [Dense(sums.open_group[place][None]) for place in places],
            is_whole[None],
            bounds.astype(dtype),
            self.rule,
            self.grouping.select(places),
            [clipped[place] for place in places],
        )
        for place, total in zip(places, totals, strict=True):
            clipped[place] = total
        still_open = [jnp.where(is_whole, 0, x) for x in sums.open_group]
        count = sums.centred_count + _centred_count(norms, is_whole[None], bounds)
        return Sums(clipped, still_open, count)


def _centred_count(norms: jax.Array, is_real: jax.Array, bounds: jax.Array) -> jax.Array:
    votes = jnp.where(norms <= bounds[0].astype(norms.dtype), 0.5, -0.5)
    return jnp.where(is_real, votes, 0).sum(dtype=jnp.float32)


@functools.lru_cache(maxsize=64)
def _compiled(microbatch: Program) -> Callable[..., Any]:
    by_parameter: Any = list(microbatch.shardings)
    replicated: Any = microbatch.replicated
    sums = Sums(by_parameter, by_parameter if microbatch.by_group else [], replicated)
    return jax.jit(
        functools.partial(Program.add, microbatch),
        out_shardings=(sums, replicated),
        donate_argnums=0,
    )
