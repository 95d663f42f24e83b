"""Adds examples' gradients to a total, so that none adds more than the clip norm."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from jaxattn._core.clipping import SquaredNorms
from torch_bridge._factors.blocks import Block, Sums, add_to
from torch_bridge._factors.factored import GradientBlocks, Parameters, exact_norm, formed
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.precision import in_full_precision
from torch_bridge._factors.rules import ClippingRule, make_rule


class Sink(Protocol):
    """Receives each microbatch's clipped sums, a few parameters at a time.

    The sum for the whole model then never has to be in memory at once, as under FSDP.
    """

    @property
    def parts(self) -> Sequence[Sequence[str]]:
        """A partition of the trained parameters' names."""

    def add(self, part: int, sums: Sums) -> None:
        """Called once for each part, in order. A parameter without a gradient is missing."""


class _ExactExample(NamedTuple):
    """An example whose ghost norm is too uncertain, and which is clipped as a formed gradient."""

    example: int
    norms: dict[str, torch.Tensor]  # By parameter.
    weights: torch.Tensor  # `[groups]`, or just one.


class ClippingAccumulator:
    """Clips the examples' gradients of one microbatch after another, and adds them up.

    A number in place of `rule` means flat clipping with that bound. With a `sink`, the sums go
    there and are not kept.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        rule: ClippingRule | float,
        sink: Sink | None = None,
        saturates_norms: bool = False,
    ) -> None:
        """With `saturates_norms`, a finite gradient's norm is clamped and never reported as inf."""
        self._saturates_norms = saturates_norms
        self.parameters, self._sink = Parameters.of(parameters), sink
        self._rule = rule if isinstance(rule, tuple) else make_rule("flat", rule, list(parameters))
        self._sums: Sums = {}

    def result(self) -> Sums:
        """Returns the sums in the parameters' shapes, or nothing if a sink has taken them."""
        return {} if self._sink else self.parameters.shaped(self._sums)

    def add(self, gradients: dict[str, Gradients], count: int, scale: float = 1.0) -> torch.Tensor:
        """Clips and adds `scale` times each of `count` gradients, and returns their norms.

        It empties `gradients`, to free the factors early.
        """
        return in_full_precision(lambda: self._add(gradients, count, scale))

    def _add(self, gradients: dict[str, Gradients], count: int, scale: float) -> torch.Tensor:
        groups, limits = self._rule.groups, self.parameters.limits
        parts = self._sink.parts if self._sink else None
        factored = GradientBlocks(gradients, count, self.parameters.device, parts)
        squares = factored.squared_norms(groups)
        if scale != 1:
            squares = SquaredNorms(*(x * scale**2 for x in squares))
        weights, is_trusted = self._rule.weights(squares, limits, factored.max_error)
        if scale != 1:  # A scaled weight near underflow would lose its precision.
            weights = weights * scale
            is_normal = (weights == 0) | (weights.abs() > limits.tiny / limits.eps)
            is_trusted &= is_normal.view(-1, count).all(0)
        norms = (squares.value if groups is None else squares.value.sum(0)).sqrt()

        trusted = is_trusted.tolist()  # This is the one GPU sync of a usual microbatch.
        kept, exact = [i for i in range(count) if trusted[i]], []
        if len(kept) < count:
            weights = weights[..., kept]
            for i in sorted(set(range(count)) - set(kept)):
                norms[i], example = self._measure_exactly(factored, i, scale)
                exact += [example] if example else []
                if example and self._saturates_norms:
                    norms[i].clamp_(max=limits.max)

        for number, blocks in enumerate(factored.parts):
            sums = {} if self._sink else self._sums
            for block_weights in factored.weights_by_block(blocks[::-1], weights, groups):
                block = blocks.pop()  # It is freed before the next sums are allocated.
                for example in exact:
                    self._add_exactly(sums, block, example)
                if kept:  # The others are left out, because a weight of zero would keep a NaN.
                    block = block if len(kept) == count else block.select(kept)
                    block.add_weighted_sum(sums, block_weights)
            if self._sink:
                self._sink.add(number, sums)
        return norms

    def _measure_exactly(
        self, factored: GradientBlocks, example: int, scale: float
    ) -> tuple[torch.Tensor, _ExactExample | None]:
        """Forms the gradient, and returns its norm and how to add it: None if 0 or not finite."""
        norms, groups = factored.exact_norms(example), self._rule.groups
        if not norms:
            return torch.zeros((), device=self.parameters.device), None
        squares = (torch.stack(list(norms.values())) * scale).square()
        whole = squares.sum().sqrt()
        if not 0 < whole.item() < torch.inf:
            return whole, None
        if groups is None:
            weights = self._rule.exact_weights(whole[None])
        else:
            by_group = factored.by_group(squares, list(norms), groups).sqrt()
            weights = self._rule.exact_weights(by_group[:, None])[:, 0]
        return whole, _ExactExample(example, norms, weights * scale)

    def _add_exactly(self, sums: Sums, block: Block, exact: _ExactExample) -> None:
        grads = formed(block, exact.example)
        for name, x in grads.items():
            weight = exact.weights[self._rule.clipping.groups[name]].to(x.device)
            # Forming it again might round differently, so it is shrunk to the measured norm.
            shrink = (exact.norms[name].to(x.device) / exact_norm(x)).nan_to_num(0).clamp(max=1)
            x.copy_(x.to(torch.promote_types(x.dtype, torch.float64)) * (weight * shrink))
        add_to(sums, list(grads), list(grads.values()))
