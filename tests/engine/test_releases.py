"""Noisy means and quantiles of a step's batch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import torch_bridge
from tests.engine.runs import Run, examples, loss

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.
pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")


def after_a_step(**options):
    run = Run(**options)
    return run, len(run.train(1)[0][0])


def large_batch():
    rows = [examples(1)[0]] * 1000
    return after_a_step(model=nn.Linear(6, 3), loader=data.DataLoader(rows, 1000))[0].optimizer


def test_a_release_and_its_step_are_charged_as_one_mechanism():
    run, size = after_a_step(noise_multiplier=3.0)
    run.optimizer.release_mean(torch.ones(size), bounds=(0, 2), noise_multiplier=4)
    assert run.engine.accountant.history == [(2.4, 0.25, 1)]
    separate = opacus.accountants.RDPAccountant()
    separate.history = [(3.0, 0.25, 1), (4.0, 0.25, 1)]
    assert run.engine.get_epsilon(1e-5) > separate.get_epsilon(1e-5)  # That would undercount.
    run.optimizer.release_quantile(torch.ones(size), 0.5, bounds=(0, 2), noise_multiplier=3.2)
    run.train(2)
    assert run.engine.accountant.history == [(pytest.approx(1.92), 0.25, 1), (3.0, 0.25, 2)]


def test_releases_leave_a_seeded_run_and_its_epsilon_as_composed():
    run, record = Run(), []
    for step in range(4):
        record += run.train(1)
        if step % 2:
            run.optimizer.release_mean(run.optimizer.norms, bounds=(0, 2), noise_multiplier=1)
    assert record == Run().train(4)
    assert len(run.engine.accountant.history) == 4
    assert run.engine.get_epsilon(1e-5) == pytest.approx(run.engine.accountant.get_epsilon(1e-5))


def test_the_mean_has_noise_in_its_sum_and_its_count():
    optimizer, values = large_batch(), torch.tensor([7.0, 9, 50, 9] * 250)  # Clamped, 8.75.
    found = [optimizer.release_mean(values, bounds=(0, 10), noise_multiplier=3) for _ in range(500)]
    assert np.mean(found) == pytest.approx(8.75, abs=0.005)
    assert np.std(found) == pytest.approx(5 * 3 * 2**0.5 * (1 + 0.75**2) ** 0.5 / 1000, rel=0.1)


def test_the_quantile_has_the_noise_of_its_histogram():
    optimizer, values = large_batch(), torch.linspace(2, 4, 1000)
    found = [
        optimizer.release_quantile(values, 0.25, bounds=(2, 4), noise_multiplier=2)
        for _ in range(500)
    ]
    assert np.mean(found) == pytest.approx(2.5, abs=0.005)
    assert np.std(found) == pytest.approx(2 * (32 * 0.25 * 0.75) ** 0.5 / 500, rel=0.12)


def test_a_group_counts_once_and_a_nan_not_at_all():
    run, _ = after_a_step(loader=data.DataLoader(examples(), 40), group_by=[0] * 38 + [1, 2])
    values = [0.0] * 38 + [1, torch.nan]
    assert run.optimizer.release_mean(
        values, bounds=(0, 1), noise_multiplier=1e-6
    ) == pytest.approx(0.5, abs=1e-4)


def test_a_round_of_band_mf_is_charged_for_its_most_revealing_step():
    run = Run(noise=torch_bridge.dp.BandMF(2, coefficients=[2, 1]), noise_multiplier=3.0)
    for multiplier in (4, 9, 9, 4):
        run.train(1)
        run.optimizer.release_mean(run.optimizer.norms, bounds=(0, 2), noise_multiplier=multiplier)
    assert run.engine.accountant.history == [(2.4, 0.5, 2)]


@pytest.mark.filterwarnings("ignore:GDP accounting")
@pytest.mark.parametrize(
    ("accountant", "changes", "words"),
    [
        ("rdp", {"values": [1.0]}, "one number for each of the last step's .* got shape"),
        ("rdp", {"bounds": (1, 0)}, "bounds must be two finite numbers, the lower first"),
        ("rdp", {"noise_multiplier": 0}, "noise_multiplier must be above 0"),
        ("gdp", {}, 'this accountant does not allow; use accountant="prv"'),
    ],
)
def test_a_refused_release_costs_nothing(accountant, changes, words):
    run, size = after_a_step(accountant=accountant)
    arguments = {"values": torch.ones(size), "bounds": (0, 1), "noise_multiplier": 1} | changes
    with pytest.raises(ValueError, match=words):
        run.optimizer.release_mean(**arguments)
    assert run.engine.accountant.history == [(1.0, 0.25, 1)]


@pytest.mark.parametrize("steps", [0, 1])
def test_a_release_before_its_step_is_refused(steps):
    run = Run()
    run.train(steps)
    losses = run.optimizer.backward(loss, next(iter(run.loader)))
    with pytest.raises(RuntimeError, match=r"call it after optimizer\.step"):
        run.optimizer.release_mean(losses, bounds=(0, 5), noise_multiplier=1)


def test_a_release_that_passes_the_target_warns():
    run = Run(target_epsilon=3, steps=40)
    for multiplier in [50] * 6:
        run.train(1)
        run.optimizer.release_mean(run.optimizer.norms, bounds=(0, 1), noise_multiplier=multiplier)
    with pytest.warns(UserWarning, match="passed its target_epsilon"):
        run.optimizer.release_mean(run.optimizer.norms, bounds=(0, 1), noise_multiplier=0.5)


def test_a_release_is_refused_once_its_step_is_no_longer_the_last():
    (run, size), other = after_a_step(), Run(noise_multiplier=2.0)
    other.train(1)
    run.engine.load_state_dict(other.engine.state_dict())
    with pytest.raises(RuntimeError, match=r"call it after optimizer\.step"):
        run.optimizer.release_mean(torch.ones(size), bounds=(0, 5), noise_multiplier=1)
