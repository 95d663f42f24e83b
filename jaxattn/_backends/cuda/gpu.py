"""The `cuda` back end: compiled kernels, launched by a custom call or directly."""

import ctypes
import functools
import hashlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn._backends import direct, native
from jaxattn._backends.cuda import families, nvrtc, self_check, specs
from jaxattn._backends.cuda.plan import LaunchPlan, Specialisation, plan
from jaxattn._backends.cuda.programs import NativeKernels, NativeProgram
from jaxattn._core.call import Call
from jaxattn._core.operands import Arrays, Variant

TARGET = "jaxattn_cuda"
PLATFORM = "cuda"
refusal = families.refusal

_PROGRAM = ctypes.POINTER(NativeProgram)
_ENTRY_TYPES: dict[str, tuple[Any, ...]] = {
    "load": (_PROGRAM, ctypes.c_int),
    "launch": (*direct.CALL_TYPES, _PROGRAM, ctypes.c_void_p),
    "run_from_host": (*direct.CALL_TYPES, _PROGRAM, ctypes.c_int),
}


class Gpu(NamedTuple):
    """An installed GPU, by its number in the CUDA driver."""

    spec: specs.GpuSpec
    ordinal: int

    def compile(self, kernel: Specialisation) -> NativeKernels:
        image = nvrtc.cached_image(kernel.source(self.spec), self.spec.arch)
        attributes = _image_attributes(image)
        return NativeKernels(
            attributes["digest"].encode(), image, len(image), int(attributes["checksum"])
        )

    def load(self, program: NativeProgram) -> None:
        _entry("load")(program, self.ordinal)

    def launch(self, *arguments: Any) -> None:
        _entry("launch")(*arguments)

    def run_from_host(self, call: direct.DirectCall, program: NativeProgram) -> None:
        _entry("run_from_host")(*call, program, self.ordinal)


@functools.cache
def register() -> ctypes.CDLL:
    library = native.load("cuda")
    stages = {
        "initialize": jax.ffi.pycapsule(library.jaxattn_cuda_initialize),
        "execute": jax.ffi.pycapsule(library.jaxattn_cuda_execute),
    }
    jax.ffi.register_ffi_target(TARGET, stages, platform="CUDA")
    return library


def probe(gpu: Gpu | None = None) -> str:
    register()
    spec = spec_of(gpu)
    families.check_gpu(spec)
    nvrtc.require_support(spec.arch)
    return f"sm{spec.arch}, NVRTC {nvrtc.version()}, {families.requested_family()} kernels"


def run_self_check(variant: Variant, gpu: Gpu | None = None) -> None:
    if gpu := gpu or _gpu_of_jax():
        self_check.require_passing(variant, gpu)


def run(call: Call, buffers: Arrays) -> Arrays:
    return run_plan(plan(call, spec_of()), buffers)


def run_plan(planned: LaunchPlan, buffers: Arrays) -> Arrays:
    image = nvrtc.cached_image(planned.source, spec_of().arch)
    return planned.emit(TARGET, buffers, **_image_attributes(image))


def spec_of(gpu: Gpu | None = None) -> specs.GpuSpec:
    """Describes this GPU, or else the one that JAX's programs are compiled for."""
    return specs.supported(gpu.spec) if gpu else specs.requested_spec() or specs.installed_spec()


def _gpu_of_jax() -> Gpu | None:
    """Returns None if the program is being lowered for a GPU that is not installed."""
    try:
        spec = specs.installed_spec()
    except native.UnavailableError:
        return None
    if spec.arch != spec_of().arch:
        return None
    return Gpu(spec, jax.local_devices(backend="cuda")[0].local_hardware_id)


@functools.cache
def _entry(name: str) -> Callable[..., None]:
    return direct.entry(register(), f"jaxattn_cuda_{name}", *_ENTRY_TYPES[name])


@functools.cache
def _image_attributes(image: bytes) -> dict[str, Any]:
    digest = hashlib.sha256(image).hexdigest()
    return {"image": image, "digest": digest, "checksum": np.int64(zlib.crc32(image))}
