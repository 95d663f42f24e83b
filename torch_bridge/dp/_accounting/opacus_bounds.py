"""Opacus' accountants, with a fallback to Renyi DP where their result cannot be trusted."""

import math
import warnings

import numpy as np
from opacus.accountants import RDPAccountant, create_accountant
from opacus.accountants.utils import get_noise_multiplier

from jaxattn._accounting import calibration
from jaxattn._accounting.accountant import HIGH_ORDERS, Bound, convolution_resolves
from jaxattn._accounting.history import History


def bound_of(name: str, history: History, delta: float) -> Bound:
    if name == "prv" and not convolution_resolves(delta, history):
        return _rdp_bound(history, delta)
    try:
        epsilon = _epsilon(name, history, delta)
    except (RuntimeError, ValueError, MemoryError):  # "prv" gives up on very little noise.
        epsilon = math.nan
    # A guarantee with a negative epsilon implies the one with zero.
    return Bound(max(epsilon, 0.0), name) if math.isfinite(epsilon) else _rdp_bound(history, delta)


def least_noise(name: str, epsilon: float, delta: float, rate: float, steps: int) -> float:
    """Calibrates as Opacus does, or by Renyi DP if delta is too small for "prv"."""
    if name == "prv" and not convolution_resolves(delta, [(1.0, rate, steps)]):
        return calibration.least_noise(_rdp_bound, epsilon, delta, rate, steps)
    with warnings.catch_warnings(), np.errstate(divide="ignore"):
        warnings.filterwarnings("ignore", "Optimal order is the")  # It is about trial multipliers.
        return get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=rate,
            steps=steps,
            accountant=name,
        )


def _rdp_bound(history: History, delta: float) -> Bound:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is the")
        orders = [*RDPAccountant.DEFAULT_ALPHAS, *HIGH_ORDERS]
        return Bound(max(_epsilon("rdp", history, delta, alphas=orders), 0.0), "rdp")


def _epsilon(name: str, history: History, delta: float, **options: object) -> float:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GDP accounting is")  # The user has seen it already.
        accountant = create_accountant(name)
    accountant.history = history
    with np.errstate(divide="ignore"):  # At a rate of 1, "prv" rightly takes log(0) as -inf.
        return float(accountant.get_epsilon(delta, **options))
