"""Adds examples' gradients to a total, so that none adds more than the clip norm."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from jaxattn._core.clipping import SquaredNorms
from torch_bridge._factors.blocks import Block, Sums, add_to
from torch_bridge._factors.factored import Factored, Parameters, exact_norm, formed
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.precision import in_full_precision
from torch_bridge._factors.rules import ClippingRule, make_rule


class Sink(Protocol):
    """Takes each microbatch's sums a part at a time, so that the whole sum never exists here."""

    @property
    def parts(self) -> Sequence[Sequence[str]]:
        """A partition of the trained parameters' names."""

    def add(self, part: int, sums: Sums) -> None:
        """Called once for each part, in order. A parameter without a gradient is missing."""


class _Direct(NamedTuple):
    """An example whose ghost norm is too uncertain, and which is clipped as a formed gradient."""

    example: int
    norms: dict[str, torch.Tensor]  # By parameter.
    weights: torch.Tensor  # `[groups]`, or just one.


class Total:
    """A running clipped sum. A number in place of a rule is the bound of flat clipping."""

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        rule: ClippingRule | float,
        sink: Sink | None = None,
        saturates_norms: bool = False,
    ) -> None:
        """With `saturates_norms`, the norm of an example that is added never overflows to inf."""
        self._saturates_norms = saturates_norms
        self.parameters, self._sink = Parameters.of(parameters), sink
        self._rule = rule if isinstance(rule, tuple) else make_rule("flat", rule, list(parameters))
        self._sums: Sums = {}

    def result(self) -> Sums:
        """Returns the sums in the parameters' shapes, or nothing if a sink has taken them."""
        return {} if self._sink else self.parameters.shaped(self._sums)

    def add(self, found: dict[str, Gradients], count: int, scale: float = 1.0) -> torch.Tensor:
        """Clips `scale` times each of `count` gradients, and returns the norms. Empties `found`."""
        return in_full_precision(lambda: self._add(found, count, scale))

    def _add(self, found: dict[str, Gradients], count: int, scale: float) -> torch.Tensor:
        groups, limits = self._rule.groups, self.parameters.limits
        parts = self._sink.parts if self._sink else None
        factored = Factored(found, count, self.parameters.device, parts)
        squares = factored.squared_norms(groups)
        if scale != 1:
            squares = SquaredNorms(*(x * scale**2 for x in squares))
        weights, is_trusted = self._rule.weights(squares, limits, factored.most_error)
        if scale != 1:  # The weights must stay clear of the subnormal numbers.
            weights = weights * scale
            is_normal = (weights == 0) | (weights.abs() > limits.tiny / limits.eps)
            is_trusted &= is_normal.view(-1, count).all(0)
        norms = (squares.value if groups is None else squares.value.sum(0)).sqrt()

        trusted = is_trusted.tolist()  # The one time that the host waits for a GPU.
        kept, direct = [i for i in range(count) if trusted[i]], []
        if len(kept) < count:
            weights = weights[..., kept]
            for i in sorted(set(range(count)) - set(kept)):
                norms[i], example = self._measure_directly(factored, i, scale)
                direct += [example] if example else []
                if example and self._saturates_norms:
                    norms[i].clamp_(max=limits.max)

        for number, blocks in enumerate(factored.parts):
            sums = {} if self._sink else self._sums
            for own_weights in factored.weights_by_block(blocks[::-1], weights, groups):
                block = blocks.pop()  # It is freed before the next sums are allocated.
                for example in direct:
                    self._add_directly(sums, block, example)
                if kept:  # The others are left out, because a weight of zero would keep a NaN.
                    block = block if len(kept) == count else block.select(kept)
                    block.add_weighted_sum(sums, own_weights)
            if self._sink:
                self._sink.add(number, sums)
        return norms

    def _measure_directly(
        self, factored: Factored, example: int, scale: float
    ) -> tuple[torch.Tensor, _Direct | None]:
        """Returns the example's norm, and how to add it, unless it is zero or not finite."""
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
        return whole, _Direct(example, norms, weights * scale)

    def _add_directly(self, sums: Sums, block: Block, direct: _Direct) -> None:
        grads = formed(block, direct.example)
        for name, x in grads.items():
            weight = direct.weights[self._rule.clipping.groups[name]].to(x.device)
            # Should a library round differently this time, no more is added than was measured.
            shrink = (direct.norms[name].to(x.device) / exact_norm(x)).nan_to_num(0).clamp(max=1)
            x.copy_(x.to(torch.promote_types(x.dtype, torch.float64)) * (weight * shrink))
        add_to(sums, list(grads), list(grads.values()))
