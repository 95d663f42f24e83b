"""A habit of ordinary training loops that the engine cannot honour raises or warns."""

import pytest
import torch
from torch import nn
from torch.utils import data

from tests.engine.runs import Run, examples, loss

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.


def after_backward(run):
    run.optimizer.backward(loss, next(iter(run.loader)))
    return run


CLIPS = {
    "by norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.1),
    "one layer": lambda model: nn.utils.clip_grad_norm_(model[0].parameters(), 0.1, foreach=False),
}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_before_the_step_is_named(clip, set_to_none):
    run, expected = Run(), Run()
    for each in (run, expected):
        each.train(1)
        each.optimizer.zero_grad(set_to_none)
        after_backward(each)
    CLIPS[clip](run.model)
    with pytest.warns(UserWarning, match="clip_grad_norm_.*has no effect.*attach_step_hook"):
        run.optimizer.step()
    expected.optimizer.step()
    assert torch.equal(run.weights(), expected.weights())


def test_clipping_is_noticed_where_every_parameter_is_large():
    run = after_backward(Run(model=nn.Linear(6, 20_000, bias=False)))
    CLIPS["by norm"](run.model)
    with pytest.warns(UserWarning, match="weight.grad was changed between backward and step"):
        run.optimizer.step()


def test_a_step_hook_can_clip_the_noisy_gradient():
    run = Run()
    run.optimizer.attach_step_hook(lambda _: CLIPS["by norm"](run.model))
    assert run.step(next(iter(run.loader))).norm().item() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("add_noise", lambda: None),
        ("clip_and_accumulate", lambda: None),
        ("scale_grad", lambda: None),
        ("generator", torch.Generator()),
        ("secure_mode", True),
    ],
)
def test_a_replaced_part_of_opacus_mechanism_is_refused(name, value):
    run = after_backward(Run())
    setattr(run.optimizer, name, value)
    with pytest.raises(ValueError, match=f"cannot honour a changed optimizer.{name}"):
        run.optimizer.step()
    assert run.engine.get_epsilon(1e-5) == 0


def test_a_method_that_is_replaced_on_opacus_class_is_refused(monkeypatch):
    run = after_backward(Run())
    monkeypatch.setattr(opacus.optimizers.DPOptimizer, "add_noise", lambda self: None)
    with pytest.raises(ValueError, match=r"changed optimizer\.add_noise"):
        run.optimizer.step()


def test_an_opacus_optimizer_with_another_mechanism_is_refused():
    run = Run()
    settings = {"noise_multiplier": 1, "max_grad_norm": [1] * 4}
    per_layer = opacus.optimizers.DPPerLayerOptimizer(
        run.optimizer.original_optimizer, expected_batch_size=10, **settings
    )
    with pytest.raises(ValueError, match=r"changed optimizer\.clip_and_accumulate"):
        run.engine.make_private(
            **run.parts(optimizer=per_layer), data_loader=run.loader, **settings
        )


def test_a_trainable_parameter_outside_the_optimizer_is_named_once():
    run = Run()
    run.train(1)
    run.model[2].scale = nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="2.scale: trainable, but not in the optimizer"):
        run.train(1)
    run.train(1)


def test_a_disabled_grad_scaler_changes_nothing():
    run, expected = after_backward(Run()), Run()
    torch.amp.GradScaler("cpu", enabled=False).step(run.optimizer)
    expected.train(1)
    assert torch.equal(run.weights(), expected.weights())


@pytest.mark.parametrize(
    ("count", "size", "words"),
    [
        (50_000, 16_384, "12,500.0 examples on average, not 16,384, because the sample_rate"),
        (129, 32, "25.8 examples on average, not 32"),
    ],
)
def test_a_batch_size_that_sampling_changes_is_named(count, size, words):
    with pytest.warns(UserWarning, match=words):
        Run(loader=data.DataLoader(range(count), size))


def test_a_batch_size_beyond_the_data_set_means_all_of_it():
    assert Run(loader=data.DataLoader(examples(), 1000)).optimizer.expected_batch_size == 40
