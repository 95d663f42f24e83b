"""Files that the first release wrote. Every later one must open them and get the same results."""

import io
import json
import re
import zipfile

import jax
import numpy as np
import pytest
import torch

from tests.bridge.attention import plain, results
from tests.bridge.support import needs_torchscript
from tests.stored import programs
from tests.stored.support import ADDITIONS, FOLDER
from tests.support import assert_close, run_python

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:The given buffer is not writable", "ignore:Optimal order is the"
)


@pytest.mark.parametrize(
    "name", [pytest.param("traced.pt", marks=needs_torchscript), "exported.pt2", "decomposed.pt2"]
)
def test_a_trace_or_export_runs_and_differentiates_on_new_shapes(name):
    path = FOLDER / name
    loaded = torch.jit.load(path) if name == "traced.pt" else torch.export.load(path).module()
    tensors = programs.attention_inputs(5, 9, 12)
    causal = torch.full((9, 12), -torch.inf).triu(1)
    expected = results(lambda q, k, v, b: plain(q, k, v, b + causal, enable_gqa=True), tensors)
    torch.testing.assert_close(results(loaded, tensors), expected)


UNPICKLE = """
import sys, torch
models = torch.load(sys.argv[1], weights_only=False)  # Nothing of ours has been imported yet.
from tests.stored import programs
stock = programs.unconverted_models()
stock.load_state_dict(models.state_dict())
from torch_bridge._attention import direct
launches, run = [], direct.Launcher.run
direct.Launcher.run = lambda *arguments: launches.append(run(*arguments))
torch.testing.assert_close(programs.run_models(models), programs.run_models(stock))
print(len(launches))
"""


def test_a_pickled_model_opens_in_a_new_process_and_is_still_fused():
    assert run_python("-c", UNPICKLE, FOLDER / "pickled.pt").stdout.split() == ["2"]


@pytest.mark.usefixtures("on_cpu")
def test_a_jax_export_runs():
    exported = jax.export.deserialize(bytearray((FOLDER / "cpu.jax").read_bytes()))
    assert exported.mlir_module().count("@jaxattn_cpu(") == 2
    x = np.random.default_rng(0).standard_normal((3, 9, 2, 16), np.float32)
    assert_close(exported.call(x), programs.per_example_grads(x, "xla"))


def test_a_seeded_run_resumes_with_the_same_batches_and_noise():
    pytest.importorskip("opacus")
    expected = json.loads((FOLDER / "after_checkpoint.json").read_text())
    run = programs.Training()
    run.engine.load_checkpoint(
        path=FOLDER / "checkpoint.pt", module=run.model, optimizer=run.optimizer
    )
    batches, weights = zip(*run.train(5), strict=True)
    assert list(batches) == [batch for batch, _ in expected["steps"]]
    np.testing.assert_allclose(weights, [x for _, x in expected["steps"]], rtol=0, atol=1e-5)
    assert run.engine.get_epsilon(1e-5) == pytest.approx(expected["epsilon"], rel=1e-9)


def test_a_pickled_engine_keeps_its_budget_and_its_place():
    pytest.importorskip("opacus")
    engine = torch.load(FOLDER / "engine.pt", weights_only=False)
    assert engine.accountant.history == [(1.0, 0.25, 6)]
    engine.save_checkpoint(path=(file := io.BytesIO()), module=torch.nn.Linear(6, 3))
    saved = torch.load(io.BytesIO(file.getvalue()))["jaxattn"]
    assert saved == torch.load(FOLDER / "checkpoint.pt")["jaxattn"]
    expected = json.loads((FOLDER / "after_checkpoint.json").read_text())["steps"]
    assert [ids.tolist() for ids, _ in engine._ledger._loader] == [ids for ids, _ in expected[:4]]


FILES = sorted(x for folder in (FOLDER, ADDITIONS) for x in folder.rglob("*") if x.is_file())


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_no_file_holds_a_machines_paths(path):
    content = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
    assert not re.findall(rb"(?:/[\w.-]+){2,}\.(?:py|cuh?)\b", content)
