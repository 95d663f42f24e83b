"""Normalised weights stay factored and within the clip norm. tests/proofs has random cases."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_bridge
from tests.bridge.models import model_loss
from tests.per_sample.gpu_model import GpuModel, use_gpu_branch
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    assert_factored_like,
    assert_like_the_loop,
    count_pieces,
    length,
    loss,
    weighted,
)
from torch_bridge import clipped_grad_sum, factored_grads, per_sample_grads, verify
from torch_bridge._factors.clipping import ClippingAccumulator
from torch_bridge._factors.rules import make_rule
from torch_bridge._per_sample.api import clip_and_sum
from torch_bridge._per_sample.layers.standard import Layers

P, Q = 40, 48


def by_batch_norm(w, gain=None):
    """As in timm's `StdConv2d`, and with a gain as in its `ScaledStdConv2d`."""
    options = {"weight": gain, "training": True, "momentum": 0.0, "eps": 1e-6}
    return F.batch_norm(w.reshape(1, len(w), -1), None, None, **options).reshape_as(w)


def by_hand(w):
    variance, mean = torch.var_mean(w, dim=[1, 2, 3], keepdim=True, unbiased=False)
    return (w - mean) / torch.sqrt(variance + 1e-6)


def conv(compute):
    def forward(m, x):
        return F.conv2d(x.view(1, 12, 2, -1), compute(m), m.bias) / 8

    return lambda: Function(forward, w=(P, 12, 2, 2), gain=(P, 1, 1, 1), bias=(P,))


def linear(wrap, **options):
    return lambda: wrap(nn.Linear(Q, P), **options)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(P, 16) / 9), nn.Parameter(torch.randn(16, Q))

    def forward(self, w):
        return w + self.up @ self.down * 0.5


def with_update(layer):
    return parametrize.register_parametrization(layer, "weight", LowRank())


CASES = {
    "BiT": conv(lambda m: by_batch_norm(m.w)),
    "NF-ResNet": conv(lambda m: by_batch_norm(m.w, (m.gain * 1.7).view(-1))),
    "by layer norm": conv(lambda m: m.gain * 1.7 * F.layer_norm(m.w, m.w.shape[1:])),
    "by hand": conv(lambda m: by_hand(m.w)),
    "scaled and cast": conv(lambda m: (m.w * 0.3).double().to(m.w.dtype)),
    "weight norm": linear(parametrizations.weight_norm),
    "weight norm by columns": linear(parametrizations.weight_norm, dim=1),
    "weight norm as a whole": linear(parametrizations.weight_norm, dim=None),
    "weight norm by a hook": linear(nn.utils.weight_norm),
    "spectral norm": linear(parametrizations.spectral_norm),
    "spectral norm by a hook": linear(nn.utils.spectral_norm),
    "cosines": lambda: Function(lambda m, x: x @ F.normalize(m.w, dim=0), w=(Q, P)),
    "used twice": lambda: Function(lambda m, x: m.f(x) * m.f(x.cos()), f=CASES["weight norm"]()),
    "low-rank update": linear(with_update),
}


def selective(function, x):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.clone.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def in_the_loop(loss_fn, model, batch):
    """Each example starts from the same state of the power iteration."""
    parameters, rows = dict(model.named_parameters()), []
    buffers = [(x, x.clone()) for x in model.buffers()]
    for i in range(len(batch["x"])):
        example = {name: x[i : i + 1] for name, x in batch.items()}
        rows.append(
            torch.autograd.grad(
                loss_fn(model, example), parameters.values(), materialize_grads=True
            )
        )
        for x, before in buffers:
            x.copy_(before)
    return {
        name: torch.stack(x).double()
        for name, x in zip(parameters, zip(*rows, strict=True), strict=True)
    }


@pytest.fixture
def never_exactly(monkeypatch):
    monkeypatch.delattr(ClippingAccumulator, "_add_exactly")


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.usefixtures("never_exactly")
@pytest.mark.parametrize("name", CASES)
def test_no_matrix_is_formed_or_computed_for_each_example(monkeypatch, device, name):
    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if type(out) is torch.Tensor:
                assert out.untyped_storage().nbytes() < 5 * P * Q * 4, func
            return out

    model, batch = CASES[name]().to(device), {"x": torch.randn(5, 1, Q, device=device)}
    expected = in_the_loop(loss, model, batch)
    for size in (None, 2):
        assert_like_the_loop(loss, model, batch, expected, microbatch_size=size)
    assert_factored_like(factored_grads(loss, model, batch, microbatch_size=3), expected)
    pieces = count_pieces(monkeypatch)
    with Sizes():
        clipped_grad_sum(loss, model, batch, max_grad_norm=1)
    assert not any(pieces[p] for p in model.parameters() if p.numel() > Q)


@pytest.mark.parametrize(
    "name", ["NF-ResNet", "by hand", "weight norm by columns", "spectral norm"]
)
def test_long_inputs_whose_gradients_are_formed(name):
    model, batch = CASES[name](), {"x": torch.randn(3, 30, Q)}
    assert_like_the_loop(loss, model, batch, in_the_loop(loss, model, batch))
    report = verify(loss, model.eval(), batch)
    assert (report.vectorised, report.slow_calls, report.dense_parameters) == (True, (), ())


@pytest.mark.slow
def test_transformers_bit():
    config = transformers.BitConfig(
        depths=[1, 1], hidden_sizes=[32, 64], embedding_size=8, num_groups=2
    )
    model = transformers.BitForImageClassification(config)
    batch = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}
    assert_like_the_loop(
        model_loss, model.double(), batch | {"pixel_values": batch["pixel_values"].double()}
    )


@pytest.mark.parametrize("kind", ["pruned", "orthogonal"])
def test_a_weight_that_is_computed_in_any_other_way(kind):
    model, batch = nn.Linear(Q, P), {"x": torch.randn(3, 2, Q)}
    if kind == "pruned":
        prune.l1_unstructured(model, "weight", 0.5)
    else:
        parametrizations.orthogonal(model, orthogonal_map="cayley")
    assert_like_the_loop(loss, model, batch, in_the_loop(loss, model, batch))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("branch", ["cpu", "tensor cores", "float16"])
@pytest.mark.parametrize("remainder", [1e-5, 1e-2, 0.1, 0.3, 3.0])
@pytest.mark.parametrize(("mean", "size"), [(0, 1.0), (30, 1.0), (0, 1e-12), (0, 1e12)])
@pytest.mark.parametrize("compute", [F.normalize, by_batch_norm])
def test_the_bound_holds_when_the_gradient_lies_along_the_weight(
    monkeypatch, compute, mean, size, remainder, branch
):
    """Normalising then takes away nearly all of the gradient, and the two terms cancel."""
    dtype = {"cpu": None, "tensor cores": torch.bfloat16, "float16": torch.float16}[branch]

    def forward(m, x):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            return F.linear(x, compute(m.w))

    direction = 1 + torch.randn(300) / 2
    model = Function(forward, w=(6, 300))
    model.w.data = size * (mean + direction + remainder * torch.randn(6, 300))
    batch = {"x": direction.expand(1, 1, -1), "g": torch.rand(1, 1, 6) + 1}
    if dtype:
        use_gpu_branch(monkeypatch)
    with GpuModel(truncate=True) if dtype else torch.enable_grad():
        found = clipped_grad_sum(weighted, model, batch, max_grad_norm=1e-24)
    assert 1e-24 * (1 - 2e-3) <= length(found.grads) <= 1e-24 * (1 + 1e-6)


@pytest.mark.usefixtures("never_exactly")
def test_a_gradient_that_underflows_needs_no_exact_path(monkeypatch):
    monkeypatch.delattr(ClippingAccumulator, "_measure_exactly")
    batch = {"x": torch.randn(4, 2, Q), "g": torch.randn(4, 2, P) * 1e-30}
    model = CASES["weight norm"]()
    model.bias.requires_grad = model.parametrizations.weight.original0.requires_grad = False
    assert not clipped_grad_sum(weighted, model, batch, max_grad_norm=1).norms.any()


def test_a_spoilt_example_leaves_the_others():
    model, x = CASES["NF-ResNet"](), torch.randn(4, 1, Q)
    expected = in_the_loop(loss, model, {"x": x[[0, 2, 3]]})
    x[1, 0, 0] = torch.inf
    found = clipped_grad_sum(loss, model, {"x": x}, max_grad_norm=0.1)
    assert_clipped_like(found._replace(norms=found.norms[[0, 2, 3]]), expected, 0.1)


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_groups_of_examples_clipped_per_layer(microbatch_size):
    model, batch = CASES["cosines"](), {"x": torch.randn(6, 1, Q)}
    parts = in_the_loop(loss, model, batch)["w"].split([2, 1, 3])
    options = {"group_sizes": [2, 1, 3], "microbatch_size": microbatch_size}
    found = clip_and_sum(loss, model, batch, make_rule("per_layer", [0.1], ["w"]), **options)
    assert_clipped_like(found, {"w": torch.stack([x.mean(0) for x in parts])}, 0.1)


def test_factored_grads_do_not_follow_a_later_update():
    model, batch = CASES["weight norm"](), {"x": torch.randn(3, 1, Q)}
    expected, found = in_the_loop(loss, model, batch), factored_grads(loss, model, batch)
    for p in model.parameters():
        p.data.normal_()
    assert_factored_like(found, expected)


@pytest.mark.parametrize("name", ["NF-ResNet", "spectral norm"])
def test_a_compiled_loss_follows_new_weights(name):
    model, compiled = CASES[name](), torch_bridge.compile(loss, backend="eager", fullgraph=True)
    for _ in range(3):
        batch = {"x": torch.randn(3, 1, Q)}
        assert_like_the_loop(compiled, model, batch, in_the_loop(loss, model, batch))
        for p in model.parameters():
            p.data.add_(torch.randn_like(p) / 20)


def test_a_gain_of_zero_and_a_row_of_zeros():
    """NF-ResNets start with such gains."""
    model, batch = (
        conv(
            lambda m: by_batch_norm(m.w, m.gain.view(-1)) + F.normalize(m.w, dim=(1, 2, 3), eps=0.1)
        )(),
        {"x": torch.randn(3, 1, Q)},
    )
    model.gain.data[:5], model.w.data[0] = 0, 0
    assert_like_the_loop(loss, model, batch)


def test_selective_checkpoints_that_compute_a_weight_or_are_given_one():
    def loss_fn(model, batch, run=selective):
        given = model.weight
        out = run(model, batch["x"]) * run(
            lambda x: F.linear(x, given) + given[:, 0], batch["x"].cos()
        )
        return out.sin().sum() + given[0].sum()

    model, batch = CASES["weight norm"](), {"x": torch.randn(3, 1, Q)}
    expected = in_the_loop(functools.partial(loss_fn, run=lambda f, x: f(x)), model, batch)
    assert_like_the_loop(loss_fn, model, batch, expected)


@pytest.mark.parametrize("use", ["none", "view", "checkpoint", "compiled view"])
def test_a_write_into_a_computed_weight_stays_in_its_example_and_vectorised(use):
    def forward(m, x):
        weight = m.w * 2
        view = weight.view(-1) if "view" in use else weight
        if use == "checkpoint":
            checkpoint(F.linear, x, weight, use_reentrant=False)
        weight.index_fill_(0, (x[0, 0, :1] > 0).long(), 0)
        return F.linear(x, view.view(P, Q))

    model, batch = Function(forward, w=(P, Q)), {"x": torch.randn(4, 1, Q)}
    batch["x"][:, 0, 0] = torch.tensor([1, -1, -1, 1])
    run = torch_bridge.compile(loss, backend="eager", fullgraph=True) if "compiled" in use else loss
    assert_like_the_loop(run, model, batch, in_the_loop(loss, model, batch))
    assert verify(loss, model, batch).vectorised


def test_running_statistics_that_scale_a_weight_are_each_examples_own():
    def forward(m, x):
        means = (m.gain * 2).detach()
        F.batch_norm(x[0], means, torch.ones_like(means), training=True)
        return F.linear(x, m.w * means)

    assert_like_the_loop(loss, Function(forward, w=(P, Q), gain=(Q,)), {"x": torch.randn(3, 2, Q)})


@pytest.mark.parametrize("view", [torch.t, lambda w: w.view(-1).view(Q, Q)], ids=["t", "view"])
@pytest.mark.parametrize(
    "change", [torch.Tensor.t_, lambda w: setattr(w, "data", w.sign())], ids=["t_", "data"]
)
def test_a_view_of_a_frozen_weight_that_gets_another_layout_or_memory(view, change):
    def forward(m, x):
        change(weight := view(m.w))
        return F.linear(x, weight * m.gain) + F.linear(x, weight)

    model = Function(forward, w=(Q, Q), gain=(Q, 1))
    model.w.requires_grad = False
    assert_like_the_loop(loss, model, {"x": torch.randn(3, 1, Q)})


@pytest.mark.parametrize("name", ["NF-ResNet", "spectral norm"])
def test_nothing_waits_for_the_garbage_collector(monkeypatch, name):
    model, made, start = CASES[name](), [], Layers.start_vmap
    monkeypatch.setattr(Layers, "start_vmap", lambda x: made.append(weakref.ref(x)) or start(x))
    gc.disable()
    try:
        per_sample_grads(loss, model, {"x": torch.randn(3, 1, Q)})
        assert [ref() for ref in made] == [None]
    finally:
        gc.enable()
