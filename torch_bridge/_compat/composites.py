"""torch's composite functions: those written in Python, and operators that take functions."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torch_bridge._compat.probes import expect, find, probe

COND = find("torch.ops.higher_order.cond")
AUTOGRAD_FUNCTION_CALL = find("torch._functorch.autograd_function.custom_function_call")
_HigherOrderOperator = find("torch._ops.HigherOrderOperator")

_HANDLER_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@probe("its higher-order operators")
def _higher_order() -> None:
    expect(isinstance(COND, _HigherOrderOperator), "cond is not one of them")


def _is_higher_order(func: Any) -> bool:
    return isinstance(func, _HigherOrderOperator) and func is not AUTOGRAD_FUNCTION_CALL


def _may_be_higher_order(func: Any) -> bool:
    is_plain = inspect.isroutine(func) or inspect.isclass(func) or bool(_schemas_of(func))
    return not is_plain and func is not AUTOGRAD_FUNCTION_CALL


# Whether `func` is a higher-order operator such as `while_loop`, which takes functions.
takes_functions: Callable[[Any], bool] = _higher_order.function(
    _is_higher_order, _may_be_higher_order
)


def indexes_a_mask(func: Any, args: Any) -> bool:
    """Whether this is `x[i, j]` on integers, as transformers' mask functions run it under vmap."""
    is_index = func is AUTOGRAD_FUNCTION_CALL and args[0].__name__ == "ModIndex"
    return is_index and args[0].__module__.startswith("torch.") and not args[1].is_floating_point()


@functools.cache
def without_mode_check(function: Any) -> Callable[..., Any]:
    """Returns a copy of a Python function of torch's that skips its `__torch_function__` check.

    A mode is off while it handles a call. By turning itself back on and calling this copy, it sees
    the calls that the function makes, without being called for the function again.
    """
    scope = function.__globals__ | dict.fromkeys(_HANDLER_TESTS, lambda *_: False)
    body = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


@probe("how multi_head_attention_forward calls a torch function mode")
def MULTI_HEAD_ATTENTION() -> None:
    class Recording(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            calls.append(func)
            return func(*args, **kwargs or {})

    calls: list[Any] = []
    x, weight = torch.ones(1, 1, 1, device="cpu"), torch.ones(3, 1, device="cpu")
    arguments = x, x, x, 1, 1, weight, None, None, None, False, 0.0, weight[:1], None
    with Recording():
        without_mode_check(F.multi_head_attention_forward)(*arguments)
    expect(
        F.multi_head_attention_forward not in calls and F.linear in calls,
        "a mode cannot see the calls inside it",
    )


@functools.lru_cache(1024)
def _schemas_of(func: Any) -> list[Any]:
    """Returns the schemas of an operator, or of the aten operator with this function's name."""
    if hasattr(func, "_schema"):
        return [func._schema]
    name = getattr(func, "__name__", "")
    packet = func if hasattr(func, "overloads") else getattr(torch.ops.aten, name, None)
    names = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return [getattr(packet, x)._schema for x in names]


def _declares_a_view(func: Any) -> bool:
    aliases = (x.alias_info for schema in _schemas_of(func) for x in schema.returns)
    return any(alias and not alias.is_write for alias in aliases)


@probe("how operators declare their views")
def _views() -> None:
    declared = list(map(_declares_a_view, (torch.ravel, torch.ops.aten.t.default, torch.neg)))
    expect(declared == [True, True, False], "their schemas cannot be read")


may_return_a_view: Callable[[Any], bool] = _views.function(_declares_a_view, lambda _: True)
