"""Holds a batch's clipped sums, from its first `backward` to its step."""

from typing import Any

import torch

from torch_bridge._per_sample.for_engine import ClippedBatch, RefusalError
from torch_bridge.dp._collation.check import CollationCheck
from torch_bridge.dp._distributed.sums import ShardedSums
from torch_bridge.dp._distributed.verdicts import Verdicts
from torch_bridge.dp._first_batch import FirstBatchCheck
from torch_bridge.dp._mechanisms.clipping import ClippingSchedule
from torch_bridge.dp._mechanisms.loss_scaling import scaled_loss
from torch_bridge.dp._mechanisms.sums import BackwardCall, BatchClipper, Pending
from torch_bridge.dp._sampling.loader import PoissonLoader
from torch_bridge.dp._sampling.sampler import Batch


class Accumulator:
    """The part of a private optimizer that computes and keeps gradients without noise."""

    def __init__(
        self,
        module: torch.nn.Module,
        clipping: ClippingSchedule,
        loader: PoissonLoader,
        shards: ShardedSums | None,
        verify: bool,
    ) -> None:
        self.sampler, self.shards = loader.batch_sampler, shards
        self.pending: Pending | None = None  # The sums of the batch's parts so far.
        self._clipper = BatchClipper(module, clipping, self.sampler, shards)
        self._first_batch = FirstBatchCheck(module, verify)
        self._collation = CollationCheck(module, loader, verify)
        self._verdicts = Verdicts(module)
        # Between a batch's parts: the sums that survive `clear`, and the loader pass they are from.
        self._held: tuple[Pending | None, Any] | None = None

    def reshard(self) -> None:
        if self.shards:
            self.shards.reshard()

    def drop_abandoned_batch(self) -> None:
        """Forgets the partial sums if the training loop was left in the middle of a batch."""
        if self._held and self._held[1] is not self.sampler.latest_pass:
            self.pending = self._held = None

    def with_part(
        self, earlier: Pending | None, part: Any, call: BackwardCall
    ) -> tuple[Pending, ClippedBatch]:
        """Returns `earlier` with this part's sums added. The caller stores it in `pending`."""

        def clip() -> tuple[Pending, ClippedBatch]:
            self._check(part, call, earlier.examples if earlier else 0)
            return self._clipper.add(earlier or Pending({}), part, call)

        if not self.shards:
            return clip()
        # On a sharded model the ranks add up their sums now, and not only in the step.
        (pending, clipped), shards = self.shards.compute(clip)
        return pending.plus(shards), clipped

    def _check(self, part: Any, call: BackwardCall, offset: int) -> None:
        try:
            scaled = scaled_loss(call.loss_fn, call.loss_scale)
            self._first_batch.run(scaled, part, call.microbatch_size, call.has_aux)
            self._collation.run(call.loss_fn, part, call.has_aux, call.bound, offset)
        except RefusalError as error:
            self._verdicts.report_refusal(str(error))
            raise

    def clear(self) -> None:
        self.pending = self._held[0] if self._held else None

    def skips_step(self) -> bool:
        """Whether the batch has more parts to come. Its sums then survive `clear`."""
        is_skipped = bool(self.sampler.skips and self.sampler.skips.popleft())
        self._held = (self.pending, self.sampler.latest_pass) if is_skipped else None
        return is_skipped

    def complete(self) -> Pending:
        """Returns the whole batch's sums, once the other ranks have added their last parts."""
        assert self.pending
        is_due = self._first_batch.may_refuse or self._collation.may_refuse
        self._verdicts.require_no_refusal(is_due)
        for shards in self.shards.join_for_step() if self.shards else ():
            self.pending = self.pending.plus(shards)
        return self.pending

    def consume_batch(self) -> Batch:
        """Marks the batch as used by a step, and forgets its sums."""
        assert self.pending
        batch = self.sampler.use_batch_of(self.pending.examples, self.pending.batch_number)
        self.pending = None
        return batch
