"""Evaluates a loss in float64 at parameters that are a small step away, without writing to them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import pytree
from torch_bridge._per_sample.batch_of_one.probes import NoDropout
from torch_bridge._per_sample.guards.loss_mode import METADATA_CALLS

_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_NARROW = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)


class Displaced(NoDropout):
    """Gives each call float64 copies of its operands, with a step added to some parameters.

    Autograd treats some results as constants: those that are detached or computed under `no_grad`,
    masks and indices, and an embedding's padding. A first run without a step records them, and
    later runs reuse their values. So finite differences measure the derivative that autograd should
    give.

    Attributes:
        constants: The calls that gave such results, and the results, in order.
        is_exact: False if some call, such as a quantised layer, did not compute in float64.
        moved: The ids of the parameters to which a step has been added.
    """

    def __init__(
        self,
        steps: Mapping[int, Callable[[], torch.Tensor]],
        constants: list[tuple[Any, torch.Tensor]] | None = None,
    ) -> None:
        """`steps` maps parameter ids to functions, so only one step is in memory at a time."""
        super().__init__()
        self._steps, self._replayed = steps, None if constants is None else iter(constants)
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.constants: list[tuple[Any, torch.Tensor]] = []
        self.is_exact, self.moved = True, set[int]()
        self._is_under_no_grad = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA_CALLS:
            return func(*args, **kwargs or {})
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_differentiable = any(x.requires_grad for x in operands)
        args, kwargs = pytree.tree_map(self._operand, (args, kwargs))
        if dtype := _own_precision(func, operands):
            args, kwargs = pytree.tree_map(lambda x: _narrowed(x, dtype), (args, kwargs))
        func = torch.Tensor.double if func in _CASTS else func
        had_grad_mode = torch.is_grad_enabled()
        result = super().__torch_function__(func, types, args, kwargs)
        if had_grad_mode:  # `no_grad` turns it off by a call that a mode sees.
            self._is_under_no_grad = not torch.is_grad_enabled()
        if type(result) is not torch.Tensor:
            return result
        if result.dtype in _NARROW:
            self.is_exact &= not is_differentiable
            result = result.to(_widened(result.dtype))
        # An `autograd.Function` also runs without grad mode, and yet is differentiated.
        may_be_detached = (
            had_grad_mode or self._is_under_no_grad or torch.is_inference_mode_enabled()
        )
        if is_differentiable and may_be_detached and not result.requires_grad:
            return self._constant(func, result)
        if func is F.embedding and (padding := (kwargs or {}).get("padding_idx")) is not None:
            is_padding = args[0] == padding % len(args[1])
            return self._constant(func, result.detach()).where(is_padding[..., None], result)
        return result

    def _operand(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return _widened(x)
        if type(x) is torch.nn.Parameter:
            wide = x.to(_widened(x.dtype)).requires_grad_(x.requires_grad)
            if id(x) not in self._steps:
                return wide
            self.moved.add(id(x))
            return (wide + self._steps[id(x)]()).requires_grad_()
        if type(x) is not torch.Tensor or x.dtype not in _NARROW:
            return x
        if id(x) not in self._copies:  # One copy for the whole run, so that a write to it lasts.
            self._copies[id(x)] = x, x.to(_widened(x.dtype))
        return self._copies[id(x)][1]

    def _constant(self, func: Any, result: torch.Tensor) -> torch.Tensor:
        if self._replayed is None:
            self.constants.append((func, result.clone()))
            return result
        recorded_func, recorded = next(self._replayed, (None, result))
        if recorded_func != func or recorded.shape != result.shape:
            raise RuntimeError("the step has changed the path through the loss")
        return recorded.clone()


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float64) if dtype in _NARROW else dtype


def _narrowed(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if type(x) is torch.Tensor and x.dtype == torch.float64 else x


def _own_precision(func: Any, operands: list[torch.Tensor]) -> torch.dtype | None:
    """The dtype for a call without a float64 kernel: one on a quantised weight, or one of ours."""
    for x in operands:
        if type(x) not in (torch.Tensor, torch.nn.Parameter) and x.dtype in _NARROW:
            return x.dtype
    is_ours = (getattr(func, "__module__", None) or "").startswith("torch_bridge.")
    return torch.float32 if is_ours else None
