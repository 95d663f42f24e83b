"""Reads how `fully_shard` has split a model, and replaces its hooks during `backward`."""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Shard

from torch_bridge._compat import fsdp, pytree

Replacement = tuple[dict[Any, Any], Any, Any]  # A dictionary, a key, and the value to put there.


class Unit(NamedTuple):
    """Parameters that are gathered together, by their names in the whole model."""

    parameters: dict[str, nn.Parameter]
    dtype: torch.dtype | None = None  # The one to compute in, from the mixed-precision policy.
    stays_gathered: bool = False  # From reshard_after_forward=False.
    uncast: Collection[torch.Tensor] = ()  # The parameters that the policy does not cast.

    def dtype_of(self, parameter: torch.Tensor) -> torch.dtype:
        is_cast = parameter.is_floating_point() and parameter not in self.uncast
        return self.dtype if self.dtype and is_cast else parameter.dtype


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def reshard(model: nn.Module) -> None:
    """Puts the sharded parameters back, where an evaluation has left gathered ones in place."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def units_of(model: nn.Module) -> list[Unit]:
    """One unit for each call of `fully_shard`, and one for parameters that it left whole."""
    reshard(model)
    owners = dict(reversed(list(_owners(model, None))))
    units: dict[Any, Unit] = {}
    for name, p in model.named_parameters():
        state = owners[p] if isinstance(p, DTensor) else None
        if isinstance(p, DTensor) and (fault := _fault_of(p, state)):
            raise ValueError(f"cannot train with {name}, which {fault}")
        if state not in units:
            units[state] = _empty_unit(state)
        units[state].parameters[name] = p
    return list(units.values())


def without_communication(model: nn.Module) -> Iterator[Replacement]:
    """Replaces FSDP's hooks by ones that only cast, as its mixed-precision policy asks."""
    for module in model.modules():
        if not isinstance(module, FSDPModule):
            continue
        policy = fsdp.policy_of(state := fsdp.state_of(module))
        before, after = fsdp.hooks_of(module)
        yield *before, functools.partial(_cast_inputs, policy)
        yield *after, functools.partial(_cast_output, policy)
        for slot, original in fsdp.registered_methods(module):
            yield *slot, functools.partial(_call_with_casts, policy, original)
        for slot in fsdp.gathers_of(state):  # Raise if a hook that we missed starts a gather.
            yield *slot, fsdp.refuse_to_gather


def _owners(module: nn.Module, state: Any) -> Iterator[tuple[nn.Parameter, Any]]:
    """Each parameter, with the state of the innermost sharded module around it."""
    if isinstance(module, FSDPModule):
        state = fsdp.state_of(module)
    yield from ((p, state) for p in module.parameters(recurse=False))
    for child in module.children():
        yield from _owners(child, state)


def _empty_unit(state: Any) -> Unit:
    if state is None:
        return Unit({})
    policy, uncast, stays_gathered = fsdp.settings_of(state)
    return Unit({}, policy.param_dtype, stays_gathered, uncast)


def _fault_of(p: DTensor, state: Any) -> str | None:
    *replicas, last = p.placements
    is_data_parallel = type(last) is Shard and all(x.is_replicate() for x in replicas)
    if state is None or not is_data_parallel:
        return "is tensor-parallel; shard the model with fully_shard alone"
    if p.device_mesh.size() != dist.get_world_size():
        return "is sharded over only some of the ranks; give fully_shard a mesh of all of them"
    with torch.no_grad():
        shard = p.to_local()
    if shard.device.type != p.device_mesh.device_type:
        return "is offloaded to the CPU; call fully_shard without an offload_policy"
    if type(shard) is not torch.Tensor:
        return "is quantised and sharded; pass it to fully_shard among ignored_params"
    return None


def _cast_inputs(policy: MixedPrecisionPolicy, _: Any, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)


def _cast_output(policy: MixedPrecisionPolicy, _: Any, args: Any, output: Any) -> Any:
    return _cast(output, policy.output_dtype)


def _call_with_casts(policy: MixedPrecisionPolicy, method: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _cast_inputs(policy, None, args, kwargs)
    return _cast(method(*args, **kwargs), policy.output_dtype)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree
    )
