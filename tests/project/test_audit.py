"""The audit passes the true engine, and refutes the claim of one with a planted fault."""

import json

import pytest

from torch_bridge.dp._mechanisms.clipping import ClippingSchedule
from torch_bridge.dp._randomness import Randomness

audit = pytest.importorskip("audit")  # It needs jax-privacy and scikit-learn.

FLAGS = ["--canaries=22500", "--epochs=1", "--sample-rate=0.25", "--noise-multiplier=1", "--seed=0"]


def halved_noise(monkeypatch):
    def gaussian(self, *key, true=Randomness.gaussian):
        draw = true(self, *key)
        return lambda *arguments: draw(*arguments) / 2

    monkeypatch.setattr(Randomness, "gaussian", gaussian)


def no_clipping(monkeypatch):
    def rule(self, bound, names, true=ClippingSchedule.rule):
        return true(self, 1e6, names)

    monkeypatch.setattr(ClippingSchedule, "rule", rule)


def tripled_sample_rate(monkeypatch):
    def sample(self, number, count, rate, true=Randomness.poisson_sample):
        return true(self, number, count, 3 * rate)

    monkeypatch.setattr(Randomness, "poisson_sample", sample)


def test_the_true_engine_passes_an_audit_that_comes_close(tmp_path, capsys):
    assert audit.main([*FLAGS, f"--output={tmp_path}"]) == 0
    assert "No lower bound exceeds the claim" in capsys.readouterr().out
    small_delta, large_delta = json.loads((tmp_path / "record.json").read_text())["bounds"]
    assert 0 < small_delta["measured"] < small_delta["claimed"]
    assert large_delta["claimed"] / 2 < large_delta["measured"] < large_delta["claimed"]
    assert "measured lower bound" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("plant", [halved_noise, no_clipping, tripled_sample_rate])
def test_a_planted_fault_refutes_the_claim(tmp_path, capsys, monkeypatch, plant):
    plant(monkeypatch)
    assert audit.main([*FLAGS, f"--output={tmp_path}"]) == 1
    assert "REFUTED" in capsys.readouterr().out
