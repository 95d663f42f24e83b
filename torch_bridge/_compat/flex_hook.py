"""Patches torch's flex_attention, which does not support torch function modes.

Models import that function under many names, and usually wrap it in torch.compile. So instead of
rebinding a name, we replace the function's `__code__` with code that calls a hook.
"""

import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

from torch.nn.attention.flex_attention import flex_attention

from torch_bridge._compat.probes import expect, probe

_OUR_ARGUMENTS = """query key value score_mod block_mask scale enable_gqa return_lse kernel_options
    return_aux"""
_lock = threading.Lock()


@probe("the function flex_attention")
def PATCHABLE() -> None:
    is_plain = type(flex_attention) is types.FunctionType and not flex_attention.__closure__
    expect(is_plain, "it is not a plain Python function")
    arguments = list(inspect.signature(flex_attention).parameters)
    expect(arguments == _OUR_ARGUMENTS.split(), f"it takes {arguments}")
    _eval_frame.skip_code((lambda: None).__code__)


_eval_frame = PATCHABLE.names("torch._dynamo.eval_frame")


def install(hook: Callable[..., Any]) -> None:
    """Makes every later call of flex_attention run `hook(original, *args, **kwargs)`.

    torch.compile skips the hook's frame, and starts compiling at the function that the hook calls.
    """
    PATCHABLE.require()
    function: Any = flex_attention
    with _lock:
        if "_jaxattn_hook" in function.__globals__:
            return
        original = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        function.__signature__ = inspect.signature(function)
        function.__globals__.update(_jaxattn_hook=hook, _jaxattn_unpatched=original)
        for code in (_hooked.__code__, hook.__code__):
            _eval_frame.skip_code(code)
        function.__code__, function.__defaults__, function.__kwdefaults__ = (
            _hooked.__code__,
            None,
            None,
        )


def excuse_from_compiling() -> None:
    """Counts this call as compiled. With `fullgraph=True`, newer torch raises if no frame was."""
    set_count = getattr(_eval_frame, "set_fullgraph_compiled_frame_count", None)
    if set_count is not None and set_count(-1) >= 0:  # Below 0, no such call is running.
        set_count(1)


def _hooked(*args: Any, **kwargs: Any) -> Any:
    """This code runs with the globals of torch's module."""
    return _jaxattn_hook(_jaxattn_unpatched, *args, **kwargs)  # type: ignore[name-defined]  # noqa: F821
