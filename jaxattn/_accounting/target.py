"""A run's target epsilon: the noise for it, and a warning when the run passes it."""

import warnings
from typing import Any

from jaxattn._accounting.history import steps_in
from jaxattn._accounting.ledger import Ledger
from jaxattn._core.options import check_delta, check_positive

_NOTABLY_LESS_NOISE = 0.95


class Target:
    """Calibrates the noise for a target epsilon, and notices when the run passes that target.

    Computing epsilon can take a second. So it is skipped while the run keeps to the planned noise,
    rate and number of steps, and is done only now and then after that.
    """

    def __init__(self, epsilon: Any, delta: Any, rate: float, steps: int, ledger: Ledger) -> None:
        self._epsilon = check_positive("target_epsilon", epsilon)
        self._delta = check_delta("target_delta", delta)
        self._rate, self._steps = rate, steps
        self._next_check: int | None = 0  # None once it has warned.
        self._least_checked = 0.0  # The lowest noise multiplier at the last check.
        self.noise_multiplier = ledger.least_noise(self._epsilon, self._delta, rate, steps)

    def warn_if_passed(self, ledger: Ledger, stacklevel: int) -> None:
        if self._next_check is None:
            return
        history = ledger.accountant.history
        steps, least = steps_in(history), min((x for x, _, _ in history), default=0)
        is_planned = steps <= self._steps and least >= self.noise_multiplier
        if is_planned and all(rate <= self._rate for _, rate, _ in history):
            return
        if steps < self._next_check and least >= _NOTABLY_LESS_NOISE * self._least_checked:
            return
        with warnings.catch_warnings(action="ignore"):  # The user never sees this epsilon.
            epsilon = ledger.bound(self._delta).epsilon
        if epsilon <= self._epsilon:
            # Each equal step adds less epsilon than the last, so it is safe to skip half of the
            # steps that a linear estimate allows.
            headroom = min(self._epsilon / max(epsilon, 1e-9) - 1, 1)
            self._next_check, self._least_checked = steps + int(steps * headroom / 2), least
            return
        self._next_check = None
        warnings.warn(
            f"this run has passed its target_epsilon of {self._epsilon:g}: epsilon is now "
            f"{epsilon:.4f} at delta {self._delta:g}. Stop here, or report the epsilon that "
            "engine.get_epsilon gives.",
            stacklevel=stacklevel + 1,
        )


def warn_of_a_large_delta(name: str, delta: float, units: int, stacklevel: int) -> None:
    if delta * units > 1:
        warnings.warn(
            f"{name} is {delta:g}, which is more than 1 / {units:,}, the size of the data set. "
            f"Such a guarantee is weak: publishing {delta * units:,.0f} random examples whole, on "
            f"average, would meet it. Choose a delta well below {1 / units:.1g}.",
            stacklevel=stacklevel + 1,
        )
