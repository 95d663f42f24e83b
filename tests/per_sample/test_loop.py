"""What vmap cannot run, what is refused, and the state that the model is left in."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from tests.bridge.support import loop_grads, needs_torchscript
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    assert_like_the_loop,
    loss,
    plain,
    two_layers,
)
from torch_bridge import clipped_grad_sum, per_sample_grads


def reversing(m, x):
    hidden = m.first(x)
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return m.second(hidden)


def unseen(m, x):
    hidden = m.first(x)
    with torch._C.DisableTorchFunction():  # As in a C++ extension.
        hidden = hidden.tanh()
    return m.second(hidden)


def penalised(m, x):
    (slope,) = torch.autograd.grad(plain(m, x.requires_grad_()).sum(), x, create_graph=True)
    return slope


def with_a_frozen_critic(m, x):
    m.second.weight.requires_grad = False
    out = plain(m, x)
    m.second.weight.requires_grad = True
    return out


def changes_its_input(m, x):
    x *= 2
    return plain(m, x) if x.sum().item() > 0 else m.first(x)


def changed(change):
    model = two_layers(plain)
    change(model)
    return model


class OldStyleGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return nn.functional.gelu(x)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.gelu_backward(grad, *ctx.saved_tensors)


def doubled(module, grads, _):
    return (2 * grads[0],)


UNVECTORISABLE = {
    "it reads a tensor into Python": lambda: two_layers(changes_its_input),
    "it sets a gradient hook": lambda: two_layers(reversing),
    "first.weight has a gradient hook": lambda: changed(
        lambda m: m.first.weight.register_hook(torch.neg)
    ),
    "second has a gradient hook": lambda: changed(
        lambda m: m.second.register_full_backward_hook(doubled)
    ),
    "it takes gradients within itself": lambda: two_layers(penalised),
    "the autograd.Function OldStyleGelu has no vmap rule; give it setup_context": lambda: (
        two_layers(lambda m, x: m.second(OldStyleGelu.apply(m.first(x))))
    ),
    "it branches on a value that may be random.*at test_loop.py": lambda: two_layers(
        lambda m, x: plain(m, x) if torch.rand(()) < 2 else None
    ),
    "a sparse constant": lambda: two_layers(
        lambda m, x: m.first(torch.eye(4).to_sparse()) * x.sum()
    ),
    "it reads grad_fn": lambda: two_layers(
        lambda m, x: m.first(x) * (2 if m.first(x).grad_fn else 1)
    ),
    "torch.Tensor.as_strided, which depends on a tensor's memory": lambda: two_layers(
        lambda m, x: m.first.weight.as_strided((2,), (1,)).sum() * x
    ),
    "it computes where Python cannot see it": lambda: two_layers(unseen),
    "under a nested": lambda: two_layers(lambda m, x: torch.vmap(m.first)(x)),
    "a nested torch.func transform": lambda: two_layers(
        lambda m, x: torch.func.jvp(m.first, (x,), (x,))[1]
    ),
    "where Python cannot see it, as in TorchScript": lambda: changed(
        lambda m: setattr(m, "second", torch.jit.script(m.second))
    ),
}


def by_backward(model, x):
    """The reference loop, run on the model itself because a copy would lose its hooks."""
    rows = []
    for row in x:
        loss(model, {"x": row[None].clone()}).backward()
        grads = {
            n: p.grad if p.grad is not None else 0 * p.detach() for n, p in model.named_parameters()
        }
        rows.append(grads)
        model.zero_grad()
    return {name: torch.stack([row[name] for row in rows]).double() for name in rows[0]}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "reason", [pytest.param(x, marks=[needs_torchscript] * ("Script" in x)) for x in UNVECTORISABLE]
)
def test_the_loop_takes_over_with_one_warning(reason):
    model, x = UNVECTORISABLE[reason](), torch.randn(5, 4)
    expected = by_backward(model, x)
    with pytest.warns(UserWarning, match=f"runs one example at a time, because .*{reason}") as seen:
        assert_like_the_loop(loss, model, {"x": x}, expected, microbatch_size=2)
    assert [str(w.message).split()[0] for w in seen] == ["per_sample_grads", "clipped_grad_sum"]
    assert_like_the_loop(loss, model, {"x": x}, expected)  # It warns only once.


@pytest.mark.parametrize(
    "forward", [with_a_frozen_critic, lambda m, x: plain(m, x.requires_grad_())]
)
def test_a_loss_may_set_requires_grad(forward):
    model, x = two_layers(forward), torch.randn(5, 4)
    assert_like_the_loop(loss, model, {"x": x}, by_backward(model, x))


@pytest.mark.filterwarnings("ignore:.*one example at a time", "ignore:There is a performance drop")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    model = Function(lambda m, x: m.rnn(x)[0], rnn=kind(4, 3, batch_first=True))
    assert_like_the_loop(loss, model, {"x": torch.randn(3, 5, 4)})


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("function", [torch.tanh, OldStyleGelu.apply])
def test_the_loop_leaves_no_gradient_outside_the_model(function):
    model, teacher = two_layers(reversing), nn.Linear(4, 4)
    per_sample_grads(lambda m, x: m(function(teacher(x))).sum(), model, torch.randn(3, 4))
    assert [p.grad for p in (*model.parameters(), *teacher.parameters())] == [None] * 6


def remembering(m, x):
    m.count += 1
    m.last, m.level = x, m.level + x.mean()
    m.register_buffer("late", x)
    m.seen.append(x)
    m.plain_tensor += 1
    m.first.register_forward_hook(lambda module, inputs, out: out * 2)
    out = plain(m, x) * m.count * m.plain_tensor + m.level
    if m.ending == "branch" and out.sum().item() > 1e9:
        return -out
    return out[9] if m.ending == "error" else out


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("ending", ["plain", "branch", "error"])
def test_the_model_is_left_as_it_was_found(ending):
    model, batch = two_layers(remembering), {"x": torch.randn(3, 4)}
    model.register_buffer("count", torch.zeros(()))
    model.level, model.ending, model.seen, model.plain_tensor = 0.5, ending, [], torch.ones(())
    model.first.weight.grad = grad = torch.ones(6, 4)
    state, tensors = copy.deepcopy(model.state_dict()), [*model.parameters(), *model.buffers()]
    if ending == "error":
        with pytest.raises(IndexError):
            clipped_grad_sum(loss, model, batch, max_grad_norm=1)
    else:
        alone = [loop_grads(loss, model, {"x": x[None]}) for x in batch["x"]]
        expected = {name: torch.cat([grads[name] for grads in alone]) for name in alone[0]}
        assert_like_the_loop(loss, model, batch, expected, microbatch_size=2)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, tensors))
    assert [p.grad for p in model.parameters()] == [grad, None, None, None]
    assert (model.level, hasattr(model, "last"), grad.sum()) == (0.5, False, 24)
    assert (model.seen, model.plain_tensor, model.first._forward_hooks) == ([], 1, {})


def test_the_loss_gets_the_batchs_own_kind_of_mapping():
    model, x = two_layers(plain), torch.randn(3, 4)
    batch, expected = [transformers.BatchEncoding({"x": x})], loop_grads(loss, model, {"x": x})
    assert_like_the_loop(lambda m, b: loss(m, {"x": b[0].to("cpu").x}), model, batch, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    model, batch = two_layers(plain), transformers.BatchFeature({"x": torch.randn(3, 4)})
    expected = loop_grads(loss, model, batch)
    with mode():
        assert_like_the_loop(loss, model, batch, expected)


def test_a_compiled_model():
    model, batch = two_layers(plain), {"x": torch.randn(3, 4)}
    expected = loop_grads(loss, model, batch)
    model.compile(fullgraph=True)
    with pytest.warns(UserWarning, match=r"torch\.compile has no effect"):
        assert_like_the_loop(loss, model, batch, expected)


def test_an_infinite_clip_norm_and_a_numpy_microbatch_size():
    model, batch = two_layers(plain), {"x": torch.randn(3, 4)}
    options = {"max_grad_norm": torch.inf, "microbatch_size": np.int64(2)}
    found = clipped_grad_sum(loss, model, batch, **options)
    assert_clipped_like(found, loop_grads(loss, model, batch), torch.inf)


def test_an_empty_batch():
    model, batch = two_layers(plain), {"x": torch.zeros(0, 4)}
    assert per_sample_grads(loss, model, batch)["first.weight"].shape == (0, 6, 4)
    grads, norms, losses = clipped_grad_sum(loss, model, batch, max_grad_norm=1)
    assert torch.equal(grads["first.weight"], torch.zeros(6, 4))
    assert norms.shape == losses.shape == (0,)


X = torch.zeros(3, 4)
REFUSALS = [
    (
        {"batch": {"x": X, "y": X[:2]}},
        ValueError,
        """leading example axis, got {"batch['x']": (3, 4), "batch['y']": (2, 4)}""",
    ),
    ({"batch": {"x": X, "y": [0, 1]}}, ValueError, """"batch['y']": (2,)}; let loss_fn close"""),
    ({"batch": {"x": X, "y": {0, 1, 2}}}, TypeError, "batch['y'] would reach every example whole"),
    ({"batch": {"x": X, "y": [("a",) * 3] * 3}}, ValueError, "which axis of batch['y'] is the"),
    ({"batch": (X, X[:2])}, ValueError, "share a leading example axis"),
    ({"batch": {}}, ValueError, "leading example axis, got {}"),
    ({"microbatch_size": 0}, ValueError, "microbatch_size must be a positive int or None, got 0"),
    ({"loss_fn": lambda m, b: m(b["x"])}, ValueError, "must return a scalar, got shape (1, 3)"),
    ({"loss_fn": lambda m, b: 1.0}, TypeError, "must return a scalar tensor, got float"),
    ({"loss_fn": X}, TypeError, "loss_fn must be callable, got Tensor"),
    ({"model": plain}, TypeError, "model must be a torch.nn.Module, got function"),
    (
        {"model": nn.Sequential(nn.BatchNorm1d(4))},
        ValueError,
        "0 is a BatchNorm1d in training mode, which mixes the examples of a batch; put it in eval",
    ),
    (
        {"model": nn.InstanceNorm1d(4, affine=True, track_running_stats=True)},
        ValueError,
        "set track_running_stats=False",
    ),
    ({"model": nn.Embedding(4, 4, max_norm=1)}, ValueError, "set max_norm=None"),
    ({"model": nn.LazyLinear(3)}, ValueError, "weight is not initialised"),
    ({"model": nn.Identity()}, ValueError, "a parameter that requires grad"),
    ({"max_grad_norm": 0}, ValueError, "max_grad_norm must be above 0, got 0"),
    ({"max_grad_norm": float("nan")}, ValueError, "max_grad_norm must be above 0, got nan"),
    ({"max_grad_norm": [1.0]}, TypeError, "max_grad_norm must be a number, got [1.0]"),
]


@pytest.mark.parametrize(
    ("changes", "error", "words"), REFUSALS, ids=[row[2][:30] for row in REFUSALS]
)
def test_refusals(changes, error, words):
    arguments = {"loss_fn": loss, "model": two_layers(plain), "batch": {"x": X}} | changes
    with pytest.raises(error, match=re.escape(words)):
        clipped_grad_sum(**{"max_grad_norm": 1} | arguments)
    if "max_grad_norm" not in changes:
        with pytest.raises(error, match=re.escape(words)):
            per_sample_grads(**arguments)
