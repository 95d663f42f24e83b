"""Banded correlated noise: its sampling, its covariance, its epsilon and its resuming."""

import dataclasses
import io
import itertools
import re

import jax
import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn
from torch.utils import data

import torch_bridge
from tests.engine.runs import ADAPTIVE, Run, examples, no_gradient, saved

pytest.importorskip("opacus")  # Not on every GPU machine.
pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")

STRATEGY = np.array([4, 2, 1]) / 21**0.5


def banded(**options):
    noise = torch_bridge.dp.BandMF(3, coefficients=[4, 2, 1])
    return Run(
        **{"noise": noise, "loader": data.DataLoader(examples(), 5), "verify": False} | options
    )


def noise_of(run, steps):
    return np.array([update for _, update in run.train(steps, no_gradient)]) * 5 / 0.5


def assert_is_white(noise, strategy=STRATEGY):
    """Multiplied by the strategy matrix, the noise must be independent and standard normal."""
    column = np.pad(strategy, (0, len(noise)))[: len(noise)]
    z = np.tril(scipy.linalg.toeplitz(column)) @ noise
    np.testing.assert_allclose(np.cov(z), np.eye(len(z)), atol=0.05)


@pytest.mark.parametrize("secure", [False, True])
def test_the_noise_has_the_strategys_covariance(secure):
    noise = noise_of(
        banded(model=nn.Linear(6, 4000), seed=None if secure else 0, secure=secure), 10
    )
    assert_is_white(noise)
    assert np.corrcoef(noise[4:6])[0, 1] < -0.35


@pytest.mark.parametrize("secure", [False, True])
def test_an_example_takes_part_only_in_its_own_turns(secure):
    loader = data.DataLoader(range(600), 60)
    sampler = banded(loader=loader, seed=None if secure else 0, secure=secure).loader.batch_sampler
    taken = np.array([np.isin(range(600), sampler.indices(n, n)) for n in range(600)])
    by_turn = taken.reshape(200, 3, 600).mean(0)
    assert ((by_turn > 0).sum(0) == 1).all()
    assert by_turn.max(0).mean() == pytest.approx(0.3, abs=0.01)
    assert by_turn.max(0).std() == pytest.approx((0.3 * 0.7 / 200) ** 0.5, rel=0.2)
    assert (by_turn > 0).sum(1) == pytest.approx([200] * 3, abs=70)


def test_peeks_and_short_epochs_keep_the_separation():
    run, turns = banded(), {}
    for step in range(12):
        for _ in range(step % 3):
            next(iter(run.loader))
        for i in run.train(1)[0][0]:
            assert turns.setdefault(i, step % 3) == step % 3
    assert run.engine.accountant.history == [(1.0, 0.375, 4)]


def test_a_skipped_batch_is_refused():
    run = banded()
    with pytest.raises(RuntimeError, match="in the order drawn"):
        run.step(next(itertools.islice(run.loader, 1, None)))


def test_the_strategy_and_the_epsilon_are_jax_privacys(monkeypatch):
    jax_privacy, accounting = map(pytest.importorskip, ("jax_privacy", "dp_accounting"))
    from jax_privacy.experimental.accounting import amplified_bandmf_event

    toeplitz = jax_privacy.matrix_factorization.toeplitz
    with jax.numpy_dtype_promotion("standard"):
        optimal = np.array(toeplitz.optimize_banded_toeplitz(10, 4, max_optimizer_steps=20))
    monkeypatch.delattr(toeplitz, "optimize_banded_toeplitz")  # Only a child process may run JAX.
    noise = torch_bridge.dp.BandMF(bands=4)
    run = banded(model=nn.Linear(6, 4000), noise=noise, target_epsilon=1, steps=10)
    multiplier = run.optimizer.noise_multiplier
    assert_is_white(noise_of(run, 10) / multiplier, optimal)
    np.testing.assert_allclose(dataclasses.replace(noise, steps=10).strategy(), optimal, atol=1e-4)
    event = amplified_bandmf_event(multiplier, 10, num_bands=4, sampling_prob=0.5)
    assert 0.99 <= run.engine.get_epsilon(1e-5) <= 1
    expected = accounting.rdp.RdpAccountant().compose(event).get_epsilon(1e-5)
    assert run.engine.get_epsilon(1e-5) == pytest.approx(expected, rel=1e-3)
    run.train(2)  # They complete the last round.
    with pytest.warns(UserWarning, match="passed its target_epsilon"):
        run.train(1)


@pytest.mark.parametrize("options", [{}, ADAPTIVE, {"group_by": [i // 2 for i in range(40)]}])
def test_a_seeded_run_resumes_exactly(options):
    whole, first, second = (banded(**options) for _ in range(3))
    expected, record = whole.train(9), first.train(4)
    torch.save(first.optimizer.state_dict(), file := io.BytesIO())
    second.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    second.model.load_state_dict(first.model.state_dict())
    assert record + second.train(5) == expected
    assert second.engine.accountant.history == [(1.0, 0.375, 3)]


def test_without_the_secret_a_resumed_run_pays_for_a_new_segment():
    first, second = (banded(model=nn.Linear(6, 4000), seed=seed) for seed in (1, 2))
    earlier = noise_of(first, 4)
    counts = torch.load(file := saved(first))["jaxattn"]
    assert set(counts["mechanism"]["segment"]) == {"fingerprint", "first_step", "first_turn"}
    assert len(file.getvalue()) < 1.1 * 4 * 28_000  # The weights, and no row of noise.
    second.engine.load_checkpoint(path=saved(first), **second.parts())
    assert_is_white(later := noise_of(second, 4))
    assert np.abs(np.corrcoef(earlier, later)[:4, 4:]).max() < 0.03
    assert second.engine.accountant.history == [(1.0, 0.375, 4)]


def test_going_back_continues_the_noise():
    run = banded(model=nn.Linear(6, 4000))
    noise, file = [noise_of(run, 2)], saved(run)
    noise.append(noise_of(run, 2))
    run.engine.load_checkpoint(path=file, **run.parts())
    assert_is_white(np.concatenate([*noise, noise_of(run, 2)]))
    assert run.engine.accountant.history == [(1.0, 0.375, 2)]


def test_another_multiplier_starts_a_new_segment():
    run = banded()
    run.train(1)
    run.optimizer.noise_multiplier = 0.5
    with pytest.warns(UserWarning, match="noise multiplier has changed under BandMF"):
        run.train(4)
    assert run.engine.accountant.history == [(1.0, 0.375, 1), (0.5, 0.375, 2)]


def test_one_band_is_dp_sgd():
    assert Run(noise=torch_bridge.dp.BandMF(bands=1)).train(2) == Run().train(2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"bands": 0}, "bands must be a positive int, got 0"),
        ({"bands": 5}, "a sample_rate of 0.25 exceeds; use at most 4 bands"),
        ({"bands": 2, "coefficients": [0, 1]}, "2 finite numbers, of which the first is not zero"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        Run(noise=torch_bridge.dp.BandMF(**arguments))


def test_another_data_set_starts_a_new_segment():
    first, second = (
        banded(loader=data.DataLoader(examples(count), 5), sample_rate=0.125) for count in (40, 41)
    )
    first.train(1)
    second.engine.load_state_dict(first.engine.state_dict())
    second.train(1)
    assert second.engine.accountant.history == [(1.0, 0.375, 2)]


def test_the_same_examples_in_another_order_start_a_new_segment():
    run = banded()
    run.train(1)
    reordered = data.DataLoader(examples()[::-1], 5)
    run.make_private_again(data_loader=reordered, noise=torch_bridge.dp.BandMF(3, None, [4, 2, 1]))
    run.train(1)
    assert run.engine.accountant.history == [(1.0, 0.375, 2)]
