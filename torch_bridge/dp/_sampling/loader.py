"""A data loader over Poisson batches."""

from typing import Any

from opacus.data_loader import CollateFnWithEmpty
from torch.utils import data

from torch_bridge.dp._randomness import Randomness
from torch_bridge.dp._sampling.collate import Collate
from torch_bridge.dp._sampling.loader_settings import AnyDefaultDeviceLoader, settings_of
from torch_bridge.dp._sampling.plan import Sampling
from torch_bridge.dp._sampling.sampler import PoissonSampler


class PoissonLoader(AnyDefaultDeviceLoader):
    """Yields this rank's share of each Poisson batch."""

    batch_sampler: PoissonSampler

    def __init__(
        self, loader: data.DataLoader[Any], sampling: Sampling, randomness: Randomness
    ) -> None:
        self.original = loader
        self.sample_rate = sampling.sample_rate
        self.expected_batch_size = sampling.expected_batch_size
        collate: Any = loader.collate_fn
        if isinstance(collate, CollateFnWithEmpty):  # It guesses at an empty first batch.
            collate = collate.wrapped_collator_fn or list
        super().__init__(
            loader.dataset,
            batch_sampler=PoissonSampler(sampling, randomness),
            **settings_of(loader, collate_fn=Collate(collate, loader.dataset)),
        )

    def __iter__(self) -> Any:
        sampler = self.batch_sampler
        current = sampler.start_pass(fetches_ahead=False)
        try:
            sampler.own_pass = current
            batches = super().__iter__()
        finally:
            sampler.own_pass = None
        # Workers fetch ahead, so a batch counts as drawn only here.
        for number, batch in zip(current.numbers, batches, strict=True):
            sampler.record(number, current)
            yield batch

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old := state.pop("_poisson", None):  # The first release kept the sampler's state here.
            sizes = (old._examples, state["sample_rate"], old._steps, state["expected_batch_size"])
            sampler = state["batch_sampler"] = PoissonSampler(Sampling(*sizes), old._randomness)
            sampler.resume(state.pop("position"))
            sampler._interrupted_epoch = state.pop("_interrupted_epoch")
            sampler._rank, sampler._ranks = state.pop("_ranks")
            sampler.replaced = state.pop("replaced")
        vars(self).update(state)


class _PoissonSampler:
    """Receives the sampler's attributes from a loader that the first release pickled."""
