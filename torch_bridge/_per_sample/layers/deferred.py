"""A lazy tensor, which is materialised only when a call without a rule needs its values."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from torch_bridge._compat import functorch, modes, pytree, tensors
from torch_bridge._per_sample.fallback import ESCAPED, NeedsLoopError, runs_users_code
from torch_bridge._per_sample.guards.escapes import Escaped
from torch_bridge._per_sample.guards.loss_mode import METADATA_CALLS

_UNSEEN = (
    "a head's logits, or a tensor made from expert weights, is used where Python cannot see it; "
    "use torch functions"
)


class Deferred(torch.Tensor):
    """Stands for `compute()`, which would take much memory: logits, or each example's experts.

    Rules read `recipe` instead of the values. It becomes None once the tensor is materialised,
    because the loss may then write into the tensor.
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
        """Returns a stand-in for `compute()`, which makes it from `source`, perhaps also deferred.

        The stand-in depends on the leaf `anchor`, so that a gradient which reaches it raises an
        error instead of being lost.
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
        """Materialises it and all related deferred tensors, which a write could now outdate."""
        if self.recipe is not None:
            pending = [self]
            while pending[0]._source is not None and pending[0]._source.recipe is not None:
                pending[0] = pending[0]._source
            # This use may be under `no_grad`, but a later one may need gradients. `compute` turns
            # them off again if the tensor was made without them.
            with torch.inference_mode(False), torch.enable_grad():
                while pending:
                    pending += pending.pop()._compute_once()
        if type(self._value) is Escaped:
            raise RuntimeError(ESCAPED)
        return self._value

    @runs_users_code
    def _compute_once(self) -> list["Deferred"]:
        """Returns the tensors that derive from this one."""
        if self.recipe is not None:
            self._value = self._compute()
            self.recipe = self._source = None
            del self._compute  # It holds the source, which is as large.
        return [x for reference in self._derived if (x := reference()) is not None]

    @classmethod
    @runs_users_code
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA_CALLS and args[0].recipe is not None:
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
