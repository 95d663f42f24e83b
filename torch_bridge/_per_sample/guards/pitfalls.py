"""Detects calls that run without error, but do not do what their author meant in this loss."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._compat import pytree
from torch_bridge._per_sample.fallback import runs_users_code

_POSITION_OF_TARGET = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}
_WEIGHTS_CANCEL = (
    "the loss has class weights and reduction='mean', which divides by the weights of the labels. "
    "It sees one example at a time, so the weights cancel and have no effect. Use "
    "reduction='sum', which multiplies each example's loss by its weight"
)


def note_class_weights(func: Any, args: Any, kwargs: Any, remarks: dict[str, None]) -> None:
    position = _POSITION_OF_TARGET.get(getattr(func, "__name__", ""))
    if position is None or position >= len(args) or kwargs.get("weight") is None:
        return
    target, is_mean = args[position], kwargs.get("reduction", "mean") == "mean"
    is_ragged = getattr(type(target), "is_ragged", False)
    if is_mean and not is_ragged and not target.is_floating_point() and target.numel() == 1:
        remarks[_WEIGHTS_CANCEL] = None


def refusing_captures(operator: Any, function: Any) -> Any:
    """Wraps a higher-order operator's `function`, to raise if it captures a trained tensor.

    torch.compile would make such a tensor an operand of the operator. It is off within a loss, so
    the tensor's gradient would be lost.
    """
    unchecked = [_RefusingGradients(operator.__name__)]

    @runs_users_code
    def checked(*args: Any) -> Any:
        if unchecked:
            inputs = pytree.tree_map_only(torch.Tensor, torch.detach, args)
            with unchecked.pop():
                function(*inputs)
        return function(*args)

    return checked


class _RefusingGradients(TorchFunctionMode):
    def __init__(self, operator_name: str) -> None:
        super().__init__()
        self._operator_name = operator_name

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(getattr(x, "requires_grad", False) for x in pytree.tree_leaves((args, kwargs))):
            raise ValueError(
                f"a function given to the operator {self._operator_name} captures a tensor that "
                "needs a gradient, which would be lost; pass it as an operand, or write that step "
                "in plain Python"
            )
        return func(*args, **kwargs or {})
