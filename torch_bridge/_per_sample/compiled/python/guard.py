"""Generates a function that checks whether the Python state that a loss read has changed.

The function follows the same references from the roots as the loss did. It compares numbers and
strings by value, functions by their code, tensors by their metadata, and other objects by their
class. So a recreated closure passes, and the guard keeps no model, tensor or other object of the
user's alive.
"""

import collections
import functools
import operator
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_bridge._compat.modules import backward_hooks
from torch_bridge._compat.tensors import storage_of
from torch_bridge._per_sample.compiled.python import objects
from torch_bridge._per_sample.compiled.python.snapshot import Entry, Snapshot

_PLAIN_DICTS = (dict, collections.OrderedDict)


def describe(x: torch.Tensor) -> tuple[Any, ...]:
    """Returns what a trace assumes of a tensor, which is everything but its values."""
    if x.layout is not torch.strided or x.is_nested:
        return x.layout, x.dtype
    memory = x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()
    return memory, x.dtype, x.device, x.requires_grad, not backward_hooks(x)


class Guard:
    """Checks that a trace is still valid, and fetches the current tensors for its inputs."""

    def __init__(
        self, snapshot: Snapshot, roots: Mapping[str, Any], inputs: Sequence[torch.Tensor]
    ) -> None:
        """`inputs` are the tensors in the snapshot that the graph takes as inputs."""
        writer = _Writer(snapshot)
        arguments = [writer.visit(x, path) for path, x in roots.items()]
        writer.finish()
        # The graph identifies tensors by their storage, so those that shared one must still do so.
        first_in = {storage_of(x): x for x in inputs}
        for x in snapshot.dense_tensors():
            if (first := first_in.get(storage_of(x), x)) is not x:
                one, other = (writer.variables[id(y)] for y in (first, x))
                path = snapshot.entries[id(x)].path
                writer.require(f"storage_of({one}) == storage_of({other})", path)
        lines = [f"def check({', '.join(arguments)}):", *writer.lines]
        lines.append(f" return [{', '.join(writer.variables[id(x)] for x in inputs)}]")
        self._paths, namespace = writer.paths, writer.constants
        exec(compile("\n".join(lines), "<guard of a compiled loss>", "exec"), namespace)
        self._check = namespace.pop("check")

    def check(self, roots: Mapping[str, Any]) -> list[torch.Tensor] | str:
        """Returns the graph's inputs, or else the path of something that has changed."""
        try:
            result = self._check(*roots.values())
        except Exception as error:  # Something is missing, or is of another kind.
            result = error.__traceback__.tb_next.tb_lineno - 2  # type: ignore[union-attr]
        return self._paths[result] if type(result) is int else result


class _Writer:
    """Writes the guard as straight-line code. A line whose check fails returns its own index."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._entries = snapshot.entries
        self.lines: list[str] = []
        self.paths: list[str] = []  # The path of what each line checks, for messages.
        self.variables: dict[int, str] = {}  # By the object's id.
        self.constants: dict[str, Any] = {
            "describe": describe,
            "storage_of": storage_of,
            "same_value": objects.same_value,
            "same_items": objects.same_items,
            "attributes_of": objects.attributes_of,
            "mentioned": frozenset(snapshot.mentioned),
        }
        self._pending = collections.deque[tuple[str, Any, str]]()
        self._distinct: list[str] = []
        self._count = 0

    def visit(self, x: Any, path: str) -> str:
        """Returns a new variable, which the caller must assign, and queues the checks on it."""
        self._count += 1
        self._pending.append((variable := f"v{self._count}", x, path))
        return variable

    def finish(self) -> None:
        """Writes the queued checks, and then those of namespaces and of aliasing."""
        self._write_pending()
        for entry in self._entries.values():
            if entry.namespace is not None:
                namespace = self._constant(entry.namespace)
                if entry.is_users_namespace:
                    count = len(self.constants["mentioned"].intersection(entry.attributes))
                    self.require(f"len(mentioned.intersection({namespace})) == {count}", entry.path)
                self._write_attributes(namespace, entry)
                self._write_pending()
        count, listed = len(self._distinct), ", ".join(self._distinct)
        self.require(f"len(set(map(id, [{listed}]))) == {count}", "which objects are the same")

    def require(self, condition: str, path: str) -> None:
        self._write(f"if not ({condition}): return {len(self.lines)}", path)

    def _write(self, line: str, path: str) -> None:
        self.lines.append(f" {line}")
        self.paths.append(path)

    def _constant(self, x: Any) -> str:
        self.constants[name := f"c{id(x)}"] = x
        return name

    def _write_pending(self) -> None:
        while self._pending:
            variable, x, path = self._pending.popleft()
            if self._is_leaf(x):
                self._write_leaf(variable, x, path)
            elif id(x) in self.variables and type(x) not in (tuple, types.MethodType):
                self.require(f"{variable} is {self.variables[id(x)]}", path)
            else:
                self.variables[id(x)] = variable
                self._write_object(variable, self._entries[id(x)], path)

    def _is_leaf(self, x: Any) -> bool:
        """Whether `x` is compared by identity or value. `finish` checks a namespace's contents."""
        return id(x) not in self._entries or self._entries[id(x)].namespace is not None

    def _is_empty_dict(self, x: Any) -> bool:
        entry = self._entries.get(id(x))
        return type(x) in _PLAIN_DICTS and entry is not None and not (entry.parts or entry.read)

    def _write_leaf(self, expression: str, x: Any, path: str) -> None:
        condition = f"{expression} is {(constant := self._constant(x))}"
        if x is not None and type(x) is not bool and objects.is_value(type(x)):
            condition += f" or same_value({expression}, {constant})"
        self.require(condition, path)

    def _write_object(self, variable: str, entry: Entry, path: str) -> None:
        x = entry.object
        kind: Any = type(x)
        conditions = [f"type({variable}) is {self._constant(kind)}"]
        if kind is types.FunctionType:
            conditions.append(f"{variable}.__code__ is {self._constant(x.__code__)}")
            if entry.parts_of:  # The function has run, so its globals matter.
                conditions.append(f"{variable}.__globals__ is {self._constant(x.__globals__)}")
        elif issubclass(kind, torch.Tensor):
            conditions.append(f"describe({variable}) == {self._constant(describe(x))}")
        self.require(" and ".join(conditions), path)
        if entry.parts_of:
            self._write_parts(variable, entry, path)
        elif kind is not types.FunctionType:
            self._distinct.append(variable)
        is_read_by_name = kind is types.FunctionType or issubclass(kind, torch.Tensor)
        if is_read_by_name and not entry.read:
            self.require(f"mentioned.isdisjoint({variable}.__dict__)", path)
        elif objects.has_attributes(kind) and (entry.read or entry.is_read_whole):
            is_plain = kind.__dictoffset__ and not objects.slots_of(kind)
            source = f"{variable}.__dict__" if is_plain else f"attributes_of({variable})"
            self._write(f"d = {source}", path)
            if entry.is_read_whole:
                self.require(f"len(d) == {len(entry.attributes)}", path)
            elif is_read_by_name:
                self.require(f"len(mentioned.intersection(d)) == {len(entry.read)}", path)
            self._write_attributes("d", entry)

    def _write_parts(self, variable: str, entry: Entry, path: str) -> None:
        parts, paths = entry.parts, list(entry.paths_of_parts())
        source, half = f"{self._constant(entry.parts_of)}({variable})", len(parts) // 2
        is_short = len(parts) <= 16  # Then each part gets its own line, so messages can name it.
        if not is_short and all(map(self._is_leaf, parts)):
            return self.require(f"same_items({source}, {self._constant(parts)})", path)
        if type(entry.object) in _PLAIN_DICTS and set(map(type, parts[:half])) == {str}:
            self.require(f"tuple({variable}) == {self._constant(parts[:half])}", path)
            source, parts, paths = f"{variable}.values()", parts[half:], paths[half:]
        return self._write(f"[{', '.join(map(self.visit, parts, paths))}] = {source}", path)

    def _write_attributes(self, source: str, entry: Entry) -> None:
        present = {name: entry.attributes[name] for name in entry.read if name in entry.attributes}
        if absent := frozenset(entry.read.keys() - present.keys()):
            self.require(f"{source}.keys().isdisjoint({self._constant(absent)})", entry.path)
        # Most of a module's attributes are empty hook dictionaries, so one line checks them all.
        if len(empty := [name for name, x in present.items() if self._is_empty_dict(x)]) > 1:
            get, expected = map(self._constant, _for_empty_dicts(*empty))
            self.require(f"{get}({source}) == {expected}", entry.path)
            present = {name: x for name, x in present.items() if name not in empty}
        for name, x in present.items():
            if self._is_leaf(x):
                self._write_leaf(f"{source}[{name!r}]", x, entry.path_of(name))
            else:
                variable = self.visit(x, entry.path_of(name))
                self._write(f"{variable} = {source}[{name!r}]", entry.path_of(name))


@functools.lru_cache(256)
def _for_empty_dicts(*names: str) -> tuple[Any, Any]:
    return operator.itemgetter(*names), ({},) * len(names)
