"""Keeps torch.compile from compiling within a loss, whose operations our modes must see."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._cleanup import SharedOverride
from torch_bridge._compat.probes import expect, probe


@probe("how it keeps the stance of torch.compile")
def _stances() -> None:
    """Compiling would patch parts of torch for good, so this only asks what would be run."""
    thread, outside = threading.current_thread(), _eval_frame()._stance
    _write_stance(_SometimesEager(outside, lambda: threading.current_thread() is thread))
    try:
        expect(_eval_frame()._callback_from_stance(print) is None, "ours is not read")
    finally:
        _write_stance(outside)


def eager_while(condition: Callable[[], Any]) -> SharedOverride:
    """Returns an override under which compiled functions run eagerly wherever `condition()`.

    If the probe fails, torch's public switch makes them run eagerly in other threads too.
    """
    public = contextlib.ExitStack()

    def switch(is_eager: bool) -> None:
        if is_eager:
            stance = torch.compiler.set_stance("force_eager")  # This already sets it.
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
    # A stance that another thread has set meanwhile stays.
    eval_frame = _eval_frame()
    if isinstance(stance, _SometimesEager) or isinstance(eval_frame._stance, _SometimesEager):
        eval_frame._stance = stance


@probe("how torch.compile watches for frames")
def _callbacks() -> None:
    expect(_callback() is None, "it seems to watch a thread that compiles nothing")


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
