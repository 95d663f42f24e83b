"""Gathers and reduces many sharded tensors with one collective, as FSDP does for a unit.

A DTensor's own methods take one collective, and much host time, for each tensor.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def gather(parameters: Sequence[Any], dtypes: Sequence[torch.dtype]) -> Iterator[tuple[int, Any]]:
    """Yields each parameter's position in the list, and its whole value in its dtype."""
    for (mesh, dtype), positions in _buckets(parameters, dtypes).items():
        shards = [_padded(parameters[i], parameters[i].to_local(), 1) for i in positions]
        own = torch.cat([x.flatten().to(dtype) for x in shards])
        buffer = own.new_empty(mesh.size(-1), len(own))
        dist.all_gather(list(buffer), own, mesh.get_group(mesh.ndim - 1))
        parts = buffer.split([x.numel() for x in shards], 1)
        for i, shard, part in zip(positions, shards, parts, strict=True):
            axis = _axis_of(parameters[i])
            whole = part.unflatten(1, shard.shape).movedim(0, axis).flatten(axis, axis + 1)
            yield i, whole.narrow(axis, 0, parameters[i].shape[axis])


def shards_of_sums(
    likes: Sequence[Any], wholes: Sequence[torch.Tensor | None], dtypes: Sequence[torch.dtype]
) -> list[torch.Tensor]:
    """Reduce-scatters `wholes` into the shardings of `likes`. None counts as zeros."""
    addends = [
        torch.zeros(like.shape, dtype=dtype, device=like.device)
        if x is None
        else x.to(dtype).reshape(like.shape)
        for like, x, dtype in zip(likes, wholes, dtypes, strict=True)
    ]
    for (mesh, _), positions in _buckets(likes, dtypes).items():
        if mesh is None:
            for i in positions:
                addends[i] = addends[i].contiguous()
                dist.all_reduce(addends[i])
            continue
        by_rank = [_by_rank(likes[i], addends[i]) for i in positions]
        buffer = torch.cat([x.flatten(1) for x in by_rank], 1)
        own = torch.empty_like(buffer[0])
        dist.reduce_scatter(own, list(buffer), group=mesh.get_group(mesh.ndim - 1))
        for replicas in range(mesh.ndim - 1):
            dist.all_reduce(own, group=mesh.get_group(replicas))
        parts = own.split([x[0].numel() for x in by_rank])
        for i, x, part in zip(positions, by_rank, parts, strict=True):
            addends[i] = _as_shard_of(likes[i], part.view(x.shape[1:]))
    return addends


def _buckets(tensors: Sequence[Any], dtypes: Sequence[torch.dtype]) -> dict[Any, list[int]]:
    """Groups the tensors' positions by mesh and dtype. An unsharded tensor has no mesh."""
    buckets = collections.defaultdict(list)
    for i, (x, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        buckets[getattr(x, "device_mesh", None), dtype].append(i)
    return buckets


def _axis_of(x: Any) -> int:
    return x.placements[-1].dim


def _padded(like: DTensor, x: torch.Tensor, shards: int) -> torch.Tensor:
    """Pads `x` to the length of `shards` full shards. FSDP's last ones may be short or empty."""
    axis = _axis_of(like)
    missing = shards * -(-like.shape[axis] // like.device_mesh.size(-1)) - x.shape[axis]
    padding = [0, 0] * (x.ndim - 1 - axis) + [0, missing]
    return torch.nn.functional.pad(x, padding) if missing else x


def _by_rank(like: DTensor, whole: torch.Tensor) -> torch.Tensor:
    """Returns `[ranks, *shape of a padded shard]`."""
    axis, ranks = _axis_of(like), like.device_mesh.size(-1)
    return _padded(like, whole, ranks).unflatten(axis, (ranks, -1)).movedim(axis, 0)


def _as_shard_of(like: DTensor, padded: torch.Tensor) -> DTensor:
    axis = _axis_of(like)
    local = padded.narrow(axis, 0, like.to_local().shape[axis])
    return DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
