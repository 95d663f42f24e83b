"""Files that the second release wrote. Every later one must open them and get the same results."""

import json
import pickle

import numpy as np
import pytest
import torch

from tests.frameworks.conftest import fresh_accelerate
from tests.stored import later_programs as programs
from tests.stored.support import ADDITIONS
from tests.stored.write_additions import resume
from tests.support import run_python

__all__ = ["fresh_accelerate"]

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")

EXPECTED = json.loads((ADDITIONS / "expected.json").read_text())


@pytest.mark.parametrize("name", ["optimizer", "checkpoint"])
def test_bandmf_and_adaptive_clipping_resume_with_the_same_batches_noise_and_bound(name):
    run, expected = resume(ADDITIONS, name), EXPECTED[name]
    batches, numbers = zip(*run.train(6), strict=True)
    assert list(batches) == [batch for batch, _ in expected["steps"]]
    np.testing.assert_allclose(numbers, [x for _, x in expected["steps"]], rtol=0, atol=1e-5)
    assert run.engine.get_epsilon(1e-5) == pytest.approx(expected["epsilon"], rel=1e-9)


def test_a_trainer_resumes_with_the_same_batches_noise_and_dropout(tmp_path):
    (trainer := programs.trainer(tmp_path)).train(str(ADDITIONS / "checkpoint-3"))
    weights, expected = trainer.model.layer.weight.flatten().tolist(), EXPECTED["trainer"]
    np.testing.assert_allclose(weights, expected["weights"], rtol=0, atol=1e-5)
    assert trainer.state.log_history[-1]["epsilon"] == pytest.approx(expected["epsilon"], rel=1e-9)


def test_a_pickled_engine_keeps_its_budget_and_its_mechanisms():
    state = torch.load(ADDITIONS / "engine.pt", weights_only=False).state_dict()
    saved = torch.load(ADDITIONS / "checkpoint.pt")
    assert state == {key: saved[key] for key in ("privacy_accountant_state_dict", "jaxattn")}
    assert state["jaxattn"]["mechanism"].keys() == {"adaptive_bound", "by_group", "segment"}


UNPICKLE = """
import sys, torch
engine = torch.load(sys.argv[1], weights_only=False)  # Nothing of ours has been imported yet.
print(engine.secure_mode, [ids.tolist() for ids, _ in engine._ledger._loader])
"""


def test_a_pickled_secure_engine_opens_in_a_new_process_and_goes_on():
    printed = run_python("-c", UNPICKLE, ADDITIONS / "secure_engine.pt").stdout
    assert printed == f"True {EXPECTED['secure batches']}\n"


def test_pickled_results_open():
    stored, fresh = torch.load(ADDITIONS / "results.pt", weights_only=False), programs.results()
    assert list(map(type, stored.values())) == list(map(type, fresh.values()))
    torch.testing.assert_close(stored["sum"], fresh["sum"])
    assert stored["privacy"] == fresh["privacy"]
    assert stored["verification"].comparable
    assert "route: vectorised" in str(stored["verification"])


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("package", ["torch", "jax"])
def test_a_projection_is_the_same_linear_map(package):
    found = getattr(programs, f"{package}_projection")()
    np.testing.assert_allclose(found, EXPECTED[f"{package} projection"], rtol=0, atol=1e-4)


@pytest.mark.usefixtures("on_cpu")
def test_pickled_factored_gradients_of_jax_open():
    stored = pickle.loads((ADDITIONS / "jax_factored_grads.pkl").read_bytes())
    np.testing.assert_allclose(stored.project(8, 3), EXPECTED["jax projection"], rtol=0, atol=1e-4)
