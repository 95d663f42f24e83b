"""The statement of a run's guarantee, as a paper or a model card needs it."""

import dataclasses
import decimal
import json
import math
import os
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn._accounting import run_names
from jaxattn._accounting.history import steps_in, totals
from jaxattn._accounting.ledger import Ledger
from jaxattn._core.options import check_delta
from jaxattn._mechanisms.sampling import Sampling

_ACCOUNTANTS = {
    "prv": "Opacus' PRV accountant",
    "pld": "dp_accounting's PLD accountant",
    "rdp": "a Renyi DP accountant",
}
_NEVER_COVERED = (
    "hyperparameter tuning, and any other training on the same data",
    "preprocessing that looks at the whole data set",
    "losses, norms and metrics that were computed without noise",
)


class Settings(NamedTuple):
    """What the report says of a run, beyond the ledger's history. None stands for unknown."""

    sampling: Sampling | None = None
    noise_multiplier: float | None = None
    max_grad_norm: float | None = None
    clipping: str | None = None
    has_custom_noise: bool = False
    uses_data_set_size: bool = True  # Whether the sample rate or the divisor comes from it.


@dataclasses.dataclass(frozen=True)
class PrivacyReport:
    """The guarantee of the steps so far. `str(report)` is a paragraph; all of it may be published.

    A setting is None if the engine does not know it, as when it has only loaded a budget.

    Attributes:
        epsilon: An upper bound on the privacy loss at `delta`.
        delta: The one that was passed to `report`.
        unit: What is protected: "example", or "group" with `group_by`.
        adjacency: How neighbouring data sets differ: "add or remove one".
        steps: How many steps have been taken.
        sampling: "Poisson", or "cyclic Poisson" with BandMF.
        sample_rate: The probability that a step samples a given unit.
        expected_batch_size: The mean number of units in a step.
        noise: "Gaussian", "BandMF" or "custom".
        bands: BandMF's number of bands, or 1 for independent noise.
        noise_multiplier: The noise multiplier of the latest step.
        clipping: The clipping rule.
        max_grad_norm: The latest bound on a unit's whole gradient.
        accountant: The accountant that computed `epsilon`. It is "rdp" where the engine's own
            cannot be trusted, and "prv" in place of "gdp".
        history: Every step that `epsilon` counts, as `(noise multiplier, sample rate, count)`. It
            includes earlier stages of training and released statistics.
        secure_mode: Whether every step drew from a cryptographic generator.
        not_covered: What the guarantee leaves out.
    """

    epsilon: float
    delta: float
    unit: str
    adjacency: str
    steps: int
    sampling: str
    sample_rate: float | None
    expected_batch_size: float | None
    noise: str
    bands: int | None
    noise_multiplier: float | None
    clipping: str | None
    max_grad_norm: float | None
    accountant: str
    history: tuple[tuple[float, float, int], ...]
    secure_mode: bool
    not_covered: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields and the paragraph as JSON values. An infinite epsilon becomes None."""
        return dataclasses.asdict(self) | {
            "epsilon": self.epsilon if math.isfinite(self.epsilon) else None,
            "history": [list(run) for run in self.history],
            "not_covered": list(self.not_covered),
            "statement": " ".join(self._sentences()),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict()` as a JSON file."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    def __str__(self) -> str:
        return textwrap.fill(" ".join(self._sentences()), 100, break_on_hyphens=False)

    def _sentences(self) -> list[str]:
        unit = self.unit
        if not self.history:
            return ["No step has been counted. That says nothing of any earlier training."]
        if math.isfinite(self.epsilon):
            claim = (
                f"This run is (epsilon = {rounded_up(self.epsilon, 3):g}, delta = "
                f"{rounded_up(self.delta, 3):g})-differentially private for adding or removing one "
                f"{'group of examples' if unit == 'group' else unit}."
            )
        else:
            claim = "This run is not differentially private: its epsilon is infinite."
        noise = {
            "Gaussian": "Gaussian noise",
            "BandMF": f"correlated Gaussian noise (BandMF, {self.bands} bands)",
            "custom": "custom noise",
        }[self.noise]
        accountant = _ACCOUNTANTS.get(self.accountant, "the user's own accountant")
        generator = "a cryptographic" if self.secure_mode else "a non-cryptographic"
        settings = self.max_grad_norm and [
            f"It took {self.steps:,} step{'s' * (self.steps != 1)} with {self.sampling} sampling "
            f"at a rate of {self.sample_rate:.4g}, or {self.expected_batch_size:,.6g} {unit}s a "
            "step on average.",
            f"Each {unit}'s gradient was bounded to a norm of {self.max_grad_norm:.4g} "
            f"({self.clipping} clipping), and {noise} with a multiplier of "
            f"{self.noise_multiplier:.4g} was added to the sum, from {generator} generator.",
        ]
        return [
            claim,
            *(settings or ()),
            f"Epsilon comes from {accountant}{self._other_steps()}.",
            f"The guarantee does not cover: {'; '.join(self.not_covered)}.",
        ]

    def _other_steps(self) -> str:
        """Describes the whole history, if the latest settings alone would misdescribe it."""
        latest = (self.noise_multiplier, self.sample_rate)
        is_stated = self.max_grad_norm and self.bands == 1
        if all(is_stated and run[:2] == latest for run in self.history):
            return ""
        multipliers, rates, _ = zip(*self.history, strict=True)
        return (
            f", which counts {steps_in(list(self.history)):,} Poisson-sampled steps with a noise "
            f"multiplier of {_span(multipliers)} at a rate of {_span(rates)}"
        )


def make_report(ledger: Ledger, settings: Settings, delta: Any) -> PrivacyReport:
    delta, sampling = check_delta("delta", delta), settings.sampling
    ledger.require_childrens_steps()
    epsilon, accountant = ledger.true_bound(delta)
    progress = ledger.progress()
    accounted, bands = steps_in(progress.history), sampling.bands if sampling else 1
    multiplier, rate, _ = progress.history[-1] if progress.history else (None, None, 0)
    by_group = bool(sampling and sampling.groups)
    if progress.history and progress.mechanism.by_group is not None:
        by_group = progress.mechanism.by_group
    reset = 0 if progress.turns else progress.steps - accounted
    has_skipped = progress.mechanism.has_skipped
    has_large_delta = sampling and settings.uses_data_set_size and delta * sampling.units > 1
    runs = ledger.runs()
    is_seeded = ledger.randomness.is_seeded or any(map(run_names.is_seeded, runs))
    has_reused = run_names.share_their_noise(runs)
    is_banded = bands > 1 if sampling else progress.turns > 0
    left_out = {
        "anyone who knows or guesses the run's seed": is_seeded,
        "comparing the runs that shared a seed, whose noise cancels": has_reused,
        "what the skipped batches reveal, since epsilon assumes a step for each": has_skipped,
        "the exposure of a few whole examples, which a delta this large allows": has_large_delta,
        f"{reset:,} steps from before the accountant was reset": reset,
        "the size of the data set, which counts as public": settings.uses_data_set_size,
        "people who have more than one example": not by_group,
    }
    return PrivacyReport(
        epsilon=epsilon,
        delta=delta,
        unit="group" if by_group else "example",
        adjacency="add or remove one",
        steps=progress.steps - reset,
        sampling="cyclic Poisson" if is_banded else "Poisson",
        sample_rate=sampling.sample_rate if sampling else rate,
        expected_batch_size=sampling.expected_batch_size if sampling else None,
        noise="custom" if settings.has_custom_noise else "BandMF" if is_banded else "Gaussian",
        bands=bands if sampling or not is_banded else None,
        noise_multiplier=settings.noise_multiplier if sampling else multiplier,
        clipping=settings.clipping,
        max_grad_norm=settings.max_grad_norm,
        accountant="custom" if ledger.has_custom_accountant() else accountant,
        history=tuple((float(x), float(q), int(n)) for x, q, n in totals(progress.history)),
        secure_mode=all(map(run_names.is_secure, runs)) if runs else ledger.randomness.is_secure,
        not_covered=(*(text for text, applies in left_out.items() if applies), *_NEVER_COVERED),
    )


def rounded_up(x: float, digits: int) -> float:
    """Rounds up, since a smaller epsilon, delta or noise multiplier would make a claim false."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(x)))


def _span(values: tuple[float, ...]) -> str:
    low, high = f"{min(values):.4g}", f"{max(values):.4g}"
    return low if low == high else f"{low} to {high}"
