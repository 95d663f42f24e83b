"""NumPy's and Python's random generators, from which a mapped loss draws once for all examples."""

import functools
import inspect
import pickle
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

TYPES = (random.Random, np.random.RandomState, np.random.Generator)


class HostGenerators:
    """Records the states of host generators, to tell later whether a loss has drawn from them.

    It covers the global generators, those among `variables`, and those that a model holds.
    """

    def __init__(self, variables: Mapping[str, Any], held: Iterable[Any] = ()) -> None:
        generators: list[tuple[str, Any]] = [
            ("Python's global generator", random),
            ("NumPy's global generator", np.random),
        ]
        generators += [
            (f"the generator `{n}`", x) for n, x in variables.items() if isinstance(x, TYPES)
        ]
        generators += [("a generator that the model holds", x) for x in held]
        self._states = [
            (name, x, _state_of(x)) for name, x in generators if type(x) is not random.SystemRandom
        ]

    def used(self) -> list[str]:
        """Describes the generators that have been drawn from since their states were recorded."""
        return [name for name, generator, state in self._states if not _has_state(generator, state)]

    def rewind(self) -> None:
        for _, generator, state in self._states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)


def variables_of(function: Any) -> dict[str, Any]:
    """What a callable closes over, names as a global, or holds as a default or an attribute."""
    if isinstance(function, functools.partial):
        arguments = {f"argument {i}": x for i, x in enumerate(function.args)}
        return variables_of(function.func) | arguments | function.keywords
    if inspect.ismethod(function):
        return variables_of(function.__func__) | getattr(function.__self__, "__dict__", {})
    if not inspect.isfunction(function):
        return dict(getattr(function, "__dict__", {}))
    code = function.__code__
    variables = {name: function.__globals__.get(name) for name in code.co_names}
    parameters = reversed(code.co_varnames[: code.co_argcount])
    variables.update(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    return variables


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _has_state(generator: Any, state: Any) -> bool:
    now = _state_of(generator)
    if isinstance(generator, random.Random) and type(generator) is not random.Random:
        return pickle.dumps(now) == pickle.dumps(state)  # A subclass's state may be of any type.
    return _are_equal(now, state)


def _are_equal(a: Any, b: Any) -> bool:
    """Compares two states. NumPy's are nested dicts of arrays, and Python's are tuples."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    return a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else bool(a == b)
