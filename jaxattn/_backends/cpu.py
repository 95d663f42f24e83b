"""The `cpu` back end: SIMD kernels behind a custom call, or called directly."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable

import jax

from jaxattn._backends import direct, native
from jaxattn._core.call import Call
from jaxattn._core.operands import Arrays, Variant

TARGET = "jaxattn_cpu"
PLATFORM = "cpu"


@functools.cache
def register() -> ctypes.CDLL:
    library = native.load("cpu")
    library.jaxattn_cpu_instruction_set.argtypes = [ctypes.c_size_t]
    library.jaxattn_cpu_instruction_set.restype = ctypes.c_char_p
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.jaxattn_cpu), platform="cpu")
    return library


def instruction_sets() -> list[str]:
    """Returns the instruction sets that this processor runs, fastest first."""
    names = map(register().jaxattn_cpu_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def probe(gpu: object = None) -> str:
    available = instruction_sets()
    return f"{_requested_instruction_set() or available[0]} kernels"


def refusal(variant: Variant, gpu: object = None) -> None:
    """Returns None: the kernels support every variant within the limits of all back ends."""


def run_self_check(variant: Variant, gpu: object = None) -> None:
    """Does nothing: unlike the CUDA kernels, these are built and tested ahead of time."""


def run(call: Call, buffers: Arrays) -> Arrays:
    return call.emit(TARGET, buffers, instruction_set=_requested_instruction_set())


def launcher() -> Callable[..., None]:
    """Returns the C function that runs a pass without XLA.

    It takes the parts of a `DirectCall`, a thread count and a parallel_for.
    """
    types = (ctypes.c_char_p, *direct.CALL_TYPES, ctypes.c_int, ctypes.c_void_p)
    entry = direct.entry(register(), "jaxattn_cpu_launch", *types)
    return functools.partial(entry, _requested_instruction_set().encode())


def _requested_instruction_set() -> str:
    name = os.environ.get("JAXATTN_CPU_ISA", "")
    if name and name not in instruction_sets():
        raise ValueError(f"JAXATTN_CPU_ISA must be one of {instruction_sets()} here, got {name!r}")
    return name
