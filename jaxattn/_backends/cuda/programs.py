"""Describes compiled kernels and their launches to the native code, for calls without XLA."""

import ctypes
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from jaxattn._backends.cuda.plan import Specialisation, schedule
from jaxattn._backends.cuda.specs import GpuSpec
from jaxattn._backends.cuda.split_k import Splits
from jaxattn._backends.direct import DirectCall
from jaxattn._core.operands import Shape, Sizes


class NativeKernels(ctypes.Structure):
    """Mirrors DirectKernels in cuda_ffi/launcher/launches.h."""

    _fields_ = (
        ("digest", ctypes.c_char_p),
        ("image", ctypes.c_char_p),
        ("image_bytes", ctypes.c_size_t),
        ("checksum", ctypes.c_int64),
        ("signature", ctypes.c_char_p),
        ("aligned", ctypes.c_bool),
    )


class NativeProgram(ctypes.Structure):
    """Mirrors DirectProgram in cuda_ffi/launcher/launches.h."""

    _fields_ = (
        ("kernels", ctypes.POINTER(NativeKernels)),
        ("entries", ctypes.c_char_p),
        ("numbers", ctypes.POINTER(ctypes.c_int64)),
    )


class DirectProgram(NamedTuple):
    native: NativeProgram
    scratch: dict[str, int]  # In float32 elements.


class Device(Hashable, Protocol):
    """A GPU, or the emulator of one."""

    @property
    def spec(self) -> GpuSpec: ...

    def compile(self, kernel: Specialisation) -> NativeKernels: ...

    def load(self, program: NativeProgram) -> None: ...

    def launch(self, *arguments: Any) -> None:
        """Enqueues a pass. It takes a DirectCall's parts, a NativeProgram and a stream."""

    def run_from_host(self, call: DirectCall, program: NativeProgram) -> None:
        """Runs a pass on tensors in host memory, and waits for it."""


def program_for(
    device: Device,
    kernel: Specialisation,
    spec: GpuSpec,
    sizes: Sizes,
    bias_grad: Shape | None,
    term_grads: tuple[str, ...] = (),
    splits: Splits | None = None,
) -> DirectProgram:
    """Compiles and schedules a pass. `spec` is the device's, but may have another number of SMs."""
    planned = schedule(kernel, sizes, bias_grad, spec, term_grads, splits)
    launches, scratch, tiling, head_tiling = planned
    numbers = [*(tiling or (0, 0, 0)), *(head_tiling or (0, 0, 0))]
    numbers += [n for launch in launches for n in launch[1:]]
    native = NativeProgram(
        _compiled(device, kernel),
        " ".join([launch.entry for launch in launches]).encode(),
        (ctypes.c_int64 * len(numbers))(*numbers),
    )
    return DirectProgram(native, scratch)


@functools.cache
def _compiled(device: Device, kernel: Specialisation) -> "ctypes._Pointer[NativeKernels]":
    kernels = device.compile(kernel)
    kernels.signature, kernels.aligned = kernel.signature.encode(), kernel.aligned
    return ctypes.pointer(kernels)
