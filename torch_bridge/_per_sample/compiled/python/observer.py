"""Records in a snapshot which Python state a running loss reads.

Python's profiling hook shows which code runs, and the bytecode names its globals. That is not
enough for attributes: a name may be computed, and guarding all of them would fail on a trainer,
which has many that change but are never read. So during a trace, the class of each object that the
loss reaches gets a `__getattribute__` that reports each read.
"""

import dis
import functools
import gc
import importlib.util
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch_bridge._cleanup import Result, with_cleanup
from torch_bridge._per_sample.compiled.python import objects, outside
from torch_bridge._per_sample.compiled.python.snapshot import Snapshot

# Code that runs within these modules does not affect a loss, even if it is the user's.
_UNOBSERVED_MODULES = ("importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings")
_HOOK = "__getattribute__"
_READ_THE_ENVIRONMENT = type(os.environ).__getitem__.__code__
# These modules read an object's `__dict__` only to look up parameters, buffers and submodules, or
# to save and restore it. That does not count as reading every attribute.
_BOOKKEEPING_MODULES = (
    "torch.nn.modules.module",
    "torch_bridge._per_sample.",
    "torch_bridge._compat.",
)

_one_at_a_time = threading.Lock()  # Two observers would undo each other's changes to a class.


def is_free() -> bool:
    """Whether no thread is observing a loss."""
    return not _one_at_a_time.locked()


def obstacle() -> str | None:
    """Returns why a loss cannot be observed now, or None if it can."""
    return "a profiler is running; take one step before it starts" if sys.getprofile() else None


class Observer:
    """Observes one run of a loss.

    Attributes:
        refusal: Why no guard can cover this run, if none can.
        changed: The path of something that the loss has modified, if there is one.
    """

    def __init__(
        self, on_native_call: Callable[[Any, bool], None], unobserved: Iterable[Any]
    ) -> None:
        """`on_native_call` gets each C function that is called, and whether the user called it.

        The functions in `unobserved`, and everything that they call, are ignored.
        """
        self.snapshot, self._on_native_call = Snapshot(self._watch), on_native_call
        self.refusal: str | None = None
        self.changed: str | None = None
        self._unobserved = {x.__code__ for x in (*unobserved, Observer._note_read)}
        self._is_observed: dict[tuple[int, int], bool] = {}  # By the ids of code and its globals.
        self._ignored_frame: types.FrameType | None = None
        self._original_hooks: dict[type, Any] = {}
        self._thread = threading.get_ident()

    def run(self, roots: Mapping[str, Any], body: Callable[[], Result]) -> Result:
        """Returns `body()`, and records what it reads from `roots` and from globals."""

        def observed() -> Result:
            for path, x in roots.items():
                self.snapshot.add(x, path)
            sys.setprofile(hook := self._on_event)
            result = body()
            if sys.getprofile() is not hook:
                self._refuse("it starts a profiler; do that outside the loss")
            return result

        def without_garbage_collection() -> Result:
            gc.disable()  # What its callbacks and finalisers do would be blamed on the loss.
            result = with_cleanup(observed, self._stop)
            self.changed = self.snapshot.first_change()
            return result

        with _one_at_a_time:
            restore = gc.enable if gc.isenabled() else gc.disable
            result = with_cleanup(without_garbage_collection, restore)
        if self.snapshot.opaque:
            self._refuse(
                f"it reads {self.snapshot.opaque}, whose changes cannot be seen; read that outside "
                "the loss, and keep the result in a tensor"
            )
        return result

    def is_within(self, function: Any) -> bool:
        """Whether `function`, which must be one of `unobserved`, is running now."""
        return self._ignored_frame is not None and self._ignored_frame.f_code is function.__code__

    def _stop(self) -> None:
        sys.setprofile(None)
        self._ignored_frame = None
        self.snapshot.watch = lambda _: False  # A cycle would keep the model's tensors for a while.
        for kind, original in self._original_hooks.items():
            if original is not None:
                type.__setattr__(kind, _HOOK, original)
            elif _HOOK in vars(kind):
                type.__delattr__(kind, _HOOK)

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def _watch(self, kind: type) -> bool:
        """Hooks attribute reads on instances of `kind`. Returns False if that is not possible."""
        if kind in self._original_hooks:
            return True
        inner, entries = getattr(kind, _HOOK), self.snapshot.entries
        inner = getattr(inner, "unobserved", inner)

        def hook(x: Any, name: str) -> Any:
            if (entry := entries.get(id(x))) and name not in entry.read:
                self._note_read(entry, name, inspect.currentframe())
            return inner(x, name)

        vars(hook)["unobserved"] = inner
        self._original_hooks[kind] = vars(kind).get(_HOOK)
        try:
            type.__setattr__(kind, _HOOK, hook)
        except TypeError:  # Its metaclass is written in C.
            del self._original_hooks[kind]
        return kind in self._original_hooks

    def _note_read(self, entry: Any, name: str, hook_frame: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        reader = outside.module_of(hook_frame.f_back)
        if name != "__dict__" or not reader.startswith(_BOOKKEEPING_MODULES):
            self.snapshot.note_read(entry, name)

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        """The profiling hook. For the event "return", `function` is the returned value."""
        if self._ignored_frame is not None:
            if frame is self._ignored_frame and event == "return":
                self._ignored_frame = None
                is_import = issubclass(type(function), types.ModuleType)
                if is_import and not objects.is_library(outside.module_of(frame.f_back or frame)):
                    self._note_import(vars(function).get("__name__", ""))
        elif event == "call":
            key = id(frame.f_code), id(frame.f_globals)
            if (is_observed := self._is_observed.get(key)) is None:
                is_observed = self._is_observed[key] = self._note_code(frame)
            if not is_observed:
                self._ignored_frame = frame
            elif frame.f_code is _READ_THE_ENVIRONMENT and type(frame.f_locals["key"]) is str:
                self.snapshot.note_variables(os.environ, [frame.f_locals["key"]])
            elif frame.f_code is outside.LISTING_THE_ENVIRONMENT:
                self._check_outside_call(frame, "")
            elif _HOOK in frame.f_code.co_names:  # It may bypass our hook, as a config does.
                for x in list(frame.f_locals.values()):
                    if (entry := self.snapshot.entries.get(id(x))) and entry.is_watched:
                        self.snapshot.note_read(entry, "__dict__")
        elif event == "c_call":
            if outside.reads_from_outside(function):
                self._check_outside_call(frame, function.__qualname__)
            if is_users := not objects.is_library(outside.module_of(frame)):
                self._check_native_call(function)
            self._on_native_call(function, is_users)

    def _note_code(self, frame: types.FrameType) -> bool:
        """Notes code that runs for the first time, and returns whether to observe it."""
        code, namespace, module = frame.f_code, frame.f_globals, outside.module_of(frame)
        self.snapshot.note_run(code)  # This also keeps the code alive, so its id is not reused.
        if code in self._unobserved or module.partition(".")[0] in _UNOBSERVED_MODULES:
            return False
        if not objects.is_library(module):
            names = _names_in(code)
            self.snapshot.note_variables(namespace, names.of_globals)
            for relative in names.of_imports:
                package = namespace.get("__package__")
                self._note_import(importlib.util.resolve_name(relative, package))
            if {"sys", "modules"}.issubset(code.co_names):
                for name in (module, *(x for x in code.co_consts if type(x) is str)):
                    self._note_import(name)
            self.snapshot.note_mentions(names.of_any_kind)
        return True

    def _note_import(self, absolute: str) -> None:
        for name in {absolute, absolute.partition(".")[0]}:
            self.snapshot.add(sys.modules.get(name), name)

    def _check_outside_call(self, frame: types.FrameType, name: str) -> None:
        if called := outside.call_by_the_user(frame, name):
            self._refuse(
                f"it calls {called}, whose result could change; call that outside the loss"
            )

    def _check_native_call(self, function: Any) -> None:
        owner = function.__self__
        kind = owner if isinstance(owner, type) else type(owner)
        defining = (x for x in reversed(kind.__mro__) if function.__name__ in vars(x))
        module = function.__module__ or next(defining, kind).__module__
        if not objects.is_library(module):
            self._refuse(
                f"it calls {module}.{function.__name__}, which is compiled code; register that "
                "with torch.library"
            )


class _Names(NamedTuple):
    """The names that a code object uses."""

    of_globals: list[str]
    of_imports: list[str]
    of_any_kind: list[str]


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> _Names:
    strings = [x for x in code.co_consts if type(x) is str and x.isidentifier()]
    of_globals = [*strings] if "globals" in code.co_names else []
    names = _Names(of_globals, [], [code.co_name, *code.co_names, *strings])
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for i, x in enumerate(instructions):
        if x.opname.endswith(("_GLOBAL", "_GLOBALS")) or x.opname == "LOAD_NAME":
            names.of_globals.append(x.argval)
        elif x.opname == "IMPORT_NAME":  # The import's level is loaded two instructions earlier.
            names.of_imports.append("." * instructions[i - 2].argval + x.argval)
    return names
