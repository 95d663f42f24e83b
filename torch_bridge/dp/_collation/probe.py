"""Fetches and collates chosen examples, without side effects on the training run."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from jaxattn._core import callables, generators
from torch_bridge.dp._collation.fields import (
    SIDES,
    Fields,
    Row,
    are_equal,
    cropped,
    distance,
    row_shapes,
)
from torch_bridge.dp._sampling.collate import Collate

_REPEATS = 8
# This many differences in one direction happen by chance once in a million times.
_SIGN_TEST_DRAWS = 21
_MOST_DRAWS = 400
_SEARCH_DEPTH = 3


class CollatorProbe:
    """Runs the collator, and with it the data set, because `__getitems__` can pad too."""

    def __init__(self, collate: Collate) -> None:
        self._collate = collate
        self._owners = [collate.function, collate.dataset]
        while isinstance(self._owners[-1], Subset):
            self._owners.append(self._owners[-1].dataset)

    @contextlib.contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """On exit, restores the generators, and attributes such as a counter or an open file."""
        draws = _GeneratorStates(self._owners)
        attributes = [(vars(x), dict(vars(x))) for x in self._owners if _has_attributes(x)]
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            draws.rewind()
            for own, before in attributes:
                for name in own.keys() - before.keys():
                    del own[name]
                own.update(before)

    def collated(self, indices: list[int]) -> Fields:
        # A collator may change its examples, which the data set may have kept.
        examples = _copy_of(self._collate.fetch(indices))
        fields = Fields(self._collate.function(examples))
        if fields.count != len(indices):
            raise ValueError(f"collate_fn made {fields.count} rows of {len(indices)} examples")
        return fields

    def with_the_same_draws(self, *batches: list[int]) -> list[list[Row]]:
        draws, results = _GeneratorStates(self._owners), []
        for indices in batches:
            draws.rewind()
            results.append(self.collated(indices).rows())
        return results

    def is_random(self, indices: list[int]) -> bool:
        draws, first = _GeneratorStates(self._owners), self.collated(indices).values
        repeats = (self.collated(indices).values for _ in range(_REPEATS))
        return draws.were_used() or not all(are_equal(first, x) for x in repeats)

    def mixed_rows(self, example: int, one: int, other: int) -> tuple[Row, Row] | None:
        """Tests whether a random collator mixes other examples into the row of `example`.

        It compares that row beside `one` and beside `other`, over many draws. Mixing makes them
        differ in the same direction each time, and chance does not, so this is a sign test. It
        returns the two rows that differed most, or None if it finds no mixing.
        """
        directions: dict[str, torch.Tensor] = {}
        counts, ruled_out, largest = dict[str, int](), set[str](), (0.0, (Row(), Row()))
        alone, unchanged = self.collated([example]).row(0), 0
        for _ in range(_MOST_DRAWS):
            batches = self.with_the_same_draws([example, one], [example, other])
            first, second = (_crops(rows, alone) for rows in batches)
            if any(are_equal(x, y) for x in first for y in second):
                if (unchanged := unchanged + 1) > _SIGN_TEST_DRAWS:
                    return None
                continue
            a, b = (min(x, key=lambda row: distance(alone, row)) for x in (first, second))
            unchanged, largest = 0, max(largest, (distance(a, b), (a, b)), key=lambda x: x[0])
            for path, shape in row_shapes(alone).items():
                if path in ruled_out or not row_shapes(a)[path] == row_shapes(b)[path] == shape:
                    continue
                step = (a[path].double() - b[path].double()).flatten()
                along = step @ directions.get(path, step)
                directions[path] = step + directions.get(path, 0)
                if not (along >= 0):
                    ruled_out.add(path)
                counts[path] = counts.get(path, 0) + bool(along > 0)
                if counts[path] == _SIGN_TEST_DRAWS:
                    return largest[1]
            if counts and all(path in ruled_out or not n for path, n in counts.items()):
                return None
        return None


def _crops(rows: list[Row], alone: Row) -> list[Row]:
    shapes = row_shapes(alone)
    sides = SIDES if row_shapes(rows[0]) != shapes else SIDES[:1]
    return [cropped(row, shapes, side) for row in rows for side in sides]


def _copy_of(x: Any) -> Any:
    """`deepcopy` would copy the whole storage of which an example's tensor is a view."""
    if isinstance(x, torch.Tensor):
        return x.clone()
    if type(x) is dict:
        return {key: _copy_of(value) for key, value in x.items()}
    if type(x) is tuple or (type(x) is list and x and not isinstance(x[0], int | float)):
        return type(x)(map(_copy_of, x))
    return copy.copy(x) if isinstance(x, list | np.ndarray | Mapping) else x


def _has_attributes(x: Any) -> bool:
    return isinstance(getattr(x, "__dict__", None), dict) and not inspect.ismodule(x)


class _GeneratorStates:
    """The states of the global generators, and of those that some objects hold."""

    def __init__(self, owners: list[Any]) -> None:
        defaults = torch.default_generator, *torch.cuda.default_generators
        held, level = {id(x): x for x in defaults}, owners
        for _ in range(_SEARCH_DEPTH):
            members = (x for y in level for x in callables.variables_of(y).values())
            new = {id(x): x for x in members if id(x) not in held}
            held |= new
            level = [x for x in new.values() if _has_attributes(x) or inspect.ismethod(x)]
        self._host = generators.HostGenerators((str(key), x) for key, x in held.items())
        self._torch = [(x, x.get_state()) for x in held.values() if type(x) is torch.Generator]

    def were_used(self) -> bool:
        return bool(self._host.used()) or not all(x.get_state().equal(s) for x, s in self._torch)

    def rewind(self) -> None:
        self._host.rewind()
        for generator, state in self._torch:
            generator.set_state(state)
