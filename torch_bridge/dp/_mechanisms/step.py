"""Turns a batch's clipped sums into noisy gradients, and charges the budget for them."""

from typing import Any

import torch

from jaxattn._core.options import check_positive
from jaxattn._mechanisms.randomness import Purpose
from jaxattn._mechanisms.sampling import Sampling
from torch_bridge.dp._accounting.ledger import Ledger
from torch_bridge.dp._distributed import ranks
from torch_bridge.dp._distributed.collectives import shards_of_sums
from torch_bridge.dp._mechanisms.clipping import ClippingSchedule
from torch_bridge.dp._mechanisms.noise import IndependentNoise, Specs
from torch_bridge.dp._mechanisms.releases import StepReleases, noisy_total
from torch_bridge.dp._mechanisms.sums import Pending
from torch_bridge.dp._randomness import TensorSpec
from torch_bridge.dp._sampling.sampler import Batch


class NoisyStep:
    """The part of a private optimizer that spends budget."""

    def __init__(
        self,
        module: torch.nn.Module,
        ledger: Ledger,
        sampling: Sampling,
        clipping: ClippingSchedule,
        noise: IndependentNoise,
        is_sharded: bool,
    ) -> None:
        self.ledger, self.sampling = ledger, sampling
        self.releases: StepReleases | None = None  # Of the last step, until the next `backward`.
        self._module, self._noise, self._is_sharded = module, noise, is_sharded
        self._adaptive, self._bound = clipping.adaptive, clipping.first_bound

    @property
    def bound(self) -> Any:
        """The clip norm. The ledger keeps an adaptive one, so that checkpoints hold it."""
        return (self._adaptive and self.ledger.mechanism.adaptive_bound) or self._bound

    @bound.setter
    def bound(self, bound: Any) -> None:
        if self._adaptive:
            self.ledger.update_mechanism(adaptive_bound=check_positive("max_grad_norm", bound))
        self._bound = bound

    def check(self, multiplier: float) -> None:
        """Raises if a step with this noise multiplier could not be accounted for."""
        self._gradient_multiplier(multiplier)
        self._noise.check()
        self.ledger.require_one_unit(by_group=self.sampling.groups is not None)
        self.ledger.warn_of_earlier_stages(stacklevel=4)

    def take(
        self,
        pending: Pending,
        batch: Batch,
        parameters: dict[str, torch.Tensor],
        multiplier: float,
        divisor: float,
    ) -> None:
        """Accounts for the step, and only then adds the noise and sets each `.grad`."""
        summed = {name: p for name, p in parameters.items() if p in pending.sums}
        specs = {name: _spec_of(pending.sums[p]) for name, p in summed.items()}
        self._noise.account(multiplier, self.sampling.rate_in_pool, batch.turn, specs)
        sums = {p: pending.sums.pop(p) for p in summed.values()}
        deviation = self._gradient_multiplier(multiplier) * pending.bound
        self._add_noise_and_reduce(list(sums.values()), specs, deviation)
        for p in parameters.values():
            p.grad = _stored_like(p, sums.pop(p).div_(divisor)) if p in sums else None
        self._adapt_bound(pending)
        latest: dict[str, Any] = {"noise_multiplier": multiplier, "max_grad_norm": pending.bound}
        self.ledger.settings = self.ledger.settings._replace(**latest)
        self.releases = StepReleases(self.ledger, self._module, batch, multiplier)

    def current_releases(self) -> StepReleases:
        if not (self.releases and self.releases.is_current()):
            raise RuntimeError(
                "a release is charged with the step on the same batch; call it after "
                "optimizer.step(), and before the next backward"
            )
        return self.releases

    def _gradient_multiplier(self, multiplier: float) -> float:
        return self._adaptive.gradient_multiplier(multiplier) if self._adaptive else multiplier

    def _add_noise_and_reduce(
        self, sums: list[torch.Tensor], specs: Specs, deviation: float
    ) -> None:
        """Replaces this rank's sums by the noisy sums of all ranks. Rank 0 draws the noise."""
        is_drawing = deviation and ranks.rank_and_count()[0] == 0
        draws = self._noise.draw(specs, deviation) if is_drawing else [None] * len(sums)
        for x, noise in zip(sums, draws, strict=True):
            if noise is not None and x.is_complex():
                noise = torch.view_as_complex(noise.contiguous())
            if self._is_sharded and deviation:
                x.add_(*shards_of_sums([x], [noise], [x.dtype]))
            elif noise is not None:
                x.add_(noise)
        if not self._is_sharded:
            ranks.add_up(sums, self._module)

    def _adapt_bound(self, pending: Pending) -> None:
        if adaptive := self._adaptive:
            randomness = self.ledger.randomness
            gaussian = randomness.gaussian(Purpose.UNCLIPPED_COUNT, randomness.steps)
            own = torch.as_tensor(pending.unclipped, device="cpu")
            count = noisy_total(own, adaptive.unclipped_num_std, gaussian, self._module).item()
            expected = self.sampling.expected_batch_size
            self.bound = adaptive.next_bound(pending.bound, count, expected)


def _spec_of(total: torch.Tensor) -> TensorSpec:
    """A complex number takes noise in both of its parts."""
    shape = (*total.shape, 2) if total.is_complex() else tuple(total.shape)
    return TensorSpec(shape, total.dtype.to_real(), total.device)


def _stored_like(parameter: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Gives `grad` the parameter's dtype and strides, which fused optimizers assume."""
    same = (grad.dtype, grad.stride()) == (parameter.dtype, parameter.stride())
    return grad if same else torch.empty_like(parameter).copy_(grad)
