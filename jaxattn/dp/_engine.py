"""The privacy engine. It refuses whatever it cannot account for, before any budget is spent."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._accounting.accountant import Accountant
from jaxattn._accounting.ledger import Ledger
from jaxattn._accounting.report import PrivacyReport, Settings, make_report
from jaxattn._accounting.run_names import digest_of_weights
from jaxattn._accounting.target import Target, warn_of_a_large_delta
from jaxattn._clipping.inputs import modules
from jaxattn._clipping.jaxpr.tracing import is_being_traced
from jaxattn._core.clipping import check_microbatch_size
from jaxattn._core.options import check_delta, check_positive
from jaxattn._mechanisms.band_mf import BandMF
from jaxattn._mechanisms.randomness import Purpose
from jaxattn.dp import _noise, _options
from jaxattn.dp._batches import Batch, Sampler
from jaxattn.dp._bounds import Bounds, WeightFn
from jaxattn.dp._clipped_batch import ClippedBatch, Loss
from jaxattn.dp._devices import Devices, check_batch_axes
from jaxattn.dp._microbatch import Sums
from jaxattn.dp._processes import Processes

_MANY_SHAPES = 16


class PrivacyEngine:
    """Gives the gradients of DP-SGD, one step at a time, and counts the budget that they spend.

    Give either `noise_multiplier`, or `target_epsilon`, `target_delta` and `steps`. Under
    `jax.distributed`, every process makes the same engine, with the whole data set.

    Args:
        data: A pytree of arrays with a leading example axis. Or a list of examples, or anything
            else that has a length and whose item `i` is one example.
        batch_size: The expected size of a Poisson batch, and the divisor of its noisy sum. The
            sample rate is `batch_size / len(data)`. With `group_by` both count groups.
        max_grad_norm: The bound on one example's gradient. With `clipping="per_layer"`, also
            several bounds, as `clipped_grad_sum` takes them.
        microbatch_size: The most examples that are on the devices at once, though each device gets
            at least one. By default, nearly every batch fits in one microbatch.
        seed: Makes the sampling and the noise repeatable. Whoever knows it can subtract the noise,
            so leave it out for a real release. No saved state holds it.
        noise_multiplier: The noise's standard deviation, as a multiple of `max_grad_norm`.
        target_epsilon: Chooses the least noise that keeps `steps` steps within this epsilon, at
            `target_delta`. The engine warns at the step that exceeds the target.
        clipping: "flat", "per_layer", "automatic", "adaptive", or a function from one example's
            norm to its weight. "adaptive" needs Opacus' `target_unclipped_quantile`,
            `clipbound_learning_rate`, `min_clipbound`, `max_clipbound` and `unclipped_num_std`.
        group_by: One id for each example. Groups are then sampled and protected in place of
            examples, and a group's mean gradient is clipped as one.
        noise: None for independent Gaussian noise, or `BandMF`.
        secure_mode: Takes the sampling and the noise from a cryptographic generator, and guards
            the noise against floating-point attacks. It cannot have a seed.
        accountant: "pld" or "rdp", both from dp_accounting. "pld" gives the tighter bound.
        batch_axes: The mesh axes over which a microbatch is sharded. By default they are the axes
            that shard no parameter, or the mesh's first axis if there are none.
    """

    def __init__(
        self,
        data: Any,
        *,
        batch_size: int,
        max_grad_norm: Any,
        microbatch_size: int | None = None,
        seed: int | None = None,
        noise_multiplier: float | None = None,
        target_epsilon: float | None = None,
        target_delta: float | None = None,
        steps: int | None = None,
        clipping: str | WeightFn = "flat",
        group_by: Any = None,
        noise: BandMF | None = None,
        secure_mode: bool = False,
        accountant: str = "pld",
        batch_axes: str | Sequence[str] | None = None,
        **adaptive: float,
    ) -> None:
        _refuse_tracing("PrivacyEngine")
        ledger = Ledger(Accountant(accountant), _options.make_randomness(seed, secure_mode))
        self._ledger, self._bounds = ledger, Bounds(clipping, max_grad_norm, adaptive, ledger)
        if adaptive:
            raise TypeError(f"PrivacyEngine has no argument {next(iter(adaptive))!r}")
        self._microbatch_size = check_microbatch_size(microbatch_size)
        self._batch_axes = check_batch_axes(batch_axes)
        self._sampler = Sampler(data, batch_size, group_by, _options.bands_of(noise))
        sampling = self._sampler.sampling

        target: dict[str, Any] = {"target_epsilon": target_epsilon, "target_delta": target_delta}
        self._target = None
        if steps := _options.planned_steps(noise_multiplier, **target, steps=steps):
            rate, rounds = sampling.rate_in_pool, -(-steps // sampling.bands)
            self._target = Target(target_epsilon, target_delta, rate, rounds, ledger)
            warn_of_a_large_delta("target_delta", target["target_delta"], sampling.units, 2)
            noise_multiplier = self._target.noise_multiplier
        self._multiplier = check_positive("noise_multiplier", noise_multiplier, or_zero=True)
        self._gradient_multiplier = self._multiplier
        if self._bounds.adaptive:
            self._gradient_multiplier = self._bounds.adaptive.gradient_multiplier(self._multiplier)
        self._noise = _noise.IndependentNoise(ledger, sampling)
        if strategy := _options.strategy_of(noise, steps):
            self._noise = _noise.BandedNoise(ledger, sampling, strategy)

        settings = sampling.summary() | {
            "microbatch_size": self._microbatch_size,
            "noise_multiplier": self._multiplier,
            "clipping": (self._bounds.name, self._bounds.adaptive),
            "max_grad_norm": self._bounds.sensitivity,
            "BandMF strategy": strategy,
            "secure_mode": ledger.randomness.is_secure,
            "accountant": accountant,
            "batch_axes": self._batch_axes,
        }
        self._processes = Processes(ledger, self._sampler.source, settings)
        self._processes.share_secret()
        self._lock = threading.RLock()  # Two threads must not use the same batch or noise.

    def __getstate__(self) -> dict[str, Any]:
        self._bounds.apply_pending_count()
        return {name: x for name, x in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def noise_multiplier(self) -> float:
        """The noise multiplier that was given, or that was calibrated for `target_epsilon`."""
        return self._multiplier

    @property
    def max_grad_norm(self) -> float:
        """The next step's bound on a whole gradient. An adaptive one may be published."""
        return self._bounds.sensitivity

    @property
    def steps_taken(self) -> int:
        """How many steps have been accounted for, including those of a loaded state."""
        return self._ledger.progress().steps

    def noisy_grads(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        *,
        has_aux: bool = False,
        wrt: Any = None,
        key: jax.Array | None = None,
    ) -> Any:
        """Takes one step: samples, clips, adds noise, divides by `batch_size`, and accounts.

        Call it outside `jit`. It compiles its own work, once for the whole run.

        Args:
            loss_fn: `loss_fn(params, batch)` is a scalar. It gets a batch of one example. If it
                requires a third argument, that is a secret key for this example and this step.
            params: A pytree, or an Equinox or NNX module, as for `clipped_grad_sum`.
            has_aux: If true, `loss_fn` returns `(loss, aux)`.
            wrt: What to train, if not all, as for `clipped_grad_sum`.
            key: Pass any key if the third argument of `loss_fn` is optional and you want it filled.
                The engine mixes its secret into the key, so the same one will do for every step.

        Returns:
            The gradients, with the parameters' dtypes and shardings, and with None for what is not
            trained. For an NNX module they are a `State`, as from `nnx.grad`. With `has_aux`, a
            pair of that and the batch's stacked `aux`, as NumPy arrays. **`aux` is not private.**
        """
        _refuse_tracing("noisy_grads")
        loss = Loss(loss_fn, params, has_aux, wrt, key).with_key_if_required()
        leaves = [leaf.value for leaf in modules.flatten(params)[0]]
        devices = Devices.of(leaves, self._batch_axes)
        ledger, randomness, sampler = self._ledger, self._ledger.randomness, self._sampler
        with self._lock:
            ledger.require_one_unit(by_group=sampler.sampling.groups is not None)
            self._processes.share_secret()
            batch = sampler.draw(randomness)
            size = sampler.microbatch_size(self._microbatch_size, devices.shards)
            clipped = ClippedBatch(loss, batch, devices, size, sampler.source.given)
            clipping = self._bounds.for_step(params, clipped.skeleton)
            self._processes.require_same_step(batch, clipped, clipping.bounds, loss.key)
            self._warn_of_many_shapes(batch)
            if randomness.is_seeded and not ledger.first_weights:
                ledger.first_weights = _digest_of(clipped.given_weights)
            secret = randomness.hashed_words(2, Purpose.LOSS_KEYS, randomness.batches)
            sums, aux = clipped.run(clipping, secret)
            with jax.set_mesh(None):  # The noise takes each parameter's sharding as it is drawn.
                grads = self._release(sums, clipped, clipping.sensitivity)
        grads = clipped.skeleton.fill(map(devices.sharded_like, clipped.given_weights, grads))
        grads = modules.to_nnx_state(grads)
        if self._target:
            self._target.warn_if_passed(ledger, stacklevel=2)
        return (grads, aux) if has_aux else grads

    def get_epsilon(self, delta: float) -> float:
        """Returns the epsilon that the steps so far have spent."""
        delta = check_delta("delta", delta)
        self._ledger.require_childrens_steps()
        return self._ledger.bound(delta).epsilon

    def report(self, delta: float) -> PrivacyReport:
        """Returns the guarantee of the steps so far, with all that a paper must state."""
        sampling, clipping = self._sampler.sampling, self._bounds.name
        settings = Settings(sampling, self._multiplier, self.max_grad_norm, clipping)
        return make_report(self._ledger, settings, delta)

    def state_dict(self) -> dict[str, str]:
        """Returns the budget and the run's position, as one string of JSON that holds no secret."""
        with self._lock:
            self._bounds.apply_pending_count()
            self._ledger.require_childrens_steps()
            return _options.packed(self._ledger.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state_dict`. Going back to an earlier state refunds no budget."""
        with self._lock:
            self._bounds.apply_pending_count()
            self._ledger.merge(self._ledger.parse(_options.unpacked(state)))

    def _release(self, sums: Sums, clipped: ClippedBatch, sensitivity: float) -> list[jax.Array]:
        """Returns the noisy gradients. It uses up the batch and the budget before drawing noise."""
        randomness, divisor = self._ledger.randomness, self._sampler.sampling.expected_batch_size
        randomness.batches += 1
        specs = clipped.specs
        draws = self._noise.account_and_draw(self._multiplier, specs)
        deviation, grads = self._gradient_multiplier * sensitivity, []
        for noise, spec, x in zip(draws, specs.values(), clipped.given_weights, strict=True):
            # Each sum is freed as its gradient is made.
            total, result = sums.clipped.pop(0), spec._replace(dtype=np.dtype(x.dtype))
            grads.append(_noise.noisy_mean(total, noise, deviation, divisor, result))
        if self._bounds.adaptive:
            standard = _noise.host_gaussian(randomness, Purpose.UNCLIPPED_COUNT, randomness.steps)
            self._bounds.adapt(sums.centred_count, standard, divisor)
        return grads

    def _warn_of_many_shapes(self, batch: Batch) -> None:
        if len(batch.stacks) > _MANY_SHAPES:
            warnings.warn(
                f"the examples have more than {_MANY_SHAPES} shapes, and each shape is traced and "
                "compiled separately. Pad each example to a length that depends only on its own, "
                "such as the next power of two",
                stacklevel=3,
            )


def _digest_of(weights: Sequence[Any]) -> str:
    """Hashes a few maxima. They change with every noisy step, but not with the sharding."""
    smallest = sorted((x for x in weights if np.size(x)), key=np.size)[:4]
    return digest_of_weights(np.asarray(jnp.max(jnp.real(x))) for x in smallest)


def _refuse_tracing(name: str) -> None:
    if is_being_traced():
        raise RuntimeError(
            f"{name} cannot run under jit, vmap, grad or scan: the traced program would reuse one "
            "batch and its noise, and the engine would count a single step. Call it from Python, "
            "where it compiles its own work, and jit only the optimizer's update"
        )
