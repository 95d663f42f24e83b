"""The factors of a parameter `[experts, p, q]`, of which each token uses one expert's matrix."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from torch_bridge._factors.arithmetic import (
    Factors,
    formed_product,
    gram_of_rows,
    joined,
    sent_to,
    wide,
)


class Routed(NamedTuple):
    """Row i adds the outer product of `left[i]` and `right[i]` to one segment's gradient.

    A segment is one expert for one example, and has the number `expert * examples + example`. The
    rows are sorted by it. Those of an expert beyond the last were routed nowhere, and add nothing.
    """

    left: torch.Tensor  # `[rows, p]`
    right: torch.Tensor  # `[rows, q]`
    segment: torch.Tensor  # `[rows]`

    @classmethod
    def merged(cls, uses: Sequence["Routed"]) -> "Routed":
        whole = cls(*map(joined, zip(*uses, strict=True)))
        return whole._rows(whole.segment.argsort(stable=True)) if uses[1:] else whole

    def renumbered(self, examples: torch.Tensor, count: int) -> "Routed":
        """Gives the rows of example i to `examples[i]` of `count`, or drops them if that is -1."""
        example = examples[self.segment % len(examples)]
        moved = self._replace(segment=self.segment // len(examples) * count + example)
        kept = (example >= 0).nonzero()[:, 0]
        return moved._rows(kept[moved.segment[kept].argsort(stable=True)])

    def _rows(self, index: torch.Tensor) -> "Routed":
        return Routed(*(x[index] for x in self))


class Segments(NamedTuple):
    """`Routed` factors whose segments' lengths the host knows."""

    routed: Routed
    lengths: np.ndarray  # `[experts, examples]`

    @classmethod
    def all_of(cls, parameters: Sequence[tuple[Routed, int]], examples: int) -> Iterator[Self]:
        """Takes each parameter's factors and number of experts, and waits for a GPU once."""
        device = parameters[0][0].segment.device
        starts = [
            torch.searchsorted(x.segment, torch.arange(n * examples + 1, device=x.segment.device))
            for x, n in parameters
        ]
        on_host = np.array(joined([x.to(device) for x in starts]).tolist())
        by_parameter = np.split(on_host, np.cumsum(list(map(len, starts[:-1])), dtype=int))
        for (routed, experts), edges in zip(parameters, by_parameter, strict=True):
            used = Routed(*(x[: edges[-1]] for x in routed))
            yield cls(used, np.diff(edges).reshape(experts, examples))

    def formed(self) -> torch.Tensor:
        """Returns the gradients: `[examples, experts, p, q]`."""
        left, right, _ = self.routed
        shape = (*self.lengths.T.shape, left.shape[1], right.shape[1])
        grads, sizes = left.new_empty(shape, dtype=wide(left.dtype)), self.lengths.ravel().tolist()
        pairs = zip(left[None].split(sizes, 1), right[None].split(sizes, 1), strict=True)
        for (expert, example), (a, b) in zip(np.ndindex(self.lengths.shape), pairs, strict=True):
            if a.dtype == grads.dtype:
                torch.mm(a[0].T, b[0], out=grads[example, expert])
            else:
                grads[example, expert] = formed_product(a, b)[0]
        return grads

    def select(self, examples: list[int]) -> Self:
        """Returns the segments of just these examples, whose numbers must ascend."""
        numbers = np.full(self.lengths.shape[1], -1)
        numbers[examples] = range(len(examples))
        moves = sent_to(numbers, self.routed.segment.device, torch.long)
        return type(self)(self.routed.renumbered(moves, len(examples)), self.lengths[:, examples])

    def padded(self, segments: np.ndarray, rows: int) -> Factors:
        """Returns these segments' factors, padded with zeros to `[segments, rows, p or q]`."""
        index, is_padding = self._rows_of(segments, rows)
        padding = sent_to(np.flatnonzero(is_padding), index.device, torch.long)
        left, right = (
            x.index_select(0, index.flatten()).index_fill_(0, padding, 0).unflatten(0, index.shape)
            for x in self.routed[:2]
        )
        return left, right

    def grams(self, segments: np.ndarray, rows: int) -> Factors:
        """Returns the Gram matrices of `padded`, for segments that are not empty."""
        index, is_padding = self._rows_of(segments, rows)
        left, right = (gram_of_rows(x, index) for x in self.routed[:2])
        padding = sent_to(is_padding, index.device, torch.bool)
        return left.masked_fill_(padding[:, None] | padding[..., None], 0), right

    def _rows_of(self, segments: np.ndarray, rows: int) -> tuple[torch.Tensor, np.ndarray]:
        """Returns row numbers `[segments, rows]`, and where they only repeat a segment's last."""
        lengths = self.lengths.ravel()
        ends = lengths.cumsum()[segments, None]
        wanted = ends - lengths[segments, None] + np.arange(rows)
        index = np.minimum(wanted, ends - 1).clip(min=0)
        return sent_to(index, self.routed.segment.device, torch.long), wanted >= ends

    def by_expert(self) -> Iterator[tuple[int, Factors]]:
        """Yields each expert that has a token, with its factors for all the examples."""
        examples = self.lengths.shape[1]
        for expert in np.flatnonzero(self.lengths.any(1)).tolist():
            segments = expert * examples + np.arange(examples)
            yield expert, self.padded(segments, self.lengths[expert].max())
