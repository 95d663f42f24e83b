"""The direct route: launches the kernels on torch's stream or threads, without JAX."""

import abc
import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from jaxattn._backends import cpu, native
from jaxattn._backends.cuda.plan import Specialisation
from jaxattn._backends.cuda.programs import Device, program_for
from jaxattn._backends.direct import DLTensor, pack_options
from jaxattn._core.operands import Sizes
from torch_bridge._attention import process
from torch_bridge._attention.steps import Step, Tensors
from torch_bridge._compat.native import current_stream, dlpack_describer, parallel_for

_CACHED_SHAPES = 64  # A model's layers usually share one shape.


class Launcher(abc.ABC):
    """Runs one kind of pass on tensors of any length and batch size."""

    needs_alignment = False  # Whether every row must start at a multiple of 16 bytes.

    def __init__(self, implementation: str, step: Step) -> None:
        self.implementation, self._term_grads = implementation, step.term_grads
        self._options = pack_options(step.options, step.term_grads if step.order else None)

    def run(self, inputs: Tensors, results: Tensors) -> None:
        """Fills `results`. On a GPU it only enqueues the work, on torch's current stream."""
        if "lse" in results:
            self._launch(inputs, {"out": results["out"], "stats": results["stats"]})
            maximum, total = results["stats"].unbind(-1)
            torch.add(maximum, total.log(), out=results["lse"])
            return None
        if "sinks_grad" not in results and "bias_grad" not in results:
            return self._launch(inputs, results)
        written = dict(results)
        if "sinks_grad" in results:
            shape = results["query_grad"].shape[:-1]
            written["sink_grad"] = written.pop("sinks_grad").new_empty(shape)
        bias_grad = results.get("bias_grad")
        if bias_grad is not None and bias_grad.shape[-1] != inputs["key"].shape[-2]:
            del written["bias_grad"]

        self._launch(inputs, written)

        per_query = written.get("sink_grad")
        if per_query is not None:
            torch.sum(per_query, dim=-1, out=results["sinks_grad"])
        if bias_grad is not None and "bias_grad" not in written:
            # The bias is the same for all keys. Raising all of a row's logits is the same as
            # lowering its sink, or else changes nothing.
            bias_grad.zero_()
            if per_query is not None:
                bias_grad -= per_query[..., None].sum_to_size(bias_grad.shape)
        return None

    @abc.abstractmethod
    def _launch(self, inputs: Tensors, written: Tensors) -> None: ...

    def _call(
        self, entry: Callable[..., None], tensors: Tensors, input_count: int, *more: Any
    ) -> None:
        try:
            entry(self._options, " ".join(tensors).encode(), input_count, _describe(tensors), *more)
        except MemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from error


class CpuLauncher(Launcher):
    def __init__(self, step: Step) -> None:
        super().__init__("cpu", step)
        self._entry = cpu.launcher()

    def _launch(self, inputs: Tensors, written: Tensors) -> None:
        # torch's OpenMP pool hangs in a child of a process that has used it.
        pool = None if process.is_forked_child else parallel_for()
        self._call(self._entry, inputs | written, len(inputs), torch.get_num_threads(), pool)


class CudaLauncher(Launcher):
    def __init__(self, name: str, step: Step, kernel: Specialisation, device: Device) -> None:
        super().__init__(name, step)
        self.needs_alignment, self._device = kernel.aligned, device
        self._program_for = functools.lru_cache(_CACHED_SHAPES)(
            functools.partial(program_for, device, kernel, device.spec)
        )

    def _launch(self, inputs: Tensors, written: Tensors) -> None:
        query = inputs["query"]
        *batch, heads, queries, _ = next(iter(written.values())).shape
        *_, key_heads, keys, value_dim = inputs["value"].shape
        sizes = Sizes(tuple(batch), queries, keys, heads, key_heads, query.shape[-1], value_dim)
        bias_grad = written["bias_grad"].shape if "bias_grad" in written else None
        program, tensors = self._program_for(sizes, bias_grad, self._term_grads), inputs | written
        for name, size in program.scratch.items():
            tensors[name] = query.new_empty(size, dtype=torch.float32)
        stream = _current_stream(query)
        self._call(self._device.launch, tensors, len(inputs), program.native, stream)


def _describe(tensors: Tensors) -> "ctypes.Array[DLTensor]":
    """Returns DLTensors that borrow the tensors' memory, shapes and strides."""
    count = len(tensors)
    described = (DLTensor * count)()
    _describer()(struct.pack(f"{count}P", *map(id, tensors.values())), count, described)
    return described


@functools.cache
def _describer() -> Callable[..., None]:
    """Returns a function that runs torch's DLPack C exchange function on many tensors."""
    pointer = ctypes.c_void_p
    describe = ctypes.PYFUNCTYPE(None, pointer, ctypes.c_char_p, ctypes.c_int, pointer)(
        ("jaxattn_describe", native.load("cpu"))
    )
    return functools.partial(describe, dlpack_describer())


def _current_stream(query: torch.Tensor) -> int:
    return current_stream(query.get_device()) if query.is_cuda else 0
