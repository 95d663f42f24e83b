"""The stacks of torch function modes and dispatch modes, which an interrupt must not corrupt."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

from torch_bridge._compat import functorch

_C: Any = torch._C

function_modes = _get_current_function_mode_stack  # The innermost comes last.
no_function_handlers = _C.DisableTorchFunction  # A context without modes and subclasses' handlers.
no_subclass_handlers = _C.DisableTorchFunctionSubclass
NO_HANDLER = _C._disabled_torch_function_impl  # A subclass's `__torch_function__`, to have none.


class DispatchMode(TorchDispatchMode):
    """A mode that sees every operator below vmap and autograd."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch.compile is off within a loss, and its wrapper would cost time.


class ThreadState:
    """A snapshot of this thread's modes, transforms, grad mode and autocast."""

    def __init__(self, device_types: Iterable[str]) -> None:
        self._function_modes = _C._len_torch_function_stack()
        self._dispatch_modes = _C._len_torch_dispatch_stack()
        self._transforms, self._grad = functorch.transform_depth(), torch.is_grad_enabled()
        kinds = filter(torch.amp.is_autocast_available, device_types)
        self._autocast = {kind: torch.is_autocast_enabled(kind) for kind in kinds}

    def disable_autocast(self) -> None:
        for kind in self._autocast:
            torch.set_autocast_enabled(kind, False)

    def restore(self) -> None:
        while _C._len_torch_function_stack() > self._function_modes:
            _C._pop_torch_function_stack()
        while _C._len_torch_dispatch_stack() > self._dispatch_modes:
            _C._pop_torch_dispatch_stack(None)
        functorch.unwind_to(self._transforms)
        torch.set_grad_enabled(self._grad)
        for kind, enabled in self._autocast.items():
            torch.set_autocast_enabled(kind, enabled)


def enter_mode(mode: Any) -> None:
    """Turns a mode on until `ThreadState.restore`.

    A dispatch mode's own `__enter__` also sets process-wide flags, on which threads would race.
    """
    is_function_mode = isinstance(mode, torch.overrides.TorchFunctionMode)
    (_C._push_on_torch_function_stack if is_function_mode else _C._push_on_torch_dispatch_stack)(
        mode
    )


def leave_mode(mode: Any) -> None:
    if isinstance(mode, torch.overrides.TorchFunctionMode):
        _C._pop_torch_function_stack()
    else:
        _C._pop_torch_dispatch_stack(None)


def insert_mode(mode: torch.overrides.TorchFunctionMode, depth: int) -> None:
    """Turns a function mode on, with `depth` modes outside it and the others within it."""
    inner = [_C._pop_torch_function_stack() for _ in range(depth, _C._len_torch_function_stack())]
    for other in (mode, *reversed(inner)):
        _C._push_on_torch_function_stack(other)


def remove_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Turns a function mode off wherever it is in the stack, if it is on."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            _C._push_on_torch_function_stack(other)
