"""The stacks of torch function modes and dispatch modes, which an interrupt must not corrupt."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._compat import functorch
from torch_bridge._compat.probes import expect, find, probe, sample

# Assign this to a subclass's `__torch_function__` to disable it.
NO_HANDLER = find("torch._C._disabled_torch_function_impl")


@probe("how torch function modes and handlers are switched")
def FUNCTION_MODES() -> None:
    seen: list[Any] = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
            seen.append(self)
            return func(*args)

    class Subclass(torch.Tensor):
        pass

    class Unhandled(torch.Tensor):
        __torch_function__ = NO_HANDLER

    x, outer, inner = sample(2), Mode(), Mode()
    handled = x.as_subclass(Subclass)
    expect(type(x.as_subclass(Unhandled).neg()) is torch.Tensor, "a subclass keeps its handler")
    _functions._push_on_torch_function_stack(outer)
    _functions._push_on_torch_function_stack(inner)
    stack = function_modes(), _functions._len_torch_function_stack()
    with no_function_handlers():
        kinds = [type(handled.neg())]
    with no_subclass_handlers():
        kinds.append(type(handled.neg()))
    popped = [_functions._pop_torch_function_stack() for _ in range(2)]
    x.neg()
    expect(stack == ([outer, inner], 2) and popped == [inner, outer], "the stack's order")
    expect(seen == [inner, outer] and kinds == [torch.Tensor] * 2, "turning them off")


@probe("how dispatch modes are switched")
def _dispatch_modes() -> None:
    seen = []

    class Mode(DispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            seen.append(func)
            return func(*args)

    x = sample(2)
    _dispatch._push_on_torch_dispatch_stack(Mode())
    depth, _ = _dispatch._len_torch_dispatch_stack(), x.neg_()
    _dispatch._pop_torch_dispatch_stack(None)
    x.neg_()
    expect(seen == [torch.ops.aten.neg_.default], "a mode does not see the operators")
    expect((depth, _dispatch._len_torch_dispatch_stack()) == (1, 0), "the stack's depth")


_functions, _dispatch = FUNCTION_MODES.names("torch._C"), _dispatch_modes.names("torch._C")

# The innermost comes last.
function_modes: Callable[[], list[Any]] = FUNCTION_MODES.function(
    "torch.overrides._get_current_function_mode_stack"
)
# The first context disables modes and subclasses' handlers, and the second only the latter.
no_function_handlers = FUNCTION_MODES.function("torch._C.DisableTorchFunction")
no_subclass_handlers = FUNCTION_MODES.function("torch._C.DisableTorchFunctionSubclass")


class DispatchMode(find("torch.utils._python_dispatch.TorchDispatchMode")):  # type: ignore[misc]
    """A mode that sees every operator below vmap and autograd."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch.compile is off within a loss, and its wrapper would cost time.


class ThreadState:
    """A snapshot of this thread's modes, transforms, grad mode and autocast."""

    def __init__(self, device_types: Iterable[str]) -> None:
        self._function_modes = _functions._len_torch_function_stack()
        # A checkpoint's recomputation re-enters the default device's mode, overwriting its state.
        on_the_stack = function_modes() if self._function_modes else []
        self._devices = [(x, dict(vars(x))) for x in on_the_stack if hasattr(x, "old_device")]
        self._dispatch_modes = _dispatch._len_torch_dispatch_stack()
        self._transforms, self._grad = functorch.transform_depth(), torch.is_grad_enabled()
        kinds = filter(torch.amp.is_autocast_available, device_types)
        self._autocast = {kind: torch.is_autocast_enabled(kind) for kind in kinds}

    def disable_autocast(self) -> None:
        for kind in self._autocast:
            torch.set_autocast_enabled(kind, False)

    def restore(self) -> None:
        while _functions._len_torch_function_stack() > self._function_modes:
            _functions._pop_torch_function_stack()
        while _dispatch._len_torch_dispatch_stack() > self._dispatch_modes:
            _dispatch._pop_torch_dispatch_stack(None)
        for mode, attributes in self._devices:
            vars(mode).update(attributes)
        functorch.unwind_to(self._transforms)
        torch.set_grad_enabled(self._grad)
        for kind, enabled in self._autocast.items():
            torch.set_autocast_enabled(kind, enabled)


def has_dispatch_modes() -> bool:
    return _dispatch._len_torch_dispatch_stack() > 0


def enter_mode(mode: Any) -> None:
    """Turns a mode on until `ThreadState.restore`.

    A dispatch mode's own `__enter__` also sets process-wide flags, on which threads would race.
    """
    if isinstance(mode, TorchFunctionMode):
        _functions._push_on_torch_function_stack(mode)
    else:
        _dispatch._push_on_torch_dispatch_stack(mode)


def leave_mode(mode: Any) -> None:
    if isinstance(mode, TorchFunctionMode):
        _functions._pop_torch_function_stack()
    else:
        _dispatch._pop_torch_dispatch_stack(None)


def insert_mode(mode: TorchFunctionMode, depth: int) -> None:
    """Turns a function mode on, with `depth` modes outside it and the others within it."""
    inner = [
        _functions._pop_torch_function_stack()
        for _ in range(depth, _functions._len_torch_function_stack())
    ]
    for other in (mode, *reversed(inner)):
        _functions._push_on_torch_function_stack(other)


def remove_mode(mode: TorchFunctionMode) -> None:
    """Turns a function mode off wherever it is in the stack, if it is on."""
    modes = [
        _functions._pop_torch_function_stack()
        for _ in range(_functions._len_torch_function_stack())
    ]
    for other in reversed(modes):
        if other is not mode:
            _functions._push_on_torch_function_stack(other)
