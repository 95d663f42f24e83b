"""Tells all ranks when a gradient check has failed on one, so that they do not hang in the step.

The ranks check at different times, since some have empty batches. So the results go through the
process group's store: a rank that fails waits for nobody, and the others wait only in a step.
"""

import itertools

import torch
import torch.distributed as dist

from torch_bridge.dp._distributed import fsdp, ranks

_DUE, _DONE = "due", "done"  # Any other verdict is a refusal's message.
_numbers = itertools.count()  # All ranks make their optimizers in the same order.


class Verdicts:
    """Shares the result of each rank's checks, once a step, until all ranks have finished them."""

    def __init__(self, model: torch.nn.Module) -> None:
        # Sharded ranks run in lockstep, and there an error on one already stops them all.
        self._is_needed = ranks.rank_and_count()[1] > 1 and not fsdp.is_sharded(model)
        self._number, self._round = next(_numbers) if self._is_needed else 0, 0

    def report_refusal(self, message: str) -> None:
        if self._is_needed:
            _store().set(self._key(dist.get_rank()), message)
            self._round += 1

    def require_no_refusal(self, is_due: bool) -> None:
        """Waits for every rank's verdict, until no rank's check `is_due` any more."""
        if not self._is_needed:
            return
        rank, count = ranks.rank_and_count()
        _store().set(self._key(rank), _DUE if is_due else _DONE)
        verdicts = [x.decode() for x in _store().multi_get(list(map(self._key, range(count))))]
        if self._round:  # Every rank has read the last round's keys, which would otherwise pile up.
            _store().delete_key(self._key(rank, rounds_ago=1))
        self._round, self._is_needed = self._round + 1, set(verdicts) != {_DONE}
        for other, verdict in enumerate(verdicts):
            if verdict not in (_DUE, _DONE):
                raise RuntimeError(f"the engine's check raised on rank {other}: {verdict}")

    def _key(self, rank: int, rounds_ago: int = 0) -> str:
        return f"jaxattn/verdicts/{self._number}/{self._round - rounds_ago}/{rank}"


def _store() -> dist.Store:
    world = dist.group.WORLD
    assert world is not None
    return world.get_group_store()
