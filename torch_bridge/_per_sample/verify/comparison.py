"""Compares our gradients with those of a plain loop over the examples.

A difference raises, unless rounding, randomness or a fault in the loop itself explains it.
"""

import math
from typing import NamedTuple

import torch

from torch_bridge._per_sample import fallback
from torch_bridge._per_sample.batch_of_one import ordinary
from torch_bridge._per_sample.batch_of_one.probes import RoundingNoise
from torch_bridge._per_sample.batch_of_one.random_state import REPEATS, RandomState
from torch_bridge._per_sample.verify.diagnosis import Diagnosis
from torch_bridge._per_sample.verify.measurements import Measurement
from torch_bridge._per_sample.verify.trial import Trial

# The tolerance, by the narrowest dtype that the loss computes in. TF32 counts as float16.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 0.1}
_LOWER_SCALES = [32.0**-i for i in range(1, 6)]

RANDOM = "the loss is random in other ways than dropout"
NOT_FINITE = "the loop's own gradient is not finite"


class RefusalError(RuntimeError):
    """The check has found that training must not go on."""


class Verdict(NamedTuple):
    """The result of a comparison that did not raise. `error` is None if none was possible."""

    error: float | None
    tolerance: float
    why_not_comparable: str | None = None
    fault_of_loop: str | None = None  # A note, if finite differences show that the loop is wrong.
    left_out: tuple[int, ...] = ()  # The examples for which the loop is not finite.


def compare(trial: Trial) -> Verdict:
    """Runs the loop and compares. Raises a `RefusalError` for a mismatch."""
    state = RandomState(trial.objective)
    try:
        loop = trial.loop()
    except Exception as error:
        if fallback.is_fatal(error):
            raise
        tolerance = TOLERANCES[trial.mode.narrowest_dtype()]
        return Verdict(None, tolerance, f"the plain loop raises {error!r:.200}")
    tolerance = TOLERANCES[trial.mode.narrowest_dtype()]  # Read now: a replay bypasses the mode.
    is_drawing = state.was_used()
    trial, loop = _without_overflow(trial, loop)
    chosen = trial.rows
    while not loop.is_finite:
        rows = [row for row, x in zip(trial.rows, loop.norms, strict=True) if math.isfinite(x)]
        if not rows:
            return Verdict(None, tolerance, NOT_FINITE)
        trial = trial.with_rows(rows, trial.scale)
        loop = trial.loop()
    verdict = _Comparison(trial, loop, tolerance, is_drawing).verdict()
    return verdict._replace(left_out=tuple(row for row in chosen if row not in trial.rows))


def _without_overflow(trial: Trial, loop: Measurement) -> tuple[Trial, Measurement]:
    """Scales a float16 loss down until its gradients fit, as the engine does with a loss scale."""

    def overflows(run: Measurement) -> bool:
        pairs = zip(run.losses, run.norms, strict=True)
        return any(math.isfinite(loss) and not math.isfinite(norm) for loss, norm in pairs)

    if not trial.mode.may_overflow or not (overflows(trial.first) or overflows(loop)):
        return trial, loop
    last_loop = loop
    for scale in _LOWER_SCALES:
        lower = trial.with_rows(trial.rows, scale)
        lower_loop = lower.loop()
        if not (overflows(lower.first) or overflows(lower_loop)):
            return lower, lower_loop
        if not overflows(last_loop):  # Rounding excuses our overflow at only one more scale.
            break
        last_loop = lower_loop
    return trial, loop


class _Comparison:
    """Decides whether the gap between our result and a finite result of the loop is a fault."""

    def __init__(self, trial: Trial, loop: Measurement, tolerance: float, is_drawing: bool) -> None:
        """`is_drawing` says that the loop has drawn random numbers, with or without effect."""
        self._trial, self._loop, self._tolerance = trial, loop, tolerance
        self._is_drawing, self._ours = is_drawing, trial.clipped()
        self._gap = max(run.gap_to(loop) for run in (trial.first, self._ours))

    def verdict(self) -> Verdict:
        trial, gap, tolerance = self._trial, self._gap, self._tolerance
        if gap.size <= tolerance:
            return Verdict(gap.size, tolerance)
        if self._may_be_random(REPEATS if self._is_drawing else 1):
            return Verdict(None, tolerance, RANDOM)
        if gap.size == math.inf:
            return self._mismatch(f"{gap.place} is not finite, though the loop's is", False)
        change = max(run.gap_to(self._ours) for run in (trial.first, trial.clipped()))
        if change.size <= tolerance:
            # Terms that cancel, a ReLU's kink or a router's choice can magnify a rounding error.
            disturbed = trial.loop(RoundingNoise(trial.mode.narrowest_dtype()))
            widened = max(tolerance, 3 * disturbed.gap_to(self._loop).size)
            if not widened < 1:
                return Verdict(None, widened, "rounding alone changes the loop's gradient entirely")
            if gap.size <= widened:
                return Verdict(gap.size, widened)
            self._tolerance = widened
        # The loss may draw from a generator that we cannot see.
        if not self._is_drawing and self._may_be_random(REPEATS - 1):
            return Verdict(None, tolerance, RANDOM)
        if change.size > tolerance:
            fault = (
                f"{change.place} changes by {change.size:.1e} from run to run, unlike the loop's"
            )
            return self._mismatch(fault, False)
        fault = f"{gap.place} is off by {gap.size:.1e}, and rounding explains {self._tolerance:.1e}"
        return self._mismatch(fault, True)

    def _may_be_random(self, repeats: int) -> bool:
        """Whether a rerun of the loop differs from its first run, or a rerun of ours matches it."""

        def is_like_the_loop(run: Measurement) -> bool:
            if self._gap.size == math.inf:  # Randomness is no excuse for a NaN.
                return run.gap_to(self._loop).size < math.inf
            return run.gap_to(self._loop).size <= self._tolerance

        return any(
            not is_like_the_loop(self._trial.loop())
            or (self._is_drawing and is_like_the_loop(self._trial.clipped()))
            for _ in range(repeats)
        )

    def _mismatch(self, fault: str, is_repeatable: bool) -> Verdict:
        """Raises, unless the fault turns out to be the loop's."""
        advice = "The search for the cause has failed; report this to jaxattn"
        with ordinary.attempt():  # The mismatch is reported even if the diagnosis fails.
            diagnosis = Diagnosis(
                self._trial, self._ours, self._loop, self._tolerance, is_repeatable
            )
            if diagnosis.error is not None:
                note = (
                    "the plain loop is wrong for this model, and finite differences agree with "
                    f"our gradients. {diagnosis.describe_parameters()}. Do not train it on a loss "
                    "that runs one example at a time, and report this to jaxattn"
                )
                return Verdict(diagnosis.error, self._tolerance, None, note)
            advice = diagnosis.advice()
        attention = (
            " on the model's original attention" if self._trial.plan.uses_original_attention else ""
        )
        raise RefusalError(
            f"the per-sample gradients differ from those of a plain loop{attention}: {fault}. "
            + advice
        )
