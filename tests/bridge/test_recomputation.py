"""Every kind of checkpoint recomputes with the forward pass's attention and dropout mask."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint as ckpt

from torch_bridge import clipped_grad_sum, convert


def recomputed_gradient(function, x, state, gradient):
    with torch.random.fork_rng(), torch.enable_grad():
        torch.set_rng_state(state)
        x = x.detach().requires_grad_()
        function(x).backward(gradient)
    return x.grad


class HomeMade(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.inputs = function, x, torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return None, recomputed_gradient(*ctx.inputs, gradient)


class WithSetupContext(HomeMade):
    @staticmethod
    def forward(function, x, state):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.inputs = inputs

    @staticmethod
    def backward(ctx, gradient):
        return None, recomputed_gradient(*ctx.inputs, gradient), None


def directly(function, x):
    return function(x)


CHECKPOINTS = {
    "reentrant": functools.partial(ckpt, use_reentrant=True),
    "hooks": functools.partial(ckpt, use_reentrant=False),
    "home_made": HomeMade.apply,
    "setup_context": lambda function, x: WithSetupContext.apply(function, x, torch.get_rng_state()),
}
each_checkpoint = pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
# torch warns when the outer of two reentrant checkpoints hides the inner one's need for gradients.
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.qkv, self.run = nn.Linear(8, 24), run

    def attend(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), dropout_p=0.5).sin()

    def forward(self, x):
        return self.run(self.attend, x)


class Undetected(nn.Module):
    """It gets its attention from its caller, so convert cannot find any in it."""

    def __init__(self, run):
        super().__init__()
        self.linear, self.run = nn.Linear(8, 8), run

    def forward(self, x, function):
        return self.run(lambda x: function(x, self.linear(x), x, dropout_p=0.5).sin(), x)


class Parent(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.child = Undetected(run)

    def forward(self, x):
        return self.child(x, F.scaled_dot_product_attention)


@dataclasses.dataclass
class Opaque:
    value: torch.Tensor


class HidesItsResult(Block):
    def forward(self, x):
        return Opaque(super().forward(x))


def gradients(build, run, call=directly):
    torch.manual_seed(1)
    model, x = convert(build(run)), torch.randn(3, 2, 7, 8, requires_grad=True)
    out = call(model, x)
    getattr(out, "value", out).sin().sum().backward()
    assert _get_current_function_mode_stack() == []
    return [x.grad, *(p.grad for p in model.parameters())]


@each_checkpoint
@pytest.mark.parametrize("build", [Block, Parent, HidesItsResult])
def test_a_checkpoint_within_the_module(calls, build, run):
    actual = gradients(build, run)
    assert calls == ["cpu"] * 3
    torch.testing.assert_close(actual, gradients(build, directly))


@each_checkpoint
@pytest.mark.parametrize("inner", [directly, *CHECKPOINTS.values()], ids=["none", *CHECKPOINTS])
@pytest.mark.parametrize("place", ["around", "within"])
def test_nested_checkpoints(place, inner, run):
    def both(function, x):
        return run(lambda x: inner(function, x).cos(), x)

    if place == "around":
        actual = gradients(Block, inner, lambda model, x: run(lambda x: model(x).cos(), x))
    else:
        actual = gradients(Block, both)
    torch.testing.assert_close(actual, gradients(Block, directly, lambda m, x: m(x).cos()))


@each_checkpoint
@pytest.mark.parametrize("outer", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_attention_outside_the_converted_module_is_not_redirected(outer, run):
    def beside(model, x):
        return model(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))

    class Scaled(Block):
        def forward(self, x):
            return super().forward(x).cos()

    def call(model, x):
        return outer(functools.partial(beside, model), x)

    torch.testing.assert_close(gradients(Scaled, run, call), gradients(Scaled, directly, beside))


@each_checkpoint
def test_an_earlier_checkpoint_outside_the_module_is_not_redirected(run):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    torch.testing.assert_close(
        gradients(Block, run, lambda model, x: model(run(attend, x))),
        gradients(Block, directly, lambda model, x: model(attend(x))),
    )


@pytest.mark.filterwarnings("ignore:.*should not be instantiated", "ignore:The .grad attribute")
@pytest.mark.parametrize("name", ["reentrant", "hooks", "home_made"])
def test_a_compiled_module_has_the_gradient_of_its_own_forward_pass(name):
    class Linear(Block):
        def attend(self, x):
            ones = torch.ones_like(x)
            return F.scaled_dot_product_attention(ones, ones, x, dropout_p=0.5)

    torch.compiler.reset()
    model = torch.compile(convert(Linear(CHECKPOINTS[name])), backend="aot_eager")
    x = torch.randn(3, 2, 7, 8, requires_grad=True)
    loss = model(x).sum()
    loss.backward()
    torch.testing.assert_close((x.grad * x).sum(), loss, rtol=1e-4, atol=1e-4)  # It is linear in x.


@pytest.mark.filterwarnings("ignore:clipped_grad_sum runs one example at a time")
@pytest.mark.parametrize("name", ["reentrant", "hooks"])
def test_per_sample_gradients_are_those_of_the_forward_pass(name):
    class Linear(Block):
        def attend(self, x):
            return F.scaled_dot_product_attention(x, x, self.qkv(x), dropout_p=0.5)

    model, x = convert(Linear(CHECKPOINTS[name])), torch.randn(3, 2, 7, 8)
    model.scale = nn.Parameter(torch.ones(()))  # A reentrant checkpoint needs an input to train.
    found = clipped_grad_sum(lambda m, x: m(x * m.scale).sum(), model, x, max_grad_norm=1e6)
    # The loss is linear in qkv's parameters.
    total = sum((found.grads[f"qkv.{name}"] * p).sum() for name, p in model.qkv.named_parameters())
    torch.testing.assert_close(total, found.losses.sum(), rtol=1e-4, atol=1e-4)


def test_an_error_in_the_recomputation_leaves_no_mode_on():
    def fails_the_second_time(function, x):
        return HomeMade.apply(lambda x: function(x[..., : 8 - torch.is_grad_enabled()]), x)

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gradients(Block, fails_the_second_time)
    assert _get_current_function_mode_stack() == []
