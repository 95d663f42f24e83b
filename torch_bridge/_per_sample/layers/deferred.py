"""A tensor that is not computed until something other than a layer rule needs its values."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._compat import functorch, modes, pytree, tensors
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code
from torch_bridge._per_sample.guards.watch import DESCRIBING

_UNSEEN = (
    "a tensor made from expert weights is used where Python cannot see it; use torch functions"
)


class Deferred(torch.Tensor):
    """Stands for `compute()`, which would take examples times the experts' weights of memory.

    A rule reads `recipe` instead. That is None once the tensor exists, because it may then change.
    """

    recipe: Any
    derived: list[weakref.ref["Deferred"]]  # Those whose recipes assume that it is unchanged.
    _compute: Callable[[], torch.Tensor]
    _value: torch.Tensor

    @staticmethod
    def of(
        recipe: Any,
        compute: Callable[[], torch.Tensor],
        shape: tuple[int, ...],
        like: torch.Tensor,
        anchor: torch.Tensor,
    ) -> "Deferred":
        """`anchor` is a leaf that the backward pass reaches, so that no gradient is lost unseen."""
        self = functorch.outside_vmap(_Placeholder.apply, anchor, (shape, like.dtype, like.device))
        self.recipe, self._compute, self.derived = recipe, compute, []
        return self

    @runs_users_code
    def computed(self) -> torch.Tensor:
        if self.recipe is not None:
            with torch.enable_grad():  # It is made from detached tensors where grad mode was off.
                self._value = self._compute()
            self.recipe = None
            for reference in self.derived:
                if (other := reference()) is not None:
                    other.computed()
        return self._value

    @classmethod
    @runs_users_code
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIBING and args[0].recipe is not None:
            with modes.no_subclass_handlers():
                return func(*args, **kwargs or {})
        args, kwargs = pytree.tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NeedsLoopError(_UNSEEN)


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, form: Any) -> torch.Tensor:
        shape, dtype, device = form
        return tensors.without_data(Deferred, shape, dtype, device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        raise NeedsLoopError(_UNSEEN)
