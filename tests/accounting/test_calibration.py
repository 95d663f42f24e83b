"""The "pld" accountant against closed forms and against an independent library."""

import math

import pytest
from scipy import optimize, stats

from jaxattn._accounting.accountant import Accountant
from jaxattn._accounting.calibration import least_noise

pytest.importorskip("dp_accounting")


def gaussian_epsilon(multiplier, delta):
    """The exact curve of one Gaussian mechanism (Balle and Wang, arXiv:1805.06530)."""

    def excess(epsilon):
        near, far = (x / (2 * multiplier) - epsilon * multiplier for x in (1, -1))
        return stats.norm.cdf(near) - math.exp(epsilon + stats.norm.logcdf(far)) - delta

    return optimize.brentq(excess, 0, 500, xtol=1e-12)


@pytest.mark.parametrize("target", [0.05, 1, 50])
@pytest.mark.parametrize("steps", [1, pytest.param(400, marks=pytest.mark.slow)])
def test_full_batches_are_calibrated_to_the_exact_curve(target, steps):
    noise = least_noise(Accountant("pld").bound_of, target, 1e-6, 1.0, steps)
    assert 0.99 * target < gaussian_epsilon(noise / math.sqrt(steps), 1e-6) <= target


@pytest.mark.sampled(8)
@pytest.mark.parametrize("target", [0.05, 0.1, 1, 8])
@pytest.mark.parametrize(("rate", "steps"), [(0.1, 30), (0.004, 5000)])
@pytest.mark.filterwarnings("ignore:Optimal order")
def test_sampled_batches_are_calibrated_to_within_one_percent(target, rate, steps):
    prv = pytest.importorskip("opacus").accountants.PRVAccountant()
    noise = least_noise(Accountant("pld").bound_of, target, 1e-5, rate, steps)
    prv.history = [(noise, rate, steps)]
    error = target / 200
    estimate = prv.get_epsilon(1e-5, eps_error=error) - error  # It adds its error to its estimate.
    assert 0.99 * target < estimate < 1.001 * target


def test_a_target_that_no_noise_reaches_is_refused():
    with pytest.raises(ValueError, match="no noise gives an epsilon as small as 1e-09"):
        least_noise(Accountant("rdp").bound_of, 1e-9, 1e-12, 1.0, 1)
