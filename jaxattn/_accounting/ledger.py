"""Tracks the budget spent so far, and how many batches and noise draws have been used.

Ctrl-C can interrupt any line. So the history changes only by a single assignment, and always before
the weights or the counters that it accounts for.
"""

import collections
import copy
import math
from collections.abc import Mapping
from typing import Any

from jaxattn._accounting import calibration, run_names
from jaxattn._accounting import history as histories
from jaxattn._accounting.accountant import Accountant, Bound
from jaxattn._accounting.children import Children
from jaxattn._accounting.history import ANONYMOUS, BRANCH, History, Lineage, Stretch, steps_in
from jaxattn._accounting.mechanism_state import MechanismState, Segment
from jaxattn._accounting.progress import Progress, parse_progress
from jaxattn._mechanisms.randomness import Randomness
from jaxattn._mechanisms.sampling import Position

ACCOUNTANT, COUNTS = "privacy_accountant_state_dict", "jaxattn"  # Keys of a checkpoint.


class Ledger:
    """Owns the accountant, and the counts and mechanism state that a resumed run needs."""

    # These are class defaults, because earlier releases' pickles lack them.
    mechanism = MechanismState()
    first_weights = ""  # A digest of the initial weights. It tells apart runs with the same seed.
    _is_just_loaded = False
    _lineage: Lineage = ()
    _steps_seen = 0  # If the history has fewer steps than this, the user has reset it.

    def __init__(self, accountant: Any, randomness: Randomness) -> None:
        """`accountant` is an `Accountant`, or one with the same interface, such as Opacus'."""
        self.accountant, self.randomness = accountant, randomness
        self._children = Children()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_children": Children(), **state})

    def update_mechanism(self, **fields: Any) -> None:
        """Updates fields of the mechanism's state, which checkpoints hold."""
        self.mechanism = self.mechanism._replace(**fields)

    def has_custom_accountant(self) -> bool:
        return type(self.accountant) is not Accountant or "step" in vars(self.accountant)

    def require_accountable(self, history: History) -> None:
        """Raises if the accountant would leave out some steps of this history."""

    def require_one_unit(self, by_group: bool) -> None:
        """Refuses to mix steps that protect groups with steps that protect single examples."""
        if self.accountant.history and self.mechanism.by_group not in (None, by_group):
            raise ValueError(
                f"the budget so far was spent {'without' if by_group else 'with'} group_by, so its "
                "epsilon protects another unit. Resume with the same group_by, or use a new engine"
            )
        self.update_mechanism(by_group=by_group)

    def spend(self, noise_multiplier: float, sample_rate: float) -> None:
        """Accounts for one step, and advances the noise counter so that the step's noise is new."""
        accountant = self.accountant
        if self.mechanism.segment:
            self.update_mechanism(segment=None)
        self._name_next_step(noise_multiplier, sample_rate)
        if not self.has_custom_accountant():
            # Opacus pops the last entry to extend it, so an interrupt could lose that entry.
            draft = copy.copy(accountant)
            draft.history = list(draft.history)
            draft.step(noise_multiplier=noise_multiplier, sample_rate=sample_rate)
            accountant.history = draft.history
        else:  # A custom accountant may keep more than a history, which a copy would lose.
            history = list(accountant.history)
            try:
                accountant.step(noise_multiplier=noise_multiplier, sample_rate=sample_rate)
            except BaseException:
                accountant.history = history
                raise
        self._steps_seen = steps_in(accountant.history)
        self.randomness.steps = max(self.randomness.steps + 1, self._steps_seen)
        self._is_just_loaded = False
        name, start = self._lineage[-1]
        self._children.tell_parent(name, self._steps_seen - start)

    def spend_turn(
        self, noise_multiplier: float, rate: float, turn: int, bands: int, fingerprint: str
    ) -> None:
        """Accounts for a step of BandMF, which uses row `turn` of the correlated noise.

        A round of `bands` turns costs as much as one step of DP-SGD, as in jax-privacy's
        `amplified_bandmf_event`. The whole round is charged at its first step.
        """
        randomness, segment = self.randomness, self.mechanism.segment
        if not (segment and segment.fingerprint == fingerprint and self.accountant.history):
            segment, is_paid = Segment(fingerprint, randomness.steps, turn), False
        else:
            this, last = ((x - segment.first_turn) // bands for x in (turn, randomness.turns - 1))
            is_paid = this == last
        if is_paid:
            randomness.steps, self._is_just_loaded = randomness.steps + 1, False
        else:
            self.spend(noise_multiplier, rate)
        randomness.turns = turn + 1
        self.update_mechanism(segment=segment)

    def lower_last_multiplier(self, noise_multiplier: float) -> None:
        """Changes the last step's recorded noise multiplier to at most `noise_multiplier`."""
        if self.has_custom_accountant() or self.accountant.mechanism() == "gdp":
            raise ValueError(
                "a release changes the noise multiplier of the last step in the history, which "
                'this accountant does not allow; use accountant="prv", "pld" or "rdp"'
            )
        history = histories.with_last_multiplier(self.accountant.history, noise_multiplier)
        self.accountant.history = history

    def bound(self, delta: float) -> Bound:
        """Returns the epsilon of the steps so far, and the accountant that gave it."""
        history, name = self.accountant.history, self.accountant.mechanism()
        if not history:
            return Bound(0.0, name)
        if not all(multiplier for multiplier, _, _ in history):
            return Bound(math.inf, name)
        self.require_accountable(history)
        if self.has_custom_accountant():
            return Bound(float(self.accountant.get_epsilon(delta)), name)
        return self.bound_of(histories.totals(history), delta)

    def true_bound(self, delta: float) -> Bound:
        """Like `bound`, but replaces a mere estimate, such as that of "gdp", by an upper bound."""
        return self.bound(delta)

    def bound_of(self, history: History, delta: float) -> Bound:
        """Returns the epsilon of another history, by the same kind of accountant."""
        return self.accountant.bound_of(history, delta)

    def least_noise(self, epsilon: float, delta: float, rate: float, steps: int) -> float:
        return calibration.least_noise(self.bound_of, epsilon, delta, rate, steps)

    def runs(self) -> dict[str, int]:
        """Returns how many steps of the history each run took, by the run's name."""
        return histories.lengths(self._valid_lineage(), steps_in(self.accountant.history))

    def includes_steps(self, runs: Mapping[str, int]) -> bool:
        """Whether the history counts all these steps, given as a number for each run's name."""
        missing = collections.Counter[str]()
        for sign, counted in ((1, runs), (-1, self.runs())):
            for name, steps in counted.items():
                missing[name.partition(BRANCH)[0]] += sign * steps
        # Opacus' users load the accountant's state by hand, which leaves out the names.
        lineage = self._valid_lineage()
        by_hand = lineage[0].start if lineage else steps_in(self.accountant.history)
        return (+missing).total() <= min(by_hand, max(-missing[ANONYMOUS], 0))

    def require_childrens_steps(self) -> None:
        """Raises if a copy of the engine in a child process has taken steps that are missing."""
        if not self.includes_steps(self._children.runs()):
            raise RuntimeError(
                "a child process has trained with a copy of this engine, and its steps are not "
                "counted here. Ask for epsilon in that process, or save its engine.state_dict() "
                "after its last step and load that into this engine"
            )

    def progress(self) -> Progress:
        history = list(self.accountant.history)
        steps = max(self.randomness.steps, steps_in(history))
        lineage, turns = self._valid_lineage(), self.randomness.turns
        return Progress(history, lineage, steps, self._position(), turns, self.mechanism)

    def state_dict(self) -> dict[str, Any]:
        """Returns a checkpoint's two entries for the budget. They hold no secret."""
        return {ACCOUNTANT: self.accountant.state_dict(), COUNTS: self.progress().as_plain_values()}

    def parse(self, state: Mapping[str, Any]) -> Progress:
        """Validates a state that `state_dict` or Opacus wrote, without loading it."""
        if not isinstance(state, Mapping) or ACCOUNTANT not in state:
            raise ValueError(f"the state has no {ACCOUNTANT}; pass what engine.state_dict() gave")
        draft = copy.copy(self.accountant)
        draft.load_state_dict(state[ACCOUNTANT])
        return parse_progress(draft.history, (state[COUNTS] or {}) if COUNTS in state else None)

    def merge(self, saved: Progress) -> None:
        """Adds a saved run's budget, and resumes at its position unless this run is further on."""
        own = self.progress()
        history, lineage = histories.merged(own[:2], saved[:2])
        self.require_accountable(history)
        if saved.mechanism.by_group is not None:
            self.require_one_unit(saved.mechanism.by_group)
        # BandMF's noise sequence can continue only if the merge has added no steps after it.
        segment = None
        for run in (own, saved):
            if run.history == history and run.turns >= max(saved.turns, own.turns):
                segment = run.mechanism.segment
        self.update_mechanism(segment=None)
        self._lineage, self.accountant.history = lineage, history
        self._steps_seen = steps_in(history)
        self.randomness.turns = max(saved.turns, own.turns)
        self.update_mechanism(
            adaptive_bound=saved.mechanism.adaptive_bound or own.mechanism.adaptive_bound,
            loss_scale=saved.mechanism.loss_scale or own.mechanism.loss_scale,
            has_skipped=saved.mechanism.has_skipped or own.mechanism.has_skipped,
            segment=segment,
        )
        self._is_just_loaded = True
        if saved.steps >= self.randomness.steps:
            is_ahead = own.position.next_batch > saved.position.next_batch
            self.randomness.steps = saved.steps
            self._resume(own.position if is_ahead else saved.position)  # No batch is used twice.

    def _position(self) -> Position:
        return Position(self.randomness.batches, 0)

    def _resume(self, position: Position) -> None:
        self.randomness.batches = position.next_batch

    def _valid_lineage(self) -> Lineage:
        """Returns the stretches that the history still has. After a reset there are none."""
        steps = steps_in(self.accountant.history)
        if steps < self._steps_seen:
            return ()
        return tuple(x for x in self._lineage if x.start < steps)

    def _name_next_step(self, *step: float) -> None:
        lineage, steps = self._valid_lineage(), steps_in(self.accountant.history)
        if not (lineage and run_names.has_secret_of(lineage[-1].name, self.randomness)):
            first_noise, start = max(self.randomness.steps, steps), (self.first_weights, step)
            lineage += (Stretch(run_names.name_of(self.randomness, first_noise, start), steps),)
        self._lineage, self._steps_seen = lineage, steps
