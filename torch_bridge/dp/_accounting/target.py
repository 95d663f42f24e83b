"""Finds the noise for a target epsilon, and warns when a run passes that target."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from opacus.accountants.utils import get_noise_multiplier

from jaxattn._core.options import check_positive
from torch_bridge.dp._accounting.ledger import Ledger, steps_in

_NOTABLY_LESS_NOISE = 0.95


class Target:
    """Computing epsilon can take a second, so it is done rarely, and never within the plan."""

    def __init__(self, epsilon: Any, delta: Any, rate: float, steps: int, accountant: str) -> None:
        self._epsilon = check_positive("target_epsilon", epsilon)
        self._delta = check_delta("target_delta", delta)
        self._rate, self._steps = rate, steps
        self._next_check: int | None = 0  # None once it has warned.
        self._least_checked = 0.0  # The lowest noise multiplier at the last check.
        with _quietly():
            self.noise_multiplier: float = get_noise_multiplier(
                target_epsilon=self._epsilon,
                target_delta=self._delta,
                sample_rate=rate,
                steps=steps,
                accountant=accountant,
            )

    def warn_if_passed(self, ledger: Ledger) -> None:
        if self._next_check is None:
            return
        history = ledger.accountant.history
        steps, least = steps_in(history), min((x for x, _, _ in history), default=0)
        is_planned = steps <= self._steps and least >= self.noise_multiplier
        if is_planned and all(rate <= self._rate for _, rate, _ in history):
            return
        if steps < self._next_check and least >= _NOTABLY_LESS_NOISE * self._least_checked:
            return
        with _quietly():
            epsilon = ledger.epsilon(self._delta)
        if epsilon <= self._epsilon:
            # Equal steps add less and less epsilon, so half the linear estimate is safe to skip.
            headroom = min(self._epsilon / max(epsilon, 1e-9) - 1, 1)
            self._next_check, self._least_checked = steps + int(steps * headroom / 2), least
            return
        self._next_check = None
        warnings.warn(
            f"this run has passed its target_epsilon of {self._epsilon:g}: epsilon is now "
            f"{epsilon:.4f} at delta {self._delta:g}. Stop here, or report engine.get_epsilon.",
            stacklevel=4,
        )


def check_delta(name: str, delta: Any) -> float:
    if (number := check_positive(name, delta)) >= 1:
        raise ValueError(f"{name} must be below 1, got {delta}")
    return number


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Opacus' warnings would be about epsilons that the user never sees."""
    with warnings.catch_warnings(), np.errstate(divide="ignore"):
        warnings.filterwarnings("ignore", "Optimal order is the")
        yield
