"""The gradients follow changes to the model, the batch, torch's settings and the branch taken."""

import operator

import pytest
import torch
from torch import nn

import torch_bridge
from tests.compiled.support import (
    assert_follows,
    assert_right,
    compiled,
    fresh_batch,
    mlp,
    plain_loop,
)
from tests.per_sample.support import Function, loss
from torch_bridge import per_sample_grads


def replace_weight(model):
    model[0].weight = nn.Parameter(torch.randn(6, 4))


WEIGHT_CHANGES = {
    "in place": lambda model: model[0].weight.detach().mul_(2),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "other memory": lambda model: setattr(model[0].weight, "data", torch.randn(6, 4)),
    "another parameter": replace_weight,
    "another layer": lambda model: operator.setitem(model, 0, nn.Linear(4, 6)),
    "loaded": lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
}


@pytest.mark.parametrize("name", WEIGHT_CHANGES)
def test_new_weights_need_no_trace(name, python_runs):
    model = mlp()
    assert_follows(loss, model, lambda: WEIGHT_CHANGES[name](model), python_runs, traces=0)


def double(module, inputs, output):
    return 2 * output


MODEL_CHANGES = {
    "setting": lambda model: setattr(model[1], "eps", 0.5),
    "activation": lambda model: operator.setitem(model, 2, nn.ReLU()),
    "further layer": lambda model: model.append(nn.Tanh()),
    "frozen": lambda model: model[0].weight.requires_grad_(False),
    "no bias": lambda model: setattr(model[0], "bias", None),
    "tied": lambda model: setattr(model[1], "bias", model[0].bias),
    "strides": lambda model: setattr(model[0].weight, "data", torch.randn(4, 6).T),
    "forward hook": lambda model: model[2].register_forward_hook(double),
    "pre-hook": lambda model: model[2].register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "own forward": lambda model: setattr(model[2], "forward", torch.cos),
    "class": lambda model: setattr(model[2], "__class__", nn.Sigmoid),
    "parametrised": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
}


@pytest.mark.parametrize("name", MODEL_CHANGES)
def test_a_changed_model(name, python_runs):
    model = mlp()
    assert_follows(loss, model, lambda: MODEL_CHANGES[name](model), python_runs)


def test_a_hook_of_all_modules(python_runs, request):
    def register():
        request.addfinalizer(nn.modules.module.register_module_forward_hook(double).remove)

    assert_follows(loss, mlp(), register, python_runs)


def test_a_gradient_hook_takes_the_loop():
    model, loss_fn = mlp(), torch_bridge.compile(loss, backend="eager")
    assert_right(loss_fn, model)
    model[0].weight.register_hook(lambda grad: 3 * grad)
    with pytest.warns(UserWarning, match="one example at a time.*gradient hook") as caught:
        assert_right(loss_fn, model)
    assert len(caught) == 1


def test_a_plain_value_in_the_batch(python_runs):
    model, loss_fn = mlp(), compiled(lambda m, batch: (m(batch["x"]) * batch["by"]).sin().sum())
    for by in (2, 3, 2, 2.5, True):
        assert_right(loss_fn, model, fresh_batch() | {"by": by})
    assert len(python_runs) == 4


def test_train_and_eval_mode_keep_a_trace_each(python_runs):
    model = Function(lambda m, x: m.net(x) * (2 if m.training else 3), net=mlp())
    for is_training in (True, False, True, False):
        assert_right(compiled(loss), model.train(is_training))
    assert len(python_runs) == 2


def test_shapes_and_dtypes(python_runs):
    model, loss_fn = mlp(), compiled(loss)
    for length in (5, 7, 5, 7):
        assert_right(loss_fn, model, fresh_batch(length=length))
    assert_right(loss_fn, model, {"x": torch.randn(4, 4, 5).mT})
    assert_right(loss_fn, model.double(), {"x": torch.randn(4, 5, 4).double()})
    assert len(python_runs) == 4


def test_autocast(python_runs):
    model, batch, found = mlp(), fresh_batch(), []
    for dtype in [None, torch.bfloat16, torch.float16] * 2:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            found.append(per_sample_grads(compiled(loss), model, batch))
            expected = per_sample_grads(loss, model, batch)
            assert torch.is_autocast_enabled("cpu") == (dtype is not None)
        torch.testing.assert_close(found[-1], expected, rtol=0, atol=0)
    assert len(python_runs) == 3 + 6
    assert not found[0]["0.weight"].equal(found[1]["0.weight"])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(context, python_runs):
    model, batch = mlp(), fresh_batch()
    assert_right(compiled(loss), model)
    with context():
        found = per_sample_grads(compiled(loss), model, batch)
    torch.testing.assert_close(found, plain_loop(loss, model, batch))
    assert len(python_runs) == 1


def branching(model, batch):
    out = model(batch["x"])
    return out.sin().sum() if batch["x"][0, 0, 0] > 0 else out.cos().sum()


def with_signs(*signs):
    batch = fresh_batch(len(signs))
    batch["x"][:, 0, 0] = torch.tensor(signs)
    return batch


def test_each_branch_gets_a_trace(python_runs):
    model = mlp()
    for sign in (1, -1, 1, -1):
        assert_right(compiled(branching), model, with_signs(*[sign] * 4))
    assert python_runs == [4, 4]


@pytest.mark.parametrize("signs", [(1, -1, 1, -1), (-1, 1, 1), (1, 1, 1, 1, -1)])
def test_examples_that_disagree_on_a_branch(signs):
    model = mlp()
    for batch in [with_signs(*[1] * len(signs)), *[with_signs(*signs)] * 2]:
        assert_right(compiled(branching), model, batch)


def test_a_branch_on_a_weight(python_runs):
    def loss_fn(model, batch):
        return loss(model, batch) * (2 if model[1].weight.sum() > 0 else 3)

    model = mlp()
    assert_follows(loss_fn, model, lambda: model[1].weight.data.neg_(), python_runs)
