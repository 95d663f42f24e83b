"""NumPy's and Python's random generators, from which a mapped loss draws once for all examples."""

import inspect
import pickle
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxattn._core.callables import variables_of_loss, wrapping_chain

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
            (name, x, _state_of(x))
            for name, x in generators
            if not isinstance(x, random.SystemRandom)  # It has no state.
        ]

    @classmethod
    def of_loss(cls, loss_fn: Any, held: Iterable[Any] = ()) -> "HostGenerators":
        """Covers all generators of the loss's module too, since its helpers may draw from them."""
        in_modules = {
            name: x
            for function in filter(inspect.isfunction, wrapping_chain(loss_fn))
            for name, x in function.__globals__.copy().items()  # Another thread may add one.
            if issubclass(type(x), TYPES)  # `isinstance` would resolve a lazy proxy.
        }
        return cls(in_modules | variables_of_loss(loss_fn), held)

    def used(self) -> list[str]:
        """Describes the generators that have been drawn from since their states were recorded."""
        return [name for name, generator, state in self._states if not _has_state(generator, state)]

    def rewind(self) -> None:
        for _, generator, state in self._states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _has_state(generator: Any, state: Any) -> bool:
    # A state may hold arrays, for which `==` gives no single answer.
    return pickle.dumps(_state_of(generator)) == pickle.dumps(state)
