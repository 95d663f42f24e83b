"""The budget as a checkpoint stores it. docs/internals.md gives the format."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxattn._accounting.history import ANONYMOUS, History, Lineage, lengths, lineage_of, steps_in
from jaxattn._accounting.mechanism_state import MechanismState, parse_mechanism_state
from jaxattn._mechanisms.sampling import Position

_FORMAT_VERSION = 1


class Progress(NamedTuple):
    """All that an engine needs to resume. `steps` counts noise draws, and `turns` BandMF's rows."""

    history: History
    lineage: Lineage
    steps: int
    position: Position
    turns: int
    mechanism: MechanismState

    def as_plain_values(self) -> dict[str, Any]:
        """Returns the fields other than the history, which the accountant saves. None is secret."""
        accounted = steps_in(self.history)
        counts = {"version": _FORMAT_VERSION, "steps": accounted, **self.position._asdict()}
        runs = lengths(self.lineage, accounted)
        optional = {
            # The history has fewer steps after the accountant is reset, and under BandMF.
            "steps_before_reset": self.steps - accounted,
            "turns": self.turns,
            "mechanism": self.mechanism.as_plain_values(),
            "runs": runs.keys() != {ANONYMOUS} and [list(run) for run in runs.items()],
        }
        return counts | {name: x for name, x in optional.items() if x}


def parse_progress(saved_history: Any, saved: Any) -> Progress:
    """Validates a history and the output of `as_plain_values`, which is None for Opacus' files."""
    history = _checked_history(saved_history)
    accounted = steps_in(history)
    if saved is None:
        lineage, position = _checked_lineage([], accounted), Position(accounted, 0)
        return Progress(history, lineage, accounted, position, 0, MechanismState())
    if (version := _count(saved, "version")) > _FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format {version}, which a newer release wrote; upgrade jaxattn"
        )
    counts = {"steps_before_reset": 0, "turns": 0, "mechanism": {}, "runs": [], **saved}
    steps, next_batch, left = (_count(counts, n) for n in ("steps", *Position._fields))
    if steps > accounted:
        raise _damaged(
            f"it took {steps} steps, but its privacy history has only {accounted}. If you "
            f"reset the accountant on purpose, set steps={accounted} and "
            f"steps_before_reset={steps - accounted} in its entry 'jaxattn'"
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
    lineage = _checked_lineage(counts["runs"], accounted)
    return Progress(history, lineage, steps, Position(next_batch, left), turns, mechanism)


def _checked_lineage(runs: Any, steps: int) -> Lineage:
    try:
        counts = {str(name): operator.index(count) for name, count in runs}
    except (TypeError, ValueError) as error:
        raise _damaged(f"its list of runs cannot be read ({error})") from error
    if sum(counts.values()) != steps or min(counts.values(), default=1) < 1:
        counts = {ANONYMOUS: steps}  # An earlier release wrote it, or the user edited its history.
    return lineage_of(counts)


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
