"""Lets us step in where torch starts a gradient checkpoint, for which it has no hook.

Callers import `checkpoint` by name, so replacing that would miss them. But every checkpoint starts
either a private generator or `CheckpointFunction.apply`, and torch looks those up on each call.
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
from torch_bridge._compat.probes import expect, probe, unsupported

Steps = Generator[None, None, None]  # It yields once, while the first forward pass runs.

_TORCH: Any = torch.utils.checkpoint
# Where torch has the first, the second only forwards to it.
_GENERATORS = (
    "_checkpoint_without_reentrant_generator_impl",
    "_checkpoint_without_reentrant_generator",
)
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"  # It imports one by name.
_SUBJECT = "how a gradient checkpoint starts"


@dataclasses.dataclass
class Checkpoint:
    """A checkpoint that is about to start, in the same form for every release of torch."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    preserves_rng_state: bool
    has_contexts: bool  # As a selective checkpoint has.
    # `start(function, args)` starts it. torch saves `args`, and recomputes by calling `function`.
    start: Callable[[Callable[..., Any], tuple[Any, ...]], Steps]


class Interceptor(Protocol):
    def non_reentrant(self, checkpoint: Checkpoint) -> Steps: ...

    def reentrant(
        self, apply: Callable[..., Any], function: Any, preserve_rng_state: bool, *args: Any
    ) -> Any:
        """Stands in for `apply`, which is torch's and takes the other arguments."""


def failure() -> str | None:
    """Returns why some checkpoints would get past an `Interception`, or None."""
    if not _is_intercepted.holds:
        return _is_intercepted.failure()
    if _COMPOSABLE in sys.modules and _generator_name() not in vars(sys.modules[_COMPOSABLE]):
        return str(unsupported("torch", _SUBJECT, "the composable one starts in another way"))
    return None


class Interception:
    """Sends every thread's checkpoints to an interceptor, from `acquire` until `release`."""

    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor
        self._override = SharedOverride(_read, _write, self._replacements)

    def acquire(self, user: object) -> None:
        if _is_intercepted.holds:
            self._override.acquire(user)

    def release(self, user: object) -> None:
        self._override.release(user)

    def _replacements(self, originals: tuple[Any, Any]) -> tuple[Any, Any]:
        describe, apply = _describer(originals[0]), _TORCH.CheckpointFunction.apply

        def generator(*args: Any, **kwargs: Any) -> Steps:
            return self._interceptor.non_reentrant(describe(*args, **kwargs))

        return generator, staticmethod(functools.partial(self._interceptor.reentrant, apply))


def _generator_name() -> str:
    return next((name for name in _GENERATORS if hasattr(_TORCH, name)), _GENERATORS[0])


def _read() -> tuple[Any, Any]:
    return getattr(_TORCH, _generator_name()), vars(_TORCH.CheckpointFunction).get("apply")


def _write(functions: tuple[Any, Any]) -> None:
    (generator, apply), name = functions, _generator_name()
    for module in (_TORCH, sys.modules.get(_COMPOSABLE)):
        if hasattr(module, name):
            setattr(module, name, generator)
    if apply is not None:
        _TORCH.CheckpointFunction.apply = apply
    elif "apply" in vars(_TORCH.CheckpointFunction):
        del _TORCH.CheckpointFunction.apply  # torch's own is inherited.


@functools.lru_cache(1)
def _describer(generator: Any) -> Callable[..., Checkpoint]:
    """Returns a function with the generator's signature. Options pass through it unread."""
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


@probe(_SUBJECT)
def _is_intercepted() -> None:
    """Both kinds must reach the interceptor, and recompute with its function and its inputs."""
    x = torch.ones(2, device="cpu", requires_grad=True)
    seen: list[Any] = []

    def function(y: torch.Tensor, power: int = 2) -> torch.Tensor:
        return y**power

    def recompute(y: torch.Tensor, **keywords: Any) -> None:
        function(2 * y, **keywords)

    class Substitute:
        def non_reentrant(self, checkpoint: Checkpoint) -> Steps:
            if checkpoint.function is not function:  # It is another thread's.
                return checkpoint.start(checkpoint.function, checkpoint.args)
            options = checkpoint.preserves_rng_state, checkpoint.has_contexts
            seen.append((*map(id, checkpoint.args), checkpoint.kwargs, *options))
            return checkpoint.start(recompute, (5 * x,))

        def reentrant(self, apply: Any, *arguments: Any) -> Any:
            return arguments if arguments[0] is function else apply(*arguments)

    interception = Interception(Substitute())
    run = functools.partial(_TORCH.checkpoint, function, x, preserve_rng_state=False)
    interception.acquire(x)
    try:
        out, arguments = run(power=3, use_reentrant=False), run(use_reentrant=True)
    finally:
        interception.release(x)
    expect(seen == [(id(x), {"power": 3}, False, False)], "one gets past our hook")
    expect(type(arguments) is tuple and arguments[1] is False, "a reentrant one gets past our hook")
    (grad,) = torch.autograd.grad(out.sum(), x)
    expect(grad.tolist() == [3 * 10**2] * 2, "it does not recompute with the function it is given")
