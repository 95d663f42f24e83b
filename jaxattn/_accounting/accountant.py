"""dp_accounting's accountants, behind the interface of Opacus'."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxattn._accounting.history import History, steps_in, totals
from jaxattn._core.optional import require_installed

NAMES = ("pld", "rdp")

# Composing by Fourier transform loses about this much probability to rounding with each step.
_ROUNDING_PER_STEP = 1e-16
# Delta must be this many times the total rounding error. At 10, "prv" can understate epsilon.
_MIN_DELTA_OVER_ROUNDING = 100
# A small epsilon or a small delta needs higher orders than the libraries try by default.
HIGH_ORDERS = (80, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
_WHOLE_ORDERS = (*range(2, 64), *HIGH_ORDERS)


class Bound(NamedTuple):
    """An epsilon, and the accountant that it came from."""

    epsilon: float
    accountant: str  # It is "rdp" where a tighter one cannot be trusted.


class Accountant:
    """Records Poisson-subsampled Gaussian steps, and bounds their add-or-remove-one epsilon."""

    def __init__(self, name: str) -> None:
        if name not in NAMES:
            raise ValueError(f"accountant must be one of {NAMES}, got {name!r}")
        cause = f'the "{name}" accountant needs dp-accounting'
        require_installed("dp_accounting", cause=cause, extra="dp")
        self._name = name
        self.history: History = []

    def __len__(self) -> int:
        return steps_in(self.history)

    def mechanism(self) -> str:
        return self._name

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        step, history = (noise_multiplier, sample_rate), list(self.history)
        earlier = history.pop()[2] if history and tuple(history[-1][:2]) == step else 0
        self.history = [*history, (*step, earlier + 1)]

    def get_epsilon(self, delta: float) -> float:
        return self.bound_of(totals(self.history), delta).epsilon

    def bound_of(self, history: History, delta: float) -> Bound:
        if not history:
            return Bound(0.0, self._name)
        if not all(multiplier for multiplier, _, _ in history):
            return Bound(math.inf, self._name)
        if self._name == "pld" and convolution_resolves(delta, history):
            epsilon = _pld_epsilon(history, delta)
            if math.isfinite(epsilon):
                return Bound(epsilon, "pld")
        return Bound(_rdp_epsilon(history, delta, fractional=True), "rdp")

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self.history), "mechanism": self._name}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the history of any accountant of Gaussian steps, including Opacus'."""
        if not isinstance(state_dict, Mapping) or "history" not in state_dict:
            raise ValueError("the accountant's state has no history")
        if (name := state_dict.get("mechanism")) not in (*NAMES, "prv", "gdp"):
            raise ValueError(f'cannot load the history of a {name!r} accountant as "{self._name}"')
        self.history = state_dict["history"]


def convolution_resolves(delta: float, history: History) -> bool:
    """Whether delta is well above the rounding error of the "pld" and "prv" accountants."""
    return delta >= _MIN_DELTA_OVER_ROUNDING * _ROUNDING_PER_STEP * steps_in(history)


def _pld_epsilon(history: History, delta: float) -> float:
    from dp_accounting.pld import PLDAccountant

    accountant = PLDAccountant(value_discretization_interval=_grid_spacing(history, delta))
    return float(accountant.compose(_event(history)).get_epsilon(delta))


def _grid_spacing(history: History, delta: float) -> float:
    """Chooses the PLD's grid. Any spacing gives a valid bound; a finer one is tighter but slower.

    The bound is tight once the grid resolves the privacy loss of a single step.
    """
    variance = sum(n * rate**2 * math.expm1(min(noise**-2, 50)) for noise, rate, n in history)
    deviation = math.sqrt(variance / steps_in(history))
    # A step's privacy loss exceeds this only with negligible probability.
    max_loss = max(np.logaddexp(0, math.log(q) + 10 / s + s**-2 / 2) for s, q, _ in history)
    rough_epsilon = _rdp_epsilon(history, delta, fractional=False)
    wanted = min(deviation / 20, rough_epsilon / 2000)
    affordable = max(max_loss, rough_epsilon) / 2**17
    return 2.0 ** math.floor(math.log2(max(wanted, affordable)))


def _rdp_epsilon(history: History, delta: float, fractional: bool) -> float:
    from dp_accounting.rdp import RdpAccountant

    orders = sorted({*_WHOLE_ORDERS, *(1 + x / 10 for x in range(1, 100) if fractional)})
    (logger := logging.getLogger("absl")).addFilter(_is_worth_logging)
    try:
        return float(RdpAccountant(orders).compose(_event(history)).get_epsilon(delta))
    finally:
        logger.removeFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Hides the warning that an order did not converge. The remaining orders still give a bound."""
    return "failed to converge" not in str(record.msg)


def _event(history: History) -> Any:
    from dp_accounting import dp_event

    events = []
    for multiplier, rate, count in history:
        step = dp_event.GaussianDpEvent(multiplier)
        sampled = step if rate == 1 else dp_event.PoissonSampledDpEvent(rate, step)
        events.append(dp_event.SelfComposedDpEvent(sampled, count))
    return dp_event.ComposedDpEvent(events)
