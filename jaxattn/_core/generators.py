"""NumPy's and Python's random generators, from which a mapped loss draws once for all examples."""

import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxattn._core.callables import globals_of_loss, variables_of_loss

TYPES = (random.Random, np.random.RandomState, np.random.Generator)


class HostGenerators:
    """Records the states of host generators, to tell later whether a loss has drawn from them.

    It covers the global generators, those among `variables`, and those that a model holds.
    """

    def __init__(self, variables: Iterable[tuple[str, Any]], held: Iterable[Any] = ()) -> None:
        generators: list[tuple[str, Any]] = [
            ("Python's global generator", random),
            ("NumPy's global generator", np.random),
        ]
        named = {id(x): (f"the generator `{n}`", x) for n, x in variables if isinstance(x, TYPES)}
        generators += [*named.values(), *(("a generator that the model holds", x) for x in held)]
        self._states = [
            (name, x, _state_of(x))
            for name, x in generators
            if not isinstance(x, random.SystemRandom)  # It has no state.
        ]

    @classmethod
    def of_loss(cls, loss_fn: Any, held: Iterable[Any] = ()) -> "HostGenerators":
        """Leaves out the module's other generators, which may belong to another thread."""
        return cls([*globals_of_loss(loss_fn), *variables_of_loss(loss_fn).items()], held)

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
