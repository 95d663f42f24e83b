"""Blocks: the per-example gradients of one or more parameters, stored for norms and sums.

Small gradients, and the factors of layers of one shape, share a block so that one operation serves
them all. special_blocks.py has the kinds that hold a single parameter.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

import torch

from torch_bridge._compat import tensors
from torch_bridge._factors import arithmetic
from torch_bridge._factors.arithmetic import Factors, batches, for_matmul, joined
from torch_bridge._factors.experts import ExpertFactors, Segments
from torch_bridge._factors.gradients import Lookups
from torch_bridge._factors.hardware import hardware_of

Sums = dict[str, torch.Tensor]  # By parameter name. A sum may be flattened or reshaped.


class Terms(NamedTuple):
    """One parameter's gradients, as views of a block. Only lookups and factors occur together."""

    dense: list[torch.Tensor] | None = None  # `[examples, elements]`, cut along its first axis.
    factors: Factors | None = None
    lookups: Lookups | None = None
    experts: Segments | None = None

    def in_float64(self) -> "Terms":
        """Casts the terms that may cancel to float64, where products of float32 are exact."""
        dense, factors, lookups, experts = self
        if factors:
            factors = factors[0].double(), factors[1].double()
        if lookups:
            lookups = lookups._replace(values=lookups.values.double())
        if experts:
            left, right, segment = experts.factors
            experts = experts._replace(
                factors=ExpertFactors(left.double(), right.double(), segment)
            )
        return Terms(dense, factors, lookups, experts)


class Block(Protocol):
    """The gradients of some parameters, for all the examples of a microbatch."""

    @property
    def names(self) -> list[str]: ...

    @property
    def like(self) -> torch.Tensor:
        """One of the block's tensors, for the device and the dtype of its products."""

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        """Adds the weighted sum to `sums`. `weights` is `[examples]` or `[names, examples]`."""

    def select(self, examples: list[int]) -> Self:
        """Returns the block of just these examples, whose numbers must ascend."""

    def terms(self) -> list[Terms]:
        """Returns each parameter's gradients, in the order of `names`."""


class DenseBlock(NamedTuple):
    """Formed gradients, side by side in one matrix of shape `[examples, elements]`."""

    names: list[str]
    widths: list[int]  # Each parameter's number of elements. Equal ones are adjacent.
    pieces: list[torch.Tensor]  # The matrix, cut along its first axis.

    @classmethod
    def all_of(cls, gradients: dict[str, list[torch.Tensor]]) -> Iterator[Self]:
        """A large parameter gets a block of its own. Small ones are copied together, and freed."""
        hardware, small = hardware_of(next(iter(gradients.values()))[0]), {}
        for name, pieces in gradients.items():
            if len(pieces) == 1 and pieces[0].numel() <= hardware.small_tensor_elements:
                small[name] = pieces[0].shape[1]
            else:
                yield cls([name], [pieces[0].shape[1]], pieces)
        by_width = sorted(small, key=small.__getitem__)
        largest = gradients[by_width[-1]][0].numel() if small else 0
        for names in batches(by_width, hardware.max_stack_elements // max(largest, 1)):
            matrix = torch.cat([gradients.pop(name)[0] for name in names], 1)
            yield cls(names, [small[name] for name in names], [matrix])

    @property
    def like(self) -> torch.Tensor:
        return self.pieces[0]

    def by_width(self, piece: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields views `[parameters, examples, elements]`, one for each run of equal widths."""
        runs = [(len(list(run)), width) for width, run in itertools.groupby(self.widths)]
        for x, run in zip(piece.split([n * width for n, width in runs], 1), runs, strict=True):
            yield x.unflatten(1, run).transpose(0, 1)

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        if weights.ndim == 2 and len(self.names) > 1:
            runs = list(self.by_width(self.pieces[0]))
            pairs = zip(weights[:, None].split(list(map(len, runs))), runs, strict=True)
            add_to(sums, self.names, [row for w, x in pairs for row in torch.bmm(w, x)])
            return
        weights = weights[0] if weights.ndim == 2 else weights
        total = _running_sum(sums, self.names, -1)
        is_new = total is None
        own_weights = weights.split(list(map(len, self.pieces))) if self.pieces[1:] else (weights,)
        for x, own in zip(self.pieces, own_weights, strict=True):
            total = torch.mv(x.T, own) if total is None else total.addmv_(x.T, own)
        if is_new and total is not None:
            add_to(sums, self.names, total.split_with_sizes(self.widths))

    def select(self, examples: list[int]) -> Self:
        pieces, start = [], 0
        for x in self.pieces:
            if rows := [i - start for i in examples if 0 <= i - start < len(x)]:
                pieces.append(x if len(rows) == len(x) else x[rows])
            start += len(x)
        return self._replace(pieces=pieces)

    def terms(self) -> list[Terms]:
        columns = zip(*(x.split(self.widths, 1) for x in self.pieces), strict=True)
        return [Terms(dense=list(pieces)) for pieces in columns]


class FactorBlock(NamedTuple):
    """The stacked factors of layers of one shape, each `[layers * examples, rows, width]`."""

    names: list[str]
    left: torch.Tensor
    right: torch.Tensor

    @classmethod
    def all_of(cls, layers: dict[str, Factors]) -> Iterator[Self]:
        """Stacks `layers`, which all have one shape, and empties it. Large ones stay alone."""
        left, right = next(iter(layers.values()))
        hardware, size = hardware_of(left), left.numel() + right.numel()
        del left, right
        for names in batches(
            list(layers),
            hardware.max_stack_elements // size if size <= hardware.small_factor_elements else 1,
        ):
            yield cls(names, *map(joined, zip(*map(layers.pop, names), strict=True)))

    @property
    def like(self) -> torch.Tensor:
        return self.left

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        names, left, right = self
        total = _running_sum(sums, names, 1, left.shape[2], right.shape[2])
        products = arithmetic.weighted_products(for_matmul(left), for_matmul(right), weights, total)
        if total is None:
            add_to(sums, names, products.unbind())

    def select(self, examples: list[int]) -> Self:
        left, right = (
            x.unflatten(0, (len(self.names), -1))[:, examples].flatten(0, 1) for x in self[1:]
        )
        return type(self)(self.names, left, right)

    def terms(self) -> list[Terms]:
        layers = len(self.names)
        pairs = zip(self.left.chunk(layers), self.right.chunk(layers), strict=True)
        return [Terms(factors=pair) for pair in pairs]


def add_to(sums: Sums, names: list[str], parts: Any) -> None:
    """Adds each of `parts` to the sum of that name, or stores it there if it is the first."""
    totals, addends = [], []
    for name, part in zip(names, parts, strict=True):
        if (total := sums.setdefault(name, part)) is not part:
            totals.append(total)
            addends.append(part.view(total.shape))
    if totals:
        tensors.add_to_each(totals, addends)


def _running_sum(sums: Sums, names: list[str], *shape: int) -> torch.Tensor | None:
    """Returns the sum so far, to be added to in place, if the block has just one parameter."""
    return sums[names[0]].view(shape) if len(names) == 1 and names[0] in sums else None
