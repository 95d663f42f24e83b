"""Checkpoints hold whole tensors, so that any number of ranks can resume from them."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from torch_bridge._compat import pytree
from torch_bridge.dp._accounting import files
from torch_bridge.dp._distributed.fsdp import is_sharded


def write_gathered(contents: Any, path: files.Destination, options: dict[str, Any]) -> None:
    """Gathers one tensor at a time into the first rank's host memory, which writes them all.

    No rank returns before the file is whole, and all raise if it could not be written.
    """

    def gather(x: DTensor) -> torch.Tensor | None:
        whole = x.detach().full_tensor()  # type: ignore[attr-defined]
        return whole.cpu() if dist.get_rank() == 0 else None

    whole = pytree.tree_map_only(DTensor, gather, contents)
    is_written = [False]
    try:
        if dist.get_rank() == 0:
            files.write(whole, path, options)
            is_written = [True]
    finally:
        dist.broadcast_object_list(is_written, 0)
    if not is_written[0]:
        raise OSError("rank 0 could not write the checkpoint; its own error gives the cause")


def sharded_weights(saved: dict[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    if not is_sharded(model):
        return saved
    own = model.state_dict()
    return {name: _shard_like(own.get(name), x) for name, x in saved.items()}


def sharded_optimizer_state(saved: dict[str, Any], optimizer: Any) -> dict[str, Any]:
    numbers, parameters = (
        [x for group in groups for x in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    by_number = dict(zip(numbers, parameters, strict=True))
    state = {
        number: {key: _shard_like(by_number.get(number), x) for key, x in entries.items()}
        for number, entries in saved["state"].items()
    }
    return saved | {"state": state}


def _shard_like(like: Any, x: Any) -> Any:
    """Every rank has read all of `x`, so it takes its shard without communication."""
    if not isinstance(like, DTensor) or not isinstance(x, torch.Tensor) or not x.ndim:
        return x
    mesh = like.device_mesh
    placements = like.placements if x.shape == like.shape else [Replicate()] * mesh.ndim
    return distribute_tensor(x, mesh, placements, src_data_rank=None)
