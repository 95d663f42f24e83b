"""The `cuda_emulator` back end: the CUDA kernels' own source, compiled for and run on the CPU."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn._backends import direct, native
from jaxattn._backends.cuda import cache, families, self_check, specs
from jaxattn._backends.cuda.plan import LaunchPlan, Specialisation, plan
from jaxattn._backends.cuda.programs import NativeKernels, NativeProgram
from jaxattn._core.call import Call
from jaxattn._core.operands import Arrays, Variant

TARGET = "jaxattn_cuda_emulator"
PLATFORM = "cpu"
refusal = families.refusal

# sm86 has the least shared memory of the GPUs that take every dtype. With so few multiprocessors,
# some small calls use split-K and others do not.
_DEFAULT_ARCH = 86
_MULTIPROCESSORS = 4

_FLAGS = ("-std=c++17", "-O1", "-ffp-contract=off", "-fPIC", "-shared", "-Wall", "-Wextra")
_LIBRARIES: dict[str, ctypes.CDLL] = {}  # Compiled kernels, by their digest.


class Counters(ctypes.Structure):
    """What the emulator has counted during its launches."""

    _fields_ = tuple(
        (name, ctypes.c_longlong)
        for name in ("bank_conflicts", "bytes_read", "bytes_written", "matrix_instructions")
    )


class EmulatedGpu(NamedTuple):
    """The emulator as a `Device`. It uses host memory, and has no streams."""

    spec: specs.GpuSpec

    def compile(self, kernel: Specialisation) -> NativeKernels:
        return NativeKernels(_load(kernel.source(self.spec), _compiler()).encode())

    def load(self, program: NativeProgram) -> None:
        _add_kernels(program.kernels.contents.digest.decode(), program.entries.decode().split())

    def launch(self, *arguments: Any) -> None:
        self.run_from_host(arguments[:4], arguments[4])

    def run_from_host(self, call: direct.DirectCall, program: NativeProgram) -> None:
        self.load(program)
        types = (*direct.CALL_TYPES, ctypes.POINTER(NativeProgram), ctypes.c_int)
        run = direct.entry(register(), "jaxattn_emulator_launch", *types)
        run(*call, program, self.spec.shared_per_block)


@functools.cache
def register() -> ctypes.CDLL:
    library = native.load("emulator")
    handler = jax.ffi.pycapsule(library.jaxattn_cuda_emulator)
    jax.ffi.register_ffi_target(TARGET, handler, platform="cpu")
    return library


def probe(gpu: object = None) -> str:
    register()
    families.check_gpu(spec())
    return (
        f"as sm{spec().arch}, compiled by {_compiler()[0]}, {families.requested_family()} kernels"
    )


def run_self_check(variant: Variant, gpu: object = None) -> None:
    self_check.require_passing(variant, EmulatedGpu(spec()))


def spec() -> specs.GpuSpec:
    if requested := specs.requested_spec():
        return specs.GpuSpec(requested.arch, _MULTIPROCESSORS)
    on_hopper = families.requested_family() == families.HOPPER
    return specs.GpuSpec(families.HOPPER_ARCH if on_hopper else _DEFAULT_ARCH, _MULTIPROCESSORS)


def run(call: Call, buffers: Arrays) -> Arrays:
    return run_plan(plan(call, spec()), buffers)


def run_plan(planned: LaunchPlan, buffers: Arrays, seed: int = 0) -> Arrays:
    """Emits the custom call. `seed` decides the order in which blocks, warps and lanes run."""
    digest = _load(planned.source, _compiler())
    _add_kernels(digest, [launch.entry for launch in planned.launches])
    limit = np.int64(spec().shared_per_block)
    return planned.emit(TARGET, buffers, digest=digest, shared_limit=limit, seed=np.int64(seed))


def take_counters() -> Counters:
    """Returns the counts of the launches since the last call, and resets them."""
    counters = Counters()
    register().jaxattn_emulator_take_counters(ctypes.byref(counters))
    return counters


def _add_kernels(digest: str, entries: list[str]) -> None:
    for entry in entries:
        kernel = _LIBRARIES[digest][entry]
        register().jaxattn_emulator_add_kernel(digest.encode(), entry.encode(), kernel)


def _compiler() -> tuple[str, ...]:
    name, *flags = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(name):
        raise native.UnavailableError(
            f"it needs a C++ compiler, and {name} was not found; install one, or set CXX"
        )
    return (os.path.abspath(name) if os.sep in name else name, *flags)


@functools.cache
def _load(source: str, compiler: tuple[str, ...]) -> str:
    """Compiles and loads the source, and returns the digest that names its library."""
    digest = cache.digest(source, compiler, _FLAGS, platform.machine(), platform.libc_ver())
    # A kernel finds the emulator's instructions among the process's global symbols.
    native.load("emulator", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{digest}.so"
        path.write_bytes(cache.load_or_build(path.name, lambda: _compile(source, compiler, path)))
        _LIBRARIES[digest] = ctypes.CDLL(str(path))
    return digest


def _compile(source: str, compiler: tuple[str, ...], output: Path) -> bytes:
    include = native.folder() / "include"
    command = [*compiler, *_FLAGS, f"-I{include}", f"-I{include / 'cuda_ffi/emulator'}"]
    if sys.platform == "darwin":
        command += ["-undefined", "dynamic_lookup"]
    command += ["-x", "c++", "-", "-o", str(output)]
    # The compiler looks for headers in its working directory first, so that must not be the user's.
    result = subprocess.run(command, input=source, capture_output=True, text=True, cwd=include)
    if result.returncode:
        raise RuntimeError(f"{compiler[0]} failed to compile an emulated kernel:\n{result.stderr}")
    return output.read_bytes()
