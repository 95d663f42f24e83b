"""Compares a few examples' gradients when collated alone and when collated with others."""

import enum
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_bridge._per_sample.for_engine import SameGradient, attempt
from torch_bridge.dp._collation.field_mapping import FieldMapping, Pair
from torch_bridge.dp._collation.fields import (
    SIDES,
    Fields,
    Row,
    are_equal,
    cropped,
    distance,
    row_shapes,
)
from torch_bridge.dp._collation.probe import CollatorProbe

_MOST_EXAMPLES = 4


class Finding(enum.Enum):
    """What collating with other examples does to an example's row, and to its gradient."""

    SAME_ROW = enum.auto()  # The row is unchanged.
    SAME_GRADIENT = enum.auto()  # The row changes, but the gradient does not.
    DISPUTED = enum.auto()  # The gradient changes for one example, but not for others.
    NO_MAPPING = enum.auto()  # The row changes, but cannot be traced through the training loop.
    NO_COMPARISON = enum.auto()  # The row changes, but its gradients cannot be compared.
    PADDING = enum.auto()  # The row's shape changes, and so does the gradient.
    MIXING = enum.auto()  # The row's values change, and so does the gradient.


_FAULTS = (Finding.PADDING, Finding.MIXING)


class BatchSlice(NamedTuple):
    """The examples of one call of `backward`, as a slice of their Poisson batch."""

    batch: list[int]  # The indices of the whole Poisson batch.
    offset: int
    examples: int

    @property
    def indices(self) -> list[int]:
        return self.batch[self.offset : self.offset + self.examples]


class Experiment:
    """Tests the collator on one batch. `given` is that batch as `backward` received it."""

    def __init__(
        self,
        probe: CollatorProbe,
        drawn: BatchSlice,
        given: Any,
        is_same: SameGradient,
        most_scanned: int,
    ) -> None:
        self._probe, self._drawn, self._given, self._is_same = probe, drawn, given, is_same
        self._indices = drawn.indices[:most_scanned]
        self.shapes = [row_shapes(probe.collated([i]).row(0)) for i in self._indices]

    def run(self) -> Finding:
        """Tries the shortest examples. One mismatch may be rounding, so a fault needs two."""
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
                yield self._check_padding(position, alone, beside, is_random)
            elif not is_random and not any(are_equal(alone, x) for x in beside):
                yield self._compare_gradients(self._pairs(position, alone, beside), Finding.MIXING)
        # Where the batch has no third example, the first stands in for it.
        if is_random and (rows := probe.mixed_rows(example, *[*others, example][:2])):
            yield self._compare_gradients(self._pairs(position, rows[0], [rows[1]]), Finding.MIXING)

    def _longest(self) -> list[int]:
        """Returns the longest example along each axis whose length varies."""
        lengths: dict[tuple[str, int], dict[int, int]] = {}
        for index, shapes in zip(self._indices, self.shapes, strict=True):
            for path, shape in shapes.items():
                for axis, length in enumerate(shape):
                    lengths.setdefault((path, axis), {})[index] = length
        varying = (x for x in lengths.values() if len(set(x.values())) > 1)
        return sorted({max(x, key=x.__getitem__) for x in varying})

    def _check_padding(
        self, position: int, alone: Row, beside: list[Row], is_random: bool
    ) -> Finding:
        if (mapping := self._mapping) is None:
            return Finding.NO_MAPPING
        if mapping.is_exact and not is_random:
            return self._compare_gradients(self._pairs(position, alone, beside), Finding.PADDING)
        pairs = mapping.without_and_with_padding(alone, position)
        finding = (
            Finding.SAME_ROW if pairs is None else self._compare_gradients(pairs, Finding.PADDING)
        )
        crops = (cropped(row, row_shapes(alone), side) for row in beside for side in SIDES)
        if finding in _FAULTS or is_random or any(are_equal(alone, x) for x in crops):
            return finding
        return Finding.NO_MAPPING  # The row has changed in more than its padding.

    def _pairs(self, position: int, alone: Row, beside: list[Row]) -> list[Pair]:
        """A collator may sort, so any row may be this example's. The likeliest comes first."""
        if (mapping := self._mapping) is None:
            return []

        def difference(row: Row) -> float:
            return min(distance(alone, cropped(row, row_shapes(alone), side)) for side in SIDES)

        with attempt():
            one = mapping.in_loop_form(alone, position)
            rows = sorted(beside, key=difference)
            return [(one, mapping.in_loop_form(row, position)) for row in rows]
        return []

    def _compare_gradients(self, pairs: list[Pair], fault: Finding) -> Finding:
        """Only one of `pairs` is really this example, so one pair that agrees is enough."""
        finding = fault if pairs else Finding.NO_MAPPING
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
    def _mapping(self) -> FieldMapping | None:
        """Tries both origins of a part: it was collated by itself, or cut from the whole batch."""
        drawn, given = self._drawn, Fields(self._given)
        for indices, start in ((drawn.indices, 0), (drawn.batch, drawn.offset)):
            collated = self._probe.collated(indices).rows_from(start, drawn.examples)
            if (mapping := FieldMapping(collated, given)).is_complete:
                return mapping
        return None
