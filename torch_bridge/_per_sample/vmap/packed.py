"""Rules for `PackedSequence`, whose number of rows differs between examples.

The loss sees `Ragged` tensors, so any call on them is correct. Their data stays padded, which lets
the usual calls between `pack_padded_sequence` and `pad_packed_sequence` run on all examples at
once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, packing
from torch_bridge._factors.arithmetic import sent_to
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers.recurrent import sequences
from torch_bridge._per_sample.layers.recurrent.passes import Lengths
from torch_bridge._per_sample.layers.recurrent.weights import LAYERS, is_dense
from torch_bridge._per_sample.layers.standard import RULES, Layers
from torch_bridge._per_sample.vmap.ragged import Ragged, Runner

_T: Any = torch.Tensor
_METADATA_CALLS = {
    _T.dim,
    _T.is_floating_point,
    *(getattr(_T, x).__get__ for x in ("dtype", "device")),
}
_METADATA_CALLS |= {getattr(_T, x).__get__ for x in ("ndim", "is_cuda", "is_cpu")}
_ELEMENTWISE = {F.dropout, F.relu, F.gelu, F.silu, torch.relu, torch.tanh, torch.sigmoid}
_ELEMENTWISE |= {_T.relu, _T.tanh, _T.sigmoid}


class Padded(Ragged):
    """Example i's tensor is the first `sizes[i]` entries of `whole[i]` along `axis`."""

    whole: torch.Tensor
    axis: int
    sizes: list[int]
    lengths: np.ndarray | None = None  # `[examples, sequences]`, set only on `batch_sizes`.

    @classmethod
    def of(cls, runner: Runner, whole: torch.Tensor, axis: int, sizes: list[int]) -> "Padded":
        self = cls.shaped_like(runner, whole[0])
        self.whole, self.axis, self.sizes = whole, axis, sizes
        runner.vote.layers.follow(self)
        return self

    @property
    def pieces(self) -> Sequence[torch.Tensor]:  # type: ignore[override]
        return [x.narrow(self.axis, 0, n) for x, n in zip(self.whole, self.sizes, strict=True)]

    @classmethod
    @runs_users_code
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(self := args[0], Padded) and not kwargs:
            rank = self.whole.ndim - 1
            if func in _METADATA_CALLS:
                return rank if func in (_T.dim, _T.ndim.__get__) else func(self.whole)
            if func is _T.size and len(args) == 2 and args[1] in range(-rank, rank):
                if args[1] % rank != self.axis:
                    return self.whole.shape[1 + args[1] % rank]
                if self.lengths is not None and packing.is_called_by_pad_packed():
                    return _Longest(self)
        return super().__torch_function__(func, types, args, kwargs)


class _Longest(int):
    """An int that stands for each example's longest length, inside `pad_packed_sequence` only."""

    batch_sizes: Padded

    def __new__(cls, batch_sizes: Padded) -> "_Longest":
        self = super().__new__(cls, max(batch_sizes.sizes))
        self.batch_sizes = batch_sizes
        return self

    def __gt__(self, total_length: int) -> bool:
        """Splits the microbatch if `total_length` is too short for only some of the examples."""
        if min(self.batch_sizes.sizes) <= total_length < int(self):
            self.batch_sizes.split_microbatch()
        return int(self) > total_length


class _Layout(NamedTuple):
    """Moves rows between `[examples, steps, sequences, ...]` and the order that packing gives."""

    runner: Runner
    lengths: np.ndarray  # `[examples, sequences]`
    steps: int

    @property
    def is_row(self) -> np.ndarray:
        """`[examples, steps, sequences]`"""
        return np.arange(self.steps)[:, None] < self.lengths[:, None]

    def packed(self, x: torch.Tensor) -> torch.Tensor:
        return _ragged(self.runner, self._moved(x.flatten(1, 2), False), 0, self.lengths.sum(1))

    def padded(self, data: Any, value: float = 0) -> torch.Tensor | None:
        """Returns None unless `data` has each example's number of rows."""
        count, rows, sizes = len(self.lengths), self.is_row[0].size, self.lengths.sum(1).tolist()
        if isinstance(data, Padded) and (data.axis, data.sizes) == (0, sizes):
            whole = data.whole
        elif is_dense(data) and data.ndim and {len(data)} == set(sizes):
            layers = self.runner.vote.layers
            whole = layers.of_all_examples(layers.per_example(data))
        elif type(data) is Ragged and [x.shape for x in data.pieces] == [
            (size, *data.pieces[0].shape[1:]) for size in sizes
        ]:
            whole = torch.nn.utils.rnn.pad_sequence(list(data.pieces), batch_first=True)
        else:
            return None
        if whole.shape[1] != rows:
            whole = F.pad(whole, (0, 0) * (whole.ndim - 2) + (0, rows - whole.shape[1]))
        x = self._moved(whole, True).reshape(count, self.steps, -1, *whole.shape[2:])
        return self.filled(x, value)

    def filled(self, x: torch.Tensor, value: float) -> torch.Tensor:
        is_padding = sent_to(~self.is_row, x.device, torch.bool)
        return x.masked_fill(is_padding[(..., *[None] * (x.ndim - 3))], value)

    def _moved(self, x: torch.Tensor, is_inverse: bool) -> torch.Tensor:
        if self.lengths.shape[1] == 1:  # With one sequence, both orders are the same.
            return x
        order = np.argsort(~self.is_row.reshape(len(x), -1), 1, kind="stable")
        rows = (order.argsort(1) if is_inverse else order) + np.arange(len(x))[:, None] * x.shape[1]
        index = sent_to(rows.ravel(), x.device, torch.long)
        return x.flatten(0, 1).index_select(0, index).view(x.shape)


def _ragged(runner: Runner, whole: torch.Tensor, axis: int, sizes: Any) -> torch.Tensor:
    """Returns an ordinary mapped tensor if the sizes agree."""
    if len(set(sizes := list(map(int, sizes)))) > 1:
        return Padded.of(runner, whole, axis, sizes)
    return runner.vote.layers.mapped(whole.narrow(1 + axis, 0, sizes[0]).contiguous())


@runs_users_code
def pack(runner: Runner, func: Any, input: Any, lengths: Any, batch_first: bool) -> Any:
    """The rule for `pack_padded_sequence`. Lengths that torch refuses take the slow path."""
    if not packing.PACKING.holds or input.ndim < 2 or not input.numel():
        return NotImplemented
    layers = runner.vote.layers
    x = layers.of_all_examples(input.transpose(0, 1) if batch_first else input)
    if (lengths.dtype, lengths.shape, lengths.is_cpu) != (torch.long, x.shape[2:3], True):
        return NotImplemented
    runner.vote.require_not_random([lengths])
    each = np.array(layers.of_all_examples(lengths).tolist())
    if each.min() < 1 or each.max() > x.shape[1] or (np.diff(each) > 0).any():
        return NotImplemented
    layout = _Layout(runner, each, x.shape[1])
    by_step = torch.tensor(layout.is_row.sum(2), device="cpu")
    batch_sizes = Padded.of(runner, by_step, 0, each[:, 0].tolist())
    batch_sizes.lengths = each
    return layout.packed(layout.filled(x, 0)), batch_sizes


@runs_users_code
def run(layers: Layers, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a call that has a `Padded` operand on all examples, or returns NotImplemented."""
    if len(args) > 1 and isinstance(sizes := args[1], Padded) and sizes.lengths is not None:
        if kwargs or (func not in LAYERS and func is not packing.pad):
            return NotImplemented
        layout = _Layout(sizes.runner(), sizes.lengths, sizes.whole.shape[1])
        if func is packing.pad:
            return _pad(layout, args[0], *args[2:])
        return _run_recurrent_layer(layers, layout, func, args[0], args[2:])
    if not args or not isinstance(x := args[0], Padded) or functorch.transform_depth() != 1:
        return NotImplemented
    if x.lengths is not None:  # `batch_sizes[0]` is always the number of sequences.
        is_first = func is _T.__getitem__ and type(args[1]) is int and not args[1]
        return torch.tensor(x.lengths.shape[1], device="cpu") if is_first else NotImplemented
    if not (call := _rule_for_padded(layers, func, x, args[1:], kwargs)):
        return NotImplemented
    if (out := call(layers.mapped(x.whole), *args[1:], **kwargs)) is NotImplemented:
        return out
    return Padded.of(x.runner(), layers.of_all_examples(out), x.axis, x.sizes)


def _rule_for_padded(
    layers: Layers, func: Any, x: Padded, args: Any, kwargs: Any
) -> Callable[..., Any] | None:
    """Returns a function for the padded tensor, if the call is independent along `x.axis`."""
    rank = x.whole.ndim - 1
    if any(isinstance(other, Ragged) for other in (*args, *kwargs.values())):
        return None
    if func is F.embedding or (func is F.linear and x.axis < rank - 1):
        return lambda *given, **options: RULES[func](layers, func, *given, **options)
    if func in _ELEMENTWISE and not kwargs.get("inplace") and "out" not in kwargs:
        return func
    if func is _T.index_select and len(args) == 2 and args[0] in range(rank) and args[0] != x.axis:
        return func if args[1].ndim == 1 and args[1].numel() else None
    return None


@runs_users_code
def _run_recurrent_layer(
    layers: Layers, layout: _Layout, func: Any, data: Any, arguments: Any
) -> Any:
    if len(arguments) != 7 or (x := layout.padded(data)) is None or x.ndim != 4:
        return NotImplemented
    each = sent_to(layout.lengths.ravel(), x.device, torch.long)
    lengths = Lengths(each, int(layout.lengths.max()))
    if (results := sequences.over_sequences(layers, func, x, lengths, *arguments)) is None:
        return NotImplemented
    return layout.packed(results[0]), *map(layers.mapped, results[1:])


@runs_users_code
def _pad(layout: _Layout, data: Any, batch_first: bool, value: float, total_length: int) -> Any:
    sizes, vote = layout.lengths[:, 0].tolist(), layout.runner.vote
    if type(total_length) is not _Longest:
        if total_length < max(sizes):
            return NotImplemented
        layout, sizes = layout._replace(steps=total_length), [total_length] * len(sizes)
    if (x := layout.padded(data, value)) is None:
        return NotImplemented
    if value and type(total_length) is _Longest:  # A later layer's factors need zeros as padding.
        x = layout._replace(lengths=layout.lengths[:, :1]).filled(x, 0)
    lengths = vote.layers.mapped(torch.tensor(layout.lengths, device="cpu"))
    vote.randomness.follow(lengths)  # Packing made sure that they are not random.
    return _ragged(
        layout.runner, x.transpose(1, 2) if batch_first else x, int(batch_first), sizes
    ), lengths
