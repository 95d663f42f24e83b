"""A privacy engine with Opacus' interface. It refuses the options that it cannot account for."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from opacus.accountants import create_accountant
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from jaxattn._accounting.accountant import Accountant
from jaxattn._accounting.report import PrivacyReport, Settings, make_report
from jaxattn._accounting.run_names import digest_of_weights
from jaxattn._accounting.target import Target, warn_of_a_large_delta
from jaxattn._core.clipping import check_microbatch_size
from jaxattn._core.options import check_count, check_delta, check_positive
from jaxattn._mechanisms.band_mf import BandMF
from jaxattn._mechanisms.randomness import check_secure_mode
from torch_bridge._convert.api import convert_if_possible
from torch_bridge._factors.rules import WeightFn
from torch_bridge._per_sample.for_engine import Bounds, check_model
from torch_bridge.dp import _misuse
from torch_bridge.dp._accounting import checkpoint, files
from torch_bridge.dp._accounting.earlier_stages import EarlierStages, was_used
from torch_bridge.dp._accounting.ledger import Ledger
from torch_bridge.dp._accounting.sharded import write_gathered
from torch_bridge.dp._distributed import fsdp, ranks
from torch_bridge.dp._distributed.same_data import require_same_examples
from torch_bridge.dp._distributed.sums import ShardedSums
from torch_bridge.dp._integrations import accelerate
from torch_bridge.dp._integrations.loader import PoissonLoader, original_of
from torch_bridge.dp._integrations.optimizer import PrivateOptimizer
from torch_bridge.dp._mechanisms.accumulator import Accumulator
from torch_bridge.dp._mechanisms.clipping import ClippingSchedule
from torch_bridge.dp._mechanisms.noise import NoiseFn, bands_of, make_noise
from torch_bridge.dp._mechanisms.step import NoisyStep
from torch_bridge.dp._options import refuse_other_options, returns_criterion
from torch_bridge.dp._randomness import Randomness
from torch_bridge.dp._sampling.collate import Collate
from torch_bridge.dp._sampling.plan import plan_sampling, warn_of_another_batch_size

Private = tuple[nn.Module, PrivateOptimizer, PoissonLoader]

_REPLICAS = (nn.parallel.DistributedDataParallel, DifferentiallyPrivateDistributedDataParallel)


class PrivacyEngine:
    """Makes a model, an optimizer and a data loader train with DP-SGD.

    Args:
        accountant: Opacus' "prv" or "rdp", or dp_accounting's "pld", which is the tightest.
            Opacus' "gdp" is accepted too, but it gives an estimate and no bound.
        seed: Makes the sampling and the noise repeatable. Whoever knows it can subtract the noise,
            so leave it out for a real release. No checkpoint holds it.
        secure_mode: Takes the sampling and the noise from a cryptographic generator, and guards the
            noise against floating-point attacks as Opacus does. It cannot have a seed.
    """

    def __init__(
        self, *, accountant: str = "prv", seed: int | None = None, secure_mode: bool = False
    ) -> None:
        randomness = _secure_randomness(seed) if secure_mode else Randomness(seed)
        made = Accountant(accountant) if accountant == "pld" else create_accountant(accountant)
        self._ledger = Ledger(made, randomness)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_ledger" not in state:  # The first release pickled the ledger's parts one by one.
            state = dict(state)
            ledger = Ledger(state.pop("accountant"), state.pop("_randomness"))
            vars(ledger).update(_loader=state.pop("_loader"), _resumed=state.pop("_resumed"))
            state["_ledger"] = ledger
        vars(self).update(state)

    @property
    def secure_mode(self) -> bool:
        return self._ledger.randomness.is_secure

    @property
    def accountant(self) -> Any:
        return self._ledger.accountant

    @accountant.setter
    def accountant(self, accountant: Any) -> None:
        self._ledger.accountant = accountant

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: Bounds,
        loss_reduction: str = "mean",
        microbatch_size: int | None = None,
        convert: bool = True,
        verify: bool = True,
        sample_rate: float | None = None,
        group_by: Any = None,
        clipping: str | WeightFn = "flat",
        noise: BandMF | NoiseFn | None = None,
        grad_sample_mode: str | None = None,
        criterion: Any = None,
        **options: Any,
    ) -> Private:
        """Returns the converted module, and a private optimizer and data loader.

        In the training loop, `optimizer.backward(loss_fn, batch)` replaces `loss.backward()`.
        Calling this again keeps the budget, and retires the earlier optimizer and data loader.

        Args:
            module: The model. It is never wrapped, and a DDP wrapper is taken off. With several
                ranks, all start from rank 0's weights.
            optimizer: Any torch optimizer over the module's parameters.
            data_loader: A `DataLoader` over the whole data set, with the global batch size, or
                Opacus' `DPDataLoader`, whose rate is kept but whose generator is not. Sparse
                examples are collated to COO; a CSR example has the shape `[1, width]`.
            noise_multiplier: The noise's standard deviation, as a multiple of `max_grad_norm`.
            max_grad_norm: The bound on one example's gradient. With `clipping="per_layer"`, one
                number is shared out evenly; or give a list in the optimizer's order, or a mapping
                from name prefixes to bounds, in which a prefix's parameters are clipped together.
            loss_reduction: "mean" divides the noisy sum by the expected batch size; "sum" does not.
            microbatch_size: How many examples to run at once, to bound the memory.
            convert: Whether to switch the module to fused attention, by `torch_bridge.convert`.
            verify: Whether to run `torch_bridge.verify` on the first batch, and to test that
                `collate_fn` does not let one example change another's gradient.
            sample_rate: The exact Poisson rate, in place of `1 / len(data_loader)`. An epoch then
                has `round(1 / sample_rate)` batches, and the noisy sum is divided by the loader's
                `batch_size`, so that no setting depends on the size of the data set.
            group_by: One id for each item of the data set. Groups are then sampled and protected in
                place of examples, and a group's mean gradient is clipped as one.
            clipping: "flat", "per_layer", "automatic", "adaptive", or a function from one example's
                norm to its weight, which runs under `torch.vmap`. "adaptive" needs Opacus'
                `target_unclipped_quantile`, `clipbound_learning_rate`, `min_clipbound`,
                `max_clipbound` and `unclipped_num_std`.
            noise: None for independent Gaussian noise, `BandMF`, or a function that makes noise
                from its argument `normal()`, for an accountant of your own.
            grad_sample_mode: Any of Opacus' modes; all compute the same here. As in Opacus, the
                ghost modes return `(module, optimizer, criterion, data_loader)`.
        """
        with_criterion = returns_criterion(grad_sample_mode)
        module = _unreplicated(module)
        shards = _checked_shards(module, group_by, noise)
        data_loader = original_of(data_loader)
        sampling = plan_sampling(data_loader, sample_rate, group_by, bands_of(noise))
        if sampling.groups:
            Collate(data_loader.collate_fn, data_loader.dataset).require_order_kept()
        check_microbatch_size(microbatch_size)
        if loss_reduction not in ("mean", "sum"):
            raise ValueError(f"loss_reduction must be 'mean' or 'sum', got {loss_reduction!r}")
        given_optimizer, optimizer = optimizer, accelerate.unprepared_optimizer(optimizer)
        if isinstance(optimizer, DPOptimizer):
            _misuse.refuse_changes_to_the_mechanism(optimizer, self.secure_mode)
            optimizer = optimizer.original_optimizer
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch Optimizer, got {type(optimizer).__name__}")
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        names = _misuse.names_of(parameters, module)
        multiplier = check_positive("noise_multiplier", noise_multiplier, or_zero=True)
        schedule = ClippingSchedule(clipping, max_grad_norm, module, names, options)
        refuse_other_options(options)
        if schedule.adaptive:
            # This raises if the noise of the unclipped count is too low.
            schedule.adaptive.gradient_multiplier(multiplier)
            if callable(noise):
                raise ValueError("clipping='adaptive' is accounted for only with Gaussian noise")
        settings: dict[str, Any] = {
            "noise_multiplier": multiplier,
            "loss_reduction": loss_reduction,
        }
        self._ledger.randomness.check(p.device for p in parameters)
        self._ledger.take_from(optimizer)
        state = {
            "secure_mode": self.secure_mode,
            "kind of noise": "a function" if callable(noise) else noise,
            "parameters in the optimizer": names,
            "checkpoint": self.accountant.history,
        }
        ranks.require_agreement(settings | schedule.summary | sampling.summary() | state, module)
        require_same_examples(data_loader.dataset, module)
        source = make_noise(noise, sampling, self._ledger, module)
        if sample_rate is None:
            warn_of_another_batch_size(data_loader)

        if convert:
            convert_if_possible(module)
        ranks.copy_first_ranks_model(module)
        randomness = self._ledger.randomness
        randomness.secret = ranks.gather(randomness.secret, module)[0]
        if randomness.is_seeded:
            self._ledger.first_weights = ranks.gather(_digest_of(parameters), module)[0]
        loader = PoissonLoader(data_loader, sampling, randomness)
        self._ledger.draw_from(loader)
        is_used = was_used(optimizer, is_prepared=optimizer is not given_optimizer)
        self._ledger.earlier_stages = EarlierStages(module, is_used)
        self._ledger.settings = Settings(
            sampling,
            multiplier,
            schedule.first_bound,
            clipping="custom" if callable(clipping) else clipping,
            has_custom_noise=callable(noise),
            uses_data_set_size=sample_rate is None,
        )
        accumulator = Accumulator(module, schedule, loader, shards, verify)
        step = NoisyStep(module, self._ledger, sampling, schedule, source, shards is not None)
        private = PrivateOptimizer(
            optimizer, module, accumulator, step, microbatch_size, **settings
        )
        accelerate.replace_within(given_optimizer, private)
        self._ledger.take_from_later_loads(optimizer)
        if with_criterion:
            criterion = nn.CrossEntropyLoss() if criterion is None else criterion
            return module, private, criterion, loader  # type: ignore[return-value]
        return module, private, loader

    def make_private_with_epsilon(
        self,
        *,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: int | None = None,
        steps: int | None = None,
        **arguments: Any,
    ) -> Private:
        """`make_private`, with the least noise that keeps `epochs` or `steps` within the target.

        The engine warns at the step that exceeds the target. Unlike Opacus, it takes no keywords
        for the accountant, such as `alphas`.
        """
        if "noise_multiplier" in arguments:
            raise TypeError("give target_epsilon or noise_multiplier, got both")
        if (epochs is None) == (steps is None):
            raise TypeError(f"give epochs or steps, got {'neither' if steps is None else 'both'}")
        given = arguments.get("sample_rate"), arguments.get("group_by")
        if callable(noise := arguments.get("noise")) and not isinstance(noise, type):
            raise TypeError("target_epsilon assumes Gaussian noise; give a noise_multiplier")
        sampling = plan_sampling(original_of(data_loader), *given, bands_of(noise))
        if steps is None:
            steps = check_count("epochs", epochs) * sampling.batches_per_epoch
        steps = check_count("steps", steps)
        if isinstance(noise, BandMF) and noise.steps is None:
            arguments["noise"] = dataclasses.replace(noise, steps=steps)
        if self.accountant.history:
            warnings.warn(
                "target_epsilon counts from zero, but this engine has spent some budget. To resume "
                "a run, call load_checkpoint after make_private_with_epsilon.",
                stacklevel=2,
            )
        rounds = -(-steps // sampling.bands)
        target = Target(target_epsilon, target_delta, sampling.rate_in_pool, rounds, self._ledger)
        warn_of_a_large_delta("target_delta", target_delta, sampling.units, stacklevel=2)
        private = self.make_private(
            data_loader=data_loader, noise_multiplier=target.noise_multiplier, **arguments
        )
        private[1]._target = target
        return private

    def get_epsilon(self, delta: float) -> float:
        """Returns the epsilon that the steps so far have spent."""
        delta = check_delta("delta", delta)
        self._ledger.require_childrens_steps()
        self._ledger.warn_of_earlier_stages(stacklevel=2)
        if self._ledger.only_estimates() and self.accountant.history:
            warnings.warn(
                'the "gdp" accountant gives no bound: its estimate can be a third of the true '
                "epsilon. Publish engine.report(delta).epsilon, which is a bound.",
                stacklevel=2,
            )
        return self._ledger.bound(delta).epsilon

    def report(self, delta: float) -> PrivacyReport:
        """Returns the guarantee of the steps so far, with all that a paper must state."""
        self._ledger.warn_of_earlier_stages(stacklevel=2)
        return make_report(self._ledger, self._ledger.settings, delta)

    def state_dict(self) -> dict[str, Any]:
        """Returns the budget and the run's position, as plain values that hold no secret."""
        self._ledger.require_childrens_steps()
        return self._ledger.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state_dict`, before or after `make_private`. It refunds no budget."""
        self._ledger.merge(self._ledger.parse(state))

    def save_checkpoint(
        self,
        *,
        path: files.Destination,
        module: nn.Module,
        optimizer: PrivateOptimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Writes Opacus' checkpoint, and how far the sampling and the noise have come.

        For a model under `fully_shard`, every rank calls it, and the first writes whole tensors.
        """
        parts = _parts(module, optimizer, noise_scheduler, grad_clip_scheduler)
        self._ledger.require_childrens_steps()
        contents = checkpoint.contents_of(parts, self._ledger, module_state_dict_kwargs or {})
        write = write_gathered if fsdp.is_sharded(module) else files.write
        write((checkpoint_dict or {}) | contents, path, torch_save_kwargs or {})

    def load_checkpoint(
        self,
        *,
        path: files.Destination,
        module: nn.Module,
        optimizer: PrivateOptimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Resumes from a checkpoint of ours or of Opacus', and returns its contents.

        Call it after `make_private`. Going back to an earlier checkpoint restores the weights, but
        refunds no budget. A file that is damaged or does not fit is refused, and changes nothing.
        It is loaded with `weights_only`, unless `torch_load_kwargs` says otherwise.
        """
        contents = files.read(path, torch_load_kwargs or {})
        parts = _parts(module, optimizer, noise_scheduler, grad_clip_scheduler)
        checkpoint.restore(contents, parts, self._ledger, module_load_dict_kwargs or {})
        return contents


def _parts(module: nn.Module, optimizer: Any, *schedulers: Any) -> checkpoint.Parts:
    if isinstance(optimizer, PrivateOptimizer):  # The checkpoint holds the budget elsewhere.
        optimizer = optimizer.original_optimizer
    return checkpoint.Parts(_unreplicated(module), optimizer, *schedulers)


def _checked_shards(module: nn.Module, group_by: Any, noise: Any) -> ShardedSums | None:
    """Checks the model, and returns a `ShardedSums` for it if it is under `fully_shard`."""
    if not fsdp.is_sharded(module):
        check_model(module)
        return None
    if group_by is not None or bands_of(noise) > 1:
        raise ValueError(
            f"cannot honour {'BandMF' if group_by is None else 'group_by'} on a sharded model, "
            "because it keeps whole gradients on one rank; train the model unsharded"
        )
    shards = ShardedSums(module)
    shards.as_unsharded(lambda: check_model(module))
    return shards


def _digest_of(parameters: list[torch.Tensor]) -> str:
    """Hashes each parameter's first values. That suffices, since noise changes every weight."""
    local = (p.to_local() if isinstance(p, DTensor) else p for p in parameters if p.requires_grad)
    samples = (x.detach().flatten()[:16].cpu().to(torch.complex64).numpy() for x in local)
    return digest_of_weights(samples)


def _secure_randomness(seed: int | None) -> Randomness:
    check_secure_mode(seed)
    from torch_bridge.dp._secure import SecureRandomness

    return SecureRandomness()


def _unreplicated(module: nn.Module) -> nn.Module:
    """Takes off a DDP wrapper: the optimizer adds the ranks' gradients itself, after clipping."""
    return module.module if isinstance(module, _REPLICAS) else module
