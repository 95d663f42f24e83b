"""The graphs that torch.compile gets. Inductor takes minutes, so most tests stop short of it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.bridge.models import MODELS
from tests.bridge.support import loop_grads
from tests.compiled.support import assert_right, fresh_batch, mlp
from tests.per_sample.layer_cases import CASES
from tests.per_sample.support import Function, assert_clipped_like, loss, text
from torch_bridge import clipped_grad_sum, convert, factored_grads, per_sample_grads
from torch_bridge._per_sample.compiled.operators.replay import Compiler

INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)
# torch's own, while Inductor is imported.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")


def by(backend, loss_fn=loss, **options):
    return torch_bridge.compile(loss_fn, backend, fullgraph=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_layer_can_be_functionalised(name):
    make_model, make_input, _ = CASES[name]
    model, batch = make_model(), {"x": make_input()}
    expected = loop_grads(loss, model, batch)
    if "attention" in name:
        convert(model)
    clipped_grad_sum(by("aot_eager"), model, {"x": make_input()}, max_grad_norm=1)
    assert_clipped_like(
        clipped_grad_sum(by("aot_eager"), model, batch, max_grad_norm=1), expected, 1
    )


@pytest.mark.slow
def test_a_converted_language_model_under_inductor(device, calls, python_runs):
    def loss_fn(model, batch):
        return model(**batch, use_cache=False).loss

    def batch():
        return {name: x.to(device) for name, x in text().items()}

    model = MODELS["llama"]().to(device)
    del model.model.layers[1:]
    ours = convert(copy.deepcopy(model))
    assert torch_bridge.verify(by("inductor", loss_fn), ours, batch()).compiled
    clipped_grad_sum(by("inductor", loss_fn), ours, batch(), max_grad_norm=1)
    for p, q in zip(model.parameters(), ours.parameters(), strict=True):
        q.data = p.data.mul_(0.9).clone()
    python_runs.clear(), calls.clear()
    found = clipped_grad_sum(by("inductor", loss_fn), ours, last := batch(), max_grad_norm=1)
    assert (python_runs, calls) == ([], [device] * 2)
    assert_clipped_like(found, loop_grads(loss_fn, model, last), 1)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize(
    "dropout",
    [
        F.dropout,
        pytest.param(lambda x: torch.native_dropout(x, 0.5, True)[0], marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_recomputes_with_the_same_mask(backend, dropout, device):
    """The loss is quadratic in the weights, so its gradient times them is twice the loss."""

    def forward(m, x):
        return checkpoint(lambda y: dropout(m.layer(y)).square(), x, use_reentrant=False)

    model = Function(forward, layer=nn.Linear(4, 32, bias=False)).to(device)
    batch = {"x": torch.randn(5, 4, device=device).expand(4, 5, 4)}
    loss_fn = by(backend, lambda m, batch: m(batch["x"]).sum())
    found = [factored_grads(loss_fn, model, batch) for _ in range(3)]
    for grads in found:
        torch.testing.assert_close(grads.dot(dict(model.named_parameters())), 2 * grads.losses)
    assert len(torch.cat([x.losses for x in found]).unique()) == 3 * 4


def test_a_check_fails_before_the_compiled_program_runs():
    def loss_fn(model, batch):
        return loss(model, batch) if batch["x"].max() < 5 else loss(model, {"x": batch["x"] % 5})

    def backend(graph, inputs):
        return lambda *args: runs.append(graph) or graph(*args)

    model, runs = nn.Embedding(5, 3), []
    for first in (0, 7, 1, 8):
        assert_right(by(backend, loss_fn), model, {"x": torch.tensor([[first], [first + 1]])})
    assert [runs.index(x) for x in runs] == [0, 1, 0, 1]


def test_outputs_that_the_next_replay_overwrites_are_copied():
    """This back end keeps its outputs in fixed buffers, as a CUDA graph does."""

    def backend(graph, inputs):
        def run(*args):
            outputs = graph(*args)
            buffers.extend(map(torch.empty_like, outputs[len(buffers) :]))
            return [buffer.copy_(x) for buffer, x in zip(buffers, outputs, strict=True)]

        buffers = []
        return run

    def loss_fn(model, batch):
        return loss(model, batch), batch["x"].sum()

    def results(loss_fn):
        options = {"has_aux": True, "microbatch_size": 2}
        sums = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=1, **options)
        return sums, factored_grads(loss_fn, model, batch, **options).gram()

    model, batch = mlp(), fresh_batch(6)
    torch.testing.assert_close(results(by(backend, loss_fn)), results(loss_fn))


@pytest.mark.slow
def test_the_options_that_turn_cuda_graphs_on():
    given = [{}, {"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}]
    assert [Compiler("inductor", x).uses_cuda_graphs for x in given] == [False, True, True]


@pytest.mark.slow
def test_inductor_may_not_freeze_the_weights():
    with pytest.raises(RuntimeError, match="freezing would fix the weights"):
        assert_right(by("inductor", options={"freezing": True}), mlp())


@pytest.mark.gpu
def test_cuda_graphs():
    model, loss_fn = mlp().cuda(), by("inductor", mode="reduce-overhead")
    batches = [{"x": torch.randn(8, 5, 4, device="cuda")} for _ in range(4)]
    found = [per_sample_grads(loss_fn, model, x, microbatch_size=4) for x in batches]
    torch.testing.assert_close(found, [per_sample_grads(loss, model, x) for x in batches])
