"""Continues a run of `dp_flax.py` whose checkpoint holds no state of `jaxattn.dp.PrivacyEngine`.

Such a run takes its sampling, noise and accounting from jax-privacy, and given its seed it must go
on with the same batches and noise. New code needs none of this.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax_privacy import batch_selection, noise_addition
from jax_privacy.accounting import accountants, analysis

import jaxattn

RENYI_ORDERS = [*np.arange(11, 110) / 10, *range(11, 64), 128, 256, 512]  # Finer than its default.
ACCOUNTANTS = {
    "pld": accountants.PldAccountantConfig(),
    "rdp": accountants.RdpAccountantConfig(orders=RENYI_ORDERS),
}
SAMPLING, NOISE = 1, 2  # Each has a random stream of its own.


class EarlierEngine:
    """The part of the interface of `jaxattn.dp.PrivacyEngine` that dp_flax.py uses."""

    def __init__(
        self, data: Any, arguments: argparse.Namespace, saved: dict[str, Any], steps: int
    ) -> None:
        self.noise_multiplier, self.steps_taken = float(saved["noise_multiplier"]), saved["step"]
        self._data, self._arguments, self._examples = data, arguments, len(data[0])
        rate = arguments.batch_size / self._examples
        sampling = batch_selection.CyclicPoissonSampling(sampling_prob=rate, iterations=steps)
        batches = sampling.batch_iterator(
            self._examples, np.random.default_rng(self._seed(SAMPLING))
        )
        # Drawing the finished steps' batches again brings a seeded generator to where it was.
        self._batches = itertools.islice(batches, self.steps_taken, None)

    def noisy_grads(self, loss: Callable[..., Any], params: Any) -> Any:
        arguments, total = self._arguments, jax.tree.map(np.zeros_like, params)
        indices, bound = next(self._batches), arguments.max_grad_norm
        for part in batch_selection.split_and_pad_global_batch(indices, arguments.microbatch_size):
            batch = tuple(x[part] for x in self._data)
            total = add_clipped(loss, total, params, batch, part < 0, bound)
        words = self._seed(NOISE, self.steps_taken).generate_state(2)
        key = jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")
        self.steps_taken += 1
        return private_mean(total, self.noise_multiplier * bound, arguments.batch_size, key)

    def get_epsilon(self, delta: float) -> float:
        accountant, sizes = self._arguments.accountant, (self._arguments.batch_size, self._examples)
        return epsilon(accountant, self.noise_multiplier, *sizes, self.steps_taken, delta)

    def state_dict(self) -> None:
        """There is no state beyond the step and the noise multiplier, which are saved anyway."""

    def _seed(self, *name: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._arguments.seed, spawn_key=name)


@functools.partial(jax.jit, static_argnums=(0, 5))
def add_clipped(loss: Any, total: Any, params: Any, batch: Any, padding: Any, bound: float) -> Any:
    result = jaxattn.clipped_grad_sum(loss, params, batch, max_grad_norm=bound, is_padding=padding)
    return optax.tree.add(total, result.grads)


@functools.partial(jax.jit, static_argnums=(1, 2))
def private_mean(total: Any, stddev: float, batch_size: int, key: jax.Array) -> Any:
    """Adds the noise and divides. The privatizer is not kept, because its state holds the key."""
    noise = noise_addition.gaussian_privatizer(stddev=stddev, prng_key=key)
    noisy, _ = noise.update(total, noise.init(total))
    return optax.tree.scale(1 / batch_size, noisy)


def epsilon(
    accountant: str, multiplier: float, batch_size: int, examples: int, steps: int, delta: float
) -> float:
    run = analysis.DpParams(
        noise_multipliers=multiplier, num_samples=examples, delta=delta, batch_size=batch_size
    )
    return float(
        analysis.DpsgdTrainingAccountant(ACCOUNTANTS[accountant]).compute_epsilon(steps, run)
    )
