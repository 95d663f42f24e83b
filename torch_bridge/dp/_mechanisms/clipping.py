"""The engine's `clipping` argument: a rule whose bound can change from step to step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jaxattn._core.options import check_positive
from torch_bridge._factors.rules import ClippingRule, WeightFn, make_rule

_RULES = ("flat", "per_layer", "automatic", "adaptive")


class Adaptive(NamedTuple):
    """Opacus' arguments for adaptive clipping (Andrew et al., arXiv:1905.03871)."""

    target_unclipped_quantile: float
    clipbound_learning_rate: float
    max_clipbound: float
    min_clipbound: float
    unclipped_num_std: float

    def gradient_multiplier(self, noise_multiplier: float) -> float:
        """Returns the gradient's noise that, with the count's, costs as much as the multiplier.

        This is the paper's Theorem 1. The count is centred, so one example moves it by 1/2.
        """
        if not noise_multiplier:
            return 0.0
        if noise_multiplier >= 2 * self.unclipped_num_std:
            raise ValueError(
                f"noise_multiplier must be below 2 * unclipped_num_std, got {noise_multiplier:g} "
                f"and {self.unclipped_num_std:g}; raise unclipped_num_std"
            )
        return (noise_multiplier**-2 - (2 * self.unclipped_num_std) ** -2) ** -0.5

    def next_bound(self, bound: float, noisy_count: float, expected_batch_size: float) -> float:
        """The real batch size has no noise, so the count is divided by the expected one."""
        excess = noisy_count / expected_batch_size + 0.5 - self.target_unclipped_quantile
        logarithm = math.log(bound) - self.clipbound_learning_rate * excess
        if logarithm >= math.log(self.max_clipbound):
            return self.max_clipbound
        return max(math.exp(logarithm), self.min_clipbound)


def centred_count(norms: torch.Tensor, bound: float) -> torch.Tensor:
    """Returns how many norms are within the bound, less half their number."""
    return (norms <= bound).sum() - len(norms) / 2


class ClippingSchedule:
    """Makes the rule for the current bound. Per-layer bounds keep their proportions."""

    def __init__(
        self,
        clipping: str | WeightFn,
        max_grad_norm: Any,
        module: torch.nn.Module,
        optimized: Sequence[str],
        options: dict[str, Any],
    ) -> None:
        """Removes adaptive clipping's arguments from `options`."""
        if not callable(clipping) and clipping not in _RULES:
            raise ValueError(f"clipping must be one of {_RULES} or a function, got {clipping!r}")
        self.adaptive = _take_adaptive(options, clipping == "adaptive")
        self._kind = "flat" if self.adaptive else clipping
        self._layer_bounds: Mapping[str, Any] | None = None
        names = list(trainable := trainable_parameters(module))
        if clipping == "per_layer" and _is_list(max_grad_norm):
            # As in Opacus, a list follows the optimizer's order, which may not be the model's.
            listed = [name for name in optimized if name in trainable]
            bounds = make_rule(clipping, max_grad_norm, listed).clipping.bounds
            max_grad_norm = dict(zip(listed, bounds, strict=True))
        if isinstance(max_grad_norm, Mapping):
            self._layer_bounds = dict(max_grad_norm)
        elif not _is_list(max_grad_norm):
            check_positive("max_grad_norm", max_grad_norm)
        rule = make_rule(self._kind, max_grad_norm, names)
        self.first_bound = check_positive("max_grad_norm", rule.sensitivity)
        name = "a function" if callable(clipping) else clipping
        self.summary = {"clipping": (name, self.adaptive), "max_grad_norm": rule.clipping.bounds}
        if callable(clipping):
            # It raises now if vmap cannot run the function.
            device = next(iter(trainable.values())).device
            rule.exact_weights(torch.ones(2, device=device))

    def rule(self, bound: float, names: Sequence[str]) -> ClippingRule:
        if self._layer_bounds is None:
            return make_rule(self._kind, bound, names)
        given = make_rule(self._kind, self._layer_bounds, names).clipping
        bounds = tuple(x * (bound / given.sensitivity) for x in given.bounds)
        return ClippingRule(given._replace(bounds=bounds, sensitivity=bound))


def trainable_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def _is_list(x: Any) -> bool:
    return isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 1


def _take_adaptive(options: dict[str, Any], is_adaptive: bool) -> Adaptive | None:
    given = {name: options.pop(name) for name in Adaptive._fields if name in options}
    if not is_adaptive:
        if given:
            raise TypeError(f"{next(iter(given))} needs clipping='adaptive'")
        return None
    if missing := [name for name in Adaptive._fields if name not in given]:
        raise TypeError(f"clipping='adaptive' needs {', '.join(missing)}")
    adaptive = Adaptive(*(check_positive(n, x, not n.endswith("bound")) for n, x in given.items()))
    if adaptive.target_unclipped_quantile > 1:
        quantile = adaptive.target_unclipped_quantile
        raise ValueError(f"target_unclipped_quantile must be at most 1, got {quantile}")
    if adaptive.max_clipbound <= adaptive.min_clipbound:
        raise ValueError(
            f"max_clipbound must be above min_clipbound, got {adaptive.max_clipbound} and "
            f"{adaptive.min_clipbound}"
        )
    return adaptive
