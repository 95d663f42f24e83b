"""Looks inside a user's callable, for the functions that it wraps and the variables it names."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

_LONGEST_CHAIN = 32  # A mock object's `__wrapped__` can go on for ever.


def wrapping_chain(loss_fn: Any) -> list[Any]:
    """Returns the loss, and then each function within it, through partials and other wrappers."""
    chain = [loss_fn]
    while len(chain) < _LONGEST_CHAIN:
        if isinstance(x := chain[-1], functools.partial):
            chain.append(x.func)
        elif inner := getattr(
            x, "__func__" if type(x) is types.MethodType else "__wrapped__", None
        ):
            chain.append(inner)
        else:
            break
    return chain


def variables_of(function: Any) -> dict[str, Any]:
    """What a callable closes over, names as a global, or holds as a default or an attribute."""
    if isinstance(function, functools.partial):
        arguments = {f"argument {i}": x for i, x in enumerate(function.args)}
        return variables_of(function.func) | arguments | function.keywords
    if inspect.ismethod(function):
        return variables_of(function.__func__) | getattr(function.__self__, "__dict__", {})
    if not inspect.isfunction(function):
        return dict(getattr(function, "__dict__", {}))
    code = function.__code__
    variables = {name: function.__globals__.get(name) for name in code.co_names}
    parameters = reversed(code.co_varnames[: code.co_argcount])
    variables.update(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    return variables


def variables_of_loss(loss_fn: Any) -> dict[str, Any]:
    """Returns the variables of the loss and of each function that it wraps, as under `jax.jit`."""
    variables: dict[str, Any] = {}
    for function in wrapping_chain(loss_fn):
        for name, x in variables_of(function).items():
            variables[name if variables.get(name, x) is x else f"{name} (within a wrapper)"] = x
    return variables


def globals_of_loss(loss_fn: Any) -> Iterator[tuple[str, Any]]:
    """Yields the globals that the loss names, also in nested code and in its module's helpers."""
    pending = [(x.__code__, x.__globals__) for x in _functions_in(loss_fn)]
    seen = set()
    while pending:
        code, module = pending.pop()
        pending += [(x, module) for x in code.co_consts if type(x) is types.CodeType]
        for name in code.co_names:
            if name in module and (id(module), name) not in seen:
                seen.add((id(module), name))
                yield name, (value := module[name])
                helpers = _functions_in(value) if callable(value) else ()
                pending += [(x.__code__, module) for x in helpers if x.__globals__ is module]


def _functions_in(function: Any) -> Iterator[types.FunctionType]:
    """Yields the Python functions that a call begins with, which for a layer include `forward`."""
    for x in wrapping_chain(function):
        methods = (getattr(type(x), name, None) for name in ("__call__", "forward"))
        yield from filter(inspect.isfunction, (x, *methods))
