"""Restores torch's global state after an error or a Ctrl-C, wherever it occurs.

A `with` block is not enough, because Ctrl-C can interrupt its `__enter__` or `__exit__`. So state
is saved before it is changed, and every function that restores it is safe to call twice.
"""

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def with_cleanup(body: Callable[[], Result], cleanup: Callable[[], None]) -> Result:
    """Returns `body()`, and runs `cleanup` to completion even if Ctrl-C interrupts it."""
    try:
        try:
            return body()
        except BaseException as error:
            _close_abandoned_context_managers(error)
            raise
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


def _close_abandoned_context_managers(error: BaseException) -> None:
    """Exits interrupted `with` blocks now, before garbage collection does so at a random time.

    A late exit would change torch's modes.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == contextlib.contextmanager.__code__.co_filename:
            frame.clear()


class Interrupts:
    """Remembers a Ctrl-C, because torch's C++ and Python's finalisers sometimes swallow one."""

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._handler: Any = signal.getsignal(signal.SIGINT) if is_main else None
        self._raised: BaseException | None = None

    def listen(self) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handle)

    def stop_listening(self) -> None:
        if callable(self._handler) and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._handler)

    def raise_again(self) -> None:
        if self._raised is not None:
            raise self._raised

    def _handle(self, *arguments: Any) -> None:
        try:
            self._handler(*arguments)
        except BaseException as error:
            self._raised = error
            raise


class SharedOverride:
    """Overrides a global setting while at least one user, in any thread, has acquired it."""

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], None], override: Callable[[Any], Any]
    ) -> None:
        self._read, self._write, self._override = read, write, override
        self._lock, self._users, self._saved = threading.RLock(), set[object](), None

    def acquire(self, user: object) -> None:
        with self._lock:
            if not self._users:
                self._saved = self._read()
                self._users.add(user)
                self._write(self._override(self._saved))
            self._users.add(user)

    def release(self, user: object) -> None:
        with self._lock:
            if self._users == {user}:
                self._write(self._saved)
            self._users.discard(user)
