"""Runs one matrix product for each group of rows, such as an expert's tokens, in a few launches.

A GPU would spend its time on launches if each group had a product of its own. torch's grouped
product does not help: it takes fewer than 1,024 groups, and is a loop for most dtypes and GPUs. So
the groups are padded to one length, for `torch.bmm`. Padding to the longest group would be
wasteful, so the remaining rows of long groups are handled in further rounds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from torch_bridge._factors.arithmetic import Factors, add_products, joined, sent_to
from torch_bridge._factors.hardware import hardware_of

_FEW_GROUPS = 8  # A loop over this many groups takes no more launches than one padded round.
_ALIGNMENT = 8  # Tensor cores are fastest on a multiple of this many rows.


class Groups(NamedTuple):
    """Groups of adjacent rows. Their starts and lengths are on the host."""

    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def adjacent(cls, lengths: np.ndarray) -> "Groups":
        return cls(lengths.cumsum() - lengths, lengths)

    def are_batched_for(self, x: torch.Tensor) -> bool:
        """Whether padding is faster than a product for each group, on the device of `x`."""
        are_many = len(self.lengths) > _FEW_GROUPS and bool(self.lengths.any())
        return are_many and hardware_of(x).is_gpu

    def first_rows(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of each group's first `rows` rows, and a mask of the padding.

        Both are `[groups, rows]`. A short group is padded by repeating its last index.
        """
        wanted, ends = self.starts[:, None] + np.arange(rows), (self.starts + self.lengths)[:, None]
        return np.minimum(wanted, ends - 1).clip(min=0), wanted >= ends

    def padded(self, tensors: Sequence[torch.Tensor], rows: int) -> list[torch.Tensor]:
        """Gathers each group's first `rows` rows, padded with zeros: `[groups, rows, width]`."""
        index, is_padding = self.first_rows(rows)
        sources = sent_to(index.ravel(), tensors[0].device, torch.long)
        padding = sent_to(np.flatnonzero(is_padding), sources.device, torch.long)
        return [
            x.index_select(0, sources).index_fill_(0, padding, 0).unflatten(0, index.shape)
            for x in tensors
        ]

    def rounds(self) -> Iterator[tuple[np.ndarray | None, "Groups", int]]:
        """Yields for each round its groups' numbers, their remaining rows, and the padded length.

        The first round has all groups, and yields None for their numbers. A round pads to at most
        twice the mean length, so it at most doubles the work, and finishes over half of its groups.
        """
        numbers, remaining = None, self
        while remaining.lengths.any():
            rows = min(remaining.lengths.max(), 2 * remaining.lengths.mean())
            rows = int(-(-rows // _ALIGNMENT) * _ALIGNMENT)
            yield numbers, remaining, rows
            longer = np.flatnonzero(remaining.lengths > rows)
            numbers = longer if numbers is None else numbers[longer]
            remaining = Groups(remaining.starts[longer] + rows, remaining.lengths[longer] - rows)


def add_group_products(
    pairs: Sequence[Factors], groups: Groups, total: torch.Tensor | None
) -> torch.Tensor:
    """Returns `[groups, p, q]`: each group's `left.T @ right`, summed over `pairs`.

    The factors are `[rows, p or q]`. Some group must have a row. `total` is added to in place.
    """
    distinct = {id(x): x for pair in pairs for x in pair}
    for numbers, remaining, rows in groups.rounds():
        padded = dict(zip(distinct, remaining.padded(list(distinct.values()), rows), strict=True))
        padded_pairs = [(padded[id(a)], padded[id(b)]) for a, b in pairs]
        if numbers is None or total is None:
            total = add_products(padded_pairs, total)
        else:
            index = sent_to(numbers, total.device, torch.long)
            total.index_copy_(0, index, add_products(padded_pairs, total.index_select(0, index)))
    assert total is not None
    return total


def rows_times_matrices(x: torch.Tensor, matrices: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Multiplies each row of `x` by its group's matrix. A row of no group gives zeros."""
    results, places, start = [x.new_zeros(1, matrices.shape[2])], np.zeros(len(x), np.int64), 1
    for numbers, remaining, rows in groups.rounds():
        index, is_padding = remaining.first_rows(rows)
        padded = x.index_select(0, sent_to(index.ravel(), x.device, torch.long))
        selected = matrices if numbers is None else matrices[sent_to(numbers, x.device, torch.long)]
        results.append(torch.bmm(padded.unflatten(0, index.shape), selected).flatten(0, 1))
        places[index[~is_padding]] = start + np.flatnonzero(~is_padding)
        start += index.size
    return joined(results).index_select(0, sent_to(places, x.device, torch.long))
