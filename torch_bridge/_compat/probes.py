"""Tests a library's private names on first use, because any release may change them.

A probe is a small function that uses some names and checks their effect:

    @probe("a tensor's version counter")
    def _versions() -> None:
        expect((x := sample(2))._version < x.add_(1)._version, "a write leaves it as it was")

Code that has a fallback reads `_versions.holds`. Other code calls `_versions.require()`, or gets
the private names through `_versions.function` and `_versions.names`. Nothing runs at import.
"""

import functools
import importlib
import pkgutil
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch


class UnsupportedVersionError(RuntimeError):
    """The installed release of a library has changed something private that we rely on."""


def unsupported(library: str, subject: str, detail: str) -> UnsupportedVersionError:
    """Returns a one-line error that says what `library` has changed, and how to proceed."""
    version = getattr(importlib.import_module(library), "__version__", "")
    return UnsupportedVersionError(
        f"{library} {version} has changed {subject} ({detail}); upgrade jaxattn, or install an "
        f"earlier {library}"
    )


def expect(condition: Any, otherwise: str) -> None:
    """Fails a probe unless `condition` is true. Unlike `assert`, it also runs under `python -O`."""
    if not condition:
        raise AssertionError(otherwise)


def sample(*shape: int) -> torch.Tensor:
    """Returns 0, 1, 2, ... in this shape, whatever torch's default dtype and device are."""
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float32, device="cpu").view(shape).clone().detach()


class Probe:
    """Runs a check once, and remembers the outcome.

    The first use may come under vmap, a mode, `no_grad` or fake tensors. Those are thread-local, so
    the check runs in a new thread. It must draw no random numbers, and stay on the CPU.
    """

    holds: bool  # Whether the check passed. The first read runs it, through `__getattr__`.

    def __init__(self, check: Callable[[], None], subject: str, library: str) -> None:
        self._check, self._subject, self._library = check, subject, library
        self._lock, self._failure = threading.Lock(), ""
        self._functions: list[tuple[Any, Any, Any]] = []  # Each is (function, target, fallback).

    def failure(self) -> str | None:
        """Returns None, or else what is wrong, with the library's version and the cure."""
        return None if self.holds else self._failure

    def require(self) -> None:
        if not self.holds:
            raise UnsupportedVersionError(self._failure)

    def function(
        self, target: str | Callable[..., Any], otherwise: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """Returns a function that calls `target`, which may be a dotted name, if the check passes.

        If not, it calls `otherwise`, or raises. Once the check has run, it adds no Python frame.
        """

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise UnsupportedVersionError(self._failure)

        def before_the_check(*args: Any, **kwargs: Any) -> Any:
            return (_resolved(target) if self.holds else fallback)(*args, **kwargs)

        function, fallback = functools.partial(before_the_check), otherwise or refuse
        self._functions.append((function, target, fallback))
        return function

    def names(self, module: str) -> Any:
        """Returns a stand-in for a module, whose names can be read only if the check passes."""
        stand_in = types.ModuleType(module)

        def resolve(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            self.require()
            value = getattr(_resolved(module), name)
            # Cache nothing while the check runs, since it may still fail.
            if "holds" in vars(self):
                setattr(stand_in, name, value)
            return value

        vars(stand_in)["__getattr__"] = resolve
        return stand_in

    def __getattr__(self, name: str) -> bool:
        if name != "holds":
            raise AttributeError(name)
        running = getattr(threading.current_thread(), "running_probes", ())
        if self in running:
            return True
        thread: Any = threading.Thread(target=self._run, name="jaxattn probe")
        thread.running_probes = (*running, self)
        thread.start()
        thread.join()
        return vars(self)["holds"]

    def _run(self) -> None:
        with self._lock:
            if "holds" in vars(self):
                return
            try:
                self._check()
                chosen = [_resolved(target) for _, target, _ in self._functions]
            # Another probe, which this one needs, has failed.
            except UnsupportedVersionError as error:
                self._failure = str(error)
            except Exception as error:
                detail = (str(error).strip() or type(error).__name__).partition("\n")[0]
                self._failure = str(unsupported(self._library, self._subject, detail[:200]))
            if self._failure:
                chosen = [fallback for _, _, fallback in self._functions]
            for (function, _, _), callee in zip(self._functions, chosen, strict=False):
                # Retarget the partial in place, because callers already hold it.
                function.__setstate__((callee, (), None, None))
            self.holds = not self._failure


def _resolved(target: Any) -> Any:
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


def probe(subject: str, library: str = "torch") -> Callable[[Callable[[], None]], Probe]:
    """Makes a function a `Probe`. `subject` continues the sentence "torch has changed ..."."""
    return functools.partial(Probe, subject=subject, library=library)


def first_failure(*probes: Probe) -> str | None:
    return next(filter(None, map(Probe.failure, probes)), None)


def find(path: str) -> Any:
    """Looks up a dotted name that is needed at import, such as a base class or a dictionary key.

    If it is gone, the result is a class that raises when it is called, so that the import
    still succeeds.
    """
    try:
        return _resolved(path)
    except (ImportError, AttributeError):

        class Missing:
            def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
                raise unsupported(path.partition(".")[0], path, "it is gone")

        return Missing
