"""Keeps the names that users' pickles hold importable, after their modules have moved."""

import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any


def keep_importable(package: str, moves: Mapping[str, tuple[str, str]]) -> None:
    """`moves` gives each old module's new name, and the names that pickles look for in it.

    A new name is relative to `package`, unless it begins with "jaxattn.". Call this from a package
    above the old modules, because pickle imports that first.
    """
    for old, (new, names) in moves.items():
        name = f"{package}.{old}"
        new_name = new if new.startswith("jaxattn.") else f"{package}.{new}"
        sys.modules[name] = _MovedModule(name, new_name, names.split())


class _MovedModule(types.ModuleType):
    """Imports the new module only when asked, because that may need an optional library."""

    def __init__(self, name: str, new_name: str, members: list[str]) -> None:
        super().__init__(name)
        self._new_name, self._members = new_name, members

    def __getattr__(self, name: str) -> Any:
        if name not in self._members:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(self._new_name), name)
