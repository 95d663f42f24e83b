"""FSDP2's private state, and its hooks.

No probe can test these, because `fully_shard` needs all ranks. So each name is checked on the
user's own model, whenever it is read.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch import nn

from torch_bridge._compat import hooks
from torch_bridge._compat.probes import unsupported

Slot = tuple[dict[Any, Any], Any]  # A dictionary, and a key of it.

_member = functools.partial(hooks.member, "torch")


class Settings(NamedTuple):
    """The settings that the user gave to one call of `fully_shard`."""

    policy: Any  # A MixedPrecisionPolicy.
    uncast: set[nn.Parameter]  # Those that keep their dtype, whatever the policy's `param_dtype`.
    stays_gathered: bool  # From reshard_after_forward=False.


def state_of(module: nn.Module) -> Any:
    """Returns a module's FSDP state. Modules from one call of `fully_shard` share it."""
    state = _member(module, "_get_fsdp_state")()
    # The first forward pass would do this. It raises for a parameter that is tied across units.
    _member(state, "_lazy_init")()
    return state


def policy_of(state: Any) -> Any:
    return _member(state, "_mp_policy")


def settings_of(state: Any) -> Settings:
    groups = _groups_of(state)
    members = [x for group in groups for x in _member(group, "fsdp_params")]
    uncast = {_member(x, "sharded_param") for x in members if not _member(x, "param_dtype")}
    is_explicit = not _member(state, "_auto_reshard_after_forward")
    never_reshards = all(_member(x, "post_forward_mesh_info") is None for x in groups)
    return Settings(policy_of(state), uncast, is_explicit and never_reshards)


def hooks_of(module: nn.Module) -> tuple[Slot, Slot]:
    """Returns the slots of FSDP's forward pre-hook and forward hook on a sharded module."""
    slots = []
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        table = _member(module, name)
        keys = [key for key, hook in table.items() if _is_fsdps(hook)]
        if len(keys) != 1:
            detail = f"{type(module).__name__}.{name} has {len(keys)} FSDP hooks, not one"
            raise unsupported("torch", "the hooks of fully_shard", detail)
        slots.append((table, keys[0]))
    return slots[0], slots[1]


def registered_methods(module: nn.Module) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    """Yields each method from `register_fsdp_forward_method`, and the one that it wraps."""
    for name, method in vars(module).items():
        code = isinstance(method, types.MethodType) and getattr(method.__func__, "__code__", None)
        if code and code.co_qualname.startswith("register_fsdp_forward_method."):
            yield (vars(module), name), _member(method, "__wrapped__")


def gathers_of(state: Any) -> Iterator[Slot]:
    """Yields the slots in which to put `refuse_to_gather`, to block FSDP's own all-gathers."""
    for group in _groups_of(state):
        _member(group, "unshard")
        yield vars(group), "unshard"


def refuse_to_gather(*_: Any, **__: Any) -> NoReturn:
    """Raises, because gradients would go to FSDP's gathered parameters and never be clipped."""
    detail = "it gathered parameters during optimizer.backward, or else the loss called unshard()"
    raise unsupported("torch", "the hooks of fully_shard", detail)


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    group = _member(state, "_fsdp_param_group")  # torch 2.11 has one at most.
    return [] if group is None else [group]


def _is_fsdps(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")
