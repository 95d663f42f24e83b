"""Turns norms into clipping weights, by a rule that both packages share or by a user's function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jaxattn._core.clipping import SquaredNorms, clipping_weights, exact_weight
from jaxattn._core.clipping_rules import Clipping, check_clipping
from torch_bridge._factors.arithmetic import sent_to
from torch_bridge._factors.factored import ParameterGroups

WeightFn = Callable[[torch.Tensor], torch.Tensor]


class ClippingRule(NamedTuple):
    """A clipping rule with its bounds, which gives each example a weight from its norm.

    Norms and weights are `[examples]`, or `[groups, examples]` under per-layer clipping.
    """

    clipping: Clipping
    weight_fn: WeightFn | None = None  # The user's function, in place of flat clipping's formula.

    @property
    def sensitivity(self) -> float:
        """The most that one example adds to the whole sum, in L2 norm."""
        return self.clipping.sensitivity

    @property
    def groups(self) -> ParameterGroups | None:
        return self.clipping.groups if self.clipping.rule == "per_layer" else None

    def weights(
        self, squares: SquaredNorms, limits: torch.finfo, max_error: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the weights, and a mask of the examples whose norm is certain enough for them."""
        bounds, rule = self._bounds(squares.value), self.clipping.rule
        weights, is_trusted = clipping_weights(torch, squares, bounds, limits, max_error, rule)
        if not self.weight_fn:
            return weights, is_trusted
        value, error, underflow = squares
        largest_norms = (value + limits.eps * error + underflow).sqrt()
        weights = _user_weights(self.weight_fn, value.sqrt(), bounds / largest_norms)
        return weights, is_trusted & (weights.abs() < limits.max**0.5)  # No factor may overflow.

    def exact_weights(self, norms: torch.Tensor) -> torch.Tensor:
        """Returns the weights for norms that were measured on formed gradients."""
        bounds = self._bounds(norms)
        if self.weight_fn:
            return _user_weights(self.weight_fn, norms, bounds / norms)
        return exact_weight(torch, norms, bounds, self.clipping.rule)

    def _bounds(self, like: torch.Tensor) -> torch.Tensor:
        if self.groups is None:
            return like.new_full((), self.clipping.bounds[0])
        return sent_to(self.clipping.bounds, like.device, like.dtype)[:, None]


def make_rule(clipping: str | WeightFn, max_grad_norm: Any, names: Sequence[str]) -> ClippingRule:
    """Validates the user's `clipping` and `max_grad_norm`, and returns the rule.

    `clipping` is a rule's name, or a function from one example's norm to its weight. `names` are
    those of the trained parameters, in the model's order.
    """
    if callable(clipping):
        return ClippingRule(check_clipping("flat", max_grad_norm, names), clipping)
    return ClippingRule(check_clipping(clipping, max_grad_norm, names))


def _user_weights(weight_fn: WeightFn, norms: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """Applies the user's function, and clamps its weights to `limit` to keep the sensitivity.

    It runs under vmap, so that no weight can depend on another example.
    """
    weigh = torch.vmap(lambda norm: torch.as_tensor(weight_fn(norm), device=norm.device))
    try:
        weights = weigh(norms.clone())
    except RuntimeError as error:
        raise ValueError(
            "the clipping function must map one norm, a scalar tensor, to its weight by torch "
            "operations that vmap can run: use torch.clamp and torch.where in place of min and if"
        ) from error
    if weights.shape != norms.shape:
        shape = tuple(weights.shape[1:])
        raise ValueError(f"the clipping function must return a scalar, got shape {shape}")
    return weights.detach().to(norms).clamp(-limit, limit).nan_to_num(0, 0, 0)
