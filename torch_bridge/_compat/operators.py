"""What torch's operators declare about themselves, and the private functions that models call."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._compat.probes import expect, find, probe, sample

# We only compare calls against these. If torch removes one, no model can call it either.
grouped_mm = find("torch._grouped_mm")
weight_norm = find("torch._weight_norm")
has_compatible_shallow_copy_type = find("torch._has_compatible_shallow_copy_type")  # `Module.to`


@probe("a private function that models call")
def CALLED_BY_MODELS() -> None:
    """Our rules reimplement these functions, so torch's must still compute the same thing."""
    if hasattr(torch, "_weight_norm"):
        v, g = sample(2, 3) + 1, sample(2, 1) + 1
        expected = g * v / v.norm(dim=1, keepdim=True)
        expect(torch.allclose(weight_norm(v, g, 0), expected), "_weight_norm")
    if hasattr(torch, "_grouped_mm"):
        rows, matrices = sample(3, 4), sample(2, 4, 4)
        expected = torch.cat([rows[:1] @ matrices[0], rows[1:] @ matrices[1]])
        ends = torch.tensor([1, 3], dtype=torch.int32, device="cpu")
        expect(grouped_mm(rows, matrices, ends).equal(expected), "_grouped_mm")


@functools.lru_cache(1024)
def is_random(func: Any) -> bool:
    """Whether torch's operator of the same name draws random numbers."""
    operator = getattr(torch.ops.aten, getattr(func, "__name__", ""), None)
    overloads: Any = getattr(operator, "overloads", tuple)()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, x).tags for x in overloads)


@probe("how operators declare their writes")
def _schemas() -> None:
    add, add_ = torch.ops.aten.add, torch.ops.aten.add_
    written = [_written_arguments(x) for x in (add.Tensor, add_.Tensor, add.out)]
    expect(written == [[], [(0, "self")], [(3, "out")]], "their schemas cannot be read")


def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = func._schema.arguments if hasattr(func, "_schema") else []
    return [
        (position, x.name)
        for position, x in enumerate(arguments)
        # Batch norm's schemas do not declare that it updates its running statistics.
        if (x.alias_info and x.alias_info.is_write) or x.name in ("running_mean", "running_var")
    ]


# The position and the name of each argument that an operator may write into.
written_arguments: Callable[[Any], list[tuple[int, str]]] = _schemas.function(
    functools.cache(_written_arguments)
)
