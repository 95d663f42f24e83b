"""Norms and clipped sums through a large head equal the loop's, without its logits."""

import pytest
import torch
import torch.nn.functional as F

from tests.bridge.support import assert_same_grads, loop_grads
from tests.per_sample.heads import (
    KINDS,
    VOCABULARY,
    WIDTH,
    LanguageModel,
    LogitsWatch,
    assert_right_without_logits,
    count_every_head_as_large,
    cross_entropy,
    next_token_loss,
    sentences,
)
from tests.per_sample.support import (
    assert_clipped_like,
    assert_factored_like,
    flattened,
    length,
    norms_of,
)
from torch_bridge import clipped_grad_sum, factored_grads, per_sample_grads
from torch_bridge._factors.rules import make_rule
from torch_bridge._per_sample.api import clip_and_sum

# Examples that share tiles, and ones whose norms come from Gram matrices, from tiles of the
# gradient, and from the whole gradient.
LENGTHS = [3, 5, 14, 30]


@pytest.fixture(autouse=True)
def large_heads(monkeypatch):
    count_every_head_as_large(monkeypatch)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_cross_entropy(kind, tokens, bias):
    assert_right_without_logits(next_token_loss, LanguageModel(kind, bias), sentences(tokens))


@pytest.mark.parametrize("tokens", LENGTHS)
def test_an_example_without_labels_has_no_gradient(tokens):
    model, batch = LanguageModel("tied", bias=True), sentences(tokens)
    batch["labels"][1] = -100
    found = clipped_grad_sum(next_token_loss, model, batch, max_grad_norm=0.1)
    assert_clipped_like(found, loop_grads(next_token_loss, model, batch), 0.1)
    assert found.losses.isnan().tolist() == [False, True, False, False, False]
    assert found.norms[1] == 0


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_example_does_not_reach_the_others(kind, tokens):
    def loss_fn(model, batch):
        return cross_entropy(model.head(model.hidden(batch["tokens"]) * batch["gain"]), batch)

    model, batch = LanguageModel(kind), sentences(tokens) | {"gain": torch.ones(5)}
    before = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=0.1)
    batch["gain"][1], batch["labels"][1, 1:] = torch.nan, -100
    after, others = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=0.1), [0, 2, 3, 4]
    assert after.norms[others].equal(before.norms[others])
    assert after.losses[others].equal(before.losses[others])
    expected = loop_grads(loss_fn, model, {name: x[others] for name, x in batch.items()})
    assert_clipped_like(after._replace(norms=after.norms[others]), expected, 0.1)


@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["autocast", torch.bfloat16, torch.float16])
@pytest.mark.sampled(3)
def test_sixteen_bits_are_as_exact_as_in_the_loop(precision, kind, tokens):
    def loss_fn(model, batch):
        is_on = precision == "autocast" and model.mix.weight.dtype != torch.float64
        with torch.autocast("cpu", enabled=is_on):
            return next_token_loss(model, batch)

    model, batch = LanguageModel(kind, bias=True), sentences(tokens)
    model = model if precision == "autocast" else model.to(precision)
    exact = loop_grads(loss_fn, model, batch)
    found = per_sample_grads(loss_fn, model, batch)
    with pytest.MonkeyPatch.context() as patch:
        count_every_head_as_large(patch, tile=1 << 30)
        usual = per_sample_grads(loss_fn, model, batch)
    for name, x in exact.items():
        assert (found[name] - x).norm() <= 2 * (usual[name] - x).norm()
    for i in range(5):
        example = {name: x[i, None] for name, x in batch.items()}
        clipped = clipped_grad_sum(loss_fn, model, example, max_grad_norm=0.01)
        assert 0.01 * (1 - 1e-4) <= length(clipped.grads) <= 0.01 * (1 + 1e-6)
        assert clipped.norms.item() == pytest.approx(norms_of(exact)[i].item(), rel=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sure_prediction_keeps_its_small_gradient(dtype):
    model = torch.nn.ModuleDict({"mix": torch.nn.Linear(2, 2), "head": torch.nn.Linear(2, 20)})
    with torch.no_grad():
        model.head.weight[0], model.head.bias[0] = torch.tensor([1.0, 0.0]), 12
    model.to(dtype).head.requires_grad_(False)
    batch = {"x": torch.randn(3, 2).to(dtype)}

    def loss_fn(model, batch):
        logits = model.head(model.mix(batch["x"]))
        return 1024 * F.cross_entropy(logits, torch.zeros(1, dtype=torch.long))

    exact = flattened(loop_grads(loss_fn, model, batch))
    found = flattened(per_sample_grads(loss_fn, model, batch))
    assert ((found - exact).norm(dim=1) < 0.1 * exact.norm(dim=1)).all()


@pytest.mark.parametrize("tokens", [2, 4, 14, 30])
@pytest.mark.parametrize("kind", ["trained", "tied"])
def test_tokens_that_cancel_add_no_more_than_the_bound(kind, tokens):
    def loss_fn(model, batch):
        hidden = model.embed(batch["tokens"]) * batch["gain"]
        losses = cross_entropy(model.head(hidden), batch, reduction="none")
        return 1e6 * (losses[::2] - losses[1::2]).sum()

    pairs = torch.randint(VOCABULARY, (1, tokens // 2)).repeat_interleave(2, 1)
    gain = 1 + 1e-6 * torch.randn(1, tokens, WIDTH)
    batch = {"tokens": pairs, "labels": pairs.flip(1), "gain": gain}
    found = clipped_grad_sum(loss_fn, LanguageModel(kind), batch, max_grad_norm=1e-3)
    assert 0.999e-3 <= length(found.grads) <= 1e-3 * (1 + 1e-6)


@pytest.mark.parametrize("microbatch_size", [None, 2])
@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("kind", ["trained", "tied"])
@pytest.mark.sampled(2)
def test_factored_grads_outlast_the_model(kind, tokens, microbatch_size):
    model, batch = LanguageModel(kind, bias=True), sentences(tokens)
    expected = loop_grads(next_token_loss, model, batch)
    with LogitsWatch() as watch:
        found = factored_grads(next_token_loss, model, batch, microbatch_size=microbatch_size)
        found.weighted_sum(1 / found.norms())
    assert watch.tokens == 0
    with torch.no_grad():
        for p in model.parameters():
            p.zero_()
    assert_factored_like(found, expected)


@pytest.mark.parametrize("microbatch_size", [None, 2])
@pytest.mark.parametrize("tokens", [2, 5])
def test_groups_of_examples(tokens, microbatch_size):
    model, batch, sizes = LanguageModel("tied"), sentences(tokens), [2, 1, 2]
    rule = make_rule("flat", 0.1, [name for name, _ in model.named_parameters()])
    with LogitsWatch() as watch:
        found = clip_and_sum(
            next_token_loss, model, batch, rule, microbatch_size=microbatch_size, group_sizes=sizes
        )
    means = {
        name: torch.stack([group.mean(0) for group in x.split(sizes)])
        for name, x in loop_grads(next_token_loss, model, batch).items()
    }
    assert watch.tokens == 0
    assert_clipped_like(found, means, 0.1)


def test_clipping_by_layer():
    model, batch = LanguageModel("trained", bias=True), sentences(5)
    bounds = {"head.weight": 0.01, "": 1e9}
    options = {"max_grad_norm": bounds, "clipping": "per_layer"}
    found = clipped_grad_sum(next_token_loss, model, batch, **options).grads
    grads = loop_grads(next_token_loss, model, batch)
    grads["head.weight"] *= 0.01 / grads["head.weight"].norm(dim=(1, 2), keepdim=True)
    assert_same_grads(
        {n: x[None] for n, x in found.items()}, {n: x.sum(0)[None] for n, x in grads.items()}
    )
