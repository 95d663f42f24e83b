"""Recurrent layers stay factored, and run once for all examples. tests/proofs varies options."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_bridge
from tests.bridge.support import loop_grads
from tests.per_sample.gpu_model import GpuModel, use_gpu_branch
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    assert_factored_like,
    assert_like_the_loop,
    count_pieces,
    length,
)
from torch_bridge import clipped_grad_sum, factored_grads, per_sample_grads, verify
from torch_bridge._compat import packing

VOCABULARY, WIDTH, STEPS = 11, 24, 5


def tagger(layer):
    outputs = layer.hidden_size * (1 + getattr(layer, "bidirectional", False))
    return Function(
        None, table=nn.Embedding(VOCABULARY, WIDTH), layer=layer, head=nn.Linear(outputs, 3)
    )


def sentences(lengths=(5, 2, 4, 1), steps=STEPS):
    is_token = torch.arange(steps) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, VOCABULARY, is_token.shape)
    return {"tokens": tokens * is_token, "labels": (tokens % 3).where(is_token, -100)}


def padded(model, batch):
    logits = model.head(model.layer(model.table(batch["tokens"]))[0])
    return F.cross_entropy(logits.mT, batch["labels"])


def packed(model, batch, total_length=STEPS, dropout=0.0):
    x, lengths = F.dropout(model.table(batch["tokens"]), dropout), (batch["tokens"] > 0).sum(1)
    out, _ = model.layer(rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False))
    logits = model.head(rnn.pad_packed_sequence(out, True, total_length=total_length)[0])
    return F.cross_entropy(logits.mT, batch["labels"]) if total_length else logits.sin().mean()


def by_cell(model, batch):
    state, total = None, 0
    for x in model.table(batch["tokens"]).unbind(1):
        state = model.layer(x, state)
        total = total + model.head(state[0] if isinstance(state, tuple) else state).sin().sum()
    return total


def layer_of(kind, **options):
    return functools.partial(kind, WIDTH, 32, 2, batch_first=True, **options)


CASES = {
    "GRU": (layer_of(nn.GRU), padded),
    "LSTM": (layer_of(nn.LSTM, bidirectional=True), padded),
    "RNN": (layer_of(nn.RNN), padded),
    "packed GRU": (layer_of(nn.GRU, bidirectional=True), packed),
    "packed LSTM": (layer_of(nn.LSTM), packed),
    "GRUCell": (functools.partial(nn.GRUCell, WIDTH, 32), by_cell),
    "LSTMCell": (functools.partial(nn.LSTMCell, WIDTH, 32), by_cell),
}


@pytest.mark.parametrize("name", CASES)
def test_the_weights_keep_their_factors_and_no_call_is_slow(monkeypatch, device, name):
    make, loss_fn = CASES[name]
    model, batch = tagger(make()).to(device), {k: x.to(device) for k, x in sentences().items()}
    expected = loop_grads(loss_fn, model, batch)
    assert_like_the_loop(loss_fn, model, batch, expected)
    assert_factored_like(factored_grads(loss_fn, model, batch, microbatch_size=3), expected)
    report = verify(loss_fn, model, batch)
    assert (report.vectorised, report.slow_calls, report.dense_parameters) == (True, (), ())
    pieces = count_pieces(monkeypatch)
    clipped_grad_sum(loss_fn, model, batch, max_grad_norm=1)
    assert not any(pieces[p] for p in model.layer.parameters() if p.ndim == 2)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bound_holds_in_the_fused_kernel_that_a_gpu_takes(monkeypatch, kind, dtype):
    model, batch = tagger(layer_of(kind)()).to(dtype), sentences([4])
    use_gpu_branch(monkeypatch)
    with GpuModel(truncate=True):
        found = clipped_grad_sum(packed, model, batch, max_grad_norm=0.01)
    assert 0.01 * (1 - 1e-3) <= length(found.grads) <= 0.01 * (1 + 1e-6)
    assert_clipped_like(
        found, loop_grads(packed, model, batch), 0.01, 8 * torch.finfo(dtype).eps + 1e-4
    )


def test_a_gpu_runs_no_operations_of_ours_for_each_step_or_example(monkeypatch):
    def kernels(examples, steps):
        with GpuModel() as counts:
            per_sample_grads(padded, model, sentences([steps] * examples, steps))
        return counts.kernels

    model = tagger(layer_of(nn.LSTM)())  # On a CPU, only this kind is one operator.
    use_gpu_branch(monkeypatch)
    assert kernels(2, 40) == kernels(7, 80)


def test_padding_to_each_examples_own_length_stays_vectorised_through_a_layer():
    model, loss_fn = tagger(layer_of(nn.GRU)()), functools.partial(packed, total_length=None)
    assert_like_the_loop(loss_fn, model, sentences())


def test_a_padding_value_does_not_reach_the_factors_of_an_example_that_has_no_padding():
    def loss_fn(model, batch):
        x = rnn.pack_padded_sequence(batch["x"], batch["lengths"], True)
        return model(rnn.pad_packed_sequence(x, True, -torch.inf)[0]).amax(1).sin().sum()

    batch = {"x": torch.randn(3, STEPS, 2), "lengths": torch.tensor([2, 4, 1])}
    assert_like_the_loop(loss_fn, nn.Linear(2, 3), batch)


def test_packed_tokens_go_through_an_embedding_and_a_head():
    def loss_fn(model, batch):
        lengths = (batch["tokens"] > 0).sum(1)
        tokens, labels = (rnn.pack_padded_sequence(x, lengths, True) for x in batch.values())
        out, _ = model.layer(tokens._replace(data=model.table(tokens.data)))
        return F.cross_entropy(model.head(out.data), labels.data)

    assert_like_the_loop(loss_fn, tagger(layer_of(nn.LSTM)()), sentences())


def test_lengths_after_dropout_are_no_random_branch():
    model, loss_fn = tagger(layer_of(nn.GRU)()), functools.partial(packed, dropout=0.5)
    assert clipped_grad_sum(loss_fn, model, sentences(), max_grad_norm=1).norms.all()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_what_lies_in_the_padding_is_never_read(kind):
    def loss_fn(model, batch):
        x = rnn.pack_padded_sequence(batch["x"], batch["lengths"], True)
        return rnn.pad_packed_sequence(model(x)[0], True, total_length=STEPS)[0].sin().sum()

    batch = {"x": torch.randn(3, STEPS, WIDTH), "lengths": torch.tensor([2, 4, 1])}
    batch["x"][torch.arange(STEPS) >= batch["lengths"][:, None]] = torch.nan
    assert_like_the_loop(loss_fn, layer_of(kind, bidirectional=True)(), batch)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize(
    ("lengths", "total_length", "error", "words"),
    [((3, 0, 2), STEPS, RuntimeError, "greater than 0"), ((3, 5, 2), 4, ValueError, "at least")],
)
def test_torch_refuses_one_examples_bad_length(lengths, total_length, error, words):
    def loss_fn(model, batch):
        x = rnn.pack_padded_sequence(model(batch["x"]), batch["lengths"], True)
        return rnn.pad_packed_sequence(x, True, total_length=total_length)[0].sin().sum()

    def forgiving(model, batch):
        with contextlib.suppress(error):
            return loss_fn(model, batch)
        return model(batch["x"]).sum()

    model, batch = (
        nn.Linear(2, 3),
        {"x": torch.randn(3, STEPS, 2), "lengths": torch.tensor(lengths)},
    )
    with pytest.raises(error, match=words):
        per_sample_grads(loss_fn, model, batch)
    assert_like_the_loop(forgiving, model, batch)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_between_layers_is_each_examples_own_and_the_forward_passes(is_checkpointed):
    """The first layer gives ones, and the second adds up those that dropout has kept."""
    model = nn.RNN(1, 400, 2, "relu", batch_first=True, dropout=0.25)
    for name, p in model.named_parameters():
        nn.init.constant_(p, name in ("bias_ih_l0", "weight_ih_l1"))

    def loss_fn(model, x):
        out = checkpoint(model, x, use_reentrant=False) if is_checkpointed else model(x)
        return out[0][0, 0, 0]

    found = factored_grads(loss_fn, model, torch.zeros(3, 1, 1))
    masks = torch.stack([found.weighted_sum(row)["weight_ih_l1"][0] for row in torch.eye(3)])
    torch.testing.assert_close(masks.sum(1), found.losses)
    torch.testing.assert_close(masks.unique(), torch.tensor([0, 4 / 3]))
    assert ((masks == 0).float().mean(1) - 0.25).abs().max() < 0.1
    assert (masks.corrcoef() - torch.eye(3)).abs().max() < 0.25
    assert factored_grads(loss_fn, model.eval(), torch.zeros(3, 1, 1)).losses.tolist() == [400] * 3


@pytest.mark.parametrize("name", ["GRU", "packed LSTM", "LSTMCell"])
def test_a_selective_checkpoint_that_saves_the_products(name):
    make, loss_fn = CASES[name]
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    selective = functools.partial(checkpoint, loss_fn, use_reentrant=False, context_fn=contexts)
    model, batch = tagger(make()), sentences()
    assert_like_the_loop(selective, model, batch, loop_grads(loss_fn, model, batch))


@pytest.mark.filterwarnings("ignore:.*not compiled")
@pytest.mark.parametrize("name", ["GRU", "LSTM", "packed GRU"])
def test_a_compiled_loss_follows_new_weights_and_lengths(name):
    make, loss_fn = CASES[name]
    model, compiled = tagger(make()), torch_bridge.compile(loss_fn, backend="eager")
    for lengths in [(3, 3, 3), (5, 2, 4), (1, 2, 4)]:
        batch = sentences(lengths)
        assert_like_the_loop(compiled, model, batch, loop_grads(loss_fn, model, batch))
        for p in model.parameters():
            p.data.mul_(1.1)


def test_a_torch_that_packs_in_another_way_costs_only_speed(monkeypatch):
    monkeypatch.setattr(packing.PACKING, "holds", False)
    with pytest.warns(UserWarning, match="one example at a time"):
        assert_like_the_loop(packed, tagger(layer_of(nn.GRU)()), sentences())


def test_weights_that_differ_by_example_take_the_slow_path():
    def loss_fn(model, x):
        weights = [p * x.mean() for p in model.parameters()]
        return torch.gru(x, torch.zeros(1, 1, 3).to(x), weights, True, 1, 0.0, True, False, True)[
            1
        ].sum()

    model, x = nn.GRU(2, 3), torch.randn(3, STEPS, 2)
    assert verify(loss_fn, model, x).slow_calls == ("torch.gru",)
