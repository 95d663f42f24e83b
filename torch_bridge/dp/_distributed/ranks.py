"""Collective operations over `torch.distributed`. With one process they do nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def rank_and_count() -> tuple[int, int]:
    running = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if running else (0, 1)


def gather(value: Any, model: torch.nn.Module) -> list[Any]:
    values = [value] * rank_and_count()[1]
    if len(values) > 1:
        # torch sends objects through the current GPU, which by default is GPU 0 on every rank.
        with torch.accelerator.device_index(_communication_device(model).index):
            dist.all_gather_object(values, value)
    return values


def require_agreement(settings: dict[str, Any], model: torch.nn.Module) -> None:
    by_rank = gather(settings, model)
    for name in settings:
        if any(other[name] != settings[name] for other in by_rank):
            raise ValueError(
                f"every rank needs the same {name}, got {[other[name] for other in by_rank]}"
            )


def copy_first_ranks_model(model: torch.nn.Module) -> None:
    if rank_and_count()[1] > 1:
        device = _communication_device(model)
        for tensor in (*model.parameters(), *model.buffers()):
            if isinstance(tensor, DTensor):
                _copy_first_replicas_shard(tensor)
                continue
            x = _unexpanded(tensor.data)
            dist.broadcast(first := _sendable(x, device), 0)
            x.copy_(first)


def add_up(tensors: list[torch.Tensor], model: torch.nn.Module) -> None:
    """Replaces each tensor's values by their sum over the ranks."""
    if rank_and_count()[1] > 1:
        device = _communication_device(model)
        sent = [_sendable(x, device) for x in tensors]
        for work in [dist.all_reduce(x, async_op=True) for x in sent]:
            work.wait()
        for x, total in zip(tensors, sent, strict=True):
            if total is not x:
                x.copy_(total)


def _copy_first_replicas_shard(parameter: DTensor) -> None:
    """Only hybrid sharding holds a shard on more than one rank."""
    for axis, placement in enumerate(parameter.placements):
        if placement.is_replicate():
            group = parameter.device_mesh.get_group(axis)
            dist.broadcast(parameter.to_local().detach(), group=group, group_src=0)


def _communication_device(model: torch.nn.Module) -> torch.device:
    """The device through which host data is sent: the CPU, or for NCCL this rank's GPU."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    for p in model.parameters():
        if p.device.type in kinds:
            return p.device
    by_rank = dist.get_rank() % torch.accelerator.device_count()
    return torch.device(kinds[0], torch.accelerator.current_device_index() or by_rank)


def _sendable(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    return (x.to(device) if x.device.type == "cpu" else x).contiguous()


def _unexpanded(x: torch.Tensor) -> torch.Tensor:
    """Views each element once, because an expanded buffer cannot be written."""
    sizes = [size if step else min(size, 1) for size, step in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(sizes, x.stride())
