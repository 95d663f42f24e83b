"""Every epsilon that the engine gives is a bound, and the report states it."""

import json
import math

import pytest
from torch.utils import data

import torch_bridge
from tests.engine.runs import ADAPTIVE, Run, examples, saved

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.
pytest.importorskip("dp_accounting")


def engine_after(history, accountant="prv"):
    engine = torch_bridge.dp.PrivacyEngine(accountant=accountant)
    engine.accountant.history = history
    return engine


@pytest.mark.filterwarnings("ignore:GDP accounting")
def test_gdp_says_that_it_is_no_bound_and_the_report_gives_one():
    engine = engine_after([(0.6, 0.00128, 782)], "gdp")
    with pytest.warns(UserWarning, match='"gdp" accountant gives no bound'):
        assert engine.get_epsilon(1e-5) == pytest.approx(0.49, abs=0.01)
    report = engine.report(1e-5)
    assert (report.accountant, report.noise_multiplier) == ("prv", 0.6)
    assert 1.63 <= report.epsilon < 1.65


@pytest.mark.parametrize("accountant", ["prv", "pld"])
def test_a_delta_within_the_rounding_error_falls_back_to_renyi(accountant):
    """The true epsilon is 0.7058, by a convolution in extended precision. "prv" gives 0.6786."""
    engine = engine_after([(3.0, 0.001, 100_000)], accountant)
    assert 0.7058 < engine.get_epsilon(1e-12) < 0.74
    assert engine.report(1e-12).accountant == "rdp"


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("accountant", ["prv", "pld", "rdp"])
def test_epsilon_is_never_negative(accountant):
    assert 0 <= engine_after([(20.0, 0.001, 10)], accountant).get_epsilon(0.01) < 0.02


def test_calibration_takes_the_same_fallback_as_epsilon():
    run = Run(accountant="prv", target_epsilon=1, target_delta=1e-13, steps=1000, sample_rate=0.01)
    run.engine.accountant.history = [(run.optimizer.noise_multiplier, 0.01, 1000)]
    assert 0.99 < run.engine.get_epsilon(1e-13) <= 1


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_the_default_keeps_opacus_noise():
    run = Run(accountant="prv", target_epsilon=0.5, steps=4)
    assert run.optimizer.noise_multiplier == opacus.accountants.utils.get_noise_multiplier(
        target_epsilon=0.5, target_delta=1e-5, sample_rate=0.25, steps=4, accountant="prv"
    )


def test_a_pld_run_meets_its_target_resumes_and_charges_a_release():
    def new_run():
        return Run(accountant="pld", target_epsilon=0.1, steps=4)

    (first := new_run()).train(3)
    (second := new_run()).engine.load_checkpoint(path=saved(first), **second.parts())
    ((ids, _),) = second.train(1)
    assert 0.099 < second.engine.get_epsilon(1e-5) <= 0.1
    with pytest.warns(UserWarning, match="has passed its target_epsilon"):
        second.optimizer.release_mean(ids, bounds=(0, 40), noise_multiplier=5)


def test_the_report_states_the_run(tmp_path):
    run = Run(None, noise_multiplier=1.5)
    run.train(6)
    report = run.engine.report(1e-5)
    assert report.epsilon == run.engine.get_epsilon(1e-5)
    report.save(tmp_path / "report.json")
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored.pop("statement").split() == str(report).split()
    assert "seed" not in " ".join(stored.pop("not_covered"))
    assert stored == {
        "epsilon": report.epsilon,
        "delta": 1e-5,
        "unit": "example",
        "adjacency": "add or remove one",
        "steps": 6,
        "sampling": "Poisson",
        "sample_rate": 0.25,
        "expected_batch_size": 10,
        "noise": "Gaussian",
        "bands": 1,
        "noise_multiplier": 1.5,
        "clipping": "flat",
        "max_grad_norm": 0.5,
        "accountant": "rdp",
        "history": [[1.5, 0.25, 6]],
        "secure_mode": False,
    }
    printed = float(str(report).split("epsilon = ")[1].split(",")[0])
    assert report.epsilon <= printed < report.epsilon + 0.01


def test_the_report_follows_the_mechanisms():
    noise = torch_bridge.dp.BandMF(2, coefficients=[2, 1])
    run = Run(noise=noise, group_by=[i // 2 for i in range(40)], sample_rate=0.2, **ADAPTIVE)
    run.train(5)
    report = run.engine.report(1e-5)
    assert (report.unit, report.steps, report.history) == ("group", 5, ((1.0, 0.4, 3),))
    assert (report.noise, report.bands, report.clipping) == ("BandMF", 2, "adaptive")
    words = " ".join(str(report).split())
    assert "counts 3 Poisson-sampled steps with a noise multiplier of 1 at a rate of 0.4" in words
    assert "seed" in words
    assert "size of the data set" not in words


def test_the_report_counts_every_stage():
    (run := Run()).train(2)
    run.make_private_again(noise_multiplier=2.0, data_loader=data.DataLoader(examples(), 20))
    run.train(1)
    words = " ".join(str(run.engine.report(1e-5)).split())
    assert "3 Poisson-sampled steps with a noise multiplier of 1 to 2 at a rate of 0.25 to" in words


def test_a_run_without_noise_is_reported_as_not_private():
    (run := Run(noise_multiplier=0)).train(1)
    report = run.engine.report(1e-5)
    assert report.epsilon == math.inf
    assert str(report).startswith("This run is not differentially private")
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["epsilon"] is None
