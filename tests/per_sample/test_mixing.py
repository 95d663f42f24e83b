"""A loss that compares a batch's examples gets an error or a warning, and no other loss does."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.per_sample.gpu_model import use_gpu_branch
from torch_bridge import clipped_grad_sum, verify

pytestmark = pytest.mark.filterwarnings("ignore:.*(degrees of freedom|one example at a time, bec)")

NO_GRADIENT = "has a gradient on several examples together, but each example's own is zero"


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def rows(count=10):
    numbers = torch.arange(count)
    return {"x": torch.randn(count, 4), "y": numbers % 3, "id": numbers}


def cox(model, batch):
    risk = model(batch["x"])[:, 0]
    return (risk.logcumsumexp(0) - risk).mean()


def cox_with_rounding(model, batch):
    risk = model(batch["x"])[:, 0]
    return ((risk.exp().cumsum(0) + 1e-7).log() - risk).mean()


def cox_with_late_events(model, batch):
    risk, event = model(batch["x"])[:, 0], batch["id"] > 6
    return ((risk.logcumsumexp(0) - risk) * event).sum() / event.sum()


def negatives(model, batch, reduction="mean"):
    scores = model(batch["x"]) @ model(batch["x"].flip(1)).T
    return F.cross_entropy(scores, torch.arange(len(scores)), reduction=reduction)


def standardised(model, batch):
    out = model(batch["x"])
    return F.cross_entropy((out - out.mean(0)) / out.std(0), batch["y"])


def centred(model, batch):
    out = model(batch["x"])
    return F.cross_entropy(out - out.mean(0), batch["y"])


def matching_pairs(model, batch):
    """None of the first few examples match."""
    out, same = model(batch["x"]), batch["id"][:, None] % 7 == batch["id"] % 7
    return ((out[:, None] - out).square().sum(-1) * same).sum()


def lowered(loss_fn):
    return torch.autocast("cpu", torch.bfloat16)(loss_fn)


def classifying(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


MIXING = {
    "Cox": cox,
    "Cox with rounding": cox_with_rounding,
    "Cox with late events": cox_with_late_events,
    "Cox in bfloat16": lowered(cox_with_rounding),
    "negatives": negatives,
    "negatives without a reduction": lambda m, b: negatives(m, b, "none"),
    "negatives with noise": lambda m, b: negatives(m, {"x": b["x"] + torch.randn_like(b["x"])}),
    "standardised": standardised,
    "centred": centred,
    "matching pairs": matching_pairs,
}


@pytest.mark.parametrize("kind", MIXING)
def test_verify_refuses_a_loss_without_a_gradient_on_one_example(kind):
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        verify(MIXING[kind], network(), rows())


@pytest.mark.parametrize("loss_fn", [cox, negatives])
def test_a_batch_of_one_is_enough_to_tell(loss_fn):
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        verify(loss_fn, network(), rows(1))


def test_clip():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    tokens = {"vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.CLIPConfig(
        text_config=sizes | tokens, vision_config=sizes | {"image_size": 8, "patch_size": 4}
    )
    batch = {"input_ids": torch.randint(9, (5, 6)), "pixel_values": torch.randn(5, 3, 8, 8)}
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        verify(lambda m, b: m(**b, return_loss=True).loss, transformers.CLIPModel(config), batch)


def clipped(*arguments):
    return clipped_grad_sum(*arguments, max_grad_norm=1)


@pytest.mark.parametrize("kind", ["Cox with rounding", "negatives with noise", "standardised"])
def test_a_clipped_sum_warns_once(kind):
    model, batch = network(), rows()
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match=NO_GRADIENT):
        clipped(MIXING[kind], model, batch)
    after_the_look = torch.get_rng_state()
    for _ in range(4):
        torch.manual_seed(1)
        clipped(MIXING[kind], model, batch)
    assert torch.equal(torch.get_rng_state(), after_the_look)


def test_each_partial_function_is_looked_at():
    model, batch = network(), rows()
    clipped(functools.partial(classifying), model, batch)
    with pytest.warns(UserWarning, match=NO_GRADIENT):
        clipped(functools.partial(negatives, reduction="sum"), model, batch)


def test_a_gpus_norms_are_read_one_call_later(monkeypatch):
    use_gpu_branch(monkeypatch)
    model, batch = network(), rows()
    clipped(cox, model, batch)
    with pytest.warns(UserWarning, match=NO_GRADIENT):
        clipped(cox, model, batch)


def test_a_loss_whose_gradients_are_rightly_zero_soon_costs_nothing_more():
    def flat(model, batch):
        calls.append(len(batch["x"]))
        return 0 * classifying(model, batch)

    model, batch, calls = network(), rows(), []
    for _ in range(4):
        calls.clear()
        clipped(flat, model, batch)
    assert calls == [1]


@pytest.mark.parametrize(
    "term",
    [
        cox,
        negatives,
        lambda m, b: negatives(m, b, "none"),
        lambda m, b: m(b["x"]).var(0, False).sum(),
    ],
)
def test_one_term_that_mixes_gets_a_note(term):
    found = verify(lambda m, b: (classifying(m, b) + 0.1 * term(m, b)).mean(), network(), rows())
    assert found.comparable
    (note,) = found.notes
    assert note.startswith("the term of the loss at test_mixing.py:")


def test_a_term_that_mixes_is_found_beside_a_gradient_penalty():
    def penalised(model, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean() + cox(model, batch)

    assert "the term of the loss at test_mixing.py:" in str(verify(penalised, network(), rows()))


def over_tokens(model, batch, counted):
    """Each example has three tokens, of which some count."""
    return (model(batch["x"]).square() * counted).sum() / counted.sum()


def unequal(model, batch):
    return over_tokens(model, batch, torch.arange(3) <= batch["y"][:, None])


def with_a_metric(model, batch):
    cox(model, batch)
    return classifying(model, batch)


LEGITIMATE = {
    "all labels ignored": lambda m, b: classifying(m, b | {"y": b["y"] * 0 - 100}),
    "first labels ignored": lambda m, b: classifying(m, b | {"y": b["y"].where(b["id"] > 5, -100)}),
    "one example has tokens": lambda m, b: over_tokens(m, b, b["id"][:, None] == 2),
    "satisfied hinge": lambda m, b: F.relu(m(b["x"]) - 50).mean(),
    "satisfied hinge in one term": lambda m, b: classifying(m, b) + F.relu(m(b["x"]) - 50).mean(),
    "unequal lengths": unequal,
    "two terms with their own means": lambda m, b: unequal(m, b) + classifying(m, b),
    "tiny": lambda m, b: 1e-9 * classifying(m, b),
    "tiny sum in bfloat16": lowered(lambda m, b: 1e-9 * m(b["x"]).sum()),
    "weight decay": lambda m, b: classifying(m, b) + m[0].weight.square().sum(),
    "metric that mixes": with_a_metric,
    "written for one example": lambda m, b: m(b["x"].view(4)).square().sum(),
    "rare random mask": lambda m, b: (m(b["x"]) * (torch.rand_like(b["x"][:, :1]) < 0.1)).sum(),
}


@pytest.mark.parametrize("count", [1, 3, 10])
@pytest.mark.parametrize("kind", LEGITIMATE)
def test_a_sum_of_the_examples_own_losses_passes(kind, count):
    model, batch = network(), rows(count)
    assert "compares the examples" not in str(verify(LEGITIMATE[kind], model, batch))
    clipped(LEGITIMATE[kind], model, batch)


def test_a_perfect_fit_that_rounds_otherwise_in_a_batch_passes():
    def fitting(model, batch):
        return F.mse_loss(model(batch["x"]), batch["y"] + 1e-7 * (len(batch["y"]) > 1))

    model, x = network(), torch.randn(4, 4)
    batch = {"x": x, "y": torch.cat([model(row) for row in x.split(1)]).detach()}
    assert "compares the examples" not in str(verify(fitting, model, batch))


def test_float16_gradients_that_overflow_only_alone_pass():
    model, batch = nn.Linear(4, 1, bias=False).half(), {"x": torch.full((4, 4), 0.01).half()}
    found = verify(lambda m, b: m(b["x"]).float().mean() * 66_000, model, batch)
    assert found.comparable
