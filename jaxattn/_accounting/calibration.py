"""Finds the least noise that keeps a run within a target epsilon."""

import functools
import math
from collections.abc import Callable

from scipy import optimize

from jaxattn._accounting.accountant import Bound
from jaxattn._accounting.history import History

BoundFn = Callable[[History, float], Bound]

_MIN_NOISE, _MAX_NOISE = 2.0**-4, 2.0**20
_TOLERANCE = 2e-4  # Relative, on the noise multiplier.


def least_noise(bound_of: BoundFn, epsilon: float, delta: float, rate: float, steps: int) -> float:
    """Returns a noise multiplier whose epsilon, by `bound_of`, is just at or below the target."""

    @functools.cache
    def excess(log_noise: float) -> float:
        """On a log-log scale the curve is nearly straight, so a few evaluations find its root."""
        spent = bound_of([(math.exp(log_noise), rate, steps)], delta).epsilon
        return math.log(max(spent / epsilon, 1e-3))

    # The accountant is slow for small multipliers, so the search starts from a large one.
    high, stride = math.log(4), math.log(2)
    while excess(high) > 0:
        if (high := high + stride) > math.log(_MAX_NOISE):
            raise ValueError(
                f"no noise gives an epsilon as small as {epsilon:g} at delta {delta:g}; raise "
                "target_epsilon or target_delta"
            )
    while excess(low := high - stride) <= 0:
        if (high := low) <= math.log(_MIN_NOISE):
            return math.exp(high)
    root = optimize.brentq(excess, low, high, xtol=_TOLERANCE)
    while excess(root) > 0:
        root = min(root + _TOLERANCE, high)
    return math.exp(root)
