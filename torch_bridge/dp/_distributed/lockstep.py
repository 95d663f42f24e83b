"""Lets ranks that run different passes agree on each collective before they start it.

Poisson batches differ in size, and a rank may branch on its data or fall back to the loop. So each
rank posts what it needs next, and takes part in what the others need until it has been served.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist


class Need(enum.IntEnum):
    """What a rank asks for next. The lowest value among the ranks is served first."""

    FAILURE = 0
    GATHER = 1
    REDUCE = 2
    END_OF_BACKWARD = 3
    STEP = 4


class Request(NamedTuple):
    need: Need
    unit: int = 0


class Lockstep:
    """Exchanges the ranks' requests over gloo, so that all run the same collectives in order."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo")  # On the host, so that no GPU synchronises.
        self._failed_rank: int | None = None

    def start_call(self) -> None:
        self._failed_rank = None

    def wait_for(self, own: Request, serve: Callable[[Request], None]) -> Request:
        """Serves all ranks' requests, in the same order everywhere, until `own` has been served.

        It returns the request at which it stopped. That is `own`, except that a rank which waits
        for the step also stops whenever the others finish a `backward`.
        """
        while self._failed_rank is None:
            requests = self._exchange(own)
            first = min(requests)
            if first.need == Need.FAILURE:
                self._failed_rank = requests.index(first)
                break
            # All gathers are served at once, so that no rank's pass waits for another's to end.
            is_gather = first.need == Need.GATHER
            served = sorted({x for x in requests if x.need == first.need}) if is_gather else [first]
            for request in served:
                serve(request)
            if own in served:
                return own
            if first.need == Need.END_OF_BACKWARD:
                return first
        raise RuntimeError(
            f"backward raised on rank {self._failed_rank}, so it stops on all ranks; that rank's "
            "error gives the cause"
        )

    def report_failure(self) -> None:
        """Makes the other ranks raise too, instead of waiting for this one for ever."""
        if self._failed_rank is None:
            self._failed_rank = dist.get_rank()
            self._exchange(Request(Need.FAILURE))

    def _exchange(self, own: Request) -> list[Request]:
        posted = [
            torch.empty(2, dtype=torch.int64, device="cpu") for _ in range(self._group.size())
        ]
        dist.all_gather(posted, torch.tensor(own, device="cpu"), self._group)
        return [Request(Need(need), unit) for need, unit in torch.stack(posted).tolist()]
