"""What the ranks of `torch.distributed` do together. With one process, none of it does anything."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist


def rank_and_count() -> tuple[int, int]:
    running = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if running else (0, 1)


def gather(value: Any) -> list[Any]:
    values = [value] * rank_and_count()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def require_agreement(settings: dict[str, Any]) -> None:
    everyones = gather(settings)
    for name in settings:
        if any(other[name] != settings[name] for other in everyones):
            raise ValueError(
                f"every rank needs the same {name}, got {[other[name] for other in everyones]}"
            )


def copy_first_ranks_model(model: torch.nn.Module) -> None:
    if rank_and_count()[1] > 1:
        for x in (*model.parameters(), *model.buffers()):
            first = x.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(first, 0)
            if not torch.equal(first, x):  # An expanded buffer cannot be written.
                x.detach().copy_(first)


def add_up(tensors: Iterable[torch.Tensor]) -> None:
    if rank_and_count()[1] > 1:
        for work in [dist.all_reduce(x, async_op=True) for x in tensors]:
            work.wait()
