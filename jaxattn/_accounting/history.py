"""The steps that have spent budget, and which run took each of them."""

import collections
import itertools
import operator
from typing import NamedTuple

History = list[tuple[float, float, int]]  # Runs of steps: noise multiplier, sample rate, count.
Step = tuple[float, float]

ANONYMOUS = ""  # The name of saved steps whose checkpoint names no run.
BRANCH = "+"  # In a name, it follows that of the run from which these steps diverged.


class Stretch(NamedTuple):
    """Consecutive steps of a history that one run took. It ends where the next stretch starts."""

    name: str
    start: int


# Steps before the first stretch are those that the user has written into the accountant.
Lineage = tuple[Stretch, ...]


def steps_in(history: History) -> int:
    return sum(count for _, _, count in history)


def totals(history: History) -> History:
    """Joins equal steps wherever they are. Their order does not matter to epsilon."""
    counts = collections.Counter[Step]()
    for multiplier, rate, count in history:
        counts[multiplier, rate] += count
    return [(*step, count) for step, count in counts.items() if count]


def with_last_multiplier(history: History, at_most: float) -> History:
    *earlier, (last, rate, count) = history
    runs = [*earlier, (last, rate, count - 1), (min(last, at_most), rate, 1)]
    alike = itertools.groupby((run for run in runs if run[2]), lambda run: (run[0], run[1]))
    return [(*step, steps_in(list(run))) for step, run in alike]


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
            # The two have diverged. A name of its own lets the rest count once, however often it
            # is loaded.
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
