"""Shares memory between torch and JAX.

JAX refuses a DLPack tensor with gaps or stride 0, and copies one that is permuted or unaligned. So
JAX gets a flat view of the storage that a tensor spans, and the kernels get the tensor's strides.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxattn._core.call import Layout
from jaxattn._core.operands import Arrays
from torch_bridge._attention.steps import Tensors

Shared = dict[tuple[str, int, Layout], jax.Array]  # By an operand's name, address and layout.

_ALIGNMENT = 64  # XLA copies a CPU buffer that is less aligned, and refuses a GPU one.


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def layout_of(tensor: torch.Tensor) -> Layout:
    """Returns the tensor's shape, strides and offset within the flat array that `share` makes."""
    offset = min(
        tensor.data_ptr() % _ALIGNMENT // tensor.element_size(), int(tensor.storage_offset())
    )
    return Layout(tuple(tensor.shape), numpy_dtype(tensor.dtype), tensor.stride(), offset)


def share(tensor: torch.Tensor, layout: Layout) -> jax.Array:
    """Returns a flat array over a non-empty tensor's memory. JAX's GPU stream waits for torch's."""
    span = 1 + sum((n - 1) * s for n, s in zip(layout.shape, layout.strides, strict=True))
    start = tensor.storage_offset() - layout.offset
    return to_jax(tensor.detach().as_strided((layout.offset + span,), (1,), start))


def save_shared(stats: torch.Tensor, shared: Shared) -> None:
    """Keeps the forward pass's JAX arrays for the backward pass, since importing them is slow.

    They are attached to the storage of `stats`, so they are freed when autograd frees that.
    """
    vars(stats.untyped_storage())["jaxattn_shared"] = shared


def take_shared(stats: torch.Tensor) -> Shared:
    return vars(stats.untyped_storage()).pop("jaxattn_shared", {})


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """Returns the tensor as a JAX array, which is a copy unless it is contiguous and aligned."""
    tensor = tensor.detach().contiguous()
    return jax.dlpack.from_dlpack(tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor)


def to_torch(arrays: Arrays, like: Tensors, device: torch.device) -> Tensors:
    """Waits for the arrays, and returns them as tensors with the shapes and strides of `like`."""
    jax.block_until_ready(arrays)  # This raises if the computation failed.
    # The strides are set in place, because autograd forbids writing to an output that is a view.
    tensors = {
        name: torch.from_dlpack(arrays[name]).as_strided_(x.shape, x.stride())
        for name, x in like.items()
    }
    if device.type == "cpu":
        return tensors
    # XLA reuses a freed array's memory without waiting for torch's streams, and record_stream
    # ignores memory that torch does not own. So copy the results before the arrays are freed.
    copies = {name: x.clone() for name, x in tensors.items()}
    torch.cuda.current_stream(device).synchronize()
    return copies
