"""Turns a data loader and `make_private`'s options into the sampling that is accounted for."""

import hashlib
import warnings
from typing import Any, NamedTuple

import numpy as np
from opacus.utils import uniform_sampler
from torch.utils import data

from jaxattn._core.options import check_positive

_OPACUS_SAMPLERS = (
    uniform_sampler.UniformWithReplacementSampler,
    uniform_sampler.DistributedUniformWithReplacementSampler,
)
_BATCH_SIZE_TOLERANCE = 1 / 6  # Only an epoch of fewer than six batches is rounded by more.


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
    """A unit is what the guarantee protects: an example, or with `group_by` a group."""

    units: int
    sample_rate: float
    batches_per_epoch: int
    expected_batch_size: float  # The divisor of the noisy sum.
    groups: Groups | None = None
    bands: int = 1  # The units are dealt into this many pools, which take turns to be sampled.

    @property
    def rate_in_pool(self) -> float:
        """The chance of a unit whose pool has its turn. The accountant counts at this rate."""
        return min(self.sample_rate * self.bands, 1.0)

    def summary(self) -> dict[str, Any]:
        """Returns what all ranks must agree on, by the names that an error gives."""
        return {
            "number of batches": self.batches_per_epoch,
            "group_by": self.groups and self.groups.digest,
            "number of examples": self.units,
            "sample_rate": self.sample_rate,
            "batch_size": self.expected_batch_size,
            "number of bands": self.bands,
        }


def plan_sampling(loader: Any, sample_rate: Any, group_by: Any, bands: int) -> Sampling:
    """Raises unless Poisson sampling can take the place of the loader's own."""
    _check_loader(loader)
    groups = None if group_by is None else Groups(group_by, len(loader.dataset))
    units = len(loader.dataset if groups is None else groups.sizes)
    if type(loader.batch_sampler) in _OPACUS_SAMPLERS:
        rate = _checked_rate(loader.batch_sampler.sample_rate)
        if sample_rate is not None and _checked_rate(sample_rate) != rate:
            raise ValueError(
                f"sample_rate is {sample_rate}, but the DPDataLoader's is {rate}; give only one"
            )
        batches, divisor = len(loader), rate * units
    elif sample_rate is None:
        rate, batches, divisor = 1 / len(loader), len(loader), units / len(loader)
    else:
        rate = _checked_rate(sample_rate)
        batches, divisor = round(1 / rate), loader.batch_sampler.batch_size
    if rate * bands > 1 + 1e-12:
        raise ValueError(
            f"BandMF lets an example take part at most once in {bands} steps, which a sample_rate "
            f"of {rate:.4g} exceeds; use at most {int(1 / rate + 1e-9)} bands, or smaller batches"
        )
    return Sampling(units, rate, batches, divisor, groups, bands)


def warn_of_another_batch_size(loader: data.DataLoader[Any]) -> None:
    """Warns if a rate of `1 / len(loader)` gives batches far from the loader's `batch_size`."""
    if not isinstance(loader.batch_sampler, data.BatchSampler):
        return
    examples = len(loader.dataset)  # type: ignore[arg-type]
    asked = min(loader.batch_sampler.batch_size, examples)
    if abs((expected := examples / len(loader)) - asked) > _BATCH_SIZE_TOLERANCE * asked:
        warnings.warn(
            f"batches will have {expected:,.1f} examples on average, not {asked:,}, because the "
            f"sample_rate is 1 / len(data_loader), which is 1 / {len(loader)}. Pass "
            f"sample_rate={asked} / {examples} to make_private.",
            stacklevel=3,
        )


def _check_loader(loader: Any) -> None:
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"data_loader must be a torch DataLoader, got {type(loader).__name__}")
    if fault := _fault_of(loader):
        raise ValueError(f"cannot account for the sampling of a data_loader with {fault}")


def _fault_of(loader: Any) -> str | None:
    """The loader must ask for no more than every example alike."""
    if isinstance(loader.dataset, data.IterableDataset):
        return "an IterableDataset; give it a data set that can be indexed"
    batches, examples = loader.batch_sampler, len(loader.dataset)
    if type(batches) in _OPACUS_SAMPLERS:
        if (covered := getattr(batches, "total_size", batches.num_samples)) != examples:
            return f"a sampler of {covered} of its {examples} examples; use a Subset"
        _checked_rate(batches.sample_rate)
    elif type(batches) is not data.BatchSampler:
        kind = "batch_size=None" if batches is None else type(batches).__name__
        return f"{kind}; give it a plain batch_size"
    elif isinstance(batches.sampler, data.DistributedSampler):
        return "a DistributedSampler; give every rank the whole data set and the global batch_size"
    elif not _takes_each_example_once(batches.sampler, examples):
        kind = type(batches.sampler).__name__
        return f"this {kind}; drop the sampler, and use a Subset to choose examples"
    return None if len(loader) else "no batches"


def _takes_each_example_once(sampler: Any, examples: int) -> bool:
    plain = type(sampler) in (data.SequentialSampler, data.RandomSampler)
    return plain and not getattr(sampler, "replacement", False) and len(sampler) == examples


def _checked_rate(value: Any) -> float:
    if (rate := check_positive("sample_rate", value)) > 1:
        raise ValueError(f"sample_rate must be at most 1, got {value}")
    return rate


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
