"""Reads and replaces attributes of another library's objects, and checks that they still exist.

These checks are cheap, so they run at each use, on the user's own objects.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch_bridge._compat.probes import unsupported

Replacement = tuple[Any, str, Any]  # An object, the name of its attribute, and the value to use.


def library_of(x: Any, *libraries: str) -> str | None:
    """Returns the one of `libraries` that defines the class of `x`, or one of its base classes."""
    roots = (kind.__module__.partition(".")[0] for kind in type(x).__mro__)
    return next((root for root in roots if root in libraries), None)


def member(library: str, owner: Any, name: str) -> Any:
    """`getattr`, with an error that names the library's version."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        title = getattr(owner, "__name__", type(owner).__name__)
        raise unsupported(library, f"{title}.{name}", "it is gone") from error


def require_signatures(library: str, kind: type, parameters: Mapping[str, str]) -> None:
    """Raises if a method's parameters have changed.

    `parameters` maps each method's name to its parameters after `self`, separated by spaces.
    """
    for name, expected in parameters.items():
        actual = list(inspect.signature(member(library, kind, name)).parameters.values())[1:]
        if any(x.kind is x.VAR_KEYWORD for x in actual):
            continue  # A third library has wrapped the method, and hides its signature.
        if (names := [x.name for x in actual]) != expected.split():
            detail = f"it takes ({', '.join(names)}), not ({', '.join(expected.split())})"
            raise unsupported(library, f"{kind.__name__}.{name}", detail)


@contextlib.contextmanager
def replacing(library: str, *replacements: Replacement) -> Iterator[None]:
    """Replaces attributes for the length of a `with` block. Each must exist already."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            original = member(library, owner, name)
            if name in vars(owner):
                stack.callback(setattr, owner, name, original)
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
