"""Releases each step's mean loss with noise, and charges the budget for it."""

import math
import statistics
from typing import Any

import torch
import transformers

from torch_bridge.dp._trainer.arguments import PrivacyArguments


class NoisyLoss(transformers.TrainerCallback):
    """Keeps the noisy mean losses of one call of `train`. They are the same in every process."""

    def __init__(self, privacy: PrivacyArguments) -> None:
        self._bounds, self._ratio = privacy.noisy_loss_bounds, privacy.noisy_loss_ratio
        self._losses: list[torch.Tensor] = []  # The current step's per-example losses.
        self._released: list[float] = []
        self._logged = 0

    def reserve_budget(self, optimizer: Any) -> None:
        """Increases the noise multiplier, so that steps and releases together meet the target."""
        optimizer.noise_multiplier *= math.hypot(1, 1 / self._ratio) * (1 + 1e-12)  # Round up.

    def add(self, losses: torch.Tensor) -> None:
        self._losses.append(losses)

    def on_optimizer_step(self, *_: Any, **parts: Any) -> None:
        optimizer, losses, self._losses = parts["optimizer"], self._losses, []
        values: Any = torch.cat(losses) if losses else []
        multiplier = self._ratio * optimizer.noise_multiplier
        mean = optimizer.release_mean(values, bounds=self._bounds, noise_multiplier=multiplier)
        self._released.append(mean)

    def mean(self) -> float:
        return statistics.fmean(self._released or [math.nan])

    def mean_since_the_last_log(self) -> float:
        start, self._logged = self._logged, len(self._released)
        return statistics.fmean(self._released[start:] or [math.nan])
