"""The settings of a private trainer. They stay out of `TrainingArguments`, which is saved."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxattn._core.options import check_positive
from torch_bridge.dp._mechanisms.releases import checked_bounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyArguments:
    """What `PrivateTrainer` passes to `PrivacyEngine` and its `make_private`.

    The arguments that are not listed here mean what they do there.

    Args:
        max_grad_norm: The bound on each example's gradient.
        target_delta: The delta at which epsilon is logged.
        target_epsilon: The budget for all the steps that `TrainingArguments` asks for. Give either
            this or `noise_multiplier`. `trainer.optimizer.noise_multiplier` holds the result.
        seed: Repeats the sampling, the noise and dropout, and so removes privacy from whoever knows
            it. It is never saved. `TrainingArguments.seed` has no effect on these three.
        group_by: The name of a column of `train_dataset`, or, except for TRL's trainers, one id for
            each example. Batch sizes then count groups.
        clipping_options: Opacus' arguments for `clipping="adaptive"`.
        microbatch_size: How many examples run at once; `per_device_train_batch_size` by default.
        log_training_loss: Logs `loss`, `train_loss` and `total_flos`, which have no noise.
        noisy_loss_bounds: Logs a private `loss` and `train_loss`, for which each example's loss is
            clamped to this range, such as `(0, 10)`. Epsilon includes their cost.
        noisy_loss_ratio: The noise multiplier of that loss, as a multiple of the gradients'. With
            `target_epsilon`, the default of 5 gives the gradients 2% more noise. One step's loss
            has a standard deviation of at most about `(high - low) * ratio * noise multiplier /
            batch size`.
    """

    max_grad_norm: float | Sequence[float] | Mapping[str, float]
    target_delta: float
    target_epsilon: float | None = None
    noise_multiplier: float | None = None
    seed: int | None = dataclasses.field(default=None, repr=False)
    accountant: str = "prv"
    secure_mode: bool = False
    clipping: Any = "flat"
    clipping_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    noise: Any = None
    group_by: str | Sequence[Any] | None = dataclasses.field(default=None, repr=False)
    microbatch_size: int | None = None
    convert: bool = True
    verify: bool = True
    log_training_loss: bool = False
    noisy_loss_bounds: tuple[float, float] | None = None
    noisy_loss_ratio: float = 5.0

    def __post_init__(self) -> None:
        if check_positive("target_delta", self.target_delta) >= 1:
            raise ValueError(f"target_delta must be below 1, got {self.target_delta}")
        if self.target_epsilon is not None and self.noise_multiplier is None:
            check_positive("target_epsilon", self.target_epsilon)
        elif self.noise_multiplier is not None and self.target_epsilon is None:
            check_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        else:
            given = "neither" if self.target_epsilon is None else "both"
            raise ValueError(f"give target_epsilon or noise_multiplier, got {given}")
        check_positive("noisy_loss_ratio", self.noisy_loss_ratio)
        if self.noisy_loss_bounds is not None:
            self._check_noisy_loss()

    def _check_noisy_loss(self) -> None:
        checked_bounds(self.noisy_loss_bounds, "noisy_loss_bounds")
        if self.log_training_loss:
            fault = "log_training_loss=True, which logs the loss without noise; give only one"
        elif self.noise_multiplier == 0:
            fault = "noise_multiplier=0; set log_training_loss=True for a run without privacy"
        elif self.accountant == "gdp":
            fault = 'accountant="gdp", which cannot add its cost; use "prv" or "pld"'
        else:
            return
        raise ValueError(f"cannot honour noisy_loss_bounds with {fault}")
