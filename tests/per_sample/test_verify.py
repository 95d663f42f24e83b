"""`verify` finds a planted fault, raises no false alarm, and leaves everything as it was."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.bridge.models import MODELS, model_loss
from tests.per_sample.faults import scale_our_gradient
from tests.per_sample.support import Function, loss, plain, text, two_layers
from torch_bridge import Verification, convert, verify
from torch_bridge._convert import band
from torch_bridge._per_sample import vectorised

BATCH = {"x": torch.linspace(-2, 1, 24).sin().view(6, 4)}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float16, 2e-2), (torch.bfloat16, 0.1)]
)
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5"])
def test_converted_models_in_training_mode(name, dtype, tolerance):
    found = verify(model_loss, convert(MODELS[name]().to(dtype).train()), text())
    assert (found.comparable, found.vectorised, found.dense_parameters) == (True, True, ())
    assert 0 < found.error <= found.tolerance
    assert found.tolerance == tolerance or dtype != torch.float32


def test_the_tolerance_follows_autocast_within_the_loss():
    def lowered(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(model, batch)

    assert verify(lowered, two_layers(plain), BATCH).tolerance == 0.1
    doubles = {"x": BATCH["x"].double()}
    assert verify(loss, two_layers(plain).double(), doubles).tolerance == 1e-8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_that_sees_the_future_is_found(monkeypatch, dtype):
    def unmasked(query, key, value, attend=band.attention, **options):
        return attend(query, key, value, scale=options["scale"], enable_gqa=True)

    model = convert(MODELS["gpt2"]().to(dtype).train())
    monkeypatch.setattr(band, "attention", unmasked)
    with pytest.raises(RuntimeError, match=r"differ from those of a plain loop.*convert=False"):
        verify(model_loss, model, text())


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_one_layers_wrong_gradient_is_found_behind_dropout(monkeypatch, factor):
    model = two_layers(lambda m, x: F.dropout(plain(m, x), 0.5))
    scale_our_gradient(monkeypatch, model.first.weight, lambda: factor)
    with pytest.raises(RuntimeError, match=r"the sum for first\.weight|the norm of example"):
        verify(loss, model, BATCH)


def test_it_reports_the_loop_and_the_dense_parameters():
    model = Function(lambda m, x: torch.einsum("bi,oi->bo", x, m.w) * m.gain, w=(3, 4), gain=(3,))
    assert verify(loss, model, BATCH).dense_parameters == ("w",)
    model.gain.register_hook(torch.neg)
    found = verify(loss, model, BATCH)
    assert (found.comparable, found.vectorised) == (True, False)
    assert "route: one example at a time, because gain has a gradient hook" in str(found)


def test_it_names_the_slow_calls(monkeypatch):
    def noting(objective, *arguments, run=vectorised.run):
        objective.slow_calls |= {"torch.second": None, "torch.first": None}
        return run(objective, *arguments)

    assert str(verify(loss, two_layers(plain), BATCH)).endswith("slow calls: none")
    monkeypatch.setattr(vectorised, "run", noting)
    found = verify(loss, two_layers(plain), BATCH)
    assert found.slow_calls == ("torch.second", "torch.first")
    assert str(found).endswith("slow calls: torch.second, torch.first")


class Hidden:
    generator = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(()), np.random.rand, random.random, lambda: Hidden.generator.random()],
)
def test_a_random_loss_is_not_comparable(draw):
    found = verify(lambda m, b: loss(m, b) * draw(), two_layers(plain), BATCH)
    assert (found.comparable, found.error) == (False, None)
    assert "not comparable, because the loss is random" in str(found)


def test_stochastic_depth_is_compared_in_eval_mode():
    model = two_layers(lambda m, x: plain(m, x) * (torch.rand(()) if m.training else 1))
    assert verify(loss, model, BATCH).error < 1e-6
    assert model.training


def residual_in_place(m, x):
    hidden = F.dropout(m.first(x).relu(), 0.5)
    hidden += 1
    return m.second(hidden)


def dropping(m, x):
    return F.dropout(plain(m, x), 0.5).sin()


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: two_layers(residual_in_place),
        lambda: two_layers(lambda m, x: checkpoint(dropping, m, x, use_reentrant=False)),
        lambda: two_layers(
            lambda m, x: checkpoint(dropping, m, x * m.first.bias[0], use_reentrant=True)
        ),
        lambda: Function(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 3, 2, dropout=0.5)),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_dropout_is_turned_off_wherever_it_is(make_model):
    assert verify(loss, make_model(), BATCH).error < 1e-4


def test_a_random_loss_that_cannot_run_in_eval_mode():
    model = two_layers(lambda m, x: plain(m, x) * torch.rand(()) if m.training else None)
    assert "random" in verify(loss, model, BATCH).why_not_comparable


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_batch_that_plain_torch_cannot_run_is_not_comparable():
    with torch.autocast("cpu", torch.bfloat16):
        found = verify(loss, two_layers(plain), {"x": torch.eye(4).to_sparse_csr()})
    assert "the plain loop raises" in found.why_not_comparable


def test_it_leaves_a_graph_and_a_module_outside_the_model_alone():
    generator = nn.Sequential(nn.Linear(2, 4), nn.Tanh())
    fake = generator(torch.ones(1, 2))
    assert verify(lambda m, b: loss(m, {"x": b["x"] + fake}), two_layers(plain), BATCH).error < 1e-5
    assert generator[0].weight.grad is None
    fake.sum().backward()


def test_rounding_that_the_model_magnifies_is_no_mismatch():
    layers = [x for _ in range(30) for x in (nn.Linear(64, 64), nn.Tanh())]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight, std=0.5)
    # Whether a product of a few rows rounds as one of many does depends on the CPU.
    batches = [{"x": torch.randn(4, rows, 64)} for rows in (1, 3)]
    assert max(verify(loss, nn.Sequential(*layers), x).tolerance for x in batches) > 2e-3


def test_it_leaves_the_model_and_the_generators_as_found():
    def noisy(model, batch):
        noise = torch.rand(()) + torch.rand((), generator=own) + np.random.rand() + random.random()
        return model_loss(model, batch) * noise

    def states():
        tensors = [torch.get_rng_state(), own.get_state()]
        return [x.tolist() for x in tensors], repr(np.random.get_state()), random.getstate()

    model, batch, own = convert(MODELS["bert"]().train()), text(), torch.Generator()
    weights, before = copy.deepcopy(model.state_dict()), states()
    verify(noisy, model, batch)
    assert states() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.config._attn_implementation == "jaxattn"
    assert all(m.training for m in model.modules())
    assert all(p.grad is None for p in model.parameters())


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="at least one example"):
        verify(loss, two_layers(plain), {"x": torch.zeros(0, 4)})


def test_examples_without_a_gradient_are_passed_over(monkeypatch):
    def masked(model, batch):
        return loss(model, batch) * batch["counts"].sum()

    model, batch = two_layers(plain), BATCH | {"counts": torch.tensor([0, 0, 0, 0, 0, 1])}
    assert verify(masked, model, batch).notes == ()
    (note,) = verify(masked, model, BATCH | {"counts": torch.zeros(6)}).notes
    assert "every example's gradient is zero" in note
    scale_our_gradient(monkeypatch, model.first.weight, lambda: 1.1)
    with pytest.raises(RuntimeError, match=r"The gradient of first\.weight differs"):
        verify(masked, model, batch)


def test_an_example_that_the_loop_cannot_compute_hides_no_other(monkeypatch):
    model, batch = two_layers(plain), {"x": BATCH["x"].index_fill(0, torch.tensor(1), torch.nan)}
    found = verify(loss, model, batch)
    assert found.error < 1e-5
    assert found.notes == ("example 1 was left out, because the loop's own gradient is not finite",)
    assert "not finite" in verify(loss, model, {"x": BATCH["x"] * torch.nan}).why_not_comparable
    scale_our_gradient(monkeypatch, model.first.weight, lambda: 1.1)
    with pytest.raises(RuntimeError, match=r"The gradient of first\.weight differs"):
        verify(loss, model, batch)


def drawing_without_effect(model, batch):
    return loss(model, batch) + 0 * torch.rand(())


def drawing(model, batch):
    return loss(model, batch) * torch.rand(())


FLAKY = {
    "NaN": (lambda: itertools.repeat(torch.nan), "is not finite, though the loop's is"),
    "NaN once": (lambda: itertools.chain([torch.nan], itertools.repeat(1)), "is not finite"),
    "NaN later": (lambda: itertools.chain([1], itertools.repeat(torch.nan)), "is not finite"),
    "wrong once": (lambda: itertools.chain([3], itertools.repeat(1)), "from run to run"),
    "drifting": (lambda: itertools.count(2), "from run to run, unlike the loop's"),
    "drawn": (lambda: iter(lambda: torch.rand(()).item() + 1, None), "from run to run"),
}


@pytest.mark.parametrize("kind", FLAKY)
def test_a_result_that_only_our_route_varies_is_a_mismatch(monkeypatch, kind):
    model, (factors, words) = two_layers(plain), FLAKY[kind]
    scale_our_gradient(monkeypatch, model.first.weight, factors().__next__)
    with pytest.raises(RuntimeError, match=words):
        verify(loss, model, BATCH)


@pytest.mark.parametrize(
    ("loss_fn", "factor"),
    [(drawing_without_effect, 1.1), (drawing_without_effect, torch.nan), (drawing, torch.nan)],
)
def test_a_random_loss_does_not_hide_a_real_fault(monkeypatch, loss_fn, factor):
    model = two_layers(plain)
    scale_our_gradient(monkeypatch, model.first.weight, lambda: factor)
    with pytest.raises(RuntimeError, match="differ from those of a plain loop"):
        verify(loss_fn, model, BATCH)


@pytest.mark.parametrize("seed", range(10))
def test_a_rare_draw_is_no_mismatch(seed):
    model = two_layers(plain)
    torch.manual_seed(seed)
    found = verify(lambda m, b: loss(m, b) * (torch.rand(()) > 0.1), model, BATCH)
    assert not found.comparable or (found.error < 1e-5 and found.tolerance == 2e-3)


def test_a_float16_loss_that_overflows_is_compared_at_a_lower_scale(monkeypatch):
    def scaled(model, batch):
        return loss(model, batch).float() * 2**20

    model, batch = two_layers(plain).half(), {"x": BATCH["x"].half()}
    assert verify(scaled, model, batch).error < 2e-2
    scale_our_gradient(monkeypatch, model.first.weight, lambda: 1.2)
    with pytest.raises(RuntimeError, match=r"first\.weight is off"):
        verify(scaled, model, batch)


def test_a_report_from_before_the_later_fields_still_prints():
    old = object.__new__(Verification)  # As pickle makes it.
    vars(old).update(error=0.0, tolerance=1.0, why_not_comparable=None, why_not_vectorised=None)
    vars(old).update(dense_parameters=())
    assert str(old).endswith("dense parameters: none\nslow calls: none")
