"""Guesses, from the names in a module's code, how it computes attention.

A wrong guess costs only time: a module that is missed keeps torch's attention, in both passes.
"""

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from torch_bridge._convert.intercept import original_class

_TORCH_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward, flex_attention)
# The last one is diffusers' registry, whose default entry calls torch's function.
_ANY_ATTENTION = frozenset({*(f.__name__ for f in _TORCH_ATTENTION), "dispatch_attention_fn"})
FLEX_ATTENTION = frozenset({flex_attention.__name__})
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_MAX_DEPTH = 4
_MAX_ENTRIES = 64  # A larger container is taken to hold data, not functions.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "jax", "jaxattn", "torch_bridge"}


def uses_transformers_interface(module: torch.nn.Module) -> bool:
    return bool(_interface_callers(original_class(module)))


def keywords_passed(module: torch.nn.Module) -> frozenset[str]:
    """The keywords that a transformers module's source gives to its attention function."""
    return _interface_keywords(original_class(module))


def mentions(module: torch.nn.Module, name: str) -> bool:
    return name in _scan_class(original_class(module), _ANY_ATTENTION)[0]


def calls_torch_attention(
    module: torch.nn.Module, targets: frozenset[str] = _ANY_ATTENTION
) -> bool:
    """Whether the module may call one of the attention functions that `targets` names."""
    names, found = _scan_class(original_class(module), targets)
    # An attribute may be a function, a diffusers attention processor, or an object with methods.
    attributes = (x for name, x in vars(module).items() if name in names or callable(x))
    return found or any(_reaches(targets, x, names, _MAX_DEPTH, {}) for x in attributes)


@functools.cache
def _interface_callers(cls: type) -> list[Any]:
    return [method for method in _methods(cls) if _INTERFACE in _names_in(method.__code__)]


@functools.cache
def _interface_keywords(cls: type) -> frozenset[str]:
    keywords: set[str] = set()
    for method in _interface_callers(cls):
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError):  # Then an unknown argument is refused when it arrives.
            continue
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("interface"):
                keywords.update(keyword.arg for keyword in call.keywords if keyword.arg)
    return frozenset(keywords)


def _methods(cls: type) -> list[Any]:
    bases = [base for base in cls.__mro__ if base is not torch.nn.Module]
    members = (x for base in bases for x in vars(base).values())
    callables: Any = (
        x for x in members if isinstance(x, FunctionType | staticmethod | classmethod)
    )
    return [x for x in map(inspect.unwrap, callables) if isinstance(x, FunctionType)]


@functools.cache
def _scan_class(cls: type, targets: frozenset[str]) -> tuple[frozenset[str], bool]:
    """The names in the class's methods, and whether they lead to torch's attention."""
    names = frozenset(name for method in _methods(cls) for name in _names_in(method.__code__))
    starts = [*_methods(cls), *_attributes(cls, names)]
    seen: dict[Any, int] = {}
    found = any(_reaches(targets, x, names, _MAX_DEPTH, seen) for x in starts)
    return names, found or not targets.isdisjoint(names)


def _reaches(
    targets: frozenset[str], x: Any, names: frozenset[str], depth: int, seen: dict[Any, int]
) -> bool:
    """Whether `x` may lead to torch's attention, when used by code that mentions `names`."""
    if any(x is function for function in _TORCH_ATTENTION):  # Perhaps under another name.
        return x.__name__ in targets
    key = id(x), None if type(x) is FunctionType else names
    if seen.get(key, -1) >= depth or issubclass(type(x), torch.nn.Module):
        return False  # A submodule is examined and converted separately.
    seen[key] = depth
    if type(x) is FunctionType:
        if _is_in_library(x.__globals__.get("__name__")):
            held = [vars(x).get("__wrapped__")]
        else:
            names, depth = _names_in(x.__code__), depth - 1
            if not targets.isdisjoint(names):
                return True
            held = list(_variables(x, names))
    else:
        held = _contents(x, names)
    return any(_reaches(targets, y, names, depth, seen) for y in held)


def _variables(function: FunctionType, names: frozenset[str]) -> Iterator[Any]:
    """Yields what a function can refer to: its globals, imports, closure and defaults."""
    for scope in (function.__globals__, sys.modules):
        yield from (scope[name] for name in names if name in scope)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()


def _contents(x: Any, names: frozenset[str]) -> list[Any]:
    kind = type(x)
    if kind is functools.partial:
        return [x.func, *x.args, *x.keywords.values()]
    if kind is MethodType:
        return _method_and_those_it_names(x.__func__, x.__self__)
    if kind in (staticmethod, classmethod):
        return [x.__func__]
    if kind in (dict, list, tuple):
        return [*(x.values() if kind is dict else x)] if len(x) <= _MAX_ENTRIES else []
    if issubclass(kind, ModuleType):
        return [] if _is_in_library(vars(x).get("__name__")) else _attributes(x, names)
    if issubclass(kind, type) and issubclass(x, torch.nn.Module):
        return []
    if issubclass(kind, type) and issubclass(x, torch.autograd.Function):
        return _attributes(x, {"forward"})
    methods = _attributes(x, names | {"__call__", "__wrapped__"})
    return [y for method in methods for y in _method_and_those_it_names(method, x)]


def _method_and_those_it_names(method: Any, instance: Any) -> list[Any]:
    if type(method) is not FunctionType:
        return [method]
    return [method, *_attributes(instance, _names_in(method.__code__))]


def _attributes(x: Any, names: Any) -> list[Any]:
    """Reads the named attributes from `__dict__`, so that no property or lazy import runs."""
    is_class = issubclass(type(x), type)
    classes = x.__mro__ if is_class else type(x).__mro__
    scopes = [vars(cls) for cls in classes if not _is_in_library(cls.__module__)]
    if not is_class and type(x).__dictoffset__:
        with contextlib.suppress(AttributeError):  # A TypeVar has an offset, but no `__dict__`.
            scopes.append(object.__getattribute__(x, "__dict__"))
    return [scope[name] for scope in scopes for name in names & scope.keys()]


def _is_in_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


@functools.cache
def _names_in(code: CodeType) -> frozenset[str]:
    nested = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*nested)
