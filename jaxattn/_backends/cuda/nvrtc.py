"""Compiles a kernel for a GPU with NVRTC, which needs neither a GPU nor the CUDA toolkit."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn._backends.cuda import cache
from jaxattn._backends.native import UnavailableError

# Without FMA contraction, both passes and the emulator round a logit in the same way.
_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
_EMPTY_KERNEL = 'extern "C" __global__ void probe() {}'


class Compiled(NamedTuple):
    image: bytes
    log: str  # With ptxas' report of registers and spills.


@functools.cache
def _bindings() -> Any:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()  # Loads the library.
        # NVRTC opens its builtins by name alone, and some wheels keep them off the search path.
        # cuda.bindings loads them only if nothing else, such as JAX, has loaded NVRTC before it.
        library = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
        for builtins in library.parent.glob(f"libnvrtc-builtins.so.{major}.{minor}"):
            ctypes.CDLL(str(builtins))
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise UnavailableError(
            f"NVRTC did not load ({reason}); install the cuda12 or cuda13 extra"
        ) from error
    return nvrtc


def version() -> str:
    return "{}.{}".format(*_version())


def require_support(arch: int) -> None:
    """Raises UnavailableError unless NVRTC really compiles a kernel for this architecture."""
    if obstacle := _obstacle(arch):
        raise UnavailableError(obstacle)


@functools.cache
def _obstacle(arch: int) -> str | None:
    (archs,) = _checked(_bindings().nvrtcGetSupportedArchs())
    if arch not in archs:
        return f"NVRTC {version()} cannot compile for sm{arch}; upgrade it"
    try:
        compile_source(_EMPTY_KERNEL, arch)
    except RuntimeError as error:
        reason = " ".join(str(error).splitlines()[:2])
        return f"{reason} Reinstall the cuda12 or cuda13 extra"
    return None


@functools.cache
def cached_image(source: str, arch: int) -> bytes:
    name = f"{cache.digest(source, arch, _FLAGS, version())}.cubin"
    return cache.load_or_build(name, lambda: compile_source(source, arch).image)


def compile_source(source: str, arch: int, *more_flags: str) -> Compiled:
    nvrtc = _bindings()
    headers = cache.headers() | {"ptx.cuh": b'#include "cuda_ffi/ptx/ptx.cuh"\n'}
    names = [name.encode() for name in headers]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(
            source.encode(), b"attention.cu", len(names), list(headers.values()), names
        )
    )

    def read(get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        content = bytearray(*_checked(get_size(program)))
        _checked(get(program, content))
        return bytes(content)

    try:
        # Only sm_90a has wgmma. Every GPU of compute capability 9.0 runs it.
        target = "90a" if arch == 90 else arch
        flags = [
            *_FLAGS,
            *more_flags,
            f"--gpu-architecture=sm_{target}",
            "--ptxas-options=--verbose",
        ]
        if _version() >= (12, 9):  # A hit in NVRTC's own cache would leave out ptxas' report.
            flags.append("--no-cache")
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC failed to compile a kernel for sm{arch}:\n{log}")
        return Compiled(read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _version() -> tuple[int, ...]:
    return _checked(_bindings().nvrtcVersion())


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0]!r}")
    return result[1:]
