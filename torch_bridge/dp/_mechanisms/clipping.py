"""The engine's `clipping` argument: a rule whose bound can change from step to step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from jaxattn._core.options import check_positive
from jaxattn._mechanisms.adaptive import take_adaptive
from torch_bridge._factors.rules import ClippingRule, WeightFn, make_rule

_RULES = ("flat", "per_layer", "automatic", "adaptive")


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
        self.adaptive = take_adaptive(options, clipping == "adaptive")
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
