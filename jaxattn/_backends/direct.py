"""Calls a native library without XLA, in the format that common_ffi/direct_call.cc reads."""

import array
import ctypes
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from jaxattn._core.operands import Options
from jaxattn._score_functions.encoding import encode

_ERRORS = {1: ValueError, 2: MemoryError, 3: RuntimeError}  # By Status in common_ffi/call.h.


class _Options(ctypes.Structure):
    _fields_ = (
        ("window_left", ctypes.c_int64),
        ("window_right", ctypes.c_int64),
        ("scale", ctypes.c_float),
        ("softcap", ctypes.c_float),
        ("dropout_rate", ctypes.c_double),
        ("program_size", ctypes.c_int64),
    )


class DLTensor(ctypes.Structure):
    """Mirrors DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @classmethod
    def of(cls, x: NDArray[Any]) -> "DLTensor":
        """Describes a NumPy array. NumPy's own DLPack export refuses bfloat16."""
        code = {"int32": 0, "float32": 2, "float16": 2, "bfloat16": 4, "bool": 6}[x.dtype.name]
        per_axis, on_cpu = ctypes.c_int64 * x.ndim, (1, 0)
        shape, strides = per_axis(*x.shape), per_axis(*(s // x.itemsize for s in x.strides))
        return cls(x.ctypes.data, *on_cpu, x.ndim, code, 8 * x.itemsize, 1, shape, strides, 0)


# The leading arguments of every entry that runs a pass: the packed options, the operands' names,
# how many of them are read (the others are written), and their DLTensors.
DirectCall = tuple[bytes, bytes, int, "ctypes.Array[DLTensor]"]
CALL_TYPES = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)


def entry(library: ctypes.CDLL, name: str, *types: Any) -> Callable[..., None]:
    """Wraps a C function of the library, so that a failure raises. Calls release the GIL."""
    function, last_error = library[name], library["jaxattn_last_error"]
    function.argtypes, last_error.restype = types, ctypes.c_char_p

    def checked(*arguments: Any) -> None:
        if status := function(*arguments):
            raise _ERRORS[status](last_error().decode())

    return checked


def pack_options(options: Options, term_grads: tuple[str, ...] | None = None) -> bytes:
    """Returns the options, followed by the programs of any score and mask functions.

    For a backward pass with a score function, `term_grads` must be that of the `Pass`.
    """
    words = encode(options.functions, term_grads) if options.functions else ()
    numbers = options.scale, options.softcap, options.dropout_rate, len(words)
    return bytes(_Options(*options.window, *numbers)) + array.array("q", words).tobytes()
