"""Saving and resuming the privacy engine."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from tests.private.runs import Run, examples, no_gradient

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.
pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")


def test_a_checkpoint_with_code_in_it_needs_consent():
    run = Run()
    file = saved(run, checkpoint_dict={"accuracy": np.float64(0.5)})
    with pytest.raises(ValueError, match=r"torch_load_kwargs=\{'weights_only': False\}"):
        run.engine.load_checkpoint(path=file, **run.parts())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stop", [4, 6])
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, workers, stop):
    def start():
        loader = data.DataLoader(examples(), 10, num_workers=workers)
        return Run(loader=loader, sgd={"lr": 1, "momentum": 0.5})

    whole, first, second = start(), start(), start()
    expected, record = whole.train(12), first.train(stop)
    first.engine.save_checkpoint(path=tmp_path / "run.pt", **first.parts(checkpoint_dict={"n": 1}))
    assert second.engine.load_checkpoint(path=tmp_path / "run.pt", **second.parts())["n"] == 1
    for _ in range(stop // 4, 3):  # The first finishes the interrupted epoch.
        record += [(batch["id"].tolist(), second.step(batch).tolist()) for batch in second.loader]
    assert record == expected
    assert second.engine.get_epsilon(1e-5) == whole.engine.get_epsilon(1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]


def saved(run, **more):
    run.engine.save_checkpoint(path=(file := io.BytesIO()), **run.parts(**more))
    return io.BytesIO(file.getvalue())


def test_a_checkpoint_holds_no_secret_and_keeps_its_format():
    run = Run(seed=None)
    run.train(6)
    contents = torch.load(saved(run))
    assert contents.pop("jaxattn") == {
        "version": 1,
        "steps": 6,
        "next_batch": 6,
        "left_in_epoch": 2,
    }
    assert contents.pop("privacy_accountant_state_dict") == {
        "history": [(1.0, 0.25, 6)],
        "mechanism": "rdp",
    }
    assert set(contents) == {"module_state_dict", "optimizer_state_dict"}


def test_going_back_refunds_no_budget_and_repeats_no_noise():
    run = Run()
    record = run.train(2, no_gradient)
    file, weights = saved(run), run.weights()
    record += run.train(3, no_gradient)
    run.engine.load_checkpoint(path=file, **run.parts())
    assert torch.equal(run.weights(), weights)
    record += run.train(3, no_gradient)
    assert len({round(update[0], 5) for _, update in record}) == 8
    assert run.engine.accountant.history == [(1.0, 0.25, 8)]


def test_schedulers_resume():
    def start():
        run = Run()
        torch.optim.lr_scheduler.StepLR(run.optimizer, 1)
        return run, opacus.schedulers.ExponentialNoise(run.optimizer, gamma=0.5)

    (first, scheduler), (second, other) = start(), start()
    first.train(1), scheduler.step()
    file = saved(first, noise_scheduler=scheduler)
    second.engine.load_checkpoint(path=file, **second.parts(noise_scheduler=other))
    second.train(1)
    assert second.engine.accountant.history == [(1.0, 0.25, 1), (0.5, 0.25, 1)]


@pytest.mark.filterwarnings("ignore:Secure RNG")
def test_a_checkpoint_of_opacus_loads():
    theirs, file = opacus.PrivacyEngine(accountant="rdp"), io.BytesIO()
    theirs.accountant.history = [(1.0, 0.25, 7)]
    module = opacus.GradSampleModule(nn.Linear(6, 3))
    theirs.save_checkpoint(path=file, module=module)
    run = Run(model=nn.Linear(6, 3))
    run.engine.load_checkpoint(path=io.BytesIO(file.getvalue()), module=run.model)
    assert torch.equal(run.model.weight, module._module.weight)
    assert run.engine.get_epsilon(1e-5) == theirs.get_epsilon(1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c: c["jaxattn"].update(version=2), "has format 2; upgrade jaxattn"),
        (lambda c: c.pop("privacy_accountant_state_dict"), "has no privacy_accountant_state_dict"),
        (lambda c: c["privacy_accountant_state_dict"].update(mechanism="prv"), "prv cannot be"),
        (lambda c: c["module_state_dict"].pop("2.bias"), r"checkpoint has \['2.bias'\]"),
        (
            lambda c: c["module_state_dict"].update({"2.bias": torch.ones(9)}),
            "2.bias is torch.Size",
        ),
        (lambda c: c["optimizer_state_dict"]["param_groups"].clear(), "number of parameter groups"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, change, words):
    first, second = Run(), Run()
    first.train(2)
    change(contents := torch.load(saved(first)))
    torch.save(contents, tmp_path / "run.pt")
    with pytest.raises(ValueError, match=words):
        second.engine.load_checkpoint(path=tmp_path / "run.pt", **second.parts())
    assert second.engine.get_epsilon(1e-5) == 0
    assert second.train(2) == Run().train(2)


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path):
    run, path = Run(), tmp_path / "run.pt"
    run.engine.save_checkpoint(path=path, **run.parts())
    before = path.read_bytes()
    with pytest.raises(TypeError, match="cannot pickle"):
        run.engine.save_checkpoint(path=path, **run.parts(checkpoint_dict={"x": (x for x in "")}))
    assert [(p, p.read_bytes()) for p in tmp_path.iterdir()] == [(path, before)]
