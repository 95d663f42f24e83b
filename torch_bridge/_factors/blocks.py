"""Stacks parameters' per-example gradients into blocks, so that one operation serves many."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self

import torch

from torch_bridge._compat import tensors
from torch_bridge._factors import arithmetic
from torch_bridge._factors.arithmetic import (
    Factors,
    as_factor,
    batches,
    hardware_of,
    joined,
    wide,
)
from torch_bridge._factors.gradients import Gradients, Lookups
from torch_bridge._factors.head import reductions
from torch_bridge._factors.head.factors import HeadFactors
from torch_bridge._factors.head.tiles import Chunk
from torch_bridge._factors.multiples import in_full_range
from torch_bridge._factors.routed import Routed, Segments

Sums = dict[str, torch.Tensor]  # By parameter. They have its number of elements, in any shape.


class Terms(NamedTuple):
    """One parameter's gradients, as views of a block. Only lookups and factors occur together."""

    dense: list[torch.Tensor] | None = None  # `[examples, elements]`, in pieces of some examples.
    factors: Factors | None = None
    lookups: Lookups | None = None
    experts: Segments | None = None

    def in_float64(self) -> "Terms":
        """Widens the terms that may cancel. The product of two float32 numbers is then exact."""
        dense, factors, lookups, experts = self
        if factors:
            factors = factors[0].double(), factors[1].double()
        if lookups:
            lookups = lookups._replace(values=lookups.values.double())
        if experts:
            left, right, segment = experts.routed
            experts = experts._replace(routed=Routed(left.double(), right.double(), segment))
        return Terms(dense, factors, lookups, experts)


class Block(Protocol):
    """The gradients of some parameters, for all the examples of a microbatch."""

    @property
    def names(self) -> list[str]: ...

    @property
    def like(self) -> torch.Tensor:
        """One of its tensors, which gives the device and the precision of its products."""

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        """Adds the weighted sum to `sums`. `weights` is `[examples]` or `[names, examples]`."""

    def select(self, examples: list[int]) -> Self:
        """Returns the block of just these examples, whose numbers must ascend."""

    def terms(self) -> list[Terms]:
        """Returns each parameter's gradients, in the order of `names`."""


def make_blocks(found: dict[str, Gradients]) -> list[Block]:
    """Empties `found`, so that each factor is freed as soon as it has been stacked."""
    blocks: list[Block] = []
    dense: dict[Any, dict[str, list[torch.Tensor]]] = collections.defaultdict(dict)
    factored: dict[Any, dict[str, Factors]] = collections.defaultdict(dict)
    routed: dict[str, Gradients] = {}
    for name in list(found):
        (gradients := found.pop(name)).settle()
        if gradients.dense:
            dense[gradients.dense[0].device, gradients.dense[0].dtype][name] = gradients.dense
        elif gradients.routed:
            routed[name] = gradients
        elif gradients.lookups:
            blocks.append(Table.of(name, gradients))
        elif gradients.heads:
            blocks.append(Tiled.of(name, gradients))
        elif gradients.multiples is not None:
            blocks.append(Normalised.of(name, gradients))
        elif gradients.products:
            left, right = gradients.products.pop()
            factored[left.shape, right.shape, left.dtype, left.device][name] = left, right
    blocks += Experts.all_of(routed) if routed else []
    for pieces in dense.values():
        blocks += Dense.all_of(pieces)
    for layers in factored.values():
        blocks += Stack.all_of(layers)
    return blocks


class Dense(NamedTuple):
    """Formed gradients, side by side in one matrix of shape `[examples, elements]`."""

    names: list[str]
    widths: list[int]  # Each parameter's number of elements. Equal ones are adjacent.
    pieces: list[torch.Tensor]  # The matrix, cut along its first axis.

    @classmethod
    def all_of(cls, gradients: Mapping[str, list[torch.Tensor]]) -> Iterator[Self]:
        """A large parameter gets a block of its own, and small ones are copied together."""
        hardware, small = hardware_of(next(iter(gradients.values()))[0]), {}
        for name, pieces in gradients.items():
            if len(pieces) == 1 and pieces[0].numel() <= hardware.small:
                small[name] = pieces[0].shape[1]
            else:
                yield cls([name], [pieces[0].shape[1]], pieces)
        by_width = sorted(small, key=small.__getitem__)
        largest = gradients[by_width[-1]][0].numel() if small else 0
        for names in batches(by_width, hardware.stack // max(largest, 1)):
            matrix = torch.cat([gradients[name][0] for name in names], 1)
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
        total = _lone_sum(sums, self.names, -1)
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


class Stack(NamedTuple):
    """The factors of layers of one shape, each `[layers * examples, rows, width]`."""

    names: list[str]
    left: torch.Tensor
    right: torch.Tensor

    @classmethod
    def all_of(cls, layers: dict[str, Factors]) -> Iterator[Self]:
        """Empties `layers`, which all have one shape."""
        left, right = next(iter(layers.values()))
        hardware, size = hardware_of(left), left.numel() + right.numel()
        del left, right
        for names in batches(
            list(layers), hardware.stack // size if size <= hardware.small_factors else 1
        ):
            yield cls(names, *map(joined, zip(*map(layers.pop, names), strict=True)))

    @property
    def like(self) -> torch.Tensor:
        return self.left

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        names, left, right = self
        total = _lone_sum(sums, names, 1, left.shape[2], right.shape[2])
        found = arithmetic.weighted_products(as_factor(left), as_factor(right), weights, total)
        if total is None:
            add_to(sums, names, found.unbind())

    def select(self, examples: list[int]) -> Self:
        left, right = (
            x.unflatten(0, (len(self.names), -1))[:, examples].flatten(0, 1) for x in self[1:]
        )
        return type(self)(self.names, left, right)

    def terms(self) -> list[Terms]:
        layers = len(self.names)
        pairs = zip(self.left.chunk(layers), self.right.chunk(layers), strict=True)
        return [Terms(factors=pair) for pair in pairs]


class Tiled(NamedTuple):
    """The factors of a head whose logits are not stored."""

    names: list[str]  # Just one.
    factors: HeadFactors
    chunks: list[Chunk]
    examples: list[int]  # Those of `factors` that are selected. The tiles stay as they are.

    @classmethod
    def of(cls, name: str, gradients: Gradients) -> Self:
        factors = gradients.heads.pop()
        return cls([name], factors, factors.chunks(), list(range(gradients.count)))

    @property
    def like(self) -> torch.Tensor:
        return self.factors.tokens.inputs

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        (name,), factors, chunks, examples = self
        shape = len(factors.head.weight), factors.right.shape[2]
        if name not in sums:
            sums[name] = self.like.new_zeros(shape, dtype=wide(self.like.dtype))
        total = sums[name].view(shape)
        reductions.add_weighted_sum(total, factors, chunks, examples, weights.view(-1))

    def select(self, examples: list[int]) -> Self:
        return self._replace(examples=[self.examples[i] for i in examples])

    def terms(self) -> list[Terms]:
        index = arithmetic.sent_to(self.examples, self.like.device, torch.long)
        return [Terms(factors=self.factors.regrouped(lambda x: x[index]).expanded())]


class Table(NamedTuple):
    """An embedding's looked-up rows, and the factors of an output layer that is tied to it."""

    names: list[str]  # Just one.
    shape: tuple[int, int]
    examples: int
    lookups: Lookups  # Sorted by example. Repeats are added into their first entry.
    head: Stack | Tiled | None

    @classmethod
    def of(cls, name: str, gradients: Gradients) -> Self:
        (axis, *_), *fields, evens = zip(*gradients.lookups, strict=True)
        example, index, values = map(joined, fields)
        size = gradients.matrix_shape[axis]
        # Unlike torch.unique, this keeps the number of entries, and so need not wait for a GPU.
        keys = example * size + index
        ordered = keys.sort().values
        merged = values.new_zeros(values.shape, dtype=wide(gradients.parameter.dtype))
        arithmetic.add_rows(merged, torch.searchsorted(ordered, keys), values.to(merged.dtype))
        lookups = Lookups(axis, ordered // size, ordered % size, merged, all(evens))
        head: Stack | Tiled | None = Tiled.of(name, gradients) if gradients.heads else None
        if gradients.products:
            head = Stack([name], *gradients.products.pop())
        return cls([name], gradients.matrix_shape, gradients.count, lookups, head)

    @property
    def like(self) -> torch.Tensor:
        return self.head.like if self.head else self.lookups.values

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        (name,), (axis, example, at, values, _) = self.names, self.lookups
        if self.head:
            self.head.add_weighted_sum(sums, weights)
        if name not in sums:
            sums[name] = values.new_zeros(self.shape)
        total = sums[name].view(self.shape)
        weighted = values * weights.view(-1, 1)[example]
        arithmetic.add_rows(total.T if axis else total, at, weighted)

    def select(self, examples: list[int]) -> Self:
        head = self.head.select(examples) if self.head else None
        lookups = self.lookups.select(examples)
        return self._replace(examples=len(examples), lookups=lookups, head=head)

    def terms(self) -> list[Terms]:
        return [(self.head.terms()[0] if self.head else Terms())._replace(lookups=self.lookups)]


class Normalised(NamedTuple):
    """The factors of a normalised weight, and the `multiples` of its own rows or columns."""

    names: list[str]  # Just one.
    stack: Stack
    multiples: torch.Tensor
    parameter: torch.Tensor

    @classmethod
    def of(cls, name: str, gradients: Gradients) -> Self:
        assert gradients.multiples is not None
        stack = Stack([name], *in_full_range(gradients.products.pop()))
        return cls([name], stack, gradients.multiples, gradients.parameter.detach())

    @property
    def like(self) -> torch.Tensor:
        return self.stack.like

    @property
    def matrix(self) -> torch.Tensor:
        return self.parameter.flatten(1)

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        self.stack.add_weighted_sum(sums, weights)
        matrix, each = self.matrix, self.multiples * weights.view(-1, 1, 1)
        sums[self.names[0]].view(matrix.shape).addcmul_(each.sum(0), matrix)

    def select(self, examples: list[int]) -> Self:
        return self._replace(stack=self.stack.select(examples), multiples=self.multiples[examples])

    def terms(self) -> list[Terms]:
        grads = arithmetic.formed_product(*self.stack[1:]).addcmul_(self.multiples, self.matrix)
        return [Terms(dense=[grads.flatten(1)])]


class Experts(NamedTuple):
    """The factors of one parameter `[experts, p, q]`."""

    names: list[str]  # Just one.
    segments: Segments

    @classmethod
    def all_of(cls, found: Mapping[str, Gradients]) -> list[Self]:
        parameters = [(x.routed.pop(), len(x.parameter)) for x in found.values()]
        segments = Segments.all_of(parameters, next(iter(found.values())).count)
        return [cls([name], own) for name, own in zip(found, segments, strict=True)]

    @property
    def like(self) -> torch.Tensor:
        return self.segments.routed.left

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        (name,), ((left, right, _), lengths) = self
        shape = (len(lengths), left.shape[1], right.shape[1])
        if name not in sums:
            sums[name] = left.new_zeros(shape, dtype=wide(left.dtype))
        self.segments.add_weighted_sum(sums[name].view(shape), weights)

    def select(self, examples: list[int]) -> Self:
        return self._replace(segments=self.segments.select(examples))

    def terms(self) -> list[Terms]:
        return [Terms(experts=self.segments)]


def add_to(sums: Sums, names: list[str], parts: Any) -> None:
    """Adds each of `parts` to the sum of its name. A first part becomes that sum."""
    totals, addends = [], []
    for name, part in zip(names, parts, strict=True):
        if (total := sums.setdefault(name, part)) is not part:
            totals.append(total)
            addends.append(part.view(total.shape))
    if totals:
        tensors.add_to_each(totals, addends)


def _lone_sum(sums: Sums, names: list[str], *shape: int) -> torch.Tensor | None:
    """Returns the running sum of a block of one parameter, so that it can be added to in place."""
    return sums[names[0]].view(shape) if len(names) == 1 and names[0] in sums else None
