"""Lets a loss write an example's values into a tensor that it made, such as `torch.zeros(n)`.

vmap refuses that, because all examples share such a tensor. So before the write we swap a mapped
copy into the same Python object, and every variable that refers to it sees the change.
"""

import weakref

import torch

from torch_bridge._compat import functorch
from torch_bridge._compat.tensors import base_of, count_tensors_in, swap_contents
from torch_bridge._per_sample.fallback import SHARED_WRITE, NeedsLoopError


class ScratchTensors:
    """Turns a microbatch's shared tensors into mapped ones, and later turns them back."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._originals: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []

    def make_mapped(self, x: torch.Tensor) -> None:
        """Gives each example its own `x` and, if `x` is a view, its own base."""
        base = x if (viewed := base_of(x)) is None else viewed
        tensors = [x] if x is base else [base, x]
        if not _owns_its_memory(base, len(tensors)) or base.dtype != x.dtype:
            raise NeedsLoopError(SHARED_WRITE)
        size = base.untyped_storage().nbytes() // base.itemsize
        memory = base.as_strided((size,), (1,), 0).repeat(self._count)
        for tensor in tensors:
            shape, strides = (self._count, *tensor.shape), (size, *tensor.stride())
            with torch.enable_grad():  # A view from within `no_grad` could not be written later.
                examples = memory.as_strided(shape, strides, tensor.storage_offset())
            other = functorch.wrap_innermost(examples)
            self._originals.append((weakref.ref(tensor), other))
            swap_contents(tensor, other)

    def restore(self) -> None:
        """Undoes `make_mapped` for the tensors that are still alive."""
        for reference, original in self._originals:
            if (x := reference()) is not None and functorch.is_mapped(x):
                swap_contents(x, original)

    def any_outlives_the_loss(self) -> bool:
        """Such a tensor belongs to the caller, as a running total does, and missed the writes."""
        return any(reference() is not None for reference, _ in self._originals)


def _owns_its_memory(x: torch.Tensor, expected_users: int) -> bool:
    """Whether no other view or NumPy array shares the storage, and so would miss the swap."""
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.requires_grad:
        return False
    storage = x.untyped_storage()
    # Memory that is shared with NumPy cannot be resized.
    return count_tensors_in(storage) <= expected_users and storage.resizable()
