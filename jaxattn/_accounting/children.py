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
    """Names a temporary folder, in which each child's run has a file with a byte for each step.

    A fork and `multiprocessing` pass the name on. Any other copy is an engine of its own.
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
