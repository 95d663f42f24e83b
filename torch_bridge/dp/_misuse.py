"""Catches habits of ordinary training loops that would have no effect here, or break privacy."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from opacus.optimizers import DPOptimizer

from torch_bridge._compat.tensors import version_of

USE_BACKWARD = "call optimizer.backward(loss_fn, batch) in place of loss.backward()"
SKIPPED_BATCH = (
    "the training loop skipped a batch, but epsilon holds only if every batch gets its step: a "
    "missing step reveals that the batch was empty, or whatever else made the loop skip it. Remove "
    "the skip; backward and step accept an empty batch."
)

# Opacus' `step` uses these members of its optimizer, and ours does not.
_UNUSED_METHODS = {
    name: getattr(DPOptimizer, name) for name in ("clip_and_accumulate", "add_noise", "scale_grad")
}
_MOST_WATCHED_ELEMENTS = 2**16

_Stamps = dict[torch.Tensor, tuple[torch.Tensor, int]]  # Each parameter's `.grad` and its version.


def refuse_changes_to_the_mechanism(optimizer: Any, is_secure: bool) -> None:
    methods = {name: getattr(optimizer, name) for name in _UNUSED_METHODS}
    changed = [n for n, x in methods.items() if getattr(x, "__func__", x) is not _UNUSED_METHODS[n]]
    changed += ["generator"] if optimizer.generator else []
    changed += ["secure_mode"] if optimizer.secure_mode and not is_secure else []
    if changed:
        raise ValueError(
            f"cannot honour a changed optimizer.{changed[0]}: the engine clips and adds noise "
            "itself. Pass clipping or noise to make_private, or secure_mode to PrivacyEngine; to "
            "work on the noisy gradients, use optimizer.attach_step_hook"
        )


def names_of(parameters: list[torch.Tensor], module: torch.nn.Module) -> list[str]:
    names: dict[torch.Tensor, str] = {p: name for name, p in module.named_parameters()}
    for p in parameters:
        if p not in names:
            raise ValueError(
                f"optimizer has a parameter of shape {tuple(p.shape)} that is not in module; "
                "register it on the module, so that its gradient can be clipped"
            )
    return [names[p] for p in parameters]


class GradientGuard:
    """Detects writes to `.grad`, which only the step may fill, and parameters that go untrained."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._warned_of: set[str] = set()
        self._ours: _Stamps = {}
        self._after_backward: _Stamps = {}

    def warn_of_untrained(self, optimized: Iterable[Any]) -> None:
        """Names each trainable parameter that is not in `optimized`, once."""
        optimized, named = set(optimized), self._module.named_parameters()
        left_out = [name for name, p in named if p.requires_grad and p not in optimized]
        if new := [name for name in left_out if name not in self._warned_of]:
            more = f" and {len(new) - 3} more" if len(new) > 3 else ""
            warnings.warn(
                f"{', '.join(new[:3])}{more}: trainable, but not in the optimizer. Such a "
                "parameter counts towards each example's norm, yet gets no .grad and is never "
                "trained. Add it to the optimizer, or freeze it with requires_grad_(False).",
                stacklevel=3,
            )
            self._warned_of.update(new)

    def trust(self, parameters: list[torch.Tensor]) -> None:
        """Records the current `.grad` tensors as the private step's own, and forgets all others."""
        self._ours, self._after_backward = _stamps(parameters), {}

    def watch(self, parameters: list[torch.Tensor]) -> None:
        """Gives small parameters a `.grad` of zeros, so that `clip_grad_norm_` leaves a trace."""
        smallest = min((p.numel() for p in parameters), default=0)
        for p in parameters:
            if p.grad is None and p.numel() <= max(smallest, _MOST_WATCHED_ELEMENTS):
                p.grad = torch.zeros_like(p)
                self._ours[p] = (p.grad, version_of(p.grad))
        self._after_backward = _stamps(parameters)

    def checked(self, optimized: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the parameters by name, and raises if one has a gradient that was not clipped."""
        parameters = dict(zip(names_of(optimized, self._module), optimized, strict=True))
        written = []
        for name, p in parameters.items():
            if p.grad is None or _is_unchanged(p, self._ours):
                continue
            if p.grad.to_dense().any():
                raise RuntimeError(
                    f"{name}.grad holds a gradient that was not clipped; call "
                    f"optimizer.zero_grad(), and {USE_BACKWARD}"
                )
            if p in self._after_backward and not _is_unchanged(p, self._after_backward):
                written.append(name)
        if written:
            warnings.warn(
                f"{written[0]}.grad was changed between backward and step, as by clip_grad_norm_ "
                "or clip_grad_value_. That has no effect, because only step fills .grad. To change "
                "the noisy gradients, use optimizer.attach_step_hook.",
                stacklevel=4,
            )
        return parameters


def _stamps(parameters: list[torch.Tensor]) -> _Stamps:
    return {p: (p.grad, version_of(p.grad)) for p in parameters if p.grad is not None}


def _is_unchanged(parameter: torch.Tensor, stamps: _Stamps) -> bool:
    grad, version = stamps.get(parameter, (None, 0))
    return grad is not None and parameter.grad is grad and version_of(grad) == version
