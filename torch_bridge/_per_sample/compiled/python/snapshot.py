"""Records the Python objects that a loss reaches, each as it was before the loss could change it.

A loss can reach an object only as an argument, a global, a container's item or an attribute. So the
snapshot starts from the roots, and grows with each read that the observer reports.
"""

import collections
import dataclasses
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_bridge._compat.modules import TABLES
from torch_bridge._per_sample.compiled.python import objects

_MISSING = object()
_GIVING_ALL_ATTRIBUTES = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")


@dataclasses.dataclass(eq=False)
class Entry:
    """The record of one object. All `parts` count as read, but only the `attributes` in `read`."""

    object: Any
    path: str  # How the loss reaches it, for messages.
    parts_of: objects.Parts | None = None
    parts: Sequence[Any] = ()
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    read: dict[str, None] = dataclasses.field(default_factory=dict)  # Includes missing names.
    is_watched: bool = False  # Whether each read of an attribute is reported.
    is_read_whole: bool = False  # As by `vars`, so that a new attribute matters too.
    is_users_namespace: bool = False  # If so, the guard also checks for new attributes.
    # The live attributes of a class or a module, or a function's globals.
    namespace: Mapping[str, Any] | None = None

    def paths_of_parts(self) -> Iterator[str]:
        x, count = self.object, len(self.parts)
        if type(x) is types.FunctionType:
            yield from [f"a default of {x.__name__}"] * 2 + list(x.__code__.co_freevars)
        elif issubclass(type(x), dict):
            yield from [self.path] * (count // 2)
            is_table = self.path.endswith(TABLES)
            for key in self.parts[: count // 2]:
                key = key if objects.is_value(type(key)) else ...
                yield (
                    f"{self.path.rpartition('.')[0]}.{key}" if is_table else f"{self.path}[{key!r}]"
                )
        else:
            is_indexed = issubclass(type(x), list | tuple)
            yield from (f"{self.path}[{i}]" if is_indexed else self.path for i in range(count))

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name


class Snapshot:
    """The Python state that a trace depends on, from which its guard is generated.

    `watch(kind)` must make reads on that class's instances call `note_read`, or return False.

    Attributes:
        entries: By the id of their object. Numbers, strings and the like have none.
        mentioned: The names in the user's code that has run. Reads from a class, a module, a
            function or a tensor cannot be watched, so each of these names counts as read there.
        opaque: Describes an object whose state cannot be seen, if the loss has reached one.
    """

    def __init__(self, watch: Callable[[type], bool]) -> None:
        self.watch = watch
        self.entries: dict[int, Entry] = {}
        self.mentioned: set[str] = set()
        self.opaque: str | None = None
        self._read_by_name: list[Entry] = []
        self._pending = collections.deque[tuple[Any, str]]()
        self._codes_run: dict[int, types.CodeType] = {}
        self._functions_by_code = collections.defaultdict[int, list[Entry]](list)

    def add(self, x: Any, path: str) -> None:
        self._pending.append((x, path))
        self._add_pending()

    def note_read(self, entry: Entry, name: str) -> None:
        """Notes that an instance's attribute is being read. The name "__dict__" stands for all."""
        if name in _GIVING_ALL_ATTRIBUTES:
            entry.is_watched, entry.is_read_whole = False, True
            self._read(entry, entry.attributes)
        else:
            self._read(entry, [name])
            for base in type(entry.object).__mro__:
                if id(base) in self.entries:
                    self._read(self.entries[id(base)], [name])
        self._add_pending()

    def note_run(self, code: types.CodeType) -> None:
        """Notes that `code` runs, after which its functions' defaults and closures count."""
        self._codes_run[id(code)] = code
        for entry in self._functions_by_code.pop(id(code), ()):
            self._take_parts(entry, objects.variables_of)
        self._add_pending()

    def note_variables(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        """Notes reads from a function's globals, or from the environment."""
        # The key differs from `id(namespace)`, which is for a loss that reads the whole dictionary.
        if (entry := self.entries.get(~id(namespace))) is None:
            entry = self.entries[~id(namespace)] = Entry(namespace, "", namespace=namespace)
        new = [name for name in names if name not in entry.read]
        entry.attributes |= {name: namespace[name] for name in new if name in namespace}
        self._read(entry, new)
        self._add_pending()

    def note_mentions(self, names: Iterable[str]) -> None:
        """Counts these names as read on each class, module, function and tensor seen."""
        if new := set(names) - self.mentioned:
            self.mentioned |= new
            for entry in self._read_by_name:
                self._read_mentioned(entry, new)
            self._add_pending()

    def dense_tensors(self) -> list[torch.Tensor]:
        tensors = (
            x.object for x in self.entries.values() if issubclass(type(x.object), torch.Tensor)
        )
        return [x for x in tensors if x.layout is torch.strided and not x.is_nested]

    def first_change(self) -> str | None:
        """Returns the path of something that is no longer as it was first seen."""
        for entry in self.entries.values():
            x, before = entry.object, entry.attributes
            if entry.parts_of and not objects.same_items(entry.parts_of(x), entry.parts):
                pairs = zip(entry.parts_of(x), entry.parts, entry.paths_of_parts(), strict=False)
                changed = (path for a, b, path in pairs if not objects.same_value(a, b))
                return next(changed, "") if type(x) is types.FunctionType else entry.path
            now, names = entry.namespace, entry.read.keys()
            if now is None:
                now = objects.attributes_of(x) if objects.has_attributes(type(x)) else {}
                names = (before | now).keys()
            elif entry.is_users_namespace:
                names = (entry.read | dict.fromkeys(self.mentioned.intersection(now))).keys()
            for name in names:
                if not objects.same_value(now.get(name, _MISSING), before.get(name, _MISSING)):
                    return entry.path_of(name)
        return None

    def _add_pending(self) -> None:
        while self._pending:
            x, path = self._pending.popleft()
            kind: Any = type(x)
            if id(x) in self.entries or x is sys.modules or x is os.environ:
                continue
            is_leaf = objects.is_value(kind) or objects.is_fixed(kind)
            try:
                if issubclass(kind, type | types.ModuleType):
                    self._add_namespace(x)
                elif issubclass(kind, torch.Tensor) or not is_leaf:
                    self._add_object(x, path)
            except Exception:  # As for a weak proxy whose object is gone.
                self.entries.pop(id(x), None)
                self._note_opaque(x, path)

    def _note_opaque(self, x: Any, path: str) -> None:
        self.opaque = self.opaque or f"{path}, an object of type {type(x).__name__}"

    def _add_namespace(self, x: Any) -> None:
        is_class = issubclass(type(x), type)
        if is_class and objects.is_native(x):
            return
        entry = Entry(x, vars(x).get("__name__", "") if not is_class else x.__name__)
        entry.namespace, entry.attributes = vars(x), dict(vars(x))
        entry.is_users_namespace = not objects.is_library(x.__module__ if is_class else entry.path)
        self.entries[id(x)] = entry
        if is_class:
            self._pending += ((base, "") for base in x.__mro__[1:])
            # Python looks up a special method without asking the instance.
            own = entry.attributes.items() if entry.is_users_namespace else ()
            self._read(entry, ["__call__", *(n for n, y in own if _is_special_method(n, y))])
        elif not entry.is_users_namespace:
            entry.attributes = {n: y for n, y in entry.attributes.items() if _is_code_or_value(y)}
        if entry.is_users_namespace or not is_class:
            self._read_by_name.append(entry)
            self._read_mentioned(entry, self.mentioned)

    def _add_object(self, x: Any, path: str) -> None:
        kind: Any = type(x)
        entry = self.entries[id(x)] = Entry(x, path)
        if objects.has_attributes(kind):
            entry.attributes = objects.attributes_of(x)
        if kind is types.FunctionType or issubclass(kind, torch.Tensor):
            self._read_by_name.append(entry)
            self._read_mentioned(entry, self.mentioned)
            if kind is types.FunctionType and id(x.__code__) in self._codes_run:
                self._take_parts(entry, objects.variables_of)
            elif kind is types.FunctionType:
                self._functions_by_code[id(x.__code__)].append(entry)
            elif not objects.is_library(kind.__module__):
                self._pending.append((kind, ""))
            return
        if not objects.can_be_inspected(kind):
            self._note_opaque(x, path)
        if parts_of := objects.parts_of(kind):
            self._take_parts(entry, parts_of)
        if not objects.is_native(kind):
            self._add_class_of(entry)
        elif not parts_of or issubclass(kind, dict) or callable(x):
            entry.is_read_whole = objects.has_attributes(kind)
            self._read(entry, entry.attributes)

    def _add_class_of(self, entry: Entry) -> None:
        for base in type(entry.object).__mro__:  # Record the classes before `watch` hooks them.
            if id(base) not in self.entries:
                self._add_namespace(base)
        entry.is_watched = self.watch(type(entry.object))
        if not entry.is_watched:
            entry.is_read_whole = True
            self._read(entry, entry.attributes)
        if issubclass(type(entry.object), torch.nn.Module):
            self._read(entry, TABLES)

    def _take_parts(self, entry: Entry, parts_of: objects.Parts) -> None:
        entry.parts_of, entry.parts = parts_of, parts_of(entry.object)
        kinds = set(map(type, entry.parts))
        # A set of classes is a registry, in which only membership matters. Libraries have big ones.
        is_registry = type(entry.object) is set and all(issubclass(x, type) for x in kinds)
        if not is_registry and not all(map(objects.is_value, kinds)):
            self._pending += zip(entry.parts, entry.paths_of_parts(), strict=True)

    def _read_mentioned(self, entry: Entry, names: set[str]) -> None:
        self._read(entry, sorted(entry.attributes.keys() & names))

    def _read(self, entry: Entry, names: Iterable[str]) -> None:
        for name in names:
            if name not in entry.read:
                entry.read[name] = None
                if name in entry.attributes:
                    self._pending.append((entry.attributes[name], entry.path_of(name)))


def _is_special_method(name: str, x: Any) -> bool:
    return type(x) is types.FunctionType and name.startswith("__") and name.endswith("__")


def _is_code_or_value(x: Any) -> bool:
    """Whether to guard this global of a library: code and plain values, not streams or caches."""
    kind: Any = type(x)
    is_code = issubclass(kind, type | types.ModuleType | types.FunctionType)
    return is_code or kind is types.BuiltinFunctionType or objects.is_value(kind)
