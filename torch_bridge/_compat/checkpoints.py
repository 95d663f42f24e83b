"""Intercepts the start of a gradient checkpoint, for which torch has no hook.

Callers import `checkpoint` by name, so patching that function would miss them. But every checkpoint
calls either a private generator or `CheckpointFunction.apply`, and torch looks those up on each
call.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Generator
from typing import Any, Protocol

import torch
import torch.utils.checkpoint

from torch_bridge._cleanup import SharedOverride
from torch_bridge._compat.probes import expect, first_failure, probe, sample, unsupported

Steps = Generator[None, None, None]  # It yields once, while the first forward pass runs.

_TORCH: Any = torch.utils.checkpoint
# In releases that have the first, the second only forwards to it.
_GENERATORS = (
    "_checkpoint_without_reentrant_generator_impl",
    "_checkpoint_without_reentrant_generator",
)
# This module imports the generator by name, so it must be patched too.
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"
_SUBJECT = "how a gradient checkpoint starts"


@dataclasses.dataclass
class Checkpoint:
    """A checkpoint that is about to start, in the same form for every release of torch."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    preserves_rng_state: bool
    has_contexts: bool  # Whether `context_fn` was given, as in selective checkpointing.
    # `start(function, args)` starts it. torch saves `args`, and recomputes by calling `function`.
    start: Callable[[Callable[..., Any], tuple[Any, ...]], Steps]


class Interceptor(Protocol):
    """Handles each of torch's two kinds of checkpoint in place of torch."""

    def non_reentrant(self, checkpoint: Checkpoint) -> Steps: ...

    def reentrant(
        self, apply: Callable[..., Any], function: Any, preserve_rng_state: bool, *args: Any
    ) -> Any:
        """Replaces `CheckpointFunction.apply`. `apply` is the original, and takes the rest."""


def failure() -> str | None:
    """Returns why an `Interception` would miss some checkpoints on this torch, or None."""
    if reason := first_failure(_non_reentrant, _reentrant):
        return reason
    if _COMPOSABLE in sys.modules and _generator_name() not in vars(sys.modules[_COMPOSABLE]):
        return str(unsupported("torch", _SUBJECT, "composable checkpoints bypass our hook"))
    return None


class Interception:
    """Sends every thread's checkpoints to an interceptor, from `acquire` until `release`."""

    def __init__(self, interceptor: Interceptor) -> None:
        self._overrides = {
            _non_reentrant: _generator_override(interceptor.non_reentrant),
            _reentrant: _apply_override(interceptor.reentrant),
        }

    def acquire(self, user: object) -> None:
        for kind, override in self._overrides.items():
            if kind.holds:
                override.acquire(user)

    def release(self, user: object) -> None:
        for override in self._overrides.values():
            override.release(user)


def _generator_name() -> str:
    return next((name for name in _GENERATORS if hasattr(_TORCH, name)), _GENERATORS[0])


def _generator_override(intercept: Callable[[Checkpoint], Steps]) -> SharedOverride:
    def write(generator: Any) -> None:
        for module in (_TORCH, sys.modules.get(_COMPOSABLE)):
            if hasattr(module, name := _generator_name()):
                setattr(module, name, generator)

    def replace(original: Any) -> Any:
        describe = _describer(original)
        return lambda *args, **kwargs: intercept(describe(*args, **kwargs))

    return SharedOverride(lambda: getattr(_TORCH, _generator_name()), write, replace)


def _apply_override(intercept: Callable[..., Any]) -> SharedOverride:
    def write(apply: Any) -> None:
        if apply is not None:
            _TORCH.CheckpointFunction.apply = apply
        elif "apply" in vars(_TORCH.CheckpointFunction):
            del _TORCH.CheckpointFunction.apply  # torch's own is inherited.

    def replace(_: Any) -> Any:
        return staticmethod(functools.partial(intercept, _TORCH.CheckpointFunction.apply))

    return SharedOverride(lambda: vars(_TORCH.CheckpointFunction).get("apply"), write, replace)


@functools.lru_cache(1)
def _describer(generator: Any) -> Callable[..., Checkpoint]:
    """Returns a function that takes the generator's arguments, and makes a `Checkpoint` of them.

    Options that we do not know are passed on unchanged.
    """
    parameters = inspect.signature(generator).parameters

    def describe(function: Any, args: Any, kwargs: Any, options: Any, start: Any) -> Checkpoint:
        preserves, contexts = (
            options.get(name, parameters[name].default)
            for name in ("preserve_rng_state", "context_fn")
        )
        has_contexts = contexts is not _TORCH.noop_context_fn
        return Checkpoint(function, tuple(args), kwargs, preserves, has_contexts, start)

    def with_options_last(function: Any, args: Any, kwargs: Any, **options: Any) -> Checkpoint:
        return describe(
            function, args, kwargs, options, lambda f, x: generator(f, x, kwargs, **options)
        )

    def with_options_first(function: Any, /, *given: Any, **kwargs: Any) -> Checkpoint:
        options = dict(zip(names[1 : names.index("args")], given, strict=False))
        values, args = given[: len(options)], given[len(options) :]
        return describe(
            function, args, kwargs, options, lambda f, x: generator(f, *values, *x, **kwargs)
        )

    names = list(parameters)
    is_variadic = parameters["args"].kind is inspect.Parameter.VAR_POSITIONAL
    return with_options_first if is_variadic else with_options_last


def _power(x: torch.Tensor, exponent: int = 2) -> torch.Tensor:
    return x**exponent


def _checkpoint_under(override: SharedOverride, x: torch.Tensor, **options: Any) -> Any:
    override.acquire(override)
    try:
        return _TORCH.checkpoint(_power, x, preserve_rng_state=False, **options)
    finally:
        override.release(override)


@probe(_SUBJECT)
def _non_reentrant() -> None:
    """A checkpoint must reach the interceptor, and recompute with the function that it gives."""
    x, seen = sample(2).requires_grad_(), []

    def intercept(checkpoint: Checkpoint) -> Steps:
        if checkpoint.function is not _power:  # This checkpoint is another thread's.
            return checkpoint.start(checkpoint.function, checkpoint.args)
        options = checkpoint.preserves_rng_state, checkpoint.has_contexts
        seen.append((*map(id, checkpoint.args), checkpoint.kwargs, *options))
        return checkpoint.start(lambda y, **named: _power(2 * y, **named), (5 * x,))

    out = _checkpoint_under(_generator_override(intercept), x, exponent=3, use_reentrant=False)
    expect(seen == [(id(x), {"exponent": 3}, False, False)], "our hook is bypassed")
    (grad,) = torch.autograd.grad(out.sum(), x)
    expect(grad.tolist() == [0, 3 * 10**2], "it does not recompute with the function it is given")


@probe(_SUBJECT)
def _reentrant() -> None:
    x = sample(2).requires_grad_()
    override = _apply_override(lambda apply, *given: given if given[0] is _power else apply(*given))
    seen = _checkpoint_under(override, x, use_reentrant=True)
    expect(type(seen) is tuple and seen == (_power, False, x), "a reentrant one bypasses our hook")
