"""Runs a forward or backward pass on plain tensors, whose axes are in jaxattn's order."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import torch

from jaxattn import _backends, _xla
from jaxattn._call import Layout, run_pass
from jaxattn._operands import AXES, Arrays, Pass, Sizes, result_types
from torch_bridge import _dlpack

Tensors = dict[str, torch.Tensor]
Layouts = tuple[tuple[str, Layout], ...]

# A result has its heads and rows in the same order as this input, as with torch's own attention.
_LAID_OUT_LIKE = {"out": "query", "query_grad": "query", "key_grad": "key", "value_grad": "value"}

# Every shape has its own program, and each holds about a megabyte.
_KEPT_PROGRAMS = 128

_first_process = functools.cache(os.getpid)


def run(step: Pass, tensors: Tensors) -> Tensors:
    if _first_process() != os.getpid():
        raise RuntimeError(
            "jaxattn cannot run in a forked child of a process that has used it, because JAX "
            "would hang; use the 'spawn' or 'forkserver' start method"
        )
    device = tensors["query"].device
    types = {name: _type_of(x) for name, x in tensors.items()}
    choice = _backends.choose(step.options.implementation, types, device.type)
    _backends.warn_once_of_fallback(choice)
    # Outside enable_x64, JAX silently narrows float64.
    with _dlpack.on_device(device), jax.enable_x64(tensors["query"].dtype == torch.float64):
        if choice.implementation == "xla" or Sizes.of(types).empty:
            arrays = {name: _dlpack.to_jax(x) for name, x in tensors.items()}
            results = _xla_program(step, tuple(types.items()))(arrays)
            return {name: _dlpack.to_torch(x) for name, x in results.items()}
        buffers, layouts = share_operands(step, tensors)
        results = fused_program(choice.implementation, step, tuple(layouts.items()))(buffers)
        return {name: _dlpack.to_torch(x, layouts.get(name)) for name, x in results.items()}


def share_operands(step: Pass, tensors: Tensors) -> tuple[Arrays, dict[str, Layout]]:
    """The inputs' buffers, and the layouts of the inputs and of the results that follow them."""
    buffers, layouts = {}, {}
    for name, x in tensors.items():
        if AXES[name].endswith(("d", "e")) and x.shape[-1] > 1 and x.stride(-1) != 1:
            x = x.contiguous()  # The kernels load a row as vectors.
        buffers[name], layouts[name] = _dlpack.share(x)
    for name, result in result_types(step, layouts).items():
        if name in _LAID_OUT_LIKE:
            row_stride, head_stride = layouts[_LAID_OUT_LIKE[name]].strides[-3:-1]
            layouts[name] = _result_layout(result, heads_first=head_stride > row_stride)
    return buffers, layouts


@functools.lru_cache(_KEPT_PROGRAMS)
def fused_program(implementation: str, step: Pass, layouts: Layouts) -> Any:
    kernel = _backends.FUSED[implementation].run
    return jax.jit(lambda buffers: run_pass(kernel, step, buffers, dict(layouts)))


@functools.lru_cache(_KEPT_PROGRAMS)
def _xla_program(step: Pass, types: Any) -> Callable[[Arrays], Arrays]:
    # A function of its own for each entry, so that its executable goes when the entry does.
    return jax.jit(lambda arrays: _xla.run(step, arrays))


def _type_of(x: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(x.shape), _dlpack.numpy_dtype(x.dtype))


def _result_layout(result: jax.ShapeDtypeStruct, heads_first: bool) -> Layout:
    layout = Layout.row_major(result)
    if not heads_first:
        return layout
    rows, _, dim = result.shape[-3:]
    return layout._replace(strides=(*layout.strides[:-3], dim, rows * dim, 1))
