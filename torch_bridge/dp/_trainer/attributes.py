"""Replaces attributes for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from typing import Any

Replacement = tuple[Any, str, Any]  # An object, the name of its attribute, and the value to use.


@contextlib.contextmanager
def replacing(*replacements: Replacement) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            if name in vars(owner):
                stack.callback(setattr, owner, name, getattr(owner, name))
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
