"""The norms and weighted sums of some examples' gradients, for clipping and for `FactoredGrads`."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jaxattn._core.clipping import IEEE, SquaredNorms
from torch_bridge._factors import arithmetic, norms
from torch_bridge._factors.arithmetic import Factors, acc_dtype, sent_to
from torch_bridge._factors.blocks import Block, DenseBlock, FactorBlock, Sums
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.special_blocks import (
    EmbeddingBlock,
    ExpertBlock,
    HeadBlock,
    NormalisedBlock,
)

ParameterGroups = Mapping[str, int]  # From each parameter's name to the number of its group.


class Parameters(NamedTuple):
    """The trained parameters, with the device and the precision of their gradients' norms."""

    by_name: Mapping[str, torch.Tensor]
    device: torch.device
    norm_dtype: torch.dtype
    limits: torch.finfo  # Of the narrowest dtype in which products are summed.

    @classmethod
    def of(cls, parameters: Mapping[str, torch.Tensor]) -> "Parameters":
        dtypes = {acc_dtype(dtype).to_real() for dtype in {p.dtype for p in parameters.values()}}
        return cls(
            parameters,
            next(iter(parameters.values())).device,
            torch.float64 if torch.float64 in dtypes else torch.float32,
            torch.finfo(torch.float32 if torch.float32 in dtypes else torch.float64),
        )

    def shaped(self, sums: Sums) -> Sums:
        """Returns a sum for every parameter, in its shape and in float32 or better."""
        grads = {}
        for name, p in self.by_name.items():
            shape, dtype, total = p.shape, acc_dtype(p.dtype), sums.get(name)
            if total is None:
                total = p.new_zeros(shape, dtype=dtype)
            elif total.shape != shape:
                total = total.view(shape)
            grads[name] = total if total.dtype is dtype else total.to(dtype)
        return grads


class GradientBlocks:
    """The gradients of `count` examples for all parameters, arranged in blocks.

    A method that is given `groups` has one row of norms or weights for each group of parameters.
    """

    def __init__(
        self,
        grads: dict[str, Gradients],
        count: int,
        device: torch.device,
        parts: Sequence[Sequence[str]] | None = None,
    ) -> None:
        """Empties `grads`. `parts` partitions the names, and no block spans two parts."""
        self.count, self._device = count, device
        by_part = [grads] if parts is None else ({x: grads.pop(x) for x in part} for part in parts)
        self.parts = list(map(_make_blocks, by_part))

    @property
    def blocks(self) -> list[Block]:
        return [block for part in self.parts for block in part]

    @property
    def max_error(self) -> float:
        """The relative error, in units of eps, up to which a squared norm can be trusted."""
        roundings = (arithmetic.arithmetic_of(block.like) for block in self.blocks)
        return max((x.max_error for x in roundings), default=IEEE.max_error)

    def squared_norms(self, groups: ParameterGroups | None = None) -> SquaredNorms:
        """Returns `[examples]` or `[groups, examples]` in float64, without forming a gradient."""
        if blocks := self.blocks:
            names, squares = norms.squared_norms(blocks, self._device, groups is not None)
        else:
            names = []
            squares = torch.zeros(3, 0, self.count, dtype=torch.float64, device=self._device)
        if groups is None:
            return SquaredNorms(*squares.sum(1))
        return SquaredNorms(*self.by_group(squares.transpose(0, 1), names, groups).unbind(1))

    def by_group(
        self, rows: torch.Tensor, names: Sequence[str], groups: ParameterGroups
    ) -> torch.Tensor:
        """Adds up the rows, one for each of `names`, within each group."""
        index = sent_to([groups[name] for name in names], self._device, torch.long)
        totals = rows.new_zeros((max(groups.values()) + 1, *rows.shape[1:]))
        return arithmetic.add_rows(totals, index, rows)

    def exact_norms(self, example: int) -> dict[str, torch.Tensor]:
        """Forms one example's gradient, a block at a time, and returns each parameter's norm."""
        return {
            name: exact_norm(x).to(self._device)
            for block in self.blocks
            for name, x in formed(block, example).items()
        }

    def weights_by_block(
        self, blocks: list[Block], weights: torch.Tensor, groups: ParameterGroups | None = None
    ) -> Iterator[torch.Tensor]:
        """Yields `weights` for each block: on its device, and in the dtype of its sums."""
        targets = [(block.like.device, acc_dtype(block.like.dtype)) for block in blocks]
        if groups is None:
            copies = {target: weights.to(*target) for target in set(targets)}
            return (copies[target] for target in targets)
        index = [groups[name] for block in blocks for name in block.names]
        rows = weights[sent_to(index, self._device, torch.long)]
        sizes = [len(block.names) for block in blocks]
        split = {target: rows.to(*target).split(sizes) for target in set(targets)}
        return (split[target][i] for i, target in enumerate(targets))


def _make_blocks(gradients_by_name: dict[str, Gradients]) -> list[Block]:
    """Empties its argument, so that each factor is freed as soon as it has been stacked."""
    blocks: list[Block] = []
    dense: dict[Any, dict[str, list[torch.Tensor]]] = collections.defaultdict(dict)
    factored: dict[Any, dict[str, Factors]] = collections.defaultdict(dict)
    of_experts: dict[str, Gradients] = {}
    for name in list(gradients_by_name):
        (gradients := gradients_by_name.pop(name)).settle()
        if gradients.dense:
            dense[gradients.dense[0].device, gradients.dense[0].dtype][name] = gradients.dense
        elif gradients.experts:
            of_experts[name] = gradients
        elif gradients.lookups:
            blocks.append(EmbeddingBlock.of(name, gradients))
        elif gradients.heads:
            blocks.append(HeadBlock.of(name, gradients))
        elif gradients.multiples is not None:
            blocks.append(NormalisedBlock.of(name, gradients))
        elif gradients.products:
            left, right = gradients.products.pop()
            factored[left.shape, right.shape, left.dtype, left.device][name] = left, right
    blocks += ExpertBlock.all_of(of_experts) if of_experts else []
    for pieces in dense.values():
        blocks += DenseBlock.all_of(pieces)
    for layers in factored.values():
        blocks += FactorBlock.all_of(layers)
    return blocks


def formed(block: Block, example: int) -> Sums:
    """Returns one example's gradients for the parameters of `block`, in memory of their own."""
    grads: Sums = {}
    one = block.like.new_ones(1, dtype=acc_dtype(block.like.dtype))
    block.select([example]).add_weighted_sum(grads, one)
    return grads


def exact_norm(x: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float64))
