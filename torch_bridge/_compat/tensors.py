"""A tensor's private state: its storage, its version and the tensor that it views."""

import operator
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
swap_contents: Callable[[torch.Tensor, torch.Tensor], None] = _C._swap_tensor_impl
add_to_each: Callable[[list[torch.Tensor], list[torch.Tensor]], None] = torch._foreach_add_


def version_of(x: torch.Tensor) -> int:
    """Returns a count that rises with each write into `x`, or into a view of the same base."""
    examples = torch.func.debug_unwrap(x)  # The version of vmap's wrapper never moves.
    return 0 if examples.is_inference() else examples._version


def stamp_of(p: torch.Tensor) -> tuple[int, int]:
    """Returns a value that changes when `p` is written to or swapped."""
    return p._cdata, 0 if p.is_inference() else p._version


def storage_of(x: torch.Tensor) -> int | None:
    if not _C._has_storage(x):  # It is sparse, or vmap's wrapper.
        x = torch.func.debug_unwrap(x)
        if not _C._has_storage(x):
            return None
    return _C._storage_id(x)


def users_of(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors lie in this storage."""
    return _C._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one.


def without_data(kind: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns an instance of a tensor subclass that has a shape, but no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
