"""Noisy statistics of a step's batch, such as its mean loss."""

import math
from typing import Any

import numpy as np
import torch

from jaxattn._core.options import check_positive
from jaxattn._mechanisms.randomness import Purpose
from torch_bridge.dp._accounting.ledger import Ledger
from torch_bridge.dp._distributed import ranks
from torch_bridge.dp._randomness import Gaussian, TensorSpec
from torch_bridge.dp._sampling.sampler import Batch

_BINS = 32  # The noise of a cumulative count grows with the square root of this.


def noisy_total(
    own: torch.Tensor, deviation: float, gaussian: Gaussian, module: torch.nn.Module
) -> torch.Tensor:
    """Sums a small tensor over the ranks, with noise that only rank 0 adds."""
    total = own.cpu().double()
    if ranks.rank_and_count()[0] == 0:
        total = total + gaussian(TensorSpec(total.shape, total.dtype, total.device), deviation)
    ranks.add_up([total], module)
    return total


class StepReleases:
    """Statistics of the batch that the last step used.

    They share that step's sample, so they are not subsampled mechanisms of their own. With the step
    they form one Gaussian mechanism, in which the inverse squares of the multipliers add up.
    """

    def __init__(
        self, ledger: Ledger, module: torch.nn.Module, batch: Batch, noise_multiplier: float
    ) -> None:
        self._ledger, self._module, self._batch = ledger, module, batch
        self._step, self._history = ledger.randomness.steps, ledger.accountant.history
        self._joint_multiplier, self._count = noise_multiplier, 0

    def is_current(self) -> bool:
        """Whether the step is still the history's last. Any change replaces the history's list."""
        ledger = self._ledger
        return ledger.randomness.steps == self._step and ledger.accountant.history is self._history

    def mean(self, values: Any, bounds: Any, noise_multiplier: Any) -> float:
        """Divides a noisy sum by a noisy count. Each unit adds at most 1 to either."""
        low, high = checked_bounds(bounds)
        centred = 2 * self._in_unit_interval(values, low, high) - 1
        own = torch.stack([centred.sum(), centred.new_tensor(len(centred))])
        total, count = self._release(own, math.sqrt(2), noise_multiplier).tolist()
        return low + (high - low) * (min(max(total / max(count, 1), -1), 1) + 1) / 2

    def quantile(self, values: Any, q: Any, bounds: Any, noise_multiplier: Any) -> float:
        """Interpolates in a noisy histogram. Each unit adds 1 to one bin."""
        low, high = checked_bounds(bounds)
        if (q := check_positive("q", q, or_zero=True)) > 1:
            raise ValueError(f"q must be at most 1, got {q}")
        bins = (self._in_unit_interval(values, low, high) * _BINS).long().clamp(max=_BINS - 1)
        counts = self._release(bins.bincount(minlength=_BINS), 1, noise_multiplier).numpy()
        # Negative counts stay in the sums, because raising them to zero would bias the result.
        below = np.concatenate([[0], counts.cumsum()])
        edges = np.linspace(low, high, _BINS + 1)
        return float(np.interp(q * below[-1], np.maximum.accumulate(below), edges))

    def _in_unit_interval(self, values: Any, low: float, high: float) -> torch.Tensor:
        """Returns one value for each unit, clamped and scaled to [0, 1], and leaves out NaNs."""
        given = torch.as_tensor(values, device="cpu").detach().double()
        sizes = self._batch.group_sizes
        allowed = {self._batch.examples, self._batch.examples if sizes is None else len(sizes)}
        if given.ndim != 1 or len(given) not in allowed:
            raise ValueError(
                f"values must hold one number for each of the last step's {self._batch.examples} "
                f"examples, got shape {tuple(given.shape)}. If the batch came in parts, "
                "concatenate their values"
            )
        scaled = ((given - low) / (high - low)).clamp(0, 1)
        if sizes and len(given) != len(sizes):
            scaled = torch.stack([x.mean() for x in scaled.split(sizes)])
        return scaled[~scaled.isnan()]

    def _release(self, own: torch.Tensor, sensitivity: float, multiplier: Any) -> torch.Tensor:
        multiplier = check_positive("noise_multiplier", multiplier)
        joint = self._joint_multiplier * multiplier / math.hypot(self._joint_multiplier, multiplier)
        self._ledger.lower_last_multiplier(joint)
        self._joint_multiplier, self._count = joint, self._count + 1
        self._history = self._ledger.accountant.history
        gaussian = self._ledger.randomness.gaussian(Purpose.RELEASE, self._step, self._count)
        return noisy_total(own, multiplier * sensitivity, gaussian, self._module)


def checked_bounds(bounds: Any, name: str = "bounds") -> tuple[float, float]:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{name} must be two finite numbers, the lower first, got {bounds!r}")
    return low, high
