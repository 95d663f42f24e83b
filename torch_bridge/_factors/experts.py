"""The factors of a mixture of experts' weight, `[experts, p, q]`, where a row uses one expert."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from torch_bridge._factors.arithmetic import (
    Factors,
    acc_dtype,
    add_products,
    for_matmul,
    formed_product,
    joined,
    sent_to,
    weighted_factors,
)
from torch_bridge._factors.gram_matrices import gram_of_rows
from torch_bridge._factors.padding import Groups, add_group_products


class ExpertFactors(NamedTuple):
    """Row i adds the outer product of `left[i]` and `right[i]` to one segment's gradient.

    A segment holds the rows that one example sent to one expert. The rows are sorted by its
    number, `expert * examples + example`. A row whose expert is beyond the last adds nothing.
    """

    left: torch.Tensor  # `[rows, p]`
    right: torch.Tensor  # `[rows, q]`
    segment: torch.Tensor  # `[rows]`

    @classmethod
    def merged(cls, uses: Sequence["ExpertFactors"]) -> "ExpertFactors":
        """Joins several uses of one parameter, and keeps the rows sorted."""
        whole = cls(*map(joined, zip(*uses, strict=True)))
        return whole._rows(whole.segment.argsort(stable=True)) if uses[1:] else whole

    def renumbered(self, examples: torch.Tensor, count: int) -> "ExpertFactors":
        """Makes example i the example `examples[i]` among `count`, or drops it if that is -1."""
        example = examples[self.segment % len(examples)]
        moved = self._replace(segment=self.segment // len(examples) * count + example)
        kept = (example >= 0).nonzero()[:, 0]
        return moved._rows(kept[moved.segment[kept].argsort(stable=True)])

    def _rows(self, index: torch.Tensor) -> "ExpertFactors":
        return ExpertFactors(*(x[index] for x in self))


class Segments(NamedTuple):
    """`ExpertFactors` with the segments' lengths on the host, to plan the products' shapes."""

    factors: ExpertFactors
    lengths: np.ndarray  # `[experts, examples]`

    @classmethod
    def all_of(
        cls, parameters: Sequence[tuple[ExpertFactors, int]], examples: int
    ) -> Iterator[Self]:
        """Takes pairs of factors and expert counts, and reads all lengths in one GPU sync."""
        device = parameters[0][0].segment.device
        starts = [
            torch.searchsorted(x.segment, torch.arange(n * examples + 1, device=x.segment.device))
            for x, n in parameters
        ]
        on_host = np.array(joined([x.to(device) for x in starts]).tolist())
        by_parameter = np.split(on_host, np.cumsum(list(map(len, starts[:-1])), dtype=int))
        for (factors, experts), edges in zip(parameters, by_parameter, strict=True):
            used = ExpertFactors(*(x[: edges[-1]] for x in factors))
            yield cls(used, np.diff(edges).reshape(experts, examples))

    def formed(self) -> torch.Tensor:
        """Returns the gradients: `[examples, experts, p, q]`."""
        left, right, _ = self.factors
        shape = (*self.lengths.T.shape, left.shape[1], right.shape[1])
        groups = self._groups(np.arange(self.lengths.size).reshape(self.lengths.shape).T.ravel())
        if groups.are_batched_for(left):
            pair = for_matmul(left), for_matmul(right)
            return add_group_products([pair], groups, None).view(shape)
        grads = left.new_empty(shape, dtype=acc_dtype(left.dtype))
        sizes = self.lengths.ravel().tolist()
        pairs = zip(left[None].split(sizes, 1), right[None].split(sizes, 1), strict=True)
        for (expert, example), (a, b) in zip(np.ndindex(self.lengths.shape), pairs, strict=True):
            if a.dtype == grads.dtype:
                torch.mm(a[0].T, b[0], out=grads[example, expert])
            else:
                grads[example, expert] = formed_product(a, b)[0]
        return grads

    def add_weighted_sum(self, totals: torch.Tensor, weights: torch.Tensor) -> None:
        """Adds the gradients, each times its example's weight, to `totals`: `[experts, p, q]`."""
        (left, right, segment), lengths = self
        if not len(segment):
            return
        # `weighted_factors` sees each row as an example, which gets the weight of the row's owner.
        rows = for_matmul(left)[:, None], for_matmul(right)[:, None]
        pairs = weighted_factors(*rows, weights.view(-1)[segment % lengths.shape[1]])
        experts = Groups.adjacent(lengths.sum(1))
        if experts.are_batched_for(left):
            matrices = {id(x): x[0] for pair in pairs for x in pair}
            pairs = [(matrices[id(a)], matrices[id(b)]) for a, b in pairs]
            add_group_products(pairs, experts, totals)
            return
        for expert, (start, stop) in enumerate(itertools.pairwise([*experts.starts, len(left)])):
            if start < stop:
                expert_pairs = [(a[:, start:stop], b[:, start:stop]) for a, b in pairs]
                add_products(expert_pairs, totals[expert, None])

    def select(self, examples: list[int]) -> Self:
        """Returns the segments of just these examples, whose numbers must ascend."""
        numbers = np.full(self.lengths.shape[1], -1)
        numbers[examples] = range(len(examples))
        moves = sent_to(numbers, self.factors.segment.device, torch.long)
        return type(self)(self.factors.renumbered(moves, len(examples)), self.lengths[:, examples])

    def padded(self, segments: np.ndarray, rows: int) -> Factors:
        """Returns these segments' factors, padded with zeros to `[segments, rows, p or q]`."""
        left, right = self._groups(segments).padded(self.factors[:2], rows)
        return left, right

    def grams(self, segments: np.ndarray, rows: int) -> Factors:
        """Returns the Gram matrices of what `padded` returns. No segment may be empty."""
        numbers, is_padding = self._groups(segments).first_rows(rows)
        index = sent_to(numbers, self.factors.segment.device, torch.long)
        left, right = (gram_of_rows(x, index) for x in self.factors[:2])
        padding = sent_to(is_padding, index.device, torch.bool)
        return left.masked_fill_(padding[:, None] | padding[..., None], 0), right

    def _groups(self, segments: np.ndarray) -> Groups:
        return Groups(*(x[segments] for x in Groups.adjacent(self.lengths.ravel())))

    def by_expert(self) -> Iterator[tuple[int, Factors]]:
        """Yields each expert that has a token, with its factors for all the examples."""
        examples = self.lengths.shape[1]
        for expert in np.flatnonzero(self.lengths.any(1)).tolist():
            segments = expert * examples + np.arange(examples)
            yield expert, self.padded(segments, self.lengths[expert].max())
