"""The masks that a converted transformers model gets."""

import copy

import pytest
import torch
import transformers as tf
from transformers import masking_utils
from transformers.models.llama.modeling_llama import eager_attention_forward

from tests.bridge.models import LLAMA, MODELS, PADDING, model_loss
from tests.bridge.support import assert_same_grads, loop_grads
from tests.support import run_python
from torch_bridge import convert, per_sample_grads, register_with_transformers
from torch_bridge._convert import transformers_attention, transformers_masks
from torch_bridge._convert.band import band_of
from torch_bridge._convert.transformers_masks import make_mask

ARGUMENTS = {
    "batch_size": 7,
    "q_length": 4,
    "kv_length": 7,
    "q_offset": 3,
    "kv_offset": 0,
    "attention_mask": PADDING.bool(),
    "mask_function": masking_utils.sliding_window_causal_mask_function(3),
}


def mask_of(before):
    model = MODELS["llama"]()
    model.set_attn_implementation(before)
    return make_mask(**ARGUMENTS, config=convert(model).config)


@pytest.mark.parametrize("before", ["sdpa", "eager"])
def test_a_model_that_computes_with_its_mask_sees_the_one_it_had(before):
    mask = mask_of(before)
    dense = tf.AttentionMaskInterface()[before](**ARGUMENTS, allow_is_causal_skip=False)
    assert isinstance(mask, torch.Tensor)
    assert (mask.shape, mask.dtype, mask.device) == (dense.shape, dense.dtype, dense.device)
    assert mask.detach().contiguous().dense is None
    for use in (
        lambda m: m[..., :5],
        lambda m: 1 - m.float(),
        lambda m: m == 0,
        lambda m: m.mT,
        lambda m: torch.cat([m, m]),
        copy.deepcopy,
    ):
        assert torch.equal(use(mask), use(dense))
    assert band_of(mask).window == (2, 0)


def test_a_write_into_the_mask_is_honoured():
    model, tokens = MODELS["llama"]().eval(), torch.randint(1, 50, (2, 7))
    unchanged = model(tokens).logits

    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][:, 0, 3:][..., 1] = -torch.inf

    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    expected = model(tokens).logits
    assert not torch.allclose(expected, unchanged)
    torch.testing.assert_close(convert(model)(tokens).logits, expected)


@pytest.mark.parametrize("labelled", ["real_tokens", "padding_too"])
@pytest.mark.parametrize(
    ("name", "before"),
    [
        *((name, "eager") for name in ("bert", "gemma2", "llama", "mistral", "t5")),
        *((name, "sdpa") for name in ("llama", "t5")),
    ],
)
def test_a_loss_that_reads_a_row_without_keys_equals_the_originals(name, before, labelled):
    model, tokens = MODELS[name]().eval(), torch.randint(1, 50, (7, 7))
    for part in model.modules():
        if isinstance(part, tf.PreTrainedModel):
            part.set_attn_implementation(before)
    labels = tokens.masked_fill(PADDING == 0, -100) if labelled == "real_tokens" else tokens
    batch = {"input_ids": tokens, "attention_mask": PADDING.clone(), "labels": labels}
    if name == "t5":
        batch |= {"decoder_attention_mask": PADDING, "decoder_input_ids": tokens}
    if name == "bert":
        batch["attention_mask"][0] = 0  # Only then has a bidirectional model such rows.
    expected = loop_grads(model_loss, model, batch, torch.float32)
    assert_same_grads(per_sample_grads(model_loss, convert(model), batch), expected)


def test_right_padding_needs_no_call_for_empty_rows(calls):
    convert(MODELS["llama"]())(torch.randint(1, 50, (5, 7)), attention_mask=PADDING[:5])
    assert calls == ["cpu"] * 2


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bool), ("gpt_oss", torch.float32)])
def test_a_model_built_fused_gets_a_boolean_mask_only_if_it_declares_support(kind, dtype):
    register_with_transformers()
    config = tf.AutoConfig.for_model(kind, **LLAMA, head_dim=8, num_local_experts=4)
    model = tf.AutoModel.from_config(config, attn_implementation="jaxattn")
    assert make_mask(**ARGUMENTS, config=model.config).dtype == dtype


BLOCKS = torch.tensor([[-1, 0, 0, 0, -1, 1, 1]]).expand(7, 7).clone()
BLOCKS[2:] = BLOCKS[2:].roll(2, -1)
UNRECOGNISED = {
    "chunked": masking_utils.chunked_causal_mask_function(3, (PADDING.cumsum(-1) == 0).sum(-1)),
    "image tokens": masking_utils.or_masks(
        masking_utils.causal_mask_function, masking_utils.blockwise_overlay(BLOCKS)
    ),
    "by head": lambda b, h, q, k: (q + k + h) % 3 == 0,
    "a window": lambda b, h, q, k: (q - k < 2) & (k - q < 3),
    "fully masked rows": lambda b, h, q, k: (q > 4) & (k < q),
}


def attention_under(mask, before):
    """Returns what our entry in the attention interface gives, and what the original one gives."""
    model = MODELS["llama"]()
    model.set_attn_implementation(before)
    module, arguments = convert(model).model.layers[0].self_attn, ARGUMENTS | mask
    query, key, value = torch.randn(7, 4, 4, 8), *torch.randn(2, 7, 2, 7, 8)
    originals = {"sdpa": tf.AttentionInterface()["sdpa"], "eager": eager_attention_forward}
    dense = tf.AttentionMaskInterface()[before](**arguments, allow_is_causal_skip=False)
    ours = tf.AttentionInterface()["jaxattn"], make_mask(**arguments, config=model.config)
    return [
        attend(module, query, key, value, mask, scaling=0.3)[0]
        for attend, mask in (ours, (originals[before], dense))
    ]


@pytest.mark.parametrize("before", ["sdpa", "eager"])
@pytest.mark.parametrize("offset", [3, torch.tensor(2)])
@pytest.mark.parametrize("name", UNRECOGNISED)
def test_an_unrecognised_function_is_fused_and_never_made_dense(name, offset, before, monkeypatch):
    monkeypatch.setattr(transformers_attention, "densified", lambda _: pytest.fail("it is dense"))
    mask = {"mask_function": UNRECOGNISED[name], "q_offset": offset}
    torch.testing.assert_close(*attention_under(mask, before))


def test_a_function_that_is_itself_a_dense_lookup_stays_a_dense_mask():
    table = torch.rand(7, 7) < 0.5
    mask = {"mask_function": lambda b, h, q, k: table[q, k]}
    assert type(make_mask(**ARGUMENTS | mask)) is torch.Tensor
    torch.testing.assert_close(*attention_under(mask, "sdpa"))


def window_off_by_one(sliding_window):
    return lambda b, h, q, k: k >= q - sliding_window


def window_with_sinks(sliding_window):
    return lambda b, h, q, k: (k > q - sliding_window) | (k == 0)


def sequences_in_pairs(ids):
    return lambda b, h, q, k: ids[b, q] // 2 == ids[b, k] // 2


@pytest.mark.parametrize("changed", [window_off_by_one, window_with_sinks])
def test_a_release_that_changes_a_known_function_is_followed(changed, monkeypatch):
    monkeypatch.setattr(transformers_masks, "_CAUSAL_WINDOW", changed(1).__code__)
    function = masking_utils.and_masks(changed(3), masking_utils.causal_mask_function)
    assert transformers_masks._window_of(function) == (2, 0)
    torch.testing.assert_close(*attention_under({"mask_function": function}, "sdpa"))


def test_packing_is_confirmed_too(monkeypatch):
    def band_for(same_sequence):
        function = masking_utils.and_masks(ARGUMENTS["mask_function"], same_sequence(BLOCKS))
        packed = {"mask_function": function, "q_length": 7, "q_offset": 0, "attention_mask": None}
        return band_of(make_mask(**ARGUMENTS | packed))

    assert band_for(masking_utils.packed_sequence_mask_function).segments is not None
    monkeypatch.setattr(transformers_masks, "_SAME_SEQUENCE", sequences_in_pairs(None).__code__)
    assert band_for(sequences_in_pairs).has_function


def llama4():
    options = {"attention_chunk_size": 3, "intermediate_size_mlp": 48, "moe_layers": []}
    return tf.Llama4ForCausalLM(tf.Llama4TextConfig(**LLAMA, **options, head_dim=8)).eval()


@pytest.mark.parametrize("before", ["sdpa", "eager"])
def test_chunked_attention_has_the_originals_per_sample_gradients(before, operand_names):
    model, tokens = llama4(), torch.randint(1, 50, (7, 7))
    model.set_attn_implementation(before)
    batch = {"input_ids": tokens, "attention_mask": PADDING, "labels": tokens}
    expected = loop_grads(model_loss, model, batch, torch.float32)
    assert_same_grads(per_sample_grads(model_loss, convert(model), batch), expected)
    assert "blocks" in operand_names


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_chunked_attention_generates_and_compiles(cache, operand_names):
    model, tokens = llama4(), torch.randint(1, 50, (2, 7))
    options = {"attention_mask": PADDING[5:], "max_new_tokens": 5, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    expected = model.generate(tokens, **options).logits
    torch.testing.assert_close(convert(model).generate(tokens, **options).logits, expected)
    operand_names.clear()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found = compiled(tokens, attention_mask=PADDING[5:], use_cache=False).logits
    assert "blocks" in operand_names
    torch.testing.assert_close(found, model(tokens, attention_mask=PADDING[5:]).logits)


RENAMED = """
import importlib, sys, types, torch, transformers
from tests.bridge.models import MODELS, PADDING
from torch_bridge import convert
from torch_bridge._convert import transformers_attention, transformers_masks

real, tokens = vars(transformers.masking_utils), torch.randint(1, 50, (7, 7))
source = open(transformers_masks.__file__).read()
used = [name for name in real if f'"{name}"' in source]
models = [MODELS[name]().eval() for name in ("bert", "mistral")]
expected = [model(tokens, attention_mask=PADDING).logits for model in models]
for missing in [*([name] for name in used), real]:
    kept = {name: x for name, x in real.items() if name not in missing}
    sys.modules["transformers"].masking_utils = types.SimpleNamespace(**kept)
    importlib.reload(transformers_masks)
    importlib.reload(transformers_attention)
    actual = [convert(model)(tokens, attention_mask=PADDING).logits for model in models]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
print(len(used), transformers_masks._CAUSAL)
"""


@pytest.mark.slow
def test_a_release_that_renames_mask_functions_is_still_right():
    assert run_python("-c", RENAMED).stdout.split() == ["7", "None"]


def test_a_release_that_renames_an_argument_gets_a_dense_mask():
    arguments = {name: x for name, x in ARGUMENTS.items() if name != "kv_offset"}
    assert type(make_mask(**arguments)) is torch.Tensor
