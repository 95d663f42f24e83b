"""Turns a data loader and `make_private`'s options into the sampling that is accounted for."""

import warnings
from typing import Any

from opacus.utils import uniform_sampler
from torch.utils import data

from jaxattn._core.options import check_positive
from jaxattn._mechanisms.sampling import Groups, Sampling

_OPACUS_SAMPLERS = (
    uniform_sampler.UniformWithReplacementSampler,
    uniform_sampler.DistributedUniformWithReplacementSampler,
)
_BATCH_SIZE_TOLERANCE = 1 / 6  # Only an epoch of fewer than six batches is rounded by more.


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
    return Sampling(units, rate, batches, divisor, groups, bands).checked()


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
    """Says why Poisson sampling cannot replace the loader's, or returns None if it can."""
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
