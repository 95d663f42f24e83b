"""The blocks of one parameter: a large head, an embedding, a normalised weight or experts."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch

from torch_bridge._factors import arithmetic
from torch_bridge._factors.arithmetic import acc_dtype, joined
from torch_bridge._factors.blocks import FactorBlock, Sums, Terms
from torch_bridge._factors.experts import Segments
from torch_bridge._factors.gradients import Gradients, Lookups
from torch_bridge._factors.head import reductions
from torch_bridge._factors.head.factors import HeadFactors
from torch_bridge._factors.head.tiles import Chunk
from torch_bridge._factors.multiples import in_full_range


class HeadBlock(NamedTuple):
    """The factors of a head whose logits are not stored."""

    names: list[str]
    factors: HeadFactors
    chunks: list[Chunk]
    examples: list[int]  # The selected ones. The tiles still cover all, to round the same.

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
            sums[name] = self.like.new_zeros(shape, dtype=acc_dtype(self.like.dtype))
        total = sums[name].view(shape)
        reductions.add_weighted_sum(total, factors, chunks, examples, weights.view(-1))

    def select(self, examples: list[int]) -> Self:
        return self._replace(examples=[self.examples[i] for i in examples])

    def terms(self) -> list[Terms]:
        index = arithmetic.sent_to(self.examples, self.like.device, torch.long)
        return [Terms(factors=self.factors.map_tokens(lambda x: x[index]).expanded())]


class EmbeddingBlock(NamedTuple):
    """An embedding's looked-up rows, and the factors of an output layer that is tied to it."""

    names: list[str]
    shape: tuple[int, int]
    examples: int
    lookups: Lookups  # Sorted by example. A repeated index has its sum first, and then zeros.
    head: FactorBlock | HeadBlock | None

    @classmethod
    def of(cls, name: str, gradients: Gradients) -> Self:
        (axis, *_), *fields, evens = zip(*gradients.lookups, strict=True)
        example, index, values = map(joined, fields)
        size = gradients.matrix_shape[axis]
        # Unlike torch.unique, this keeps the number of entries, and so needs no GPU sync.
        keys = example * size + index
        ordered = keys.sort().values
        merged = values.new_zeros(values.shape, dtype=acc_dtype(gradients.parameter.dtype))
        arithmetic.add_rows(merged, torch.searchsorted(ordered, keys), values.to(merged.dtype))
        lookups = Lookups(axis, ordered // size, ordered % size, merged, all(evens))
        head: FactorBlock | HeadBlock | None = (
            HeadBlock.of(name, gradients) if gradients.heads else None
        )
        if gradients.products:
            head = FactorBlock([name], *gradients.products.pop())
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


class NormalisedBlock(NamedTuple):
    """The factors of a normalised weight, and the `multiples` of its own rows or columns."""

    names: list[str]
    factors: FactorBlock
    multiples: torch.Tensor
    parameter: torch.Tensor

    @classmethod
    def of(cls, name: str, gradients: Gradients) -> Self:
        assert gradients.multiples is not None
        factors = FactorBlock([name], *in_full_range(gradients.products.pop()))
        return cls([name], factors, gradients.multiples, gradients.parameter.detach())

    @property
    def like(self) -> torch.Tensor:
        return self.factors.like

    @property
    def matrix(self) -> torch.Tensor:
        return self.parameter.flatten(1)

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        self.factors.add_weighted_sum(sums, weights)
        matrix, weighted = self.matrix, self.multiples * weights.view(-1, 1, 1)
        sums[self.names[0]].view(matrix.shape).addcmul_(weighted.sum(0), matrix)

    def select(self, examples: list[int]) -> Self:
        return self._replace(
            factors=self.factors.select(examples), multiples=self.multiples[examples]
        )

    def terms(self) -> list[Terms]:
        grads = arithmetic.formed_product(*self.factors[1:]).addcmul_(self.multiples, self.matrix)
        return [Terms(dense=[grads.flatten(1)])]


class ExpertBlock(NamedTuple):
    """The factors of a mixture of experts' weight, `[experts, p, q]`."""

    names: list[str]
    segments: Segments

    @classmethod
    def all_of(cls, gradients: Mapping[str, Gradients]) -> list[Self]:
        parameters = [(x.experts.pop(), len(x.parameter)) for x in gradients.values()]
        segments = Segments.all_of(parameters, next(iter(gradients.values())).count)
        return [cls([name], own) for name, own in zip(gradients, segments, strict=True)]

    @property
    def like(self) -> torch.Tensor:
        return self.segments.factors.left

    def add_weighted_sum(self, sums: Sums, weights: torch.Tensor) -> None:
        (name,), ((left, right, _), lengths) = self
        shape = (len(lengths), left.shape[1], right.shape[1])
        if name not in sums:
            sums[name] = left.new_zeros(shape, dtype=acc_dtype(left.dtype))
        self.segments.add_weighted_sum(sums[name].view(shape), weights)

    def select(self, examples: list[int]) -> Self:
        return self._replace(segments=self.segments.select(examples))

    def terms(self) -> list[Terms]:
        return [Terms(experts=self.segments)]
