"""Shares memory between torch and JAX.

JAX refuses a DLPack tensor with gaps or stride 0, and copies one that is permuted or unaligned. So
a tensor crosses as the flat stretch of storage that it lies in, and the kernels get its strides.
"""

import contextlib
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxattn._call import Layout

_ALIGNMENT = 64  # XLA copies a CPU buffer that starts elsewhere.

# Unless told otherwise, JAX takes three quarters of a card as it starts, and torch needs that.
if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM")) for name in os.environ):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """torch exports only from the current card."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def share(tensor: torch.Tensor) -> tuple[jax.Array, Layout]:
    """A flat array over a non-empty tensor's own memory, and where the tensor lies in it."""
    tensor = tensor.detach().resolve_neg()  # DLPack drops the flag of a lazily negated view.
    first = int(tensor.storage_offset())
    lead = min(tensor.data_ptr() % _ALIGNMENT // tensor.element_size(), first)
    span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.as_strided((lead + span,), (1,), first - lead)
    layout = Layout(tuple(tensor.shape), numpy_dtype(tensor.dtype), tensor.stride(), lead)
    return jax.dlpack.from_dlpack(flat), layout


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """An array of the tensor's shape. It is a copy unless the tensor is contiguous."""
    return jax.dlpack.from_dlpack(tensor.detach().resolve_neg().contiguous())


def to_torch(array: jax.Array, layout: Layout | None = None) -> torch.Tensor:
    """On the CPU this waits for the array; on a card it makes torch's current stream wait."""
    if next(iter(array.devices())).platform == "cpu":
        array.block_until_ready()  # Raises if the computation failed.
    tensor = torch.from_dlpack(array)
    # In place, because autograd forbids changing an output that is a view.
    return tensor if layout is None else tensor.as_strided_(layout.shape, layout.strides)
