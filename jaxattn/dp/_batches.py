"""Draws a Poisson batch, and cuts it into microbatches of one size."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxattn._core.options import check_count
from jaxattn._mechanisms.randomness import Randomness
from jaxattn._mechanisms.sampling import Groups, Sampling
from jaxattn.dp._data import Stack, source_of


class Microbatch(NamedTuple):
    """Rows of one stack, padded to the compiled size by repeating the first row.

    Padding with real data means that the loss never sees an unusual input, such as all zeros.
    """

    stack: int  # An index into the batch's `stacks`.
    rows: np.ndarray  # Indices into that stack, padding included.
    is_real: np.ndarray
    group: int = 0  # With `group_by`, all rows belong to one group.
    group_size: int = 1
    ends_group: bool = False


class Batch(NamedTuple):
    """One step's sampled examples, stacked by shape.

    An empty batch holds one example as padding, so that its step runs like any other.
    """

    items: np.ndarray  # The examples' numbers in the data set, one group after another.
    stacks: list[Stack]
    group_sizes: np.ndarray | None
    is_empty: bool

    def microbatches(self, size: int) -> list[Microbatch]:
        parts = [
            Microbatch(number, *_padded(rows[start : start + size], size, self.is_empty), group)
            for number, stack in enumerate(self.stacks)
            for group, rows in self._rows_by_group(stack)
            for start in range(0, len(rows), size)
        ]
        if self.group_sizes is None or self.is_empty:
            return parts
        parts.sort(key=lambda part: part.group)
        sizes, later_groups = self.group_sizes.tolist(), [part.group for part in parts[1:]] + [-1]
        return [
            part._replace(group_size=sizes[part.group], ends_group=part.group != later)
            for part, later in zip(parts, later_groups, strict=True)
        ]

    def _rows_by_group(self, stack: Stack) -> Iterator[tuple[int, np.ndarray]]:
        sizes = [len(self.items)] if self.group_sizes is None else self.group_sizes
        owners = np.searchsorted(np.cumsum(sizes), stack.positions, side="right")
        groups, starts = np.unique(owners, return_index=True)
        return zip(groups.tolist(), np.split(np.arange(len(owners)), starts[1:]), strict=True)


class Sampler:
    """Draws Poisson batches. Its counters are in `Randomness`, so loading a state restores them."""

    def __init__(self, data: Any, batch_size: Any, group_by: Any, bands: int) -> None:
        size = check_count("batch_size", batch_size)
        self.source = source = source_of(data, size)
        groups = None if group_by is None else Groups(group_by, len(source))
        units = len(groups.sizes) if groups else len(source)
        if size > units:
            cure = (
                "groups. With group_by, batch_size counts groups"
                if groups
                else "examples. A list is read as a list of examples, so pass fields as a tuple or "
                "a dict"
            )
            raise ValueError(f"batch_size is {size}, and data has only {units} {cure}")
        self.sampling = Sampling(units, size / units, -(-units // size), size, groups, bands)
        self.sampling.checked()
        self._pools: tuple[str, list[np.ndarray]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pools": None}  # The pools are as secret as the batches.

    def draw(self, randomness: Randomness) -> Batch:
        """Returns the next batch without advancing the counter, so a failed step can be retried."""
        units, groups = self._units(randomness), self.sampling.groups
        items, sizes = np.zeros(1, np.int64), np.ones(1, np.int64)
        if len(units):
            items = np.array(groups.items_of(units)) if groups else units
            sizes = groups.sizes[units] if groups else sizes
        return Batch(items, self.source.read(items), sizes if groups else None, not len(units))

    def microbatch_size(self, limit: int | None, shards: int) -> int:
        """Returns the size to compile for: a multiple of `shards`, within `limit` if possible.

        It is no larger than is needed to hold nearly any batch, or a group of average size.
        """
        units, rate, _, expected, groups, _ = self.sampling
        if groups:
            needed = math.ceil(groups.sizes.mean())
        else:
            needed = min(math.ceil(expected + 2 * math.sqrt(expected * (1 - rate))), units)
        per_shard = -(-needed // shards)
        return shards * max(min(per_shard, limit // shards) if limit else per_shard, 1)

    def _units(self, randomness: Randomness) -> np.ndarray:
        sampling = self.sampling
        if sampling.bands == 1:
            return randomness.poisson_sample(
                randomness.batches, sampling.units, sampling.sample_rate
            )
        secret = randomness.fingerprint("pools")  # A copy or a fork has a new secret, so new pools.
        if not self._pools or self._pools[0] != secret:
            self._pools = secret, randomness.pools(sampling.units, sampling.bands)
        pool = self._pools[1][randomness.turns % sampling.bands]
        if not len(pool):
            return pool
        return pool[randomness.poisson_sample(randomness.batches, len(pool), sampling.rate_in_pool)]


def _padded(rows: np.ndarray, size: int, is_empty: bool) -> tuple[np.ndarray, np.ndarray]:
    is_real = np.arange(size) < (0 if is_empty else len(rows))
    return np.pad(rows, (0, size - len(rows)), constant_values=rows[0]), is_real
