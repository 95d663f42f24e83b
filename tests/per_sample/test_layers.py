"""Every way to use a parameter, against the loop. A fallback to the loop warns, and so fails."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.bridge.support import loop_grads
from tests.per_sample.layer_cases import CASES, B, D, E, V, tied, tokens
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    assert_like_the_loop,
    count_pieces,
    loss,
)
from torch_bridge import clipped_grad_sum, convert, per_sample_grads


@pytest.mark.parametrize("name", CASES)
def test_equal_to_the_loop(monkeypatch, device, name):
    make_model, make_input, factored = CASES[name]
    model, batch = make_model().to(device), {"x": make_input().to(device)}
    expected = loop_grads(loss, model, batch)
    if "attention" in name:
        convert(model)
    for size in (None, 2):
        assert_like_the_loop(loss, model, batch, expected, microbatch_size=size)

    pieces = count_pieces(monkeypatch)
    clipped_grad_sum(loss, model, batch, max_grad_norm=1)
    assert not any(pieces[model.get_parameter(name)] for name in factored.split())


def test_the_padding_row_is_zero():
    model, batch = nn.Embedding(V, D, padding_idx=0), {"x": tokens() * (torch.arange(B) > 1)}
    assert not clipped_grad_sum(loss, model, batch, max_grad_norm=1).grads["weight"][0].any()


@pytest.mark.parametrize("index", [-1, V])
def test_a_bad_index_never_reaches_another_examples_table(index):
    model = Function(lambda m, x: F.embedding(x, m.w * 2), w=(V, D))
    with pytest.raises(IndexError):
        per_sample_grads(loss, model, {"x": torch.tensor([[0], [index], [0]])})


@pytest.mark.parametrize("called", [False, True])
def test_an_auxiliary_head_gets_zeros(called):
    def forward(m, x):
        return [m.auxiliary(x) if called else None, m.main(x)][1]

    model = Function(forward, main=nn.Linear(D, E), auxiliary=nn.Linear(D, 3))
    found = assert_like_the_loop(loss, model, {"x": torch.randn(B, D)})
    assert not found.grads["auxiliary.weight"].any()


def test_a_loss_that_reaches_no_parameter():
    found = clipped_grad_sum(
        lambda _, x: x.sum(), nn.Linear(2, 3), torch.ones(4, 2), max_grad_norm=1
    )
    assert found.losses.tolist() == [2] * 4
    assert found.norms.tolist() == [0] * 4
    assert not found.grads["weight"].any()


def test_every_result_can_be_scaled_in_place():
    model, batch = CASES["bare"][0](), {"x": torch.randn(B, D)}
    model.unused = nn.Parameter(torch.ones(2))
    grads, expected = per_sample_grads(loss, model, batch), loop_grads(loss, model, batch)
    for x in grads.values():
        x.mul_(2)
    torch.testing.assert_close(grads, {name: 2 * x.float() for name, x in expected.items()})


def test_complex_parameters():
    model, x = nn.Linear(D, E, dtype=torch.cfloat), torch.randn(B, 3, D, dtype=torch.cfloat)

    def power(model, x):
        return model(x).abs().square().sum()

    rows = [torch.autograd.grad(power(model, row), [model.weight, model.bias]) for row in x]
    weight, bias = (torch.stack(grads).cdouble() for grads in zip(*rows, strict=True))
    assert_like_the_loop(power, model, x, {"weight": weight, "bias": bias})


def test_dropout_differs_between_examples_and_is_the_forwards():
    model = Function(lambda m, x: F.dropout(m.layer(x), 0.5), layer=nn.Linear(1, 64))
    nn.init.ones_(model.layer.bias), nn.init.zeros_(model.layer.weight)
    found = clipped_grad_sum(lambda m, x: m(x).sum(), model, torch.zeros(40, 1), max_grad_norm=1)
    assert len(found.losses.unique()) > 5
    torch.testing.assert_close(found.norms.square(), 2 * found.losses)  # Each kept unit gives 2.


@pytest.mark.parametrize("around", ["the call", "the forward pass"])
def test_autocast_is_as_accurate_as_the_loop_under_it(device, around):
    model = nn.Sequential(tied(), nn.LayerNorm(V), nn.Conv1d(B, 3, 2)).to(device)
    batch = {"x": tokens().to(device)}

    def lowered(model, batch):
        with torch.autocast(device, torch.bfloat16):
            return loss(model, batch)

    exact, plain = loop_grads(loss, model, batch), loop_grads(lowered, model, batch, torch.float32)
    with torch.autocast(device, torch.bfloat16, enabled=around == "the call"):
        chosen = loss if around == "the call" else lowered
        ours = per_sample_grads(chosen, model, batch)
        found = clipped_grad_sum(chosen, model, batch, max_grad_norm=0.5)
    for name, x in exact.items():
        error, plain_error = ((grads[name] - x).norm() for grads in (ours, plain))
        assert plain_error / 8 < error < 2 * plain_error, name
    assert_clipped_like(found, {name: x.double() for name, x in ours.items()}, 0.5)


def test_a_layer_without_grad_may_read_a_view_whose_base_has_changed():
    def forward(m, x):
        hidden = m.a(x) * 2
        row = hidden[0].unbind(0)[0]
        hidden += 1
        with torch.no_grad():
            target = m.b(row)
        return hidden * target

    model = Function(forward, a=nn.Linear(D, D), b=nn.Linear(D, D))
    assert_like_the_loop(loss, model, {"x": torch.randn(B, 3, D)})
