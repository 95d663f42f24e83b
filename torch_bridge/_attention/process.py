"""Limits the GPU memory and contexts that JAX takes in a torch process, and detects forks."""

import contextlib
import os
from collections.abc import Iterator

import jax
import torch

from torch_bridge._compat import jax_runtime

# By default JAX preallocates three quarters of a GPU's memory, which torch needs.
if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM")) for name in os.environ):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

# A forked child has none of its parent's threads, so it would hang on an inherited thread pool.
is_forked_child = False
_has_used_jax = False  # Also tracked here, because JAX's own record of this is private.
_inherited_jax: bool | Exception = False


def _note_fork() -> None:
    global is_forked_child, _inherited_jax
    is_forked_child, _inherited_jax = True, _has_used_jax or jax_runtime.has_started()


os.register_at_fork(after_in_child=_note_fork)


def refuse_inherited_jax() -> None:
    """Raises if JAX was started before this process was forked. Call it before each use of JAX."""
    global _has_used_jax
    if isinstance(_inherited_jax, Exception):
        raise _inherited_jax
    if _inherited_jax:
        raise RuntimeError(
            "this call needs JAX, which cannot run in a forked child of a process that has used "
            "it; use the 'spawn' or 'forkserver' start method"
        )
    _has_used_jax = True


@contextlib.contextmanager
def on_gpu(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):  # torch exports DLPack tensors only from the current GPU.
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "this call runs on JAX's stream, so it cannot be captured in a CUDA graph; use a "
                "call that the fused kernels support, and unset JAXATTN_BRIDGE"
            )
        _restrict_jax_to_gpu(device.index)
        try:
            jax.local_devices(backend="gpu")
        except RuntimeError as error:
            raise RuntimeError(
                "this call needs JAX, which sees no GPU; install jaxattn's cuda12 or cuda13 extra"
            ) from error
        yield


def _restrict_jax_to_gpu(index: int) -> None:
    """In a distributed run, stops each rank's JAX from opening a context on every GPU.

    This works only before JAX has started.
    """
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and jax.config.values["jax_cuda_visible_devices"] == "all":
        jax.config.update("jax_cuda_visible_devices", str(index))
