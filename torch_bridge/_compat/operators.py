"""What torch's operators declare about themselves, and the private functions that models call."""

import functools
from typing import Any

import torch

grouped_mm = torch._grouped_mm
weight_norm = torch._weight_norm
has_compatible_shallow_copy_type = torch._has_compatible_shallow_copy_type  # `Module.to` asks this.


@functools.lru_cache(1024)
def is_random(func: Any) -> bool:
    """Whether torch's operator of the same name draws random numbers."""
    operator = getattr(torch.ops.aten, getattr(func, "__name__", ""), None)
    overloads = operator.overloads() if isinstance(operator, torch._ops.OpOverloadPacket) else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, x).tags for x in overloads)


@functools.cache
def written_arguments(func: Any) -> list[tuple[int, str]]:
    """Returns the position and the name of each argument that an operator may write into."""
    arguments = func._schema.arguments if hasattr(func, "_schema") else []
    return [
        (position, x.name)
        for position, x in enumerate(arguments)
        # Batch norm's schemas do not admit that it updates its statistics.
        if (x.alias_info and x.alias_info.is_write) or x.name in ("running_mean", "running_var")
    ]
