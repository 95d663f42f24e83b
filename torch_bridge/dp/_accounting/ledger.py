"""The budget spent so far, and how far the sampling and the noise have come.

An exception may strike between any two lines. So the history only ever changes by one assignment,
and before the weights or any count that it accounts for.
"""

import collections
import copy
import itertools
import math
import numbers
import operator
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from torch_bridge.dp._accounting.mechanism_state import (
    MechanismState,
    Segment,
    parse_mechanism_state,
)
from torch_bridge.dp._randomness import Randomness
from torch_bridge.dp._sampling.loader import PoissonLoader
from torch_bridge.dp._sampling.sampler import Position

History = list[tuple[float, float, int]]  # Runs of steps: noise multiplier, sample rate, count.

ACCOUNTANT, COUNTS = "privacy_accountant_state_dict", "jaxattn"  # Keys of a checkpoint.
BUDGET = "jaxattn"  # A key of the first parameter group, where any torch optimizer keeps it.
_FORMAT_VERSION = 1


class Progress(NamedTuple):
    history: History
    steps: int
    position: Position
    turns: int
    mechanism: MechanismState


class Ledger:
    """Owns the accountant, and the counts and mechanism state that a resumed run needs."""

    # These are class defaults, because the first release's pickles lack them.
    mechanism = MechanismState()
    _is_just_loaded = False

    def __init__(self, accountant: Any, randomness: Randomness) -> None:
        self.accountant, self.randomness = accountant, randomness
        self._loader: PoissonLoader | None = None
        self._resumed = Position(0, 0)

    def draw_from(self, loader: PoissonLoader) -> None:
        """Begins a run on `loader`. It retires the previous one, which would repeat its batches."""
        if self._loader is not None:
            self._loader.batch_sampler.replaced = True
        if self._resumed.next_batch == self.randomness.batches:
            loader.batch_sampler.resume(self._resumed)
        # A new run has its own settings, and its data may put an example in another pool.
        if not self._is_just_loaded:
            self.remember(adaptive_bound=None, loss_scale=None, segment=None)
        self._loader, self._is_just_loaded = loader, False

    def remember(self, **fields: Any) -> None:
        self.mechanism = self.mechanism._replace(**fields)

    def has_custom_accountant(self) -> bool:
        is_opacus = type(self.accountant).__module__.startswith("opacus.")
        return not is_opacus or "step" in vars(self.accountant)

    def require_one_unit(self, by_group: bool) -> None:
        """An epsilon for groups and one for examples do not add up to either."""
        if self.accountant.history and self.mechanism.by_group not in (None, by_group):
            raise ValueError(
                f"the budget so far was spent {'without' if by_group else 'with'} group_by, so its "
                "epsilon protects another unit. Resume with the same group_by, or use a new engine"
            )
        self.remember(by_group=by_group)

    def spend(self, noise_multiplier: float, sample_rate: float) -> None:
        """Accounts for one step, and moves on to noise that no accounted step has used."""
        accountant = self.accountant
        if self.mechanism.segment:
            self.remember(segment=None)
        if not self.has_custom_accountant():
            draft = copy.copy(accountant)  # Opacus pops the last run of steps to extend it.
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
        self.randomness.steps = max(self.randomness.steps + 1, steps_in(accountant.history))
        self._is_just_loaded = False

    def spend_turn(
        self, noise_multiplier: float, rate: float, turn: int, bands: int, fingerprint: str
    ) -> None:
        """`spend` for BandMF, where a round of `bands` turns costs as much as one step of DP-SGD.

        A round is paid for at its first step. This is jax-privacy's `amplified_bandmf_event`.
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
        self.remember(segment=segment)

    def lower_last_multiplier(self, noise_multiplier: float) -> None:
        """Charges the last step again, as one with no more than this much noise."""
        if self.has_custom_accountant() or self.accountant.mechanism() == "gdp":
            raise ValueError(
                "a release changes the noise multiplier of the last step in the history, which "
                'only Opacus\' own "prv" and "rdp" accountants allow'
            )
        *earlier, (last, rate, count) = self.accountant.history
        runs = [*earlier, (last, rate, count - 1), (min(last, noise_multiplier), rate, 1)]
        alike = itertools.groupby((run for run in runs if run[2]), lambda run: tuple(run[:2]))
        self.accountant.history = [(*step, steps_in(list(run))) for step, run in alike]

    def epsilon(self, delta: float) -> float:
        if not (history := self.accountant.history):
            return 0.0
        if not all(multiplier for multiplier, _, _ in history):
            return math.inf
        self.require_accountable(history)
        accountant = self.accountant
        if not self.has_custom_accountant():
            # Each run of steps takes time, releases make many, and their order does not matter.
            counts = collections.Counter[tuple[float, float]]()
            for multiplier, rate, count in history:
                counts[multiplier, rate] += count
            accountant = copy.copy(accountant)
            accountant.history = [(*step, count) for step, count in counts.items()]
        with np.errstate(divide="ignore"):  # At a rate of 1, "prv" rightly takes log(0) as -inf.
            return float(accountant.get_epsilon(delta))

    def progress(self) -> Progress:
        history = list(self.accountant.history)
        position = self._resumed if self._loader is None else self._loader.batch_sampler.position
        steps = max(self.randomness.steps, steps_in(history))
        return Progress(history, steps, position, self.randomness.turns, self.mechanism)

    def state_dict(self) -> dict[str, Any]:
        """Returns a checkpoint's two entries for the budget. They hold no secret."""
        history, steps, position, turns, mechanism = self.progress()
        counts = {"version": _FORMAT_VERSION, "steps": steps_in(history), **position._asdict()}
        optional = {
            # The history has fewer steps after the accountant is reset, and under BandMF.
            "steps_before_reset": steps - counts["steps"],
            "turns": turns,
            "mechanism": mechanism.as_plain_values(),
        }
        counts |= {name: x for name, x in optional.items() if x}
        return {ACCOUNTANT: self.accountant.state_dict(), COUNTS: counts}

    def parse(self, state: Mapping[str, Any]) -> Progress:
        """Checks what `state_dict` or Opacus wrote, and changes nothing."""
        draft = copy.copy(self.accountant)
        draft.load_state_dict(state[ACCOUNTANT])
        history = _checked_history(draft.history)
        accounted = steps_in(history)
        if COUNTS not in state:
            return Progress(history, accounted, Position(accounted, 0), 0, MechanismState())
        if (version := _count(state[COUNTS], "version")) > _FORMAT_VERSION:
            raise ValueError(f"the checkpoint has format {version}; upgrade jaxattn")
        counts = {"steps_before_reset": 0, "turns": 0, "mechanism": {}, **state[COUNTS]}
        steps, next_batch, left = (_count(counts, n) for n in ("steps", *Position._fields))
        if steps > accounted:
            raise _damaged(
                f"it took {steps} steps, but its privacy history has only {accounted}. If you "
                f"reset the accountant on purpose, set steps={accounted} and "
                f"steps_before_reset={steps - accounted} in its entry {COUNTS!r}"
            )
        if steps < accounted:  # The first release did not count a history that the user had set.
            next_batch = max(next_batch, accounted)
        steps = accounted + _count(counts, "steps_before_reset")
        try:
            mechanism = parse_mechanism_state(counts["mechanism"], has_steps=bool(history))
        except (TypeError, ValueError) as error:
            raise _damaged(f"its mechanism's state cannot be read ({error})") from error
        turns = _count(counts, "turns")
        if mechanism.segment and mechanism.segment.first_turn >= turns:
            raise _damaged(f"its noise began at turn {mechanism.segment.first_turn} of {turns}")
        return Progress(history, steps, Position(next_batch, left), turns, mechanism)

    def adopt(self, saved: Progress) -> None:
        """Adds a saved run's budget, and continues from it unless this run has come further."""
        history = _spent_by_both(self.accountant.history, saved.history)
        self.require_accountable(history)
        by_group = saved.mechanism.by_group
        if by_group is not None:
            self.require_one_unit(by_group)
        # BandMF's segment goes on only in a run whose last round is the history's last step.
        segment = None
        for run in (self.progress(), saved):
            if run.history == history and run.turns >= max(saved.turns, self.randomness.turns):
                segment = run.mechanism.segment
        self.remember(segment=None)
        self.accountant.history = history
        self.randomness.turns = max(saved.turns, self.randomness.turns)
        self.remember(
            adaptive_bound=saved.mechanism.adaptive_bound or self.mechanism.adaptive_bound,
            loss_scale=saved.mechanism.loss_scale or self.mechanism.loss_scale,
            segment=segment,
        )
        self._is_just_loaded = True
        if saved.steps >= self.randomness.steps:
            own = self.progress().position  # No batch may be stepped on twice.
            position = own if own.next_batch > saved.position.next_batch else saved.position
            self.randomness.steps, self._resumed = saved.steps, position
            self.randomness.batches = position.next_batch
            if self._loader is not None:
                self._loader.batch_sampler.resume(position)

    def adopt_from_optimizer(self, state: Mapping[str, Any]) -> None:
        """`adopt`, but the next epoch stays whole: a framework skips finished steps by itself."""
        accountant = {**state[ACCOUNTANT], "mechanism": self.accountant.mechanism()}
        saved = self.parse({**state, ACCOUNTANT: accountant})
        # Frameworks reload the current state, to move it between devices.
        if (saved.history, state[COUNTS]) != (self.accountant.history, self.state_dict()[COUNTS]):
            self.adopt(saved._replace(position=Position(saved.position.next_batch, 0)))

    def take_from(self, optimizer: Any) -> None:
        """Adopts the budget that a private optimizer's state has left in a plain optimizer."""
        if BUDGET in (group := optimizer.param_groups[0]):
            self.adopt_from_optimizer(*group[BUDGET])
            del group[BUDGET]

    def take_from_later_loads(self, optimizer: Any) -> None:
        """Hooks the plain optimizer while this ledger lives. After that, a budget stays in it."""
        take_from = weakref.WeakMethod(self.take_from)

        def hook(loaded: Any) -> None:
            if take := take_from():
                take(loaded)

        # It comes first, or an earlier engine on this optimizer would take the loaded budget.
        handle = optimizer.register_load_state_dict_post_hook(hook, prepend=True)
        weakref.finalize(self, handle.remove)

    def require_accountable(self, history: History) -> None:
        if self.accountant.mechanism() == "gdp" and len({tuple(run[:2]) for run in history}) > 1:
            raise ValueError(
                'the "gdp" accountant would count only the last of these runs of steps, which '
                f'differ in noise or sample rate: {history}. Use accountant="prv"'
            )


def steps_in(history: History) -> int:
    return sum(count for _, _, count in history)


def _spent_by_both(first: History, second: History) -> History:
    """Merges two histories. Their common first steps count once, and all later steps count."""
    one, other = (
        [run[:2] for run in history for _ in range(run[2])] for history in (first, second)
    )
    shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))
    return [(*step, len(list(run))) for step, run in itertools.groupby(one + other[shared:])]


def _checked_history(history: Any) -> History:
    try:
        runs = [(float(noise), float(rate), operator.index(n)) for noise, rate, n in history]
    except (TypeError, ValueError) as error:
        raise _damaged(f"its privacy history cannot be read ({error})") from error
    for noise, rate, count in runs:
        if not (0 <= noise < math.inf and 0 < rate <= 1 and count >= 0):
            raise _damaged(f"its privacy history has {count} steps of noise {noise} at rate {rate}")
    return runs


def _count(counts: Any, name: str) -> int:
    value = counts.get(name) if isinstance(counts, Mapping) else None
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise _damaged(f"its {name} is {value!r}")
    return int(value)


def _damaged(fault: str) -> ValueError:
    return ValueError(f"the checkpoint is damaged: {fault}")
