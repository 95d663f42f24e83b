"""An optimizer that steps only on gradients that it has clipped itself."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import torch
from opacus.optimizers import DPOptimizer
from torch.distributed.tensor import DTensor

from jaxattn._core.options import check_positive
from torch_bridge._per_sample.for_engine import ClippedBatch, LossFn
from torch_bridge.dp import _misuse
from torch_bridge.dp._accounting.checkpoint import require_optimizer_fit
from torch_bridge.dp._accounting.ledger import BUDGET, Ledger
from torch_bridge.dp._accounting.target import Target
from torch_bridge.dp._distributed import ranks
from torch_bridge.dp._distributed.collectives import shards_of_sums
from torch_bridge.dp._distributed.sums import ShardedSums
from torch_bridge.dp._first_batch import FirstBatchCheck
from torch_bridge.dp._integrations.accelerate import OptimizerSupport
from torch_bridge.dp._integrations.lightning import LightningSupport
from torch_bridge.dp._mechanisms import loss_scaling
from torch_bridge.dp._mechanisms.clipping import ClippingSchedule
from torch_bridge.dp._mechanisms.noise import IndependentNoise, Specs
from torch_bridge.dp._mechanisms.randomness import Purpose, TensorSpec
from torch_bridge.dp._mechanisms.releases import StepReleases, noisy_total
from torch_bridge.dp._mechanisms.sums import BackwardCall, ClippedSums, Pending
from torch_bridge.dp._sampling.sampler import PoissonSampler


class PrivateOptimizer(OptimizerSupport, LightningSupport, DPOptimizer):  # type: ignore[misc]
    """The optimizer that `make_private` returns. Opacus' and torch's schedulers work on it.

    Attributes:
        norms: The gradient norms of the last `backward` before clipping, `[examples]`, or with
            `group_by` one for each group that ended in it. They are not private.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        module: torch.nn.Module,
        sampler: PoissonSampler,
        ledger: Ledger,
        clipping: ClippingSchedule,
        noise: IndependentNoise,
        shards: ShardedSums | None,
        microbatch_size: int | None,
        verify: bool,
        **settings: Any,
    ) -> None:
        self._module, self._sampler, self._ledger = module, sampler, ledger
        self._adaptive, self._noise = clipping.adaptive, noise
        resumed_bound = self._adaptive and ledger.mechanism.adaptive_bound
        super().__init__(
            optimizer,
            max_grad_norm=resumed_bound or clipping.first_bound,
            expected_batch_size=sampler.sampling.expected_batch_size,
            secure_mode=ledger.randomness.is_secure,
            **settings,
        )
        self.microbatch_size = microbatch_size
        self.norms: torch.Tensor | None = None
        self._sums, self._shards = ClippedSums(module, clipping, sampler, shards), shards
        self._first_batch = FirstBatchCheck(module, verify)
        self._pending: Pending | None = None
        # What skipped steps keep from `zero_grad`, and the loader's pass that it came from.
        self._held: tuple[Pending | None, Any] | None = None
        self._releases: StepReleases | None = None
        self._target: Target | None = None
        self._grads = _misuse.GradWatch()
        self._warned_of: set[str] = set()
        self._scaler_stand_in = loss_scaling.ScalerStandIn()

    @property
    def max_grad_norm(self) -> Any:
        """The bound on the whole gradient. The ledger keeps an adaptive one, for checkpoints."""
        return (self._adaptive and self._ledger.mechanism.adaptive_bound) or self._bound

    @max_grad_norm.setter
    def max_grad_norm(self, bound: Any) -> None:
        if self._adaptive:
            self._ledger.remember(adaptive_bound=check_positive("max_grad_norm", bound))
        self._bound = bound

    @property
    def loss_scale(self) -> float | None:
        """The factor that keeps float16 gradients from underflowing. A `GradScaler` sets it."""
        return self._ledger.mechanism.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float | None) -> None:
        checked = None if scale is None else check_positive("loss_scale", scale)
        self._ledger.remember(loss_scale=checked)

    @overload
    def backward(
        self, loss_fn: LossFn, batch: Any, has_aux: Literal[False] = False
    ) -> torch.Tensor: ...

    @overload
    def backward(
        self, loss_fn: LossFn, batch: Any, has_aux: Literal[True]
    ) -> tuple[torch.Tensor, Any]: ...

    def backward(self, loss_fn: LossFn, batch: Any, has_aux: bool = False) -> Any:
        """Takes the place of `loss.backward()`, with the arguments of `clipped_grad_sum`.

        Returns the losses, `[examples]`, or `(losses, aux)` with `has_aux`; neither is private. A
        batch may come in several parts. A call that raises has added nothing, and can be retried.
        """
        if self._shards:
            self._shards.reshard()
        _misuse.warn_of_untrained(self._module, self._parameters(), self._warned_of)
        if self._held and self._held[1] is not self._sampler.latest_pass:
            self._pending = self._held = None  # The loop was left in the middle of a batch.
        earlier, trained = self._pending, [p for p in self._parameters() if p.requires_grad]

        def clip() -> tuple[Pending, ClippedBatch]:
            return self._clipped_sums(earlier or Pending({}), loss_fn, batch, has_aux)

        def run() -> tuple[Pending, ClippedBatch]:
            return loss_scaling.taking_over_from_scalers(self, lambda: self._with_all_ranks(clip))

        pending, found = run()
        # Other ranks hold shards of this sum, and a rerun could not take those back.
        if not earlier and self.loss_scale is None and not self._shards:
            device = self._parameters()[0].device.type
            pending = pending._replace(rerun=loss_scaling.under_the_present_autocast(run, device))
        self._grads.watch(trained)
        try:
            self._pending, self.norms, self._releases = pending, found.norms, None
            return (found.losses, found.aux) if has_aux else found.losses
        except BaseException:
            self._pending = earlier
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending, self._grads = self._held[0] if self._held else None, _misuse.GradWatch()
        self.original_optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = closure() if closure else None
        if self._is_only_making_state():
            self.original_optimizer.step()
        elif self.pre_step():
            self.original_optimizer.step()
            self._grads.trust(self._parameters())
            self._watch_target()
        return result

    def pre_step(self, closure: Any = None) -> bool:
        """Checks, accounts, adds the noise and sets `.grad`. Returns False for a skipped step."""
        _misuse.refuse_changes_to_the_mechanism(self, self._ledger.randomness.is_secure)
        if self._shards:
            self._shards.reshard()
        listed = self._parameters()
        parameters = dict(zip(_misuse.names_of(listed, self._module), listed, strict=True))
        self._grads.check(parameters)
        if self._sampler.skips and self._sampler.skips.popleft():
            self._held = (self._pending, self._sampler.latest_pass)
            return False
        self._held = None
        if self._pending is None and self._sampler.may_be_empty():
            self.backward(lambda _, x: x, torch.zeros(0))  # It was never called for this batch.
        if self._pending is None:
            raise RuntimeError(f"there are no clipped gradients to step on; {_misuse.USE_BACKWARD}")
        for shards in self._shards.join_for_step() if self._shards else ():
            self._pending = self._pending.plus(shards)
        pending = self._pending
        sampling, adaptive = self._sampler.sampling, self._adaptive
        multiplier = check_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        gradient_multiplier = adaptive.gradient_multiplier(multiplier) if adaptive else multiplier
        summed = {name: p for name, p in parameters.items() if p in pending.sums}
        specs = {name: _spec_of(pending.sums[p]) for name, p in summed.items()}
        self._noise.check()
        self._ledger.require_one_unit(by_group=sampling.groups is not None)
        if self.loss_scale is not None:
            loss_scaling.warn_of_a_zero_sum(pending.norms)

        # In this order, an exception can waste a batch or some budget, but never release a sum
        # twice, without noise, or before it is accounted for.
        batch = self._sampler.use_batch_of(pending.examples, pending.batch_number)
        self._pending = None
        self._noise.account(multiplier, sampling.rate_in_pool, batch.turn, specs)
        sums = {p: pending.sums.pop(p) for p in summed.values()}
        self._add_noise_and_reduce(list(sums.values()), specs, gradient_multiplier * pending.bound)
        scale = self.expected_batch_size if self.loss_reduction == "mean" else 1
        for p in parameters.values():
            p.grad = _stored_like(p, sums.pop(p).div_(scale)) if p in sums else None
        self._adapt_bound(pending)
        self._releases = StepReleases(self._ledger, self._module, batch, multiplier)
        if self.step_hook:
            self.step_hook(self)
        return True

    def release_mean(
        self, values: Any, *, bounds: tuple[float, float], noise_multiplier: float
    ) -> float:
        """Returns a private mean of the last step's examples, and charges it with that step.

        Args:
            values: One number for each example of the step, such as its loss. With several ranks,
                each passes its own examples' numbers, and all get the same result.
            bounds: The values are clamped to this range, which must not depend on the data.
            noise_multiplier: With the step's multiplier s, the two together cost as much as one
                step with the multiplier `(s**-2 + noise_multiplier**-2) ** -0.5`.
        """
        mean = self._last_step().mean(values, bounds, noise_multiplier)
        self._watch_target()
        return mean

    def release_quantile(
        self, values: Any, q: float, *, bounds: tuple[float, float], noise_multiplier: float
    ) -> float:
        """`release_mean` for the quantile `q`, from a noisy histogram of 32 bins over `bounds`."""
        quantile = self._last_step().quantile(values, q, bounds, noise_multiplier)
        self._watch_target()
        return quantile

    def state_dict(self) -> dict[str, Any]:
        """Holds the budget too, because frameworks save the optimizer and not the engine."""
        state = self.original_optimizer.state_dict()
        # A distributed checkpoint loads only the keys that a new run has, but a tuple whole.
        state["param_groups"][0][BUDGET] = (self._ledger.state_dict(),)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        require_optimizer_fit(self.original_optimizer, dict(state_dict))
        first, *others = map(dict, state_dict["param_groups"])
        state = {**state_dict, "param_groups": [first, *others]}
        if BUDGET in first:
            self._ledger.adopt_from_optimizer(*first.pop(BUDGET))
        elif not self._ledger.accountant.history:
            warnings.warn(
                "this optimizer state holds no privacy budget, so epsilon counts from zero. If it "
                "comes from a private run, resume with the engine's load_checkpoint.",
                stacklevel=2,
            )
        self.original_optimizer.load_state_dict(state)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Says whether a coming `step` is for a batch that has further parts, as in Opacus."""
        self._sampler.skips.append(do_skip)

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _is_only_making_state(self) -> bool:
        """`torch.distributed.checkpoint` fills a new optimizer by a step on zeros, at rate 0."""
        if self._pending or self._sampler.due() or any(x.get("lr", 1) for x in self.param_groups):
            return False
        grads = [p.grad for p in self._parameters() if p.requires_grad]
        return all(x is not None and not x.any() for x in map(_local, grads))

    def _begin_scaling(self, scale: float) -> None:
        """A scaler that the loss never called shows itself only after the first `backward`."""
        self.loss_scale = scale
        if self._pending and self._pending.rerun:
            self._pending, found = self._pending.rerun()
            self.norms = found.norms

    def _with_all_ranks(
        self, clip: Callable[[], tuple[Pending, ClippedBatch]]
    ) -> tuple[Pending, ClippedBatch]:
        """On a sharded model, the ranks' sums are added up at once, and not only in `step`."""
        if not self._shards:
            return clip()
        (pending, found), shards = self._shards.compute(clip)
        return pending.plus(shards), found

    def _clipped_sums(
        self, earlier: Pending, loss_fn: LossFn, batch: Any, has_aux: bool
    ) -> tuple[Pending, ClippedBatch]:
        bound, size = check_positive("max_grad_norm", self.max_grad_norm), self.microbatch_size
        scaled = loss_scaling.scaled_loss(loss_fn, self.loss_scale)
        self._first_batch.run(scaled, batch, size, has_aux)
        call = BackwardCall(loss_fn, has_aux, bound, size, self.loss_scale)
        return self._sums.add(earlier, batch, call)

    def _add_noise_and_reduce(
        self, sums: list[torch.Tensor], specs: Specs, deviation: float
    ) -> None:
        """Replaces this rank's sums by the noisy sums of all ranks. Rank 0 draws the noise."""
        is_drawing = deviation and ranks.rank_and_count()[0] == 0
        draws = self._noise.draw(specs, deviation) if is_drawing else [None] * len(sums)
        for x, noise in zip(sums, draws, strict=True):
            if noise is not None and x.is_complex():
                noise = torch.view_as_complex(noise.contiguous())
            if self._shards and deviation:
                x.add_(*shards_of_sums([x], [noise], [x.dtype]))
            elif noise is not None:
                x.add_(noise)
        if not self._shards:
            ranks.add_up(sums, self._module)

    def _adapt_bound(self, pending: Pending) -> None:
        if adaptive := self._adaptive:
            randomness = self._ledger.randomness
            gaussian = randomness.gaussian(Purpose.UNCLIPPED_COUNT, randomness.steps)
            own = torch.as_tensor(pending.unclipped)
            count = noisy_total(own, adaptive.unclipped_num_std, gaussian, self._module).item()
            expected = self._sampler.sampling.expected_batch_size
            self.max_grad_norm = adaptive.next_bound(pending.bound, count, expected)

    def _watch_target(self) -> None:
        if self._target:
            self._target.warn_if_passed(self._ledger)

    def _last_step(self) -> StepReleases:
        if not (self._releases and self._releases.is_current()):
            raise RuntimeError(
                "a release is charged with the step on the same batch; call it after "
                "optimizer.step(), and before the next backward"
            )
        return self._releases


def _local(x: torch.Tensor | None) -> torch.Tensor | None:
    return x.to_local() if isinstance(x, DTensor) else x


def _spec_of(total: torch.Tensor) -> TensorSpec:
    """A complex number takes noise in both of its parts."""
    shape = (*total.shape, 2) if total.is_complex() else tuple(total.shape)
    return TensorSpec(shape, total.dtype.to_real(), total.device)


def _stored_like(parameter: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Fused optimizers assume equal strides."""
    same = (grad.dtype, grad.stride()) == (parameter.dtype, parameter.stride())
    return grad if same else torch.empty_like(parameter).copy_(grad)
