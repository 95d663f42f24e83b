"""What is sampled, and at which rate."""

import hashlib
from typing import Any, NamedTuple

import numpy as np


class Position(NamedTuple):
    next_batch: int
    left_in_epoch: int


class Groups:
    """The data set's items by group. Groups are numbered in the order of their first items."""

    def __init__(self, group_by: Any, items: int) -> None:
        ids = _checked_ids(group_by, items)
        numbers: dict[Any, int] = {}
        labels = np.array([numbers.setdefault(x, len(numbers)) for x in ids], np.int64)
        self.sizes = np.bincount(labels)
        self.digest = hashlib.sha256(labels.tobytes()).hexdigest()[:16]
        self._items, self._ends = np.argsort(labels, kind="stable"), np.cumsum(self.sizes)

    def items_of(self, groups: np.ndarray) -> list[int]:
        """Returns the items of these groups, one group after another."""
        spans = zip(self._ends[groups] - self.sizes[groups], self._ends[groups], strict=True)
        return [item for start, end in spans for item in self._items[start:end].tolist()]


class Sampling(NamedTuple):
    """How batches are drawn. A unit is what the guarantee protects: an example, or a group."""

    units: int
    sample_rate: float
    batches_per_epoch: int
    expected_batch_size: float  # The divisor of the noisy sum.
    groups: Groups | None = None
    bands: int = 1  # BandMF splits the units into this many pools, and samples them in turn.

    @property
    def rate_in_pool(self) -> float:
        """The sample rate within the pool whose turn it is. The accountant uses this rate."""
        return min(self.sample_rate * self.bands, 1.0)

    def checked(self) -> "Sampling":
        rate, bands = self.sample_rate, self.bands
        if rate * bands > 1 + 1e-12:
            raise ValueError(
                f"BandMF lets an example take part at most once in {bands} steps, which a "
                f"sample_rate of {rate:.4g} exceeds; use at most {int(1 / rate + 1e-9)} bands, or "
                "smaller batches"
            )
        return self

    def summary(self) -> dict[str, Any]:
        """Returns the settings that all ranks must share, under the names that errors use."""
        return {
            "number of batches": self.batches_per_epoch,
            "group_by": self.groups and self.groups.digest,
            "number of examples": self.units,
            "sample_rate": self.sample_rate,
            "batch_size": self.expected_batch_size,
            "number of bands": self.bands,
        }


def _checked_ids(group_by: Any, items: int) -> list[Any]:
    if isinstance(group_by, str | bytes | dict | set) or not hasattr(group_by, "__len__"):
        raise TypeError(
            "group_by must be a sequence with one id for each item of the data set, such as "
            f"dataset['user'], got {type(group_by).__name__}"
        )
    if len(group_by) != items:
        raise ValueError(
            f"group_by must have one id for each of {items} items, got {len(group_by)}"
        )
    # Tensors hash by identity, so equal ids would otherwise fall into different groups.
    ids = [_as_python(x) for x in _as_python(group_by)]
    for item, x in enumerate(ids):
        if not _is_id(x):
            raise ValueError(f"group_by must hold ints or strings, got {x!r} for item {item}")
    return ids


def _as_python(x: Any) -> Any:
    return x.tolist() if hasattr(x, "tolist") else x


def _is_id(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_is_id, x))
    return isinstance(x, int | str | bytes) or (isinstance(x, float) and x.is_integer())
