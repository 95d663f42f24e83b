"""Beside jax-privacy's clipping, and with its noise and accounting wired by hand."""

import jax
import numpy as np
import pytest

import jaxattn
from tests.clipping.support import compile_sum, jit, normal, tied_model
from tests.support import assert_close

jax_privacy = pytest.importorskip("jax_privacy")
by_hand = pytest.importorskip("dp_flax_earlier")

pytestmark = pytest.mark.usefixtures("lenient_promotion")


@pytest.mark.filterwarnings("ignore:optax.global_norm is deprecated")
def test_equals_its_clipped_sum_whole_and_in_microbatches():
    model_loss, params, batch = tied_model(80)
    key, is_padding = jax.random.key(1), np.arange(80) % 9 == 0

    def loss(params, batch, key):
        return model_loss(params, batch) * jax.random.uniform(key)

    theirs = jax_privacy.clipped_grad(
        loss, l2_clip_norm=30.0, prng_argnum=2, return_grad_norms=True
    )
    grads, extras = jit(theirs.fun)(params, batch, key, is_padding_example=is_padding)
    assert 10 < np.sum(np.asarray(extras.grad_norms) > 30) < 70
    for size in (None, 10):
        options = {"key": key, "is_padding": is_padding, "microbatch_size": size}
        ours = compile_sum(loss, params, batch, **options)(params, batch, 30.0)
        assert_close((ours.grads, ours.norms), (grads, np.where(is_padding, 0, extras.grad_norms)))


def test_poisson_steps_compile_once_and_get_the_same_noise_at_any_batch_size():
    params, traces = {"used": normal(0, 20_000), "unused": normal(1, 20_000)}, []

    def loss(params, batch):
        traces.append(batch)
        return batch["x"][0] * params["used"].sum()

    @jit
    def step(key, indices):
        batch = {"x": jax.numpy.zeros(100)[indices]}  # Zero gradients leave only the noise.
        clipped = jaxattn.clipped_grad_sum(
            loss, params, batch, max_grad_norm=0.5, is_padding=indices < 0
        )
        return by_hand.private_mean(clipped.grads, 1.0, 50, key)

    draws = []
    for size in (0, 3, 64):
        (indices,) = jax_privacy.batch_selection.split_and_pad_global_batch(np.arange(size), 64)
        draws += step(jax.random.key(size), indices).values()
    assert len(traces) == 1
    np.testing.assert_allclose(np.std(draws, axis=1), 0.02, rtol=0.02)  # 4 standard errors
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(6), atol=0.03)


@pytest.mark.parametrize(
    ("accountant", "noise_multiplier", "rate", "steps", "epsilon"),
    [
        ("rdp", 1.5, 0.04, 2250, 7.329),
        ("rdp", 0.7, 0.01, 120, 3.239),
        ("pld", 0.7, 0.01, 120, 2.461),
    ],
)
def test_published_epsilons(accountant, noise_multiplier, rate, steps, epsilon):
    found = by_hand.epsilon(accountant, noise_multiplier, round(rate * 10_000), 10_000, steps, 1e-5)
    assert found == pytest.approx(epsilon, abs=1e-3)
