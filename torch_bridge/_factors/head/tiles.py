"""Cuts a head's logits into tiles: some examples' tokens by a range of the vocabulary."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._factors.hardware import hardware_of


class Chunk(NamedTuple):
    """The tokens whose logits are computed together: of several short examples, or one long one."""

    examples: slice
    tokens: torch.Tensor | slice

    def of(self, x: torch.Tensor) -> torch.Tensor:
        """Returns this chunk's part of a tensor `[examples, tokens, ...]`."""
        return x[self.examples, self.tokens]


def chunks_of(is_needed: torch.Tensor, may_skip: bool = True) -> list[Chunk]:
    """Returns chunks that cover the true entries of `is_needed`, which is `[examples, tokens]`.

    Tokens are skipped only where a chunk holds a single example. Otherwise one example's labels
    would change the shape of another's products, and so their rounding. Without `may_skip`, all
    tokens are covered, which saves a GPU sync.
    """
    count, length = is_needed.shape
    size = max(hardware_of(is_needed).head_rows // length, 1)
    may_skip = may_skip and size == 1
    if not may_skip or (is_needed.is_cuda and torch.cuda.is_current_stream_capturing()):
        return [Chunk(slice(i, min(i + size, count)), slice(None)) for i in range(0, count, size)]
    order = is_needed.argsort(dim=1, descending=True, stable=True)
    lengths = is_needed.sum(1).tolist()  # The host waits for a GPU here.
    return [Chunk(slice(i, i + 1), order[i, :n]) for i, n in enumerate(lengths) if n]


class Tile(NamedTuple):
    """The logits of a chunk's tokens, for a range of the vocabulary.

    The next tile reuses the memory, so the caller may overwrite them.
    """

    columns: slice
    logits: torch.Tensor  # `[rows, columns]`, in float32 or better.
    slopes: torch.Tensor | None  # The derivative of the softcap's tanh, if there is one.
    flat: torch.Tensor  # The elements of `logits`, and one spare element after them.
    label_indices: torch.Tensor  # Into `flat`. A label in another tile gets the spare element.
    has_label: torch.Tensor  # Whether each row's label is in this tile.


class Head(NamedTuple):
    """A language model's output layer, with the scaling and the softcap that follow it.

    The logits are `z = scale * (x @ weight.T + bias)`, or with a softcap, `cap * tanh(z)`.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None
    scale: float
    cap: float | None

    @property
    def slope(self) -> float:
        """A logit's derivative with respect to the linear output, without `Tile.slopes`."""
        return self.scale * (1.0 if self.cap is None else self.cap)

    def cast_to(self, dtype: torch.dtype) -> "Head":
        """Returns the head for inputs of this dtype, which autocast may have chosen."""
        return self._replace(weight=self.weight.to(dtype))

    def tiles(self, x: torch.Tensor, labels: torch.Tensor) -> Iterator[Tile]:
        """Yields the logits of `x`, `[rows, width]`. The same arguments give the same bits."""
        rows, vocabulary, hardware = len(x), len(self.weight), hardware_of(x)
        max_width = max(hardware.head_tile // rows, hardware.head_rows)
        # The tiles are about equally wide, in multiples of 8 for tensor cores.
        width = math.ceil(vocabulary / math.ceil(vocabulary / max_width) / 8) * 8
        starts = torch.arange(0, vocabulary, width, device=x.device)[:, None]
        widths, columns = (vocabulary - starts).clamp(max=width), labels - starts
        has_label = (columns >= 0) & (columns < width)
        label_indices = torch.arange(rows, device=x.device) * widths + columns
        label_indices = label_indices.where(has_label, rows * widths)
        memory = x.new_empty(rows * width + 1, dtype=acc_dtype(x.dtype))
        one = memory.new_ones(())
        for i, start in enumerate(range(0, vocabulary, width)):
            vocabulary_range = slice(start, min(start + width, vocabulary))
            flat = memory[: rows * (vocabulary_range.stop - start) + 1]
            logits, slopes = flat[:-1].view(rows, -1), None
            if x.dtype == logits.dtype:
                torch.mm(x, self.weight[vocabulary_range].T, out=logits)
            else:
                logits.copy_(torch.mm(x, self.weight[vocabulary_range].T))
            if self.bias is not None:
                logits += self.bias[vocabulary_range]
            if self.scale != 1:
                logits *= self.scale
            if self.cap is not None:
                slopes = torch.addcmul(one, logits.tanh_(), logits, value=-1)
                logits *= self.cap
            yield Tile(vocabulary_range, logits, slopes, flat, label_indices[i], has_label[i])
