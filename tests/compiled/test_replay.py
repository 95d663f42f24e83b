"""A replay gives what the loop gives, for any batch, and holds nothing of an earlier one."""

import copy
import functools
import gc
import pickle
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_bridge
from tests.bridge import tiny_models
from tests.bridge.models import MODELS, lora, model_loss
from tests.bridge.support import assert_same_grads, loop_grads
from tests.compiled.support import assert_right, compiled, fresh_batch, mlp, plain_loop
from tests.per_sample import heads
from tests.per_sample.layer_cases import CASES
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    assert_like_the_loop,
    loss,
    text,
)
from torch_bridge import clipped_grad_sum, convert, factored_grads, per_sample_grads
from torch_bridge._per_sample import notices
from torch_bridge._per_sample.compiled import cache


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(5)
def test_every_kind_of_layer(name, device, python_runs):
    """Five examples are padded to eight."""
    make_model, make_input, _ = CASES[name]
    model, batch = make_model().to(device), {"x": make_input().to(device)}
    expected = loop_grads(loss, model, batch)
    if "attention" in name:
        convert(model)
    clipped_grad_sum(compiled(loss), model, {"x": make_input().to(device)}, max_grad_norm=1)
    per_sample_grads(compiled(loss), model, {"x": make_input().to(device)})
    assert_like_the_loop(compiled(loss), model, batch, expected)
    assert python_runs == [8, 8]


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tokens", [3, 14])
@pytest.mark.parametrize("kind", ["frozen", "trained", "tied"])
@pytest.mark.sampled(3)
def test_a_head_whose_logits_never_exist(kind, tokens, backend, monkeypatch, python_runs):
    heads.count_every_head_as_large(monkeypatch)
    loss_fn = torch_bridge.compile(heads.next_token_loss, backend, fullgraph=True)
    model = heads.LanguageModel(kind, True)
    clipped_grad_sum(loss_fn, model, heads.sentences(tokens), max_grad_norm=1)
    for p in model.parameters():
        p.data = p.data * 0.9
    batch = {name: x.flip(0) for name, x in heads.sentences(tokens).items()}
    found = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=1)
    assert_clipped_like(found, loop_grads(heads.next_token_loss, model, batch), 1)
    assert python_runs == [8]
    (traces,) = next(iter(cache._caches[model].values()))._traces.values()
    steps = traces.kept[0].replay._graph.steps
    assert torch.ops.jaxattn.token_values.default in [x.operator for x in steps]


def recurrent(kind):
    return Function(lambda m, x: m.layer(x)[0], layer=kind(4, 24, 2, batch_first=True))


def with_a_score_function():
    def forward(m, x):
        x = m.layer(x)[:, None]
        return torch_bridge.flex_attention(x, x, x, lambda s, b, h, q, k: s + m.table[q - k + 4])

    return Function(forward, layer=nn.Linear(4, 8), table=(9,))


SPECIAL_RULES = {
    "GRU": lambda: recurrent(nn.GRU),
    "LSTM": lambda: recurrent(nn.LSTM),
    "normalised": lambda: nn.Sequential(
        nn.Linear(4, 40), nn.utils.parametrizations.weight_norm(nn.Linear(40, 40))
    ),
    "score function": with_a_score_function,
}


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SPECIAL_RULES)
def test_layers_with_rules_of_their_own(name, backend, python_runs, monkeypatch):
    if backend != "eager":  # torch cannot compile oneDNN's LSTM, so that would be replayed eagerly.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, loss_fn = SPECIAL_RULES[name](), torch_bridge.compile(loss, backend, fullgraph=True)
    for _ in range(2):
        clipped_grad_sum(loss_fn, model, fresh_batch(3), max_grad_norm=1)
    for p in model.parameters():
        p.data.mul_(0.9)
    python_runs.clear()
    found = clipped_grad_sum(loss_fn, model, batch := fresh_batch(3), max_grad_norm=1)
    assert python_runs == []
    assert_clipped_like(
        found, {n: x.double() for n, x in plain_loop(loss, model, batch).items()}, 1
    )


def checkpointed_lora():
    (model := lora()).activation_checkpointing_enable()
    return model


LANGUAGE_MODELS = {name: MODELS[name] for name in ("bert", "gpt2", "llama", "t5")}
LANGUAGE_MODELS |= {"lora": lora, "checkpointed lora": checkpointed_lora}


@pytest.mark.parametrize("is_converted", [True, False])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.sampled(6)
def test_language_models(name, is_converted, calls, python_runs):
    def loss_fn(model, batch):
        return model(**batch, **{} if name == "bert" else {"use_cache": False}).loss

    model = LANGUAGE_MODELS[name]().train("checkpointed" in name)
    ours = convert(copy.deepcopy(model)) if is_converted else model
    for _ in range(2):
        clipped_grad_sum(compiled(loss_fn), ours, text(), max_grad_norm=1)
    traces, batch = len(python_runs), text()
    for p, q in zip(model.parameters(), ours.parameters(), strict=True):
        q.data.copy_(p.data.mul_(0.9))
    calls.clear()
    found = clipped_grad_sum(compiled(loss_fn), ours, batch, max_grad_norm=1)
    assert_clipped_like(found, loop_grads(loss_fn, model, batch), 1)
    assert set(calls) == ({"cpu"} if is_converted else set())
    # Without `convert`, an encoder branches on padding. Its Python runs until the batch is split.
    assert len(python_runs) == traces + (name in ("bert", "t5") and not is_converted)


def test_a_changed_config_of_a_converted_model():
    model, batch = convert(MODELS["gemma2"]().eval()), text()
    for cap in (None, 0.5):
        model.config.final_logit_softcapping = cap
        found = per_sample_grads(compiled(model_loss), model, batch)
        assert_same_grads(found, per_sample_grads(model_loss, model, batch))


@pytest.mark.parametrize(
    ("microbatch_size", "traced"), [(None, [1, 2, 4, 8, 16, 24]), (6, [1, 2, 4, 6])]
)
def test_batches_of_every_size_need_few_traces(microbatch_size, traced, python_runs):
    model, whole = mlp(), fresh_batch(24)
    grads = plain_loop(loss, model, whole)
    for count in range(25):
        batch = {"x": whole["x"][:count]}
        found = factored_grads(compiled(loss), model, batch, microbatch_size=microbatch_size)
        torch.testing.assert_close(
            found.weighted_sum(torch.ones(count)), {n: x[:count].sum(0) for n, x in grads.items()}
        )
    assert python_runs == traced


def test_a_nan_in_the_example_that_pads_a_microbatch_reaches_no_other():
    model, batch = mlp(), fresh_batch(3)
    clean = clipped_grad_sum(compiled(loss), model, {"x": batch["x"][1:]}, max_grad_norm=1)
    batch["x"][0] = torch.nan
    found = clipped_grad_sum(compiled(loss), model, batch, max_grad_norm=1)
    torch.testing.assert_close(found.grads, clean.grads)
    assert found.norms.isnan().tolist() == [True, False, False]


def test_aux(python_runs):
    def loss_fn(model, batch):
        out = model(batch["x"])
        return out.sin().sum(), {"top": out.argmax(-1), "rest": (out.mean(), "name", None, 2.5)}

    model, options = mlp(), {"max_grad_norm": 1, "has_aux": True, "microbatch_size": 4}
    batches = [fresh_batch(7) for _ in range(2)]
    found = [clipped_grad_sum(compiled(loss_fn), model, x, **options) for x in batches]
    assert python_runs == [4]
    for (sums, aux), batch in zip(found, batches, strict=True):
        expected, other = clipped_grad_sum(loss_fn, model, batch, **options)
        assert aux["rest"][1:3] == (["name"] * 7, None)
        torch.testing.assert_close(
            (sums, aux["top"], aux["rest"][::3]), (expected, other["top"], other["rest"][::3])
        )


def test_writes_into_the_batch_a_buffer_and_constants_are_repeated_from_the_start():
    def forward(m, x):
        scratch, constant = torch.zeros(1, 5, 3), torch.tensor([1.0, 2.0, 3.0])
        constant += m.count.add_(1)
        scratch[:, 1:] = m.net(x.mul_(2))[:, 1:].relu_()
        return scratch * constant.unsqueeze_(0)

    model, batch = Function(forward, net=mlp()), fresh_batch()
    model.register_buffer("count", torch.zeros(()))
    x = batch["x"].clone()
    expected = per_sample_grads(loss, model, batch)
    for _ in range(3):
        torch.testing.assert_close(per_sample_grads(compiled(loss), model, batch), expected)
    assert not model.count
    assert batch["x"].equal(x)


def dropping(use_checkpoint):
    def block(m, x):
        hidden = F.dropout(m.first(x), 0.5)[:, None]
        return torch_bridge.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.2)

    def forward(m, x):
        run = functools.partial(checkpoint, use_reentrant=False) if use_checkpoint else None
        hidden = run(block, m, x) if run else block(m, x)
        return m.second(F.dropout(hidden, 0.1))

    return Function(forward, first=nn.Linear(4, 16), second=nn.Linear(16, 3))


@pytest.mark.parametrize("use_checkpoint", [False, True])
def test_dropout_is_drawn_as_without_compile(use_checkpoint, device, python_runs):
    model = dropping(use_checkpoint).to(device)
    batch = {"x": torch.randn(5, 4, device=device).expand(4, 5, 4)}

    def three_calls(loss_fn):
        torch.manual_seed(1)
        return [per_sample_grads(loss_fn, model, batch)["first.weight"] for _ in range(3)]

    found = three_calls(compiled(loss))
    assert len(python_runs) == 1
    torch.testing.assert_close(found, three_calls(loss))
    assert len(torch.cat(found).unique(dim=0)) == 3 * 4


def reachable_from(root):
    """Leaves out what is reached only through a module's globals, or a class."""
    shared = {id(vars(x)) for x in sys.modules.values() if isinstance(x, types.ModuleType)}
    found, pending = {}, [root]
    while pending:
        x = pending.pop()
        if id(x) not in found and id(x) not in shared and not isinstance(x, type):
            found[id(x)] = x
            pending += gc.get_referents(x) if not isinstance(x, types.ModuleType) else ()
    return list(found.values())


def test_two_batches_leave_the_same_trace():
    def loss_fn(model, batch):
        out = model(batch["x"]) * torch.tensor([1.0, 2.0, 3.0])
        return out.sin().sum() if batch["x"].isfinite().all() else out.sum(), out

    def what_stays(model):
        factored_grads(compiled(loss_fn), model, fresh_batch(), has_aux=True)
        held = reachable_from(cache._caches[model])
        code = [x.__code__ for x in held if getattr(x, "__name__", "") == "replay" and callable(x)]
        numbers = sorted(repr(x) for x in held if isinstance(x, float | torch.Tensor))
        return numbers, [(x.co_code, x.co_consts) for x in code]

    first, second = what_stays(mlp()), what_stays(mlp())
    assert first == second
    assert first[1]
    assert [x for x in first[0] if "tensor" in x] == ["tensor([1., 2., 3.])"]


def test_a_trace_keeps_no_model_batch_or_activation_alive():
    def forward(m, x):
        hidden = m.net(x)
        return hidden * held

    held, model, batch = torch.ones(3), Function(None, net=mlp()), fresh_batch()
    model.compute, loss_fn = forward, compiled(loss)
    things = [model, held, batch["x"].untyped_storage(), model.net[0].weight.untyped_storage()]
    references = list(map(weakref.ref, things))
    gc.disable()
    try:
        for _ in range(2):
            clipped_grad_sum(loss_fn, model, batch, max_grad_norm=1)
        model = batch = things = held = None
        assert [x() for x in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_trace_that_is_cut_short_leaves_python_as_it_was(error):
    def loss_fn(model, batch):
        model(batch["x"])
        raise error

    classes = nn.Linear, nn.Sequential, nn.Module, type(compiled(loss))
    before = [dict(vars(x)) for x in classes]
    with pytest.raises(error):
        per_sample_grads(compiled(loss_fn), mlp(), fresh_batch())
    assert [dict(vars(x)) for x in classes] == before
    assert sys.getprofile() is None
    assert_right(compiled(loss), mlp())


@compiled
def decorated_loss(model, batch):
    return loss(model, batch)


def test_it_is_still_an_ordinary_loss():
    assert pickle.loads(pickle.dumps(decorated_loss)) is decorated_loss
    model, batch, loss_fn = mlp(), fresh_batch(), compiled(loss)
    assert loss_fn(model, batch).equal(loss(model, batch))
    assert loss_fn.__name__ == "loss"
    assert torch_bridge.compile(loss_fn, disable=True) is loss
    for other in (copy.deepcopy(loss_fn), pickle.loads(pickle.dumps(loss_fn))):
        assert torch_bridge.verify(other, model, batch).compiled


def test_a_wrapper_is_compiled_with_it(python_runs):
    inner, model = compiled(lambda m, batch, power: loss(m, batch) ** power), mlp()

    @functools.wraps(inner)
    def decorated(model, batch):
        return 3 * inner(model, batch, 2)

    for loss_fn in [decorated, functools.partial(inner, power=3)] * 2:
        assert_right(loss_fn, model)
    assert len(python_runs) == 2


def test_a_replay_repeats_the_warnings_about_the_loss():
    model, batch = mlp(), fresh_batch()
    loss_fn = compiled(lambda m, _: loss(m, batch))
    for _ in range(2):
        with pytest.warns(UserWarning, match="ignores its example"):
            per_sample_grads(loss_fn, model, batch)
        notices._warned.clear()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("method", ["torchao int8", "torchao nf4", "bitsandbytes nf4"])
def test_lora_on_quantised_weights(method, tmp_path, monkeypatch, python_runs):
    from tests.per_sample import test_quantised as cases  # Its libraries are slow to import.

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = cases.quantised(tmp_path, cases.METHODS[method]())
    for _ in range(2):
        per_sample_grads(compiled(model_loss), model, text())
    python_runs.clear()
    found = per_sample_grads(compiled(model_loss), model, batch := text())
    assert python_runs == []
    assert_same_grads(found, cases.in_the_loop(model_loss, model, batch))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # transformers warns of its own defaults.
@pytest.mark.parametrize("kind", ["bart", "gemma3", "gpt_oss", "mixtral", "vit", "wav2vec2"])
def test_other_kinds_of_transformer(kind, python_runs):
    model, batch = tiny_models.build(kind)
    convert(model)
    for _ in range(2):
        clipped_grad_sum(compiled(tiny_models.loss), model, batch, max_grad_norm=1)
    for p in model.parameters():
        p.data.mul_(0.9)
    python_runs.clear()
    batch = {name: x.flip(0) for name, x in batch.items()}
    found = clipped_grad_sum(compiled(tiny_models.loss), model, batch, max_grad_norm=1)
    assert python_runs == []
    expected = clipped_grad_sum(tiny_models.loss, model, batch, max_grad_norm=1)
    torch.testing.assert_close(found, expected)
