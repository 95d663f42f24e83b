"""Compares some examples' gradients alone and beside other examples of one batch."""

import enum
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_bridge._per_sample.for_engine import SameGradient, attempt
from torch_bridge.dp._collation.fields import (
    SIDES,
    Fields,
    Row,
    are_equal,
    cropped,
    distance,
    row_shapes,
)
from torch_bridge.dp._collation.probe import Probe
from torch_bridge.dp._collation.translation import Pair, Translation

_MOST_EXAMPLES = 4


class Finding(enum.Enum):
    SAME_ROW = enum.auto()  # The other examples have not changed the row.
    SAME_GRADIENT = enum.auto()  # They change the row, but the loss does not notice.
    DISPUTED = enum.auto()  # One example's gradient changes, and the others' do not.
    NO_TRANSLATION = enum.auto()  # They change the row, and the loop changes it again.
    NO_COMPARISON = enum.auto()  # They change the row, and its gradient shows nothing.
    PADDING = enum.auto()  # They change the gradient, along with the row's shape.
    MIXING = enum.auto()  # They change the gradient, through the row's values.


_FAULTS = (Finding.PADDING, Finding.MIXING)


class Drawn(NamedTuple):
    """Where the examples of a call of `backward` come from."""

    batch: list[int]  # The indices of the whole Poisson batch.
    offset: int
    examples: int

    @property
    def indices(self) -> list[int]:
        return self.batch[self.offset : self.offset + self.examples]


class Experiment:
    def __init__(
        self, probe: Probe, drawn: Drawn, given: Any, is_same: SameGradient, most_scanned: int
    ) -> None:
        self._probe, self._drawn, self._given, self._is_same = probe, drawn, given, is_same
        self._indices = drawn.indices[:most_scanned]
        self.shapes = [row_shapes(probe.collated([i]).row(0)) for i in self._indices]

    def run(self) -> Finding:
        """Begins with the shortest example. Rounding may explain one fault, but not two."""
        sizes = [sum(map(math.prod, x.values())) for x in self.shapes]
        findings = []
        for position in sorted(range(len(sizes)), key=sizes.__getitem__)[:_MOST_EXAMPLES]:
            findings.append(max(self._findings_for(position), key=lambda x: x.value))
            faults = [x for x in findings if x in _FAULTS]
            if len(faults) == 2:
                return faults[0]
            if findings[0] in (Finding.SAME_ROW, Finding.SAME_GRADIENT):
                return findings[0]
        if Finding.SAME_GRADIENT in findings:
            return Finding.DISPUTED if faults else Finding.SAME_GRADIENT
        return max(findings, key=lambda x: x.value)

    def _findings_for(self, position: int) -> Iterator[Finding]:
        probe, example = self._probe, self._indices[position]
        others = [i for i in self._indices if i != example]
        longest = [i for i in self._longest() if i != example] or others[:1]
        different = [i for i in others if i not in longest][:1]
        yield Finding.SAME_ROW
        is_random = probe.is_random([example, *longest])
        for companions in filter(None, (longest, different)):
            (alone,), beside = probe.with_the_same_draws([example], [example, *companions])
            if row_shapes(alone) != row_shapes(beside[0]):
                yield self._padding(position, alone, beside, is_random)
            elif not is_random and not any(are_equal(alone, x) for x in beside):
                yield self._judge(self._pairs(position, alone, beside), Finding.MIXING)
        # Where the batch has no third example, the first stands in for it.
        if is_random and (rows := probe.mixed_rows(example, *[*others, example][:2])):
            yield self._judge(self._pairs(position, rows[0], [rows[1]]), Finding.MIXING)

    def _longest(self) -> list[int]:
        """Returns an example that is longest for each axis, since a row may have several."""
        lengths: dict[tuple[str, int], dict[int, int]] = {}
        for index, shapes in zip(self._indices, self.shapes, strict=True):
            for path, shape in shapes.items():
                for axis, length in enumerate(shape):
                    lengths.setdefault((path, axis), {})[index] = length
        varying = (x for x in lengths.values() if len(set(x.values())) > 1)
        return sorted({max(x, key=x.__getitem__) for x in varying})

    def _padding(self, position: int, alone: Row, beside: list[Row], is_random: bool) -> Finding:
        if (translation := self._translation) is None:
            return Finding.NO_TRANSLATION
        if translation.is_exact and not is_random:
            return self._judge(self._pairs(position, alone, beside), Finding.PADDING)
        pairs = translation.without_and_with_padding(alone, position)
        finding = Finding.SAME_ROW if pairs is None else self._judge(pairs, Finding.PADDING)
        crops = (cropped(row, row_shapes(alone), side) for row in beside for side in SIDES)
        if finding in _FAULTS or is_random or any(are_equal(alone, x) for x in crops):
            return finding
        return Finding.NO_TRANSLATION  # The row has changed in more than its padding.

    def _pairs(self, position: int, alone: Row, beside: list[Row]) -> list[Pair]:
        """A collator may sort, so any row may be this example's. The likeliest comes first."""
        if (translation := self._translation) is None:
            return []

        def unlikeness(row: Row) -> float:
            return min(distance(alone, cropped(row, row_shapes(alone), side)) for side in SIDES)

        with attempt():
            one = translation.translated(alone, position)
            rows = sorted(beside, key=unlikeness)
            return [(one, translation.translated(row, position)) for row in rows]
        return []

    def _judge(self, pairs: list[Pair], fault: Finding) -> Finding:
        """One of `pairs` shows the example in both forms, so one that agrees is enough."""
        finding = fault if pairs else Finding.NO_TRANSLATION
        for pair in pairs:
            is_same = None
            with attempt():
                is_same = self._is_same(*pair)
            if is_same:
                return Finding.SAME_GRADIENT
            if is_same is None:
                finding = Finding.NO_COMPARISON
        return finding

    @functools.cached_property
    def _translation(self) -> Translation | None:
        """A part of a batch was either collated by itself, or cut from the collated batch."""
        drawn, given = self._drawn, Fields(self._given)
        for indices, start in ((drawn.indices, 0), (drawn.batch, drawn.offset)):
            collated = self._probe.collated(indices).rows_from(start, drawn.examples)
            if (translation := Translation(collated, given)).is_complete:
                return translation
        return None
