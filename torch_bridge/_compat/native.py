"""torch's C interfaces for tensors, threads and streams, with which we launch the kernels."""

import contextlib
import ctypes
import functools
from collections.abc import Callable

import torch

from jaxattn._backends.direct import DLTensor
from torch_bridge._compat.probes import expect, probe, sample


class _ExchangeApi(ctypes.Structure):
    """The start of DLPackExchangeAPI in dlpack.h."""

    _fields_ = (
        ("major_version", ctypes.c_uint32),
        ("minor_version", ctypes.c_uint32),
        ("previous_version", ctypes.c_void_p),
        ("owning_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


@probe("its DLPack C interface, which you can avoid by setting JAXATTN_BRIDGE=jax")
def DLPACK() -> None:
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(DLTensor))
    x, view = sample(3, 4)[1:].T, DLTensor()
    expect(signature(dlpack_describer())(x, view) == 0, "it refuses a tensor")
    layout = view.data + view.byte_offset, view.shape[: view.ndim], view.strides[: view.ndim]
    expect(layout == (x.data_ptr(), [4, 2], [1, 4]), "it describes a view wrongly")


def dlpack_describer() -> int:
    """Returns the address of the C function that describes a torch tensor as a DLTensor."""
    DLPACK.require()
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    table = open_capsule(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    exchange = _ExchangeApi.from_address(table)
    expect(exchange.major_version == 1, f"it is version {exchange.major_version}, and we read 1")
    return exchange.dltensor_from_py_object_no_sync


@functools.cache
def parallel_for() -> int | None:
    """Returns the address of at::parallel_for. With None, the kernels start their own threads.

    It is part of torch's stable C interface, so only the library that holds it can change.
    """
    try:
        function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (AttributeError, OSError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


_stream_readers: dict[int, Callable[[int], int]] = {}


def current_stream(device: int) -> int:
    """Returns the handle of this thread's current stream on a GPU."""
    if (read := _stream_readers.get(device)) is None:
        if torch.cuda.is_current_stream_capturing():
            return _public_stream(device)
        read = _stream_readers[device] = _fastest_stream_reader(device)
    return read(device)


def _public_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream  # This takes microseconds.


def _fastest_stream_reader(device: int) -> Callable[[int], int]:
    """Tests torch's private reader. A `Probe`'s new thread would open a context on GPU 0."""
    stream = torch.cuda.Stream(device)
    with contextlib.suppress(Exception), torch.cuda.stream(stream):
        if (read := torch._C._cuda_getCurrentRawStream)(device) == stream.cuda_stream:
            return read
    return _public_stream
