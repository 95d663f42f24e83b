"""Computes the clipped sums of a batch, which may come in parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_bridge._factors.clipping import Sink
from torch_bridge._factors.rules import ClippingRule
from torch_bridge._per_sample.for_engine import ClippedBatch, LossFn, Tensors, clip_and_sum
from torch_bridge.dp._mechanisms.clipping import (
    ClippingSchedule,
    centred_count,
    trainable_parameters,
)
from torch_bridge.dp._mechanisms.groups import clip_groups
from torch_bridge.dp._mechanisms.loss_scaling import with_loss_scale
from torch_bridge.dp._mechanisms.rows import count_examples
from torch_bridge.dp._sampling.sampler import PoissonSampler


class Pending(NamedTuple):
    """The clipped sums between `backward` and `step`. In `.grad`, other code could add to them."""

    sums: dict[torch.Tensor, torch.Tensor]  # By parameter.
    examples: int = 0
    bound: float = 0.0  # The largest clip norm of any part, which sets the noise.
    norms: tuple[torch.Tensor, ...] = ()  # One tensor for each part.
    unclipped: torch.Tensor | float = 0.0  # Adaptive clipping's `centred_count`.
    batch_number: int | None = None  # With `group_by`, the batch whose groups were assumed.
    unfinished_group: Tensors | None = None
    rerun: Callable[[], Any] | None = None  # Repeats the only part so far, for a new loss scale.

    def plus(self, parts: dict[torch.Tensor, torch.Tensor]) -> "Pending":
        """Returns a copy with `parts` added. It overwrites `parts`, and leaves `self` unchanged."""
        added = {p: x.add_(self.sums[p]) if p in self.sums else x for p, x in parts.items()}
        return self._replace(sums=self.sums | added)


class BackwardCall(NamedTuple):
    """One call of `backward`, with the optimizer's settings at that time."""

    loss_fn: LossFn
    has_aux: bool
    bound: float
    microbatch_size: int | None
    loss_scale: float | None


class BatchClipper:
    """Clips the examples, or with `group_by` the groups, that `backward` is given."""

    def __init__(
        self,
        module: torch.nn.Module,
        clipping: ClippingSchedule,
        sampler: PoissonSampler,
        sink: Sink | None,
    ) -> None:
        """A sharded model's sums go to `sink`, and are left out of the results."""
        self._module, self._clipping, self._sampler, self._sink = module, clipping, sampler, sink

    def add(self, earlier: Pending, batch: Any, call: BackwardCall) -> tuple[Pending, ClippedBatch]:
        """Returns `earlier` with this part of the batch added. `earlier` itself stays as it was."""
        parameters = trainable_parameters(self._module)
        rule = self._clipping.rule(call.bound, list(parameters))
        clip = functools.partial(self._clip_and_sum, call)
        number, unfinished = earlier.batch_number, earlier.unfinished_group
        if self._sampler.sampling.groups and (count := count_examples(batch)):
            rows = range(earlier.examples, earlier.examples + count)
            number, _, sizes, _ = self._sampler.require_due(rows.stop, number, is_whole=False)
            assert sizes
            part, unfinished = clip_groups(clip, batch, rows, sizes, rule, parameters, unfinished)
        else:
            part = clip(batch, rule, None)
        sums = earlier.plus({parameters[name]: x for name, x in part.grads.items()}).sums
        unclipped = earlier.unclipped
        if self._clipping.adaptive:
            unclipped = unclipped + centred_count(part.norms, call.bound)
        examples, bound = earlier.examples + len(part.losses), max(earlier.bound, call.bound)
        norms = (*earlier.norms, part.norms)
        return Pending(sums, examples, bound, norms, unclipped, number, unfinished), part

    def _clip_and_sum(
        self, call: BackwardCall, batch: Any, rule: ClippingRule, group_sizes: list[int] | None
    ) -> ClippedBatch:
        def run(
            loss_fn: LossFn, batch: Any, sizes: list[int] | None, scale: float | None
        ) -> ClippedBatch:
            return clip_and_sum(
                loss_fn,
                self._module,
                batch,
                rule,
                microbatch_size=call.microbatch_size,
                has_aux=call.has_aux,
                group_sizes=sizes,
                loss_scale=scale,
                sink=self._sink,
            )

        if call.loss_scale is None:
            return run(call.loss_fn, batch, group_sizes, None)
        return with_loss_scale(run, call.loss_fn, batch, group_sizes, call.loss_scale)
