"""The data loader that `make_private` returns, which Accelerate may prepare before or after."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils import data

from torch_bridge._compat import accelerate
from torch_bridge._compat.hooks import member
from torch_bridge.dp._integrations.accelerate import refuse_other_parallelism
from torch_bridge.dp._sampling import loader as sampling
from torch_bridge.dp._sampling.loader import _PoissonSampler
from torch_bridge.dp._sampling.loader_settings import AnyDefaultDeviceLoader, settings_of
from torch_bridge.dp._sampling.sampler import Position

# Stored pickles look for `Position` and `_PoissonSampler` here.
__all__ = ["PoissonLoader", "Position", "_PoissonSampler", "original_of"]


def original_of(loader: Any) -> Any:
    """Returns the loader that the user made, if this one came from us or from Accelerate."""
    return loader.original if isinstance(loader, sampling.PoissonLoader) else _unprepared(loader)


class _Unprepared(data.DataLoader[Any]):
    """A plain loader that stands for one that Accelerate had prepared."""


def _unprepared(loader: Any) -> Any:
    """For a prepared loader, a plain one whose batch spans all processes and accumulation steps."""
    if not accelerate.is_wrapper(loader) or isinstance(loader.dataset, data.IterableDataset):
        return loader
    from accelerate import data_loader

    shard = member("accelerate", data_loader, "BatchSamplerShard")
    seedable = member("accelerate", data_loader, "SeedableRandomSampler")
    batches = loader.batch_sampler
    batches = batches.batch_sampler if isinstance(batches, shard) else batches
    if type(batches) is not data.BatchSampler:
        return loader  # The engine refuses it by name.
    if isinstance(sampler := batches.sampler, seedable):
        sampler = data.RandomSampler(loader.dataset, sampler.replacement, sampler.num_samples)
    return _Unprepared(
        loader.dataset,
        batch_size=accelerate.global_batch_size(loader),
        sampler=sampler,
        drop_last=batches.drop_last,
        **settings_of(loader),
    )


class PoissonLoader(sampling.PoissonLoader):
    """Once prepared, yields each batch on the device, in a part for each accumulation step."""

    _prepared = False
    _loader_of_parts: data.DataLoader[Any] | None = None

    # Only `accelerator.prepare` reads the mark.
    _is_accelerate_prepared = accelerate.prepared_mark(lambda x: setattr(x, "_prepared", True))

    @property
    def dataset(self) -> Any:
        accelerate.require_mark_honoured()  # A wrapper that ignores the mark begins with this read.
        return vars(self)["dataset"]

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        vars(self)["dataset"] = dataset

    def __len__(self) -> int:
        return super().__len__() * (self.accumulation_steps() or 1)

    def __iter__(self) -> Any:
        parts = self.accumulation_steps()
        yield from self.parts_on_device(parts) if parts else super().__iter__()

    def accumulation_steps(self) -> int | None:
        """None unless this loader, or the one that it was made from, has been prepared."""
        prepared = self._prepared or isinstance(self.original, _Unprepared)
        return accelerate.accumulation_steps() if prepared else None

    def parts_on_device(self: Any, count: int) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        refuse_other_parallelism(state := accelerate.state())
        if self._loader_of_parts is None:  # It is kept for its persistent workers.
            parts = _SplitBatches(self.batch_sampler)
            self._loader_of_parts = AnyDefaultDeviceLoader(
                self.dataset, batch_sampler=parts, **settings_of(self)
            )
        self._loader_of_parts.batch_sampler.count = count
        skips = self.batch_sampler.skips
        for number, part in enumerate(self._loader_of_parts, 1):
            skips.clear()  # Some scripts call step() only for the last part.
            skips.append(number % count > 0)
            yield send_to_device(part, state.device, non_blocking=self.pin_memory)


class _SplitBatches(data.Sampler[list[int]]):
    """Cuts each batch of indices into `count` parts of nearly equal size."""

    def __init__(self, batches: Any) -> None:
        self._batches, self.count = batches, 1

    def __iter__(self) -> Iterator[list[int]]:
        for indices in self._batches:
            yield from (part.tolist() for part in np.array_split(indices, self.count))
