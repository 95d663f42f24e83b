"""The public `compile`. It only marks a loss; the traces are cached with the model."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch

from jaxattn._core.callables import wrapping_chain
from torch_bridge._per_sample.guards.loss_mode import current_loss_mode

Loss = TypeVar("Loss", bound=Callable[..., Any])

NOT_RECOGNISED = (
    "a loss from torch_bridge.compile is not compiled here, because another loss calls it; compile "
    "the outermost function, which is the one that you pass as loss_fn"
)


class Settings(NamedTuple):
    """The arguments of `compile`. `must_compile` is its `fullgraph`."""

    backend: Any
    options: dict[str, Any]  # For torch.compile.
    must_compile: bool


class CompiledLoss:
    """A loss, with the settings by which the per-sample functions compile it."""

    def __init__(self, loss_fn: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, loss_fn, updated=())
        self.__wrapped__, self.jaxattn_settings = loss_fn, settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (loss_mode := current_loss_mode()):
            loss_mode.remarks[NOT_RECOGNISED] = None
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickles by name if it decorates a global function, since it has replaced that name."""
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return CompiledLoss, (self.__wrapped__, self.jaxattn_settings)

    def __repr__(self) -> str:
        return f"torch_bridge.compile({self.__wrapped__!r})"


def compile(loss_fn: Loss, backend: Any = "inductor", **options: Any) -> Loss:
    """Returns a loss whose per-sample gradients are traced once, and then replayed without Python.

    It is still an ordinary loss. `clipped_grad_sum`, `factored_grads`, `per_sample_grads`, `verify`
    and a private optimizer's `backward` recognise it. It is traced again whenever something that
    it has read changes, other than a tensor's values. A loss that cannot be compiled runs
    uncompiled, with a warning that gives the cause.

    Args:
        loss_fn: `loss_fn(model, batch)`, as for `per_sample_grads`.
        backend: A back end of `torch.compile`. "eager" needs no compiler, and is ready at once.
        options: Further arguments of `torch.compile`, such as `mode="reduce-overhead"` for CUDA
            graphs. With `fullgraph=True`, a loss that cannot be compiled raises an error.
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, got {type(loss_fn).__name__}")
    if options.pop("dynamic", None):
        raise ValueError(
            "cannot honour dynamic=True, because each trace has fixed shapes; pad the examples to "
            "a few lengths. The number of examples may vary without it"
        )
    must_compile, is_disabled = (bool(options.pop(x, False)) for x in ("fullgraph", "disable"))
    if backend != "eager":
        torch.compile(abs, backend=backend, **options)  # Raises for an unknown back end or option.
    elif given := [name for name, x in options.items() if x is not None]:
        raise ValueError(f'cannot honour {given[0]} with backend="eager"; use backend="inductor"')
    plain: Any = loss_fn.__wrapped__ if isinstance(loss_fn, CompiledLoss) else loss_fn
    settings = Settings(backend, options, must_compile)
    return plain if is_disabled else cast(Loss, CompiledLoss(plain, settings))


def settings_of(loss_fn: Any) -> Settings | None:
    """Returns a compiled loss's settings, also through wrappers, which are compiled with it."""
    compiled = (x for x in wrapping_chain(loss_fn) if type(x) is CompiledLoss)
    return next((x.jaxattn_settings for x in compiled), None)
