"""The private functions behind `pack_padded_sequence` and `pad_packed_sequence`."""

import inspect
from typing import Any

import torch
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from torch_bridge._compat.probes import expect, find, probe, sample

# We only compare calls against these. If torch removes one, no model can call it either.
pack = find("torch._pack_padded_sequence")
pad = find("torch._pad_packed_sequence")


@probe("how it packs sequences")
def PACKING() -> None:
    """Our rules reimplement both functions, so torch's must still compute the same thing.

    `pad_packed_sequence` must also pass the maximum length on to `pad` without using it.
    """

    class Longest(int):
        pass

    class Recording(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            calls.append((func, args))
            if func is torch.Tensor.size and is_called_by_pad_packed():
                return Longest(func(*args))
            return func(*args, **kwargs or {})

    calls: list[Any] = []
    data, sizes = pack(sample(2, 3), torch.tensor([2, 1], device="cpu"), True)
    expect((data.tolist(), sizes.tolist()) == ([0, 3, 1], [2, 1]), "the rows have another order")
    packed = rnn.PackedSequence(data, sizes)
    with Recording():
        padded, lengths = rnn.pad_packed_sequence(packed, True, 7.0)
    expect(
        (padded.tolist(), lengths.tolist()) == ([[0, 1], [3, 7]], [2, 1]),
        "the padded result is different",
    )
    expect(
        [func for func, _ in calls] == [torch.Tensor.size, pad],
        "pad_packed_sequence makes other calls",
    )
    expect(
        list(map(type, calls[1][1][2:])) == [bool, float, Longest],
        "pad_packed_sequence passes other arguments",
    )


def is_called_by_pad_packed() -> bool:
    """Whether the call that a `__torch_function__` is handling comes from `pad_packed_sequence`."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is not None and frame.f_code is rnn.pad_packed_sequence.__code__
