"""A parameter as a layer rule sees it, and helpers for transposes and autocast."""

from typing import Any, NamedTuple

import torch

from torch_bridge._factors.gradients import Gradients, Lookups

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Weight(NamedTuple):
    """A parameter or its transpose, and where its examples' gradients are collected."""

    value: Any  # Detached, and None for an absent one.
    gradients: Gradients | None = None  # None for a frozen one.
    transposed: bool = False
    subclass: torch.Tensor | None = None  # The parameter, if it is of a tensor subclass.
    # For a weight that was computed from parameters, its tensor in autograd's graph. That tensor's
    # backward pass propagates the factors, so they must be recorded before it runs.
    result: torch.Tensor | None = None

    def flipped(self) -> "Weight":
        value, gradients, transposed, subclass, result = self
        return Weight(value.mT, gradients, not transposed, subclass, result)

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        if self.gradients:
            self.gradients.add_product(*((right, left) if self.transposed else (left, right)))

    def add_lookups(self, *entries: torch.Tensor, is_even: bool) -> None:
        if self.gradients:
            example, index, values = entries
            lookups = Lookups(int(self.transposed), example, index, values, is_even)
            self.gradients.lookups.append(lookups)


ABSENT = Weight(None)  # An optional parameter, such as a bias, that a layer does not have.


def swaps_last_axes(func: Any, axes: tuple[int, ...], rank: int) -> bool:
    """Whether this call of one of the transposing functions swaps just the last two axes."""
    if axes:
        return {axis % rank for axis in axes} == {rank - 2, rank - 1}
    return rank == 2 or func == torch.Tensor.mT.__get__  # type: ignore[attr-defined]


def is_autocasting(x: torch.Tensor) -> bool:
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def as_autocast_would(x: Any) -> Any:
    """Returns a product's operand as autocast hands it to the product."""
    if isinstance(x, torch.Tensor) and is_autocasting(x) and x.dtype in _AUTOCAST_DTYPES:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x
