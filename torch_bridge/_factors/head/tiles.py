"""Cuts a head's logits into tiles: some examples' tokens by a range of the vocabulary."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_bridge._factors.arithmetic import hardware_of, wide


class Chunk(NamedTuple):
    """The tokens that share their tiles: those of some short examples, or of one long one."""

    examples: slice
    tokens: torch.Tensor | slice

    def of(self, x: torch.Tensor) -> torch.Tensor:
        """Returns its part of a tensor `[examples, tokens, ...]`."""
        return x[self.examples, self.tokens]


def chunks_of(is_needed: torch.Tensor, may_skip: bool = True) -> list[Chunk]:
    """Covers the true entries of `[examples, tokens]`.

    Only an example that has a chunk to itself skips tokens. So no example's labels decide the shape
    of another's products, and with it how those round. Without `may_skip` all tokens are covered,
    and the host does not wait for a GPU.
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
    """The next tile overwrites these tensors, so whoever holds them may do so too."""

    columns: slice
    logits: torch.Tensor  # `[rows, columns]`, in float32 or better.
    slopes: torch.Tensor | None  # The derivative of the softcap's tanh, if there is one.
    flat: torch.Tensor  # The elements of `logits`, and one spare element after them.
    at_labels: torch.Tensor  # Each row's label in `flat`: the spare element, if in another tile.
    has_label: torch.Tensor


class Head(NamedTuple):
    """The logits are `scale * (x @ weight.T + bias)`, or with a softcap, `cap * tanh` of that."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    scale: float
    cap: float | None

    @property
    def slope(self) -> float:
        """The derivative of a logit by the linear layer's output, but for that of the tanh."""
        return self.scale * (1.0 if self.cap is None else self.cap)

    def cast_to(self, dtype: torch.dtype) -> "Head":
        """Returns the head for inputs of this dtype, which autocast may have chosen."""
        return self._replace(weight=self.weight.to(dtype))

    def tiles(self, x: torch.Tensor, labels: torch.Tensor) -> Iterator[Tile]:
        """Yields the logits of `x`, `[rows, width]`. The same arguments give the same bits."""
        rows, vocabulary, hardware = len(x), len(self.weight), hardware_of(x)
        most = max(hardware.head_tile // rows, hardware.head_rows)
        width = math.ceil(vocabulary / math.ceil(vocabulary / most) / 8) * 8  # For tensor cores.
        starts = torch.arange(0, vocabulary, width, device=x.device)[:, None]
        widths, columns = (vocabulary - starts).clamp(max=width), labels - starts
        has_label = (columns >= 0) & (columns < width)
        places = torch.arange(rows, device=x.device) * widths + columns
        places = places.where(has_label, rows * widths)
        memory = x.new_empty(rows * width + 1, dtype=wide(x.dtype))
        one = memory.new_ones(())
        for i, start in enumerate(range(0, vocabulary, width)):
            own = slice(start, min(start + width, vocabulary))
            flat = memory[: rows * (own.stop - start) + 1]
            logits, slopes = flat[:-1].view(rows, -1), None
            if x.dtype == logits.dtype:
                torch.mm(x, self.weight[own].T, out=logits)
            else:
                logits.copy_(torch.mm(x, self.weight[own].T))
            if self.bias is not None:
                logits += self.bias[own]
            if self.scale != 1:
                logits *= self.scale
            if self.cap is not None:
                slopes = torch.addcmul(one, logits.tanh_(), logits, value=-1)
                logits *= self.cap
            yield Tile(own, logits, slopes, flat, places[i], has_label[i])
