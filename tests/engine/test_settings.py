"""A paper's settings: an exact sample rate, a number of steps and a target epsilon."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from tests.engine.runs import Run, examples, loss, no_gradient

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.
pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")


def test_a_papers_batch_size_is_sampled_at_its_rate():
    run = Run(loader=data.DataLoader(range(50_000), 16_384), sample_rate=16_384 / 50_000)
    sizes = [len(run.loader.batch_sampler.indices(number)) for number in range(40)]
    assert np.mean(sizes) == pytest.approx(16_384, abs=4 * 105 / 40**0.5)
    assert np.std(sizes) == pytest.approx(105, rel=0.35)
    assert (len(run.loader), run.optimizer.expected_batch_size) == (3, 16_384)


def test_with_a_sample_rate_one_more_example_changes_no_setting():
    runs = [Run(loader=data.DataLoader(examples(n), 32), sample_rate=0.25) for n in (128, 129)]
    first, second = ([update for _, update in run.train(5, no_gradient)] for run in runs)
    np.testing.assert_array_equal(first, second)
    assert np.std(first) == pytest.approx(0.5 / 32, rel=0.15)
    assert [len(run.loader) for run in runs] == [4, 4]
    assert [run.engine.accountant.history for run in runs] == [[(1.0, 0.25, 5)]] * 2


def test_opacus_loader_keeps_its_rate():
    loader = opacus.data_loader.DPDataLoader(
        data.TensorDataset(torch.randn(20, 6)), sample_rate=0.06
    )
    run = Run(loader=loader)
    batches = list(run.loader)
    for batch in batches:
        run.step(batch, lambda model, batch: model(batch[0]).sin().sum())
    assert (0, 6) in [batch[0].shape for batch in batches]
    assert run.engine.accountant.history == [(1.0, 0.06, 16)]
    assert run.optimizer.expected_batch_size == pytest.approx(1.2)
    with pytest.raises(ValueError, match=r"sample_rate is 0.1, but the DPDataLoader's is 0\.06"):
        Run(loader=loader, sample_rate=0.1)


def test_the_target_is_met_at_the_last_step_and_the_next_one_warns(monkeypatch):
    run = Run(target_epsilon=3, steps=7, sample_rate=0.3)
    expected = opacus.accountants.utils.get_noise_multiplier(
        target_epsilon=3, target_delta=1e-5, sample_rate=0.3, steps=7
    )
    assert run.optimizer.noise_multiplier == expected
    with monkeypatch.context() as patch:  # A run that follows its plan computes no epsilon.
        patch.delattr(opacus.accountants.RDPAccountant, "get_epsilon")
        run.train(7)
    assert 2.99 <= run.engine.get_epsilon(1e-5) <= 3
    with pytest.warns(UserWarning, match=r"passed its target_epsilon of 3: epsilon is now 3\.1"):
        run.train(1)
    run.train(2)  # It warns once.


@pytest.mark.slow
def test_less_noise_than_planned_warns_at_the_step_that_passes_the_target():
    run = Run(target_epsilon=3, epochs=6)
    run.optimizer.noise_multiplier *= 0.8
    with pytest.raises(UserWarning, match="passed its target_epsilon"):
        run.train(24)
    assert run.engine.get_epsilon(1e-5) > 3
    ((*settings, steps),) = run.engine.accountant.history
    run.engine.accountant.history = [(*settings, steps - 1)]
    assert run.engine.get_epsilon(1e-5) <= 3


@pytest.mark.parametrize(
    ("length", "error", "words"),
    [
        ({}, TypeError, "give epochs or steps, got neither"),
        ({"epochs": 1, "steps": 1}, TypeError, "give epochs or steps, got both"),
        ({"steps": 0}, ValueError, "steps must be a positive int, got 0"),
        ({"epochs": 1.5}, ValueError, "epochs must be a positive int, got 1.5"),
    ],
)
def test_a_target_needs_one_length(length, error, words):
    with pytest.raises(error, match=words):
        Run(target_epsilon=3, **length)


def test_the_norms_of_the_last_backward_are_at_hand():
    run = Run(model=nn.Linear(6, 1, bias=False))
    batch = next(iter(run.loader))
    run.step(batch, lambda model, batch: model(batch["x"]).sum())
    torch.testing.assert_close(run.optimizer.norms, batch["x"].norm(dim=1))


def test_the_engines_state_resumes_the_run():
    whole, first, second = Run(), Run(), Run()
    expected, record = whole.train(8), first.train(6)
    torch.save(first.engine.state_dict(), file := io.BytesIO())
    second.engine.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    second.model.load_state_dict(first.model.state_dict())
    record += [(batch["id"].tolist(), second.step(batch, loss).tolist()) for batch in second.loader]
    assert record == expected
    assert second.engine.accountant.history == whole.engine.accountant.history
    with pytest.raises(ValueError, match="the state has no privacy_accountant_state_dict"):
        second.engine.load_state_dict(first.model.state_dict())


def test_a_rate_of_one_has_the_gaussian_mechanisms_epsilon():
    run = Run(accountant="prv", sample_rate=1, noise_multiplier=1.0)
    assert [len(ids) for ids, _ in run.train(1)] == [40]
    assert run.engine.get_epsilon(1e-5) == pytest.approx(4.377 + 0.01, abs=0.005)  # Its margin.
