"""Draws Poisson batches, and tracks those that were drawn but not yet used in a step."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from opacus.utils.uniform_sampler import UniformWithReplacementSampler

from jaxattn._mechanisms.sampling import Position, Sampling
from torch_bridge.dp._distributed import ranks
from torch_bridge.dp._randomness import Randomness


class Pass(NamedTuple):
    """One iteration over a data loader."""

    numbers: range  # The numbers of its batches, counted from the start of the run.
    first_turn: int  # The row of BandMF's noise that its first batch is for.
    fetches_ahead: bool  # Whether a batch may be recorded long before the training loop sees it.

    def turn_of(self, number: int) -> int:
        return self.first_turn + number - self.numbers.start


class Batch(NamedTuple):
    """What the optimizer needs to know of this rank's share of a batch."""

    number: int
    examples: int
    group_sizes: list[int] | None
    drawn_in: Pass

    @property
    def turn(self) -> int:
        """The row of BandMF's noise matrix for which the batch was drawn."""
        return self.drawn_in.turn_of(self.number)

    @property
    def position_after(self) -> Position:
        return Position(self.number + 1, self.drawn_in.numbers.stop - self.number - 1)


class PoissonSampler(UniformWithReplacementSampler):  # type: ignore[misc]
    """All ranks draw the same batch, and each takes the units that it owns.

    So no example counts twice, even if one rank has peeked at the loader and is a batch ahead. The
    base class only lets Opacus' `BatchMemoryManager` estimate its length.
    """

    has_skipped = False  # Whether the training loop has skipped the step of some batch.

    def __init__(self, sampling: Sampling, randomness: Randomness) -> None:
        self.sampling, self._randomness = sampling, randomness
        self._rank, self._ranks = ranks.rank_and_count()
        self.sample_rate, self.steps = sampling.sample_rate, sampling.batches_per_epoch
        items = sampling.units if sampling.groups is None else int(sampling.groups.sizes.sum())
        self.num_samples = items / self._ranks
        self._pools = randomness.pools(sampling.units, sampling.bands)
        self.position = Position(randomness.batches, 0)  # After the batch of the last step.
        self.replaced = False
        self.skips: collections.deque[bool] = collections.deque()  # From `signal_skip_step`.
        self.latest_pass: Pass | None = None
        self.own_pass: Pass | None = None  # Set only while the private loader starts a pass.
        self._unused: dict[int, Batch] = {}
        self._interrupted_epoch = 0

    def __iter__(self) -> Iterator[list[int]]:
        if (own := self.own_pass) is None:
            return self._for_a_rebuilt_loader()
        return (self.indices(number, own.turn_of(number)) for number in own.numbers)

    def _for_a_rebuilt_loader(self) -> Iterator[list[int]]:
        current = self.start_pass(fetches_ahead=True)
        for number in current.numbers:
            yield self.record(number, current)

    def start_pass(self, fetches_ahead: bool) -> Pass:
        self.skips.clear()  # A loop that was left early may not have used all its signals.
        first = self._randomness.batches
        numbers = range(first, first + (self._interrupted_epoch or len(self)))
        self.latest_pass = Pass(numbers, self._randomness.turns, fetches_ahead)
        return self.latest_pass

    def indices(self, number: int, turn: int = 0) -> list[int]:
        """Returns this rank's items of a batch."""
        return self._items_of(self._units(number, turn))

    def record(self, number: int, drawn_in: Pass) -> list[int]:
        """Counts a batch as drawn, and returns its `indices`."""
        units, groups = self._units(number, drawn_in.turn_of(number)), self.sampling.groups
        items, sizes = self._items_of(units), groups.sizes[units].tolist() if groups else None
        self._randomness.batches = max(self._randomness.batches, number + 1)
        self.latest_pass = drawn_in
        if number >= self.position.next_batch:
            self._unused[number] = Batch(number, len(items), sizes, drawn_in)
        return items

    def due(self) -> Batch | None:
        """Returns the batch of the next step, if the loop takes its batches in order."""
        return min(
            (x for x in self._unused.values() if x.drawn_in is self.latest_pass), default=None
        )

    def use_batch_of(self, examples: int, number: int | None) -> Batch:
        """Finds the unused batch of this size, and marks it as used. Each step needs a new one."""
        if self.replaced:
            raise RuntimeError("make_private has been called again; use what it returned last")
        if ranks.rank_and_count() != (self._rank, self._ranks):
            raise RuntimeError("the process group changed; set it up before make_private")
        fitting, due = (
            sorted(x for x in self._unused.values() if x.examples == examples),
            self.due(),
        )
        if self.sampling.groups or self.sampling.bands > 1:
            fitting = [self.require_due(examples, number, is_whole=True)]
        elif not fitting:
            raise self._not_one_batch(examples)
        elif fitting[0] is due and due.drawn_in.fetches_ahead:
            fitting = [due]
        self.has_skipped |= self._skips_to(fitting[0])
        # If the loop has looked ahead, several batches may have this size. A resumed run then
        # starts after them all, so that none is used twice.
        self._interrupted_epoch = 0
        self.position = max(self.position, fitting[-1].position_after)
        self._unused = {n: x for n, x in self._unused.items() if n > fitting[0].number}
        return fitting[0]

    def require_due(self, examples: int, number: int | None, is_whole: bool) -> Batch:
        """Returns the next batch in order, and raises unless it has this many examples.

        Unless `is_whole`, it may have more. `number` is the batch that any earlier parts were from.
        """
        if (due := self.due()) is None:
            raise self._not_one_batch(examples)
        fits = examples == due.examples if is_whole else examples <= due.examples
        is_late = self.sampling.bands > 1 and due.turn < self._randomness.turns
        if not fits or is_late or number not in (None, due.number):
            raise RuntimeError(
                "with group_by or BandMF, every batch of the private data loader takes one step, "
                f"in the order drawn. This step has {examples} examples, and the next batch has "
                f"{due.examples}. After skipping a batch, start a new pass over the loader"
            )
        return due

    def may_be_empty(self) -> bool:
        """Whether the next step may be for a batch with no examples."""
        candidates = (max(self._unused.values(), default=None), self.due())
        return any(x is not None and not x.examples for x in candidates)

    def resume(self, position: Position) -> None:
        self.position, self._interrupted_epoch, self._unused = position, position.left_in_epoch, {}

    def _skips_to(self, batch: Batch) -> bool:
        """Whether a step on `batch` skips earlier batches in a way that may depend on their data.

        Peeking at a loader, leaving a pass early and fast-forwarding one are all harmless.
        """
        if batch.drawn_in is not self.latest_pass:  # Its size matched an abandoned batch by chance.
            return False
        first = self.position.next_batch
        passed = [x for number, x in self._unused.items() if first <= number < batch.number]
        if passed and first > batch.drawn_in.numbers.start:  # It lies between two steps of a pass.
            return True
        in_this_pass = [x for x in passed if x.drawn_in is batch.drawn_in]
        ending_a_pass = [x for x in passed if x.number == x.drawn_in.numbers[-1]]
        return _are_empty(in_this_pass) or _are_empty(ending_a_pass)

    def _units(self, number: int, turn: int) -> np.ndarray:
        pool = self._pools[turn % len(self._pools)] if self._pools else None
        count = self.sampling.units if pool is None else len(pool)
        chosen = self._randomness.poisson_sample(number, count, self.sampling.rate_in_pool)
        chosen = chosen if pool is None else pool[chosen]
        return chosen[chosen % self._ranks == self._rank]

    def _items_of(self, units: np.ndarray) -> list[int]:
        return self.sampling.groups.items_of(units) if self.sampling.groups else units.tolist()

    def _not_one_batch(self, examples: int) -> RuntimeError:
        last = max(self._unused.values(), default=None)
        latest = f"its last had {last.examples}" if last else "it has given no new one"
        return RuntimeError(
            "a private step takes exactly one new batch from the data loader that make_private "
            f"returned. This step has {examples} examples, and {latest}. Do not filter or join its "
            "batches. To bound memory, pass microbatch_size to make_private"
        )


def _are_empty(batches: list[Batch]) -> bool:
    return bool(batches) and not any(x.examples for x in batches)
