"""A large head's logits stay deferred through the usual calls, and any other use computes them."""

import random
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.trainer_pt_utils import LabelSmoother

from tests.bridge.support import loop_grads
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
    assert_like_the_loop,
)
from torch_bridge import clipped_grad_sum, per_sample_grads


@pytest.fixture(autouse=True)
def large_heads(monkeypatch):
    count_every_head_as_large(monkeypatch)


def gathered(logits, batch):
    return logits.gather(-1, batch["labels"].clamp(min=0)[..., None])[..., 0]


def preference(log_probs, batch):
    """Tokens weigh differently, and with either sign."""
    return F.logsigmoid((log_probs * (batch["tokens"] % 3 - 1)).sum() / 9)


def in_chunks(logits, batch):
    pairs = zip(logits[0].chunk(2), batch["labels"][0].chunk(2), strict=True)
    return sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs)


def unchanged_without_gradients(logits, batch):
    rows = logits[0]
    with torch.no_grad():
        rows = rows.to(rows.dtype).flatten(0, -2)  # Each of these calls returns its operand.
    return F.cross_entropy(rows, batch["labels"][0])


def two_uses_of_a_constant_bias(logits, batch):
    return cross_entropy(logits + OFFSETS, batch) + (logits + OFFSETS).logsumexp(-1).mean()


OFFSETS = torch.linspace(-1, 1, VOCABULARY)[None]
LOSSES = {
    "sum": lambda z, b: cross_entropy(z, b, reduction="sum"),
    "by token": lambda z, b: cross_entropy(z, b, reduction="none").sin().sum(),
    "smoothing": lambda z, b: cross_entropy(z, b, label_smoothing=0.2),
    "own ignored label": lambda z, b: F.cross_entropy(z[0], b["tokens"][0] % 3, ignore_index=5),
    "shift": lambda z, b: F.cross_entropy(
        z[..., :-1, :].contiguous().float().view(-1, VOCABULARY), b["labels"][:, 1:].reshape(-1)
    ),
    "classes second": lambda z, b: F.cross_entropy(z.transpose(1, 2), b["labels"]),
    "one token": lambda z, b: F.cross_entropy(z[0, 1], b["labels"][0, 1]),
    "scale": lambda z, b: cross_entropy(-(3 * z) / 0.7, b),
    "softcap": lambda z, b: cross_entropy(torch.tanh(z / 1.5) * 1.5, b, label_smoothing=0.1),
    "constant bias": lambda z, b: cross_entropy(z + OFFSETS, b),
    "nll": lambda z, b: F.nll_loss(z.log_softmax(-1)[0], b["labels"][0]),
    "log-probabilities": lambda z, b: preference(gathered(F.log_softmax(z, dim=-1), b), b),
    "logsumexp": lambda z, b: preference(gathered(z, b) - torch.logsumexp(z, dim=-1), b),
    "z-loss": lambda z, b: cross_entropy(z, b) + z.logsumexp(2, True).square().mean(),
    "mean logit": lambda z, b: cross_entropy(z, b) * z.mean(-1).cos().sum(),
    "Trainer's smoothing": lambda z, b: LabelSmoother(0.3)((z,), b["labels"], shift_labels=True),
    "chunks": in_chunks,
    "requires_grad": lambda z, b: cross_entropy(z, b) * (z.requires_grad + 1),
    "unchanged without gradients": unchanged_without_gradients,
    "two uses of a constant bias": two_uses_of_a_constant_bias,
    "infinite slope where ignored": lambda z, b: cross_entropy(z, b, reduction="none").sqrt().sum(),
    "argmax": lambda z, b: cross_entropy(z, b) * (z.detach().argmax(-1) / 50).mean(),
    "detached": lambda z, b: cross_entropy(z, b) * cross_entropy(z.detach(), b),
}


@pytest.mark.parametrize(("kind", "tokens"), [("frozen", 14), ("tied", 3), ("tied", 14)])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled(2)
def test_what_models_do_with_logits(name, kind, tokens):
    def loss_fn(model, batch):
        return LOSSES[name](model(batch["tokens"]), batch)

    assert_right_without_logits(loss_fn, LanguageModel(kind), sentences(tokens))


def written_view(z, b):
    view, doubled = z[:, 1:], 2 * z
    view[..., 0] = 3.0
    return cross_entropy(z, b) + cross_entropy(doubled, b)


def used_both_ways(z, b):
    return cross_entropy(z, b) + z.softmax(-1)[..., 0].sum()


def written_copy(z, b):
    doubled = 2 * z
    view = doubled.view(-1, VOCABULARY)
    doubled.mul_(0.3)
    return F.cross_entropy(view, b["labels"][0]) + cross_entropy(z, b)


def without_gradients_first(z, b):
    with torch.no_grad():
        top = z.amax()
    return cross_entropy(z, b) * top


def in_inference_mode_first(z, b):
    with torch.inference_mode():
        z.amax()
    return cross_entropy(z, b)


def contiguous_without_gradients(z, b):
    with torch.no_grad():
        z = z.contiguous()
    return cross_entropy(z, b)


def computed_after_a_checkpoint_used_them(z, b):
    capped = z.tanh()
    return checkpoint(lambda: cross_entropy(capped, b).sin(), use_reentrant=False) + z.sin().mean()


def in_nested_checkpoints(z, b):
    def outer(x):
        return checkpoint(lambda: (x * z).tanh().mean(), use_reentrant=False).sin()

    return checkpoint(outer, z.tanh(), use_reentrant=False)


OTHER_USES = {
    "in inference mode first": in_inference_mode_first,
    "contiguous without gradients": contiguous_without_gradients,
    "computed after a checkpoint used them": computed_after_a_checkpoint_used_them,
    "a further vmap's closure": lambda z, b: torch.vmap(lambda t: (z * t).sin().sum())(
        OFFSETS[0, :2]
    ).sum(),
    "nested checkpoints": in_nested_checkpoints,
    "selective checkpoint's closure": lambda z, b: checkpoint(
        lambda: z.sin().sum(), use_reentrant=False, context_fn=_selective
    ),
    "written view": written_view,
    "written copy": written_copy,
    "both ways": used_both_ways,
    "without gradients first": without_gradients_first,
    "class weights": lambda z, b: cross_entropy(z, b, weight=(OFFSETS[0] + 2).to(z.dtype)),
    "soft labels": lambda z, b: F.cross_entropy(z[0], (z[0].detach() / 3).softmax(1)),
    "part of the vocabulary": lambda z, b: F.cross_entropy(z[0, :, 1:], b["tokens"][0] % 9),
    "softmax over tokens": lambda z, b: gathered(z.log_softmax(1), b).sum(),
    "two labels": lambda z, b: z.gather(-1, b["tokens"][..., None].expand(-1, -1, 2)).sin().sum(),
    "reshaped across tokens": lambda z, b: z.reshape(VOCABULARY, -1).logsumexp(-1).sum(),
    "learned temperature": lambda z, b: cross_entropy(z / z[0, 0, 0].exp(), b),
    "two softcaps": lambda z, b: cross_entropy(z.tanh().tanh(), b),
    "float64": lambda z, b: cross_entropy(z.double(), b).float(),
    "checkpoint's argument": lambda z, b: (
        checkpoint(cross_entropy, z, b, use_reentrant=False) + z.sin().mean()
    ),
    "checkpoint's closure": lambda z, b: checkpoint(lambda: z.sin().sum(), use_reentrant=False),
}


@pytest.mark.parametrize("kind", ["frozen", "tied"])
@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_computes_the_logits(name, kind):
    def loss_fn(model, batch):
        return OTHER_USES[name](model(batch["tokens"]), batch)

    model, batch = LanguageModel(kind), sentences(5)
    expected = loop_grads(loss_fn, model, batch)
    with LogitsWatch() as watch:
        assert_like_the_loop(loss_fn, model, batch, expected)
    assert watch.tokens == 25


STEPS = [
    lambda z: z.clone(),
    lambda z: z.contiguous(),
    lambda z: z * 0.7,
    lambda z: -z,
    lambda z: z.tanh(),
    lambda z: z + OFFSETS[0].to(z.dtype),
    lambda z: z.log_softmax(-1),
    lambda z: z.detach(),
    lambda z: z[..., 1:, :] if z.shape[-2] > 1 else z,
    lambda z: z[None],
    lambda z: z.flatten(0, -2),
    lambda z: z.chunk(2, -2)[-1],
    lambda z: z.transpose(0, -1).unsqueeze(1).transpose(0, -1),
    lambda z: z.mul_(0.5),
    lambda z: z[..., :9].zero_() is None or z,
]


@pytest.mark.filterwarnings("ignore:.*one example at a time, because it writes into")
@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", range(240))
def test_random_uses_of_logits(seed):
    def loss_fn(model, batch):
        choose, made = random.Random(seed).choice, [model(batch["tokens"])]
        for _ in range(6):
            made.append(choose(STEPS)(choose(made)))
        rows = [x.reshape(-1, VOCABULARY) * 1.0 for x in (made[0], choose(made), made[-1])]
        return sum(F.cross_entropy(x, batch["tokens"][0, : len(x)]) for x in rows)

    model, batch = LanguageModel("tied"), sentences(5)
    try:
        expected = loop_grads(loss_fn, model, batch)
    except RuntimeError as error:
        if "inplace" not in str(error):
            raise
        pytest.skip("torch refuses this program's write")
    assert_like_the_loop(loss_fn, model, batch, expected)


def test_the_hidden_states_may_change_before_the_loss():
    def loss_fn(model, batch):
        hidden = model.hidden(batch["tokens"])
        logits = model.head(hidden)
        hidden.mul_(3)
        return cross_entropy(logits, batch) + hidden.sin().mean()

    assert_right_without_logits(loss_fn, LanguageModel("frozen"), sentences(5))


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_constant_bias_may_change_before_the_loss(is_added, is_computed):
    def loss_fn(model, batch):
        hidden, weight = model.hidden(batch["tokens"]), model.head.weight
        offsets = OFFSETS[0].to(hidden.dtype, copy=True)
        logits = model.head(hidden) + offsets if is_added else F.linear(hidden, weight, offsets)
        offsets.data.mul_(3)  # This leaves its version as it is.
        return cross_entropy(logits.sin() if is_computed else logits, batch)

    assert_like_the_loop(loss_fn, LanguageModel(), sentences(5))


def test_a_constant_weight_that_changes_before_the_loss_takes_the_loop():
    def loss_fn(model, batch):
        hidden, weight = model.hidden(batch["tokens"]), model.head.weight.detach().clone()
        with torch.no_grad():
            logits = F.linear(hidden, weight)
        weight.mul_(3)
        return cross_entropy(logits, batch) * hidden.sin().sum()

    with pytest.warns(UserWarning, match="changes a head's weight"):
        assert_like_the_loop(loss_fn, LanguageModel("frozen"), sentences(5))


def test_logits_are_computed_as_autocast_was_when_the_head_ran():
    def loss_fn(model, batch):
        with torch.autocast("cpu"):
            logits = model(batch["tokens"])
        return logits.sin().sum(), logits

    model, batch = LanguageModel(), sentences(5)
    _, logits = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=1, has_aux=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(logits[:, 0], model(batch["tokens"]))


def test_logits_as_aux_and_kept_by_a_side_effect():
    model, batch, kept = LanguageModel(), sentences(5), []

    def loss_fn(model, batch):
        kept.append(model(batch["tokens"]))
        logits = model(batch["tokens"])
        return cross_entropy(logits, batch), logits

    _, logits = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=1, has_aux=True)
    torch.testing.assert_close(logits[:, 0], model(batch["tokens"]))
    with pytest.raises(RuntimeError, match="has_aux"):
        kept[0].sum()


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("use", ["loss", "layer"])
def test_logits_of_an_earlier_microbatch_are_refused(use, is_computed):
    model, cache = LanguageModel(), []

    def loss_fn(model, batch):
        cache.append(logits := model(batch["tokens"]))
        if is_computed:
            logits.sin()
        if use == "layer" and len(cache) > 1:
            return cross_entropy(logits, batch) + (cache[0] @ model.head.weight).sum()
        return cross_entropy(logits, batch) + cross_entropy(cache[0], batch)

    with pytest.raises(RuntimeError, match="kept by a side effect"):
        clipped_grad_sum(loss_fn, model, sentences(5, 4), max_grad_norm=1, microbatch_size=2)


def test_computed_logits_do_not_keep_the_steps_before_them():
    def loss_fn(model, batch):
        logits = model(batch["tokens"])
        first = weakref.ref(logits)
        for _ in range(1200):  # That is also deeper than Python recurses.
            logits = -logits
        loss = logits.sin().sum()
        return loss, torch.tensor(first() is None)

    _, is_freed = clipped_grad_sum(
        loss_fn, LanguageModel(), sentences(5), max_grad_norm=1, has_aux=True
    )
    assert is_freed.all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_with_the_embedding(kind):
    def loss_fn(model, batch):
        return cross_entropy(model.hidden(batch["tokens"]) @ model.head.weight.T, batch)

    assert_right_without_logits(loss_fn, LanguageModel(kind), sentences(5))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks it")
@pytest.mark.parametrize("is_chunked", [False, True])
def test_linear_cross_entropy(is_chunked):
    model, options = LanguageModel(), torch.nn.LinearCrossEntropyOptions() if is_chunked else None
    model.head = torch.nn.LinearCrossEntropyLoss(WIDTH, VOCABULARY, bias=True, options=options)

    def loss_fn(model, batch):
        return model.head(model.hidden(batch["tokens"])[0], batch["labels"][0])

    assert_right_without_logits(loss_fn, model, sentences(5))


def test_a_reference_model():
    reference = LanguageModel()

    def loss_fn(model, batch):
        with torch.no_grad():
            before = gathered(reference(batch["tokens"]).log_softmax(-1), batch)
        return preference(gathered(model(batch["tokens"]).log_softmax(-1), batch) - before, batch)

    assert_right_without_logits(loss_fn, LanguageModel("tied"), sentences(5))


def _selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize("options", [{}, {"context_fn": _selective}, {"use_reentrant": True}])
@pytest.mark.parametrize("ends_at_logits", [False, True])
def test_within_a_checkpoint(options, ends_at_logits):
    def loss_fn(model, batch):
        def rest(x):
            logits = model.head(model.mix(x).tanh())
            return logits if ends_at_logits else cross_entropy(logits, batch).sqrt()

        x = model.embed(batch["tokens"])
        is_ours = x.dtype == torch.float32  # The float64 loop cannot take a reentrant checkpoint.
        out = checkpoint(rest, x, **{"use_reentrant": False} | options) if is_ours else rest(x)
        return cross_entropy(out, batch) if ends_at_logits else out

    assert_right_without_logits(loss_fn, LanguageModel("tied"), sentences(5))


def test_logits_stay_deferred_past_a_checkpoint_that_does_not_use_them():
    def loss_fn(model, batch):
        chosen = model(batch["tokens"])
        hidden = checkpoint(model.hidden, batch["tokens"].flip(1), use_reentrant=False)
        return cross_entropy(chosen, batch) - cross_entropy(model.head(hidden), batch) / 2

    assert_right_without_logits(loss_fn, LanguageModel("tied"), sentences(5))


def test_logits_as_an_operand_of_cond():
    def loss_fn(model, batch):
        operands = (model(batch["tokens"]),)
        return torch.cond(torch.tensor(True), lambda z: z.sin(), lambda z: z.cos(), operands).sum()

    model, batch = LanguageModel(), sentences(5)
    expected = loop_grads(lambda model, batch: model(batch["tokens"]).sin().sum(), model, batch)
    assert_like_the_loop(loss_fn, model, batch, expected)


@pytest.mark.parametrize("name", ["argmax", "logsumexp", "gather"])
def test_a_gpu_is_not_waited_for_where_no_token_is_ignored(name, monkeypatch):
    def loss_fn(model, batch):
        hidden = model.hidden(batch["tokens"])
        logits = model.head(hidden)
        values = gathered(logits, batch) if name == "gather" else getattr(logits, name)(-1)
        return (values * hidden[..., 0]).sum()

    read, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: read.append(x) or tolist(x))
    per_sample_grads(loss_fn, LanguageModel("frozen"), sentences(14))
    assert not [x for x in read if x.shape == (5,)]


def test_a_checkpoint_may_not_overwrite_logits_that_autograd_needs():
    def loss_fn(model, batch):
        capped = model(batch["tokens"]).tanh()
        return checkpoint(lambda: capped.mul_(2).sum(), use_reentrant=False)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        per_sample_grads(loss_fn, LanguageModel(), sentences(5))


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_label_out_of_range_raises(label):
    batch = sentences(5)
    batch["labels"][2, 1] = label
    with pytest.raises(IndexError, match="out of bounds"):
        clipped_grad_sum(next_token_loss, LanguageModel(), batch, max_grad_norm=1)


SIZES = {"vocab_size": 131, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


@pytest.mark.parametrize(
    ("model_type", "task", "settings"),
    [
        ("llama", "CausalLM", SIZES | HEADS),
        ("gemma2", "CausalLM", SIZES | HEADS | {"final_logit_softcapping": 0.5}),
        ("cohere", "CausalLM", SIZES | HEADS | {"eos_token_id": 2}),
        ("granite", "CausalLM", SIZES | HEADS | {"logits_scaling": 3.0}),
        ("bert", "MaskedLM", SIZES | {"num_attention_heads": 2}),
        (
            "bart",
            "Seq2SeqLM",
            {"vocab_size": 131, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
            | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
        ),
    ],
)
def test_unmodified_transformers(model_type, task, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()

    def loss_fn(model, batch):
        return model(batch["tokens"], labels=batch["labels"]).loss

    assert_right_without_logits(loss_fn, model, sentences(7), vocabulary=131)
