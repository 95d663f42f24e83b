"""Lets an engine know that a copy of it in a child process has spent budget."""

import os
import secrets
import shutil
import tempfile
import weakref
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any


class Children:
    """Counts the steps that copies of an engine take in child processes.

    Each child's run writes a file to a temporary folder, with one byte for each step. The parent's
    engine removes the folder. Only a fork and `multiprocessing` pass the folder's name on; any
    other copy is an independent engine.
    """

    def __init__(self, parent: int | None = None, token: str | None = None) -> None:
        self._parent, self._token = parent or os.getpid(), token or secrets.token_hex(16)
        if token is None:
            weakref.finalize(self, _remove, self._parent, self._token)

    def __reduce__(self) -> tuple[Any, ...]:
        return Children, ()

    def tell_parent(self, run: str, steps: int) -> None:
        if os.getpid() != self._parent:
            (folder := _folder(self._token)).mkdir(mode=0o700, exist_ok=True)
            with (folder / run).open("ab") as file:
                file.truncate(steps)

    def runs(self) -> dict[str, int]:
        """In the parent, returns how many steps each child's run has taken."""
        files = _folder(self._token).glob("*") if os.getpid() == self._parent else ()
        return {file.name: file.stat().st_size for file in files}


def _folder(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"jaxattn-{token}")


def _remove(parent: int, token: str) -> None:
    if os.getpid() == parent:
        shutil.rmtree(_folder(token), ignore_errors=True)


ForkingPickler.register(Children, lambda x: (Children, (x._parent, x._token)))
