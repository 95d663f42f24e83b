"""Saving and resuming the privacy engine."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from tests.engine.runs import ADAPTIVE, Run, examples, loss, no_gradient, saved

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


def test_a_checkpoint_holds_no_secret_and_keeps_its_format():
    run = Run(seed=None)
    run.train(6)
    contents = torch.load(saved(run))
    assert contents.pop("jaxattn") == {
        "version": 1,
        "steps": 6,
        "next_batch": 6,
        "left_in_epoch": 2,
        "runs": [[mock.ANY, 6]],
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


def history(contents):
    return contents["privacy_accountant_state_dict"]["history"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c: c["jaxattn"].update(version=2), "has format 2, which a newer release wrote"),
        (lambda c: c.pop("privacy_accountant_state_dict"), "has no privacy_accountant_state_dict"),
        (lambda c: c["privacy_accountant_state_dict"].update(mechanism="prv"), "prv cannot be"),
        (lambda c: c["module_state_dict"].pop("2.bias"), r"checkpoint has \['2.bias'\]"),
        (
            lambda c: c["module_state_dict"].update({"2.bias": torch.ones(9)}),
            "2.bias is torch.Size",
        ),
        (lambda c: c["optimizer_state_dict"]["param_groups"].clear(), "number of parameter groups"),
        (lambda c: c["optimizer_state_dict"]["param_groups"][0]["params"].pop(), r"one \[3\]"),
        (lambda c: c["jaxattn"].update(steps=13), "damaged: it took 13 steps.*history has only 2"),
        (lambda c: history(c).clear(), "damaged: it took 2 steps.*history has only 0"),
        (lambda c: history(c).append((1.0, 0.25, -1)), "damaged: its privacy history has -1 steps"),
        (lambda c: history(c).append((np.nan, 0.25, 1)), "damaged: .* of noise nan"),
        (lambda c: history(c).append((1.0, 0.0, 1)), "damaged: .* at rate 0.0"),
        (lambda c: history(c).append((1.0, 0.25)), "damaged: its privacy history cannot be read"),
        (lambda c: c["jaxattn"].update(next_batch=-1), "damaged: its next_batch is -1"),
        (lambda c: c["jaxattn"].pop("left_in_epoch"), "damaged: its left_in_epoch is None"),
        (lambda c: c.update(jaxattn=None), "damaged: its version is None"),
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


def assert_nothing_repeats(record):
    assert len({str(ids) for ids, _ in record}) == len(record)
    assert len({round(update[0], 5) for _, update in record}) == len(record)


def test_a_history_that_is_ahead_of_the_counts_is_believed():
    first, second = Run(), Run()
    record = first.train(2, no_gradient)
    counts = torch.load(saved(first))["jaxattn"]
    record += first.train(3, no_gradient)
    torch.save(torch.load(saved(first)) | {"jaxattn": counts}, file := io.BytesIO())
    second.engine.load_checkpoint(path=io.BytesIO(file.getvalue()), **second.parts())
    assert_nothing_repeats(record + second.train(3, no_gradient))
    assert second.engine.accountant.history == [(1.0, 0.25, 8)]


def test_a_run_whose_accountant_was_reset_still_resumes():
    first, second = Run(), Run()
    record = first.train(3, no_gradient)
    first.engine.accountant = opacus.accountants.RDPAccountant()
    record += first.train(1, no_gradient)
    second.engine.load_checkpoint(path=saved(first), **second.parts())
    assert_nothing_repeats(record + second.train(2, no_gradient))
    assert second.engine.accountant.history == [(1.0, 0.25, 3)]


def test_the_optimizers_state_alone_resumes_the_run():
    whole, first, second = (Run(sgd={"lr": 1, "momentum": 0.5}) for _ in range(3))
    expected, record = whole.train(9), first.train(6)
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    second.model.load_state_dict(weights)
    second.optimizer.load_state_dict(state)
    assert record + second.train(3) == expected
    assert second.engine.get_epsilon(1e-5) == whole.engine.get_epsilon(1e-5)


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_budget_survives_a_load_into_the_plain_optimizer(when):
    first = Run(accountant="prv")
    record, state = first.train(6, no_gradient), first.optimizer.state_dict()
    second = Run()
    optimizer = second.optimizer.original_optimizer
    if when == "before":
        optimizer = torch.optim.SGD(second.model.parameters(), lr=1)
    optimizer.load_state_dict(state)
    if when == "before":
        _, second.optimizer, second.loader = second.engine.make_private(
            module=second.model,
            optimizer=optimizer,
            data_loader=second.loader,
            noise_multiplier=1.0,
            max_grad_norm=0.5,
        )
    assert_nothing_repeats(record + second.train(4, no_gradient))
    assert second.engine.accountant.history == [(1.0, 0.25, 10)]
    assert "jaxattn" not in optimizer.param_groups[0]


def test_after_an_optimizers_state_the_next_epoch_is_whole():
    first, second = Run(), Run()
    first.train(3)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert len(list(second.loader)) == 4


def test_a_load_never_goes_back_onto_a_batch_that_was_stepped_on():
    first, second = Run(), Run()
    first.train(6)
    for _ in range(3):
        next(iter(second.loader))
    record = second.train(6, no_gradient)
    second.engine.load_checkpoint(path=saved(first), **second.parts())
    assert_nothing_repeats(record + second.train(3, no_gradient))


@pytest.mark.filterwarnings("ignore:GDP accounting", 'ignore:the "gdp" accountant gives no bound')
def test_gdp_refuses_a_history_that_it_would_undercount():
    first, second = Run(accountant="gdp", noise_multiplier=3.0), Run(accountant="gdp")
    first.train(2), second.train(4)
    spent = second.engine.get_epsilon(1e-5)
    with pytest.raises(ValueError, match="would count only the last"):
        second.engine.load_checkpoint(path=saved(first), **second.parts())
    assert second.engine.get_epsilon(1e-5) == spent


def test_the_users_own_accountant_is_stepped_itself():
    class Counting(opacus.accountants.RDPAccountant):
        count = 0

        def step(self, **settings):
            self.count += 1
            super().step(**settings)

    run = Run()
    run.engine.accountant = Counting()
    run.train(3)
    assert (run.engine.accountant.count, run.engine.accountant.history) == (3, [(1.0, 0.25, 3)])


def test_reloading_the_optimizers_state_within_a_step_changes_nothing():
    run, expected = Run(), Run()
    expected.train(4)
    for batch in run.loader:
        run.optimizer.backward(loss, batch)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        run.optimizer.step()
    assert torch.equal(run.weights(), expected.weights())
    assert run.engine.accountant.history == [(1.0, 0.25, 4)]


def test_an_optimizer_state_without_a_budget_is_named():
    run = Run()
    with pytest.warns(UserWarning, match="holds no privacy budget.*load_checkpoint"):
        run.optimizer.load_state_dict(run.optimizer.original_optimizer.state_dict())


def test_the_newest_engine_takes_a_budget_that_is_loaded_into_the_plain_optimizer():
    first, second = Run(), Run()
    first.train(3)
    second.engine = type(second.engine)(accountant="rdp")
    second.make_private_again()
    second.optimizer.original_optimizer.load_state_dict(first.optimizer.state_dict())
    assert second.engine.accountant.history == [(1.0, 0.25, 3)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_distributed_checkpoint_resumes_the_budget_and_the_mechanism(tmp_path, momentum):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(run):
        names = "model_state_dict", "optim_state_dict"
        return dict(zip(names, get_state_dict(run.model, run.optimizer), strict=True))

    first, second = (Run(sgd={"lr": 1, "momentum": momentum}, **ADAPTIVE) for _ in range(2))
    first.train(3)
    first.optimizer.zero_grad()
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    dcp.load(state := state_of(second), checkpoint_id=tmp_path)
    set_state_dict(second.model, second.optimizer, **state)
    assert second.train(1) == first.train(1)
    assert second.engine.accountant.history == [(1.0, 0.25, 4)]
