"""Detects when a loss depends on whether a call returned a view or a copy.

`reshape` returns either, depending on its operand's strides, which may differ between vmap and a
loop. Also, a view that each example made by itself becomes a copy when the results are stacked.
Neither matters until one tensor is written and the other is then used. Only that falls back to the
loop.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from torch_bridge._per_sample.fallback import NeedsLoopError

_Reference = weakref.ref[torch.Tensor]

_STALE = (
    "it writes into a tensor and then uses another that may or may not share its memory, as after "
    "reshape, flatten or an index by an example's integer; write through view() or with one "
    "index, or clone() first"
)


class _Family:
    """Tensors that certainly share one base. They may also share it with their `neighbours`."""

    def __init__(self) -> None:
        self.members: list[_Reference] = []
        self.neighbours: list[int] = []


class Aliases:
    """Tracks the tensors that may share memory, and marks them as stale when another is written.

    Most losses never write, so links are only listed at first, and sorted into families at a write.
    """

    def __init__(self) -> None:
        # Each has a source, a result, and whether that is certainly a view. Python reuses an
        # object's weak reference, so the reference's id identifies the tensor.
        self.links: list[tuple[_Reference, _Reference, bool]] = []
        self.stale: dict[int, _Reference] = {}  # By id, live tensors that may have missed a write.
        self._families: list[_Family] = []
        self._family_of: dict[int, int] = {}  # By the id of a reference, which its family holds.
        self._selection: tuple[_Reference, _Reference, Any] | None = None
        self._stale_by_selection: list[int] = []

    def link(self, source: torch.Tensor, results: Any, is_certain: bool) -> None:
        reference = weakref.ref(source)
        for x in (results,) if isinstance(results, torch.Tensor) else results:
            self.links.append((reference, weakref.ref(x), is_certain))

    def note_write(self, target: torch.Tensor) -> None:
        self._sort_links()
        if (own := self._family_of.get(id(weakref.ref(target)))) is None:
            return
        seen, pending, newly_stale = {own}, list(self._families[own].neighbours), []
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                pending += self._families[number].neighbours
                for reference in self._families[number].members:
                    if (x := reference()) is not None and id(x) not in self.stale:
                        forget = functools.partial(self.stale.pop, id(x))
                        self.stale[id(x)] = weakref.ref(x, forget)
                        newly_stale.append(id(x))
        if self._selection and self._selection[1]() is target:
            self._stale_by_selection += newly_stale

    def note_selection(self, x: torch.Tensor, index: Any, result: torch.Tensor) -> None:
        """Notes `result = x[index]`, which may be the first part of `x[index] += y`."""
        self._selection = weakref.ref(x), weakref.ref(result), index
        self._stale_by_selection = []

    def note_assignment(self, x: torch.Tensor, index: Any, value: Any) -> None:
        """`x[index] += y` ends by writing the copy back, so `x` misses nothing."""
        if self._selection:
            (source, result, selected), self._selection = self._selection, None
            if source() is x and result() is value and selected is index:
                for key in self._stale_by_selection:
                    self.stale.pop(key, None)

    def any_is_stale(self, operands: Iterable[Any]) -> bool:
        return bool(self.stale) and not self.stale.keys().isdisjoint(map(id, operands))

    def require_fresh(self, operands: Iterable[Any]) -> None:
        if self.any_is_stale(operands):
            raise NeedsLoopError(_STALE)

    def _sort_links(self) -> None:
        for source, result, is_certain in self.links:
            if (family := self._family_of.get(id(source))) is None:
                family = self._join(source, None)
            other = self._join(result, family if is_certain else None)
            if other != family:
                self._families[family].neighbours.append(other)
                self._families[other].neighbours.append(family)
        self.links.clear()

    def _join(self, reference: _Reference, family: int | None) -> int:
        """Puts a tensor that has no family into this one or a new one, and returns its family."""
        if id(reference) not in self._family_of:
            if family is None:
                family = len(self._families)
                self._families.append(_Family())
            self._families[family].members.append(reference)
            self._family_of[id(reference)] = family
        return self._family_of[id(reference)]
