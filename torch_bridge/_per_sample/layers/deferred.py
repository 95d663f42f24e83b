"""A tensor that is not computed until something other than a layer rule needs its values."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from torch_bridge._compat import functorch, modes, pytree, tensors
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code
from torch_bridge._per_sample.guards.watch import DESCRIBING

_UNSEEN = (
    "a head's logits, or a tensor made from expert weights, is used where Python cannot see it; "
    "use torch functions"
)


class Deferred(torch.Tensor):
    """Stands for `compute()`, which would take much memory: logits, or each example's experts.

    A rule reads `recipe` instead. That is None once the tensor exists, because it may then change.
    """

    recipe: Any
    _source: "Deferred | None"
    _derived: list[weakref.ref["Deferred"]]  # Those whose recipes assume that it is unchanged.
    _compute: Callable[[], torch.Tensor]
    _value: torch.Tensor

    @classmethod
    def of(
        cls,
        recipe: Any,
        compute: Callable[[], torch.Tensor],
        shape: tuple[int, ...],
        like: torch.Tensor,
        anchor: torch.Tensor,
        source: torch.Tensor,
    ) -> Self:
        """`compute` makes the tensor from `source`, which may be deferred too.

        `anchor` is a leaf that the backward pass reaches, so that no gradient is lost unseen.
        """
        form = cls, shape, like.dtype, like.device
        self = functorch.outside_vmap(_Placeholder.apply, anchor, form)
        self.recipe, self._compute, self._source, self._derived = recipe, compute, None, []
        if isinstance(source, Deferred):
            self._source = source
            source._derived.append(weakref.ref(self))
        return self

    @runs_users_code
    def computed(self) -> torch.Tensor:
        if self.recipe is not None and self._source is not None:
            self._source.computed()  # That computes this tensor too, unless it is doing so now.
        if self.recipe is not None:
            with torch.enable_grad():  # It is made from detached tensors where grad mode was off.
                self._value = self._compute()
            self.recipe = None
            for reference in self._derived:
                if (other := reference()) is not None:
                    other.computed()
        return self._value

    @classmethod
    @runs_users_code
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIBING and args[0].recipe is not None:
            with modes.no_subclass_handlers():
                return func(*args, **kwargs or {})
        args, kwargs = pytree.tree_map_only(Deferred, Deferred.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NeedsLoopError(_UNSEEN)


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, form: Any) -> torch.Tensor:
        return tensors.without_data(*form)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        raise NeedsLoopError(_UNSEEN)
