"""Stops torch.compile from compiling inside a per-sample loss, whose calls our modes must see."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._cleanup import SharedOverride
from torch_bridge._compat.probes import expect, probe


@probe("how it keeps the stance of torch.compile")
def _stances() -> None:
    """Only asks what Dynamo would do, because compiling patches parts of torch permanently."""
    thread, outside = threading.current_thread(), _eval_frame()._stance
    _write_stance(_SometimesEager(outside, lambda: threading.current_thread() is thread))
    try:
        expect(
            _eval_frame()._callback_from_stance(print) is None, "it ignores the stance that we set"
        )
    finally:
        _write_stance(outside)


def eager_while(condition: Callable[[], Any]) -> SharedOverride:
    """Returns an override that makes compiled functions run eagerly while `condition()` is true.

    If the probe fails, it uses `torch.compiler.set_stance`, which also affects other threads.
    """
    public = contextlib.ExitStack()

    def switch(is_eager: bool) -> None:
        if is_eager:
            stance = torch.compiler.set_stance("force_eager")  # The call itself sets the stance.
            public.push(stance.__exit__)
        else:
            public.close()

    return SharedOverride(
        _stances.function(lambda: _eval_frame()._stance, lambda: False),
        _stances.function(_write_stance, switch),
        _stances.function(lambda x: _SometimesEager(x, condition), lambda _: True),
    )


class _SometimesEager:
    """A stance of torch.compile that is "force_eager" under a condition, and else unchanged."""

    def __init__(self, outside: Any, condition: Callable[[], Any]) -> None:
        self.outside, self._condition = outside, condition
        self._inside = _eval_frame().DynamoStance("force_eager")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inside if self._condition() else self.outside, name)


def _write_stance(stance: Any) -> None:
    # If another thread has set a stance in the meantime, keep that one.
    eval_frame = _eval_frame()
    if isinstance(stance, _SometimesEager) or isinstance(eval_frame._stance, _SometimesEager):
        eval_frame._stance = stance


@probe("the frame evaluation callback of torch.compile")
def _callbacks() -> None:
    expect(_callback() is None, "it is set in a thread that compiles nothing")


_callback = _callbacks.function("torch._C._dynamo.eval_frame:get_eval_frame_callback", lambda: None)


def is_compiling_the_caller() -> bool:
    """Whether torch.compile is tracing this call, or would trace the functions that follow."""
    return torch.compiler.is_compiling() or bool(_callback())


def is_compiled(x: Any) -> bool:
    """Whether this function or module is from torch.compile, or `Module.compile` was called."""
    attributes = getattr(x, "__dict__", None) or ()
    if "_torchdynamo_orig_callable" in attributes:
        return not attributes.get("_torchdynamo_disable")  # type: ignore[union-attr]
    return "dynamo_ctx" in attributes or "_compiled_call_impl" in attributes


def _eval_frame() -> Any:
    return torch._dynamo.eval_frame
