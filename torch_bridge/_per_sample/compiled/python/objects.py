"""Lists the contents of Python objects, without running any of their own code."""

import collections
import contextvars
import datetime
import decimal
import enum
import functools
import gc
import hashlib
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_bridge._cleanup import Result

Parts = Callable[[Any], Sequence[Any]]  # Lists what a container or a wrapper holds.

# We assume that these packages' code does not change. A trace's signature has their settings.
_LIBRARIES = sys.stdlib_module_names | {
    "torch",
    "numpy",
    "jax",
    "jaxlib",
    "jaxattn",
    "torch_bridge",
}

_VALUES = (
    *(types.NoneType, int, float, complex, str, bytes, range, slice, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.finfo, torch.iinfo, decimal.Decimal, datetime.date),
    *(datetime.timedelta, re.Pattern, types.GenericAlias, types.UnionType),
)
_FIXED = (
    *(enum.Enum, logging.Logger, types.CodeType, types.EllipsisType, types.NotImplementedType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType, operator.itemgetter),
    *(np.ufunc, type(np.sum), type(threading.Lock()), type(threading.RLock())),
    type(vars(collections.namedtuple("Pair", "first second"))["first"]),
)
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag on the classes that Python code cannot change.
_WITHOUT_STATE = (object, types.SimpleNamespace, threading.local)  # Beyond their attributes.


def _by_type(function: Callable[[type], Result]) -> Callable[[type], Result]:
    return functools.lru_cache(1024)(function)  # type: ignore[return-value,unused-ignore]


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@_by_type
def is_value(kind: type) -> bool:
    """Whether two objects of this type that print alike are interchangeable."""
    return issubclass(kind, _VALUES) and not issubclass(kind, enum.Enum)


def same_value(a: Any, b: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and holds for NaN."""
    if a is b or type(a) is not type(b) or not is_value(type(a)):
        return a is b
    return bool(a == b) if type(a) in (int, str, bytes) else repr(a) == repr(b)


def same_items(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same_value, a, b)))


@_by_type
def is_fixed(kind: type) -> bool:
    """Whether objects of this type never change, so that comparing their identity is enough."""
    if issubclass(kind, _FIXED) or kind is object or kind.__module__ == "typing":
        return True
    # torch's operators, layouts and generators. The recorder refuses draws from such a generator.
    is_torchs = kind.__module__.partition(".")[0] == "torch"
    is_operator = is_torchs and kind.__module__.endswith("_ops")
    return is_operator or (is_torchs and not can_be_inspected(kind))


def is_native(kind: type) -> bool:
    """Whether the class is written in C, so that it can hold state outside of its attributes."""
    constructors = (vars(kind).get(name) for name in ("__new__", "__init__"))
    native = (types.BuiltinFunctionType, types.WrapperDescriptorType)
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or any(type(x) in native for x in constructors)


def _items_of(base: Any) -> Parts:
    return lambda x: tuple(base.__iter__(x))


def _entries_of(base: Any) -> Parts:
    return lambda x: (*base.keys(x), *base.values(x))


def _contents_of(array: Any) -> Sequence[Any]:
    if array.dtype == object:
        return (*array.shape, *array.flat)
    return (*array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest())


def _owner_of(function: Any) -> Sequence[Any]:
    owner = function.__self__  # A module for a plain function, and else the method's object.
    is_plain = isinstance(owner, types.ModuleType) or type(owner).__name__.startswith("pybind")
    return function.__module__, function.__name__, None if is_plain else owner


def _cached_by(function: Any) -> Sequence[Any]:
    """Returns an `lru_cache`'s function, its plain values as one string, and its other objects."""
    own = function.__wrapped__, vars(function)
    held = [x for x in gc.get_referents(function) if not any(x is y for y in own)]
    held = [y for x in held for y in (x.values() if type(x) is dict else (x,))]
    unchanging = (type, tuple, *_VALUES, *_FIXED)
    results = [x for x in held if not isinstance(x, unchanging) and not _is_a_link(x)]
    # The text is sorted, because each cache hit may reorder the entries.
    return function.__wrapped__, "".join(sorted(map(_text_of, held))), *results


def _text_of(x: Any) -> str:
    if issubclass(type(x), tuple):
        return f"({''.join(map(_text_of, tuple.__iter__(x)))})"
    return f"{x!r}," if is_value(type(x)) else ""


def _is_a_link(x: Any) -> bool:
    """Whether `x` is part of the cache's own linked list, or one of its sentinels."""
    return type(x) is object or type(x).__module__ == "functools"


# A subclass comes before its base.
_PARTS: dict[Any, Parts] = {
    **{x: _entries_of(x) for x in (collections.OrderedDict, dict, types.MappingProxyType)},
    **{x: _items_of(x) for x in (list, tuple, set, frozenset, collections.deque)},
    types.MethodType: operator.attrgetter("__func__", "__self__"),
    functools.partial: operator.attrgetter("func", "args", "keywords"),
    property: operator.attrgetter("fget", "fset"),
    **dict.fromkeys((staticmethod, classmethod), lambda x: (x.__func__,)),
    **dict.fromkeys((types.BuiltinFunctionType,), _owner_of),
    **dict.fromkeys(weakref.ProxyTypes, lambda x: (x.__repr__.__self__,)),
    weakref.ref: lambda x: (x(),),
    contextvars.ContextVar: lambda x: (x.get(None),),
    type(functools.cache(abs)): _cached_by,
    np.ndarray: _contents_of,
}


@_by_type
def parts_of(kind: type) -> Parts | None:
    """Returns the function that lists what a container or a wrapper of this type holds."""
    return next((parts for base, parts in _PARTS.items() if issubclass(kind, base)), None)


def can_be_inspected(kind: type) -> bool:
    """Whether an object's state is all in its parts and its attributes. An iterator's is not."""
    native = [x for x in kind.__mro__ if is_native(x) and x.__module__ != "typing"]
    return parts_of(kind) is not None or all(x in _WITHOUT_STATE for x in native)


def variables_of(function: Any) -> Sequence[Any]:
    """Returns a function's defaults, followed by the variables that it closes over."""
    cells = map(_contents_of_cell, function.__closure__ or ())
    return function.__defaults__, function.__kwdefaults__, *cells


def _contents_of_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return NotImplemented


@_by_type
def slots_of(kind: type) -> dict[str, Any]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return {name: x for name, x in members if type(x) is types.MemberDescriptorType}


def has_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__ or slots_of(kind)) or issubclass(kind, threading.local)


def attributes_of(x: Any) -> dict[str, Any]:
    """Returns a copy of `vars(x)`, with the slots that are set."""
    kind = type(x)
    if issubclass(kind, threading.local):
        return dict(vars(x))
    attributes = dict(object.__getattribute__(x, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in slots_of(kind).items():
        try:
            attributes[name] = slot.__get__(x)
        except AttributeError:
            continue
    return attributes
