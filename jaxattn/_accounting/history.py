"""The steps that have spent budget, and which training run took each of them.

The runs' names decide whether a loaded checkpoint's steps are new, or are counted already.
"""

import collections
import itertools
import operator
from typing import NamedTuple

History = list[tuple[float, float, int]]  # As in Opacus: (noise multiplier, sample rate, steps).
Step = tuple[float, float]  # Its noise multiplier and sample rate.

ANONYMOUS = ""  # The run name of steps from a checkpoint that has no names.
BRANCH = "+"  # The name "run+5" is for steps that diverged from "run" after its fifth.


class Stretch(NamedTuple):
    """Consecutive steps of a history that one run took. It ends where the next stretch starts."""

    name: str
    start: int


# Steps before the first stretch are those that the user has loaded into the accountant by hand.
Lineage = tuple[Stretch, ...]


def steps_in(history: History) -> int:
    return sum(count for _, _, count in history)


def totals(history: History) -> History:
    """Adds up the counts of equal steps, adjacent or not. Epsilon does not depend on the order."""
    counts = collections.Counter[Step]()
    for multiplier, rate, count in history:
        counts[multiplier, rate] += count
    return [(*step, count) for step, count in counts.items() if count]


def with_last_multiplier(history: History, at_most: float) -> History:
    """Returns the history with its last step's noise multiplier lowered to `at_most`."""
    *earlier, (last, rate, count) = history
    entries = [*earlier, (last, rate, count - 1), (min(last, at_most), rate, 1)]
    alike = itertools.groupby((x for x in entries if x[2]), lambda x: (x[0], x[1]))
    return [(*step, steps_in(list(group))) for step, group in alike]


def lengths(lineage: Lineage, steps: int) -> dict[str, int]:
    """Returns how many of a history's steps each run took, in the history's order."""
    stretches = (Stretch(ANONYMOUS, 0), *lineage)
    counts = collections.Counter[str]()
    for (name, start), (_, end) in itertools.pairwise((*stretches, ("", steps))):
        counts[name] += max(min(end, steps) - start, 0)
    return dict(+counts)


def lineage_of(counts: dict[str, int]) -> Lineage:
    return tuple(map(Stretch, counts, itertools.accumulate(counts.values(), initial=0)))


def merged(own: tuple[History, Lineage], saved: tuple[History, Lineage]) -> tuple[History, Lineage]:
    """Returns the budget that two histories have spent together.

    A step counts once if both have it from the same run, and twice otherwise.
    """
    steps, saved_steps = _listed(own[0]), _listed(saved[0])
    saved_names = _names(saved[1], len(saved_steps))
    # Opacus' users load the accountant's state by hand, which leaves out the names.
    by_hand = own[1][0].start if own[1] else len(steps)
    recognised = _common_length(steps[:by_hand], saved_steps)
    names = saved_names[:recognised] + _names(own[1], len(steps))[recognised:]

    by_run = _by_run(names, steps)
    for name, others in _by_run(saved_names, saved_steps).items():
        while others:
            known = by_run.setdefault(name, [])
            if (shared := _common_length(known, others)) == len(known):
                known += others[shared:]
                break
            # The two histories have diverged. The saved one's remaining steps get a new name, so
            # that they count once however often the checkpoint is loaded.
            name, others = f"{name}{BRANCH}{shared}", others[shared:]
    alike = itertools.groupby(itertools.chain(*by_run.values()))
    history = [(*step, len(list(run))) for step, run in alike]
    return history, lineage_of({name: len(taken) for name, taken in by_run.items()})


def _listed(history: History) -> list[Step]:
    return [(multiplier, rate) for multiplier, rate, count in history for _ in range(count)]


def _names(lineage: Lineage, steps: int) -> list[str]:
    return [name for name, count in lengths(lineage, steps).items() for _ in range(count)]


def _by_run(names: list[str], steps: list[Step]) -> dict[str, list[Step]]:
    by_run: dict[str, list[Step]] = {}
    for name, step in zip(names, steps, strict=True):
        by_run.setdefault(name, []).append(step)
    return by_run


def _common_length(one: list[Step], other: list[Step]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))
