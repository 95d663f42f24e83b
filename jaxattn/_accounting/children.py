"""Lets an engine know that a forked or spawned copy of it has spent budget."""

import mmap
import multiprocessing.context
import multiprocessing.heap
import os
import struct
from typing import Any

_NOTE = struct.Struct("40pq")  # The name of a child's run, and how many steps it has taken.


class Children:
    """Holds memory that child processes share, where the last of them to step leaves a note."""

    def __init__(self, parent: int | None = None, arena: Any = None) -> None:
        self._parent, self._arena = parent or os.getpid(), arena
        self._mailboxes = [arena.buffer if arena else mmap.mmap(-1, _NOTE.size)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A fork inherits the anonymous mapping, but a spawned process needs one with a file."""
        if multiprocessing.context.get_spawning_popen() is None:
            return Children, ()
        if self._arena is None:
            self._arena = multiprocessing.heap.Arena(_NOTE.size)
            self._mailboxes.append(self._arena.buffer)
        return Children, (self._parent, self._arena)

    def tell_parent(self, run: str, steps: int) -> None:
        if os.getpid() != self._parent:
            _NOTE.pack_into(self._mailboxes[0], 0, run.encode(), steps)

    def require_counted(self, counted: dict[str, int]) -> None:
        """`counted` gives the number of steps of each run in the parent's history."""
        if os.getpid() != self._parent:
            return
        for run, steps in map(_NOTE.unpack_from, self._mailboxes):
            if counted.get(run.decode(), 0) < steps:
                raise RuntimeError(
                    "a child process has trained with a copy of this engine, and its steps are not "
                    "counted here. Ask for epsilon in that process, or save its "
                    "engine.state_dict() after its last step and load that into this engine"
                )
