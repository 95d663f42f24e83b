"""Suspends all dispatch modes, for code that a mode's own handler calls."""

import contextlib
from typing import Any

import torch

from torch_bridge._compat.modes import DispatchMode, enter_mode, has_dispatch_modes, leave_mode
from torch_bridge._compat.probes import expect, probe


@probe("how dispatch modes are suspended")
def SUSPENSION() -> None:
    seen = []

    class Recorder(DispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.zeros(1, device="cpu")
    enter_mode(mode := Recorder())
    try:
        with no_dispatch_modes():
            x.neg()
        x.abs()
    finally:
        leave_mode(mode)
    expect(seen == [torch.ops.aten.abs.default], "a suspended mode still runs, or stays off")


_torch = SUSPENSION.names("torch.utils._python_dispatch")


def require_suspension() -> None:
    SUSPENSION.require()


def no_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    return _torch._disable_current_modes()


def try_no_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    """Like `no_dispatch_modes`, but leaves the modes on if this torch cannot suspend them."""
    is_needed = has_dispatch_modes() and SUSPENSION.holds
    return no_dispatch_modes() if is_needed else contextlib.nullcontext()
