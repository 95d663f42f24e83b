"""An optimizer that steps only on gradients that it has clipped itself."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import torch
from opacus.optimizers import DPOptimizer
from torch.distributed.tensor import DTensor

from jaxattn._accounting.target import Target
from jaxattn._core.options import check_positive
from torch_bridge._compat.dynamo import is_compiling_the_caller
from torch_bridge._per_sample.for_engine import ClippedBatch, LossFn, outside_torch_compile
from torch_bridge.dp import _misuse
from torch_bridge.dp._accounting.checkpoint import require_optimizer_fit
from torch_bridge.dp._accounting.ledger import BUDGET, Ledger
from torch_bridge.dp._mechanisms import loss_scaling
from torch_bridge.dp._mechanisms.accumulator import Accumulator
from torch_bridge.dp._mechanisms.step import NoisyStep
from torch_bridge.dp._mechanisms.sums import BackwardCall, Pending


class PrivateOptimizer(DPOptimizer):  # type: ignore[misc]
    """The optimizer that `make_private` returns. Opacus' and torch's schedulers work on it.

    Attributes:
        norms: The gradient norms of the last `backward` before clipping, `[examples]`, or with
            `group_by` one for each group that ended in it. They are not private.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        module: torch.nn.Module,
        accumulator: Accumulator,
        noisy_step: NoisyStep,
        microbatch_size: int | None,
        **settings: Any,
    ) -> None:
        self._accumulator, self._noisy_step, self._module = accumulator, noisy_step, module
        super().__init__(
            optimizer,
            max_grad_norm=noisy_step.bound,
            expected_batch_size=noisy_step.sampling.expected_batch_size,
            secure_mode=self._ledger.randomness.is_secure,
            **settings,
        )
        self.microbatch_size = microbatch_size
        self.norms: torch.Tensor | None = None
        self._target: Target | None = None
        self._guard = _misuse.GradientGuard(module)
        self._scaler_stand_in = loss_scaling.ScalerStandIn()

    @property
    def max_grad_norm(self) -> Any:
        """The whole gradient's bound. Setting it scales any per-layer bounds in proportion."""
        return self._noisy_step.bound

    @max_grad_norm.setter
    def max_grad_norm(self, bound: Any) -> None:
        self._noisy_step.bound = bound

    @property
    def loss_scale(self) -> float | None:
        """The factor that keeps float16 gradients from underflowing. A `GradScaler` sets it."""
        return self._ledger.mechanism.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float | None) -> None:
        checked = None if scale is None else check_positive("loss_scale", scale)
        self._ledger.update_mechanism(loss_scale=checked)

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
        if is_compiling_the_caller():
            own = PrivateOptimizer.backward
            return outside_torch_compile(self._module, own, self, loss_fn, batch, has_aux)
        self._check_frameworks()
        accumulator, ledger = self._accumulator, self._ledger
        accumulator.reshard()
        self._guard.warn_of_untrained(self._parameters())
        accumulator.drop_abandoned_batch()
        earlier, trained = accumulator.pending, [p for p in self._parameters() if p.requires_grad]
        bound, size = check_positive("max_grad_norm", self.max_grad_norm), self.microbatch_size

        def clip(loss_scale: float | None) -> tuple[Pending, ClippedBatch]:
            call = BackwardCall(loss_fn, has_aux, bound, size, loss_scale)
            return accumulator.with_part(earlier, batch, call)

        def run() -> tuple[Pending, ClippedBatch]:
            return loss_scaling.intercepting_grad_scalers(ledger, clip)

        pending, clipped = run()
        # Other ranks hold shards of this sum, and a rerun could not take those back.
        if not earlier and self.loss_scale is None and not accumulator.shards:
            device = self._parameters()[0].device.type
            pending = pending._replace(rerun=loss_scaling.with_current_autocast(run, device))
        self._guard.watch(trained)
        try:
            self._noisy_step.releases = None
            accumulator.pending, self.norms = pending, clipped.norms
            return (clipped.losses, clipped.aux) if has_aux else clipped.losses
        except BaseException:
            accumulator.pending = earlier
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._accumulator.clear()
        self._guard.trust([])
        self.original_optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if is_compiling_the_caller():  # It would draw the noise in its own way.
            return outside_torch_compile(self._module, PrivateOptimizer.step, self, closure)
        self._check_frameworks()
        result = closure() if closure else None
        if self._is_initialising_state():
            self.original_optimizer.step()
        elif self.pre_step():
            self.original_optimizer.step()
            self._guard.trust(self._parameters())
            self._warn_if_over_target()
        return result

    def pre_step(self, closure: Any = None) -> bool:
        """Checks, accounts, adds the noise and sets `.grad`. Returns False for a skipped step."""
        _misuse.refuse_changes_to_the_mechanism(self, self._ledger.randomness.is_secure)
        accumulator = self._accumulator
        accumulator.reshard()
        parameters = self._guard.checked(self._parameters())
        if accumulator.skips_step():
            return False
        if accumulator.pending is None and accumulator.sampler.may_be_empty():
            nothing = torch.zeros(0, device="cpu")
            self.backward(lambda _, x: x, nothing)  # It was never called for this batch.
        if accumulator.pending is None:
            raise RuntimeError(f"there are no clipped gradients to step on; {_misuse.USE_BACKWARD}")
        pending = accumulator.complete()
        multiplier = check_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        self._noisy_step.check(multiplier)
        if self.loss_scale is not None:
            loss_scaling.warn_of_a_zero_sum(pending.norms)
        divisor = self.expected_batch_size if self.loss_reduction == "mean" else 1

        # In this order, an exception can waste a batch or some budget, but never release a sum
        # twice, without noise, or before it is accounted for.
        batch = accumulator.consume_batch()
        self._noisy_step.take(pending, batch, parameters, multiplier, divisor)
        if accumulator.sampler.has_skipped and not self._ledger.mechanism.has_skipped:
            self._ledger.update_mechanism(has_skipped=True)
            warnings.warn(_misuse.SKIPPED_BATCH, stacklevel=3)
        if self.step_hook:
            self.step_hook(self)
        return True

    def release_mean(
        self, values: Any, *, bounds: tuple[float, float], noise_multiplier: float
    ) -> float:
        """Returns a private mean of the last step's examples, and charges it with that step.

        Its error is about `noise_multiplier * (high - low) / batch size`. NaNs are left out, and a
        group counts once, with its mean. The "gdp" accountant and custom ones refuse releases.

        Args:
            values: One number for each example of the step, such as its loss. With several ranks,
                each passes its own examples' numbers, and all get the same result.
            bounds: The values are clamped to this range, which must not depend on the data.
            noise_multiplier: With the step's multiplier s, the two together cost as much as one
                step with the multiplier `(s**-2 + noise_multiplier**-2) ** -0.5`.
        """
        mean = self._noisy_step.current_releases().mean(values, bounds, noise_multiplier)
        self._warn_if_over_target()
        return mean

    def release_quantile(
        self, values: Any, q: float, *, bounds: tuple[float, float], noise_multiplier: float
    ) -> float:
        """Like `release_mean`, but returns the quantile `q`.

        It is read from a noisy histogram of 32 equal bins, so for a wide range pass logarithms.
        """
        releases = self._noisy_step.current_releases()
        quantile = releases.quantile(values, q, bounds, noise_multiplier)
        self._warn_if_over_target()
        return quantile

    def state_dict(self) -> dict[str, Any]:
        """Returns the optimizer's state with the budget, since frameworks do not save the engine.

        Loading it resumes epsilon, before or after `make_private`. The next epoch is a whole one.
        """
        state = self.original_optimizer.state_dict()
        # A distributed checkpoint drops the keys that a new run lacks, but loads a tuple whole.
        state["param_groups"][0][BUDGET] = (self._ledger.state_dict(),)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        require_optimizer_fit(self.original_optimizer, dict(state_dict))
        first, *others = map(dict, state_dict["param_groups"])
        state = {**state_dict, "param_groups": [first, *others]}
        if BUDGET in first:
            self._ledger.merge_from_optimizer(*first.pop(BUDGET))
        elif not self._ledger.accountant.history:
            warnings.warn(
                "this optimizer state holds no privacy budget, so epsilon counts from zero. If it "
                "comes from a private run, resume with the engine's load_checkpoint.",
                stacklevel=2,
            )
        self.original_optimizer.load_state_dict(state)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Says whether a coming `step` is for a batch that has further parts, as in Opacus."""
        self._accumulator.sampler.skips.append(do_skip)

    @property
    def _ledger(self) -> Ledger:
        return self._noisy_step.ledger

    def _check_frameworks(self) -> None:
        """A framework's adapter raises here if the framework has bypassed it."""

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _is_initialising_state(self) -> bool:
        """Whether this is `torch.distributed.checkpoint`'s dummy step, with zero `.grad` and lr."""
        has_batch = self._accumulator.pending or self._accumulator.sampler.due()
        if has_batch or any(x.get("lr", 1) for x in self.param_groups):
            return False
        grads = [p.grad for p in self._parameters() if p.requires_grad]
        return all(x is not None and not x.any() for x in map(_local, grads))

    def _begin_scaling(self, scale: float) -> None:
        """Sets the loss scale, and repeats the first `backward`, which ran without one.

        A scaler that the loss never calls is first seen in `scaler.step` or `scaler.unscale_`.
        """
        self.loss_scale = scale
        if (pending := self._accumulator.pending) and pending.rerun:
            self._accumulator.pending, clipped = pending.rerun()
            self.norms = clipped.norms

    def _warn_if_over_target(self) -> None:
        if self._target:
            self._target.warn_if_passed(self._ledger, stacklevel=3)


def _local(x: torch.Tensor | None) -> torch.Tensor | None:
    return x.to_local() if isinstance(x, DTensor) else x
