"""transformers' text models, against the same model with eager attention."""

import copy

import pytest
import torch
import transformers as tf

from tests.bridge.models import MODELS, PADDING
from tests.bridge.support import assert_same_grads, loop_grads
from torch_bridge import convert, per_sample_grads, register_with_transformers
from torch_bridge._attention import passes


def loss(model, batch):
    decoder = (
        {"decoder_input_ids": batch["input_ids"].flip(1)} if model.config.is_encoder_decoder else {}
    )
    is_real = batch.get("attention_mask", torch.ones(1, 7))
    return (model(**batch, **decoder).logits.sin() * is_real[..., None]).sum()


@pytest.fixture
def mask_elements(monkeypatch):
    """How many elements each mask that reached a kernel has in memory, per example."""
    sizes, run = [], passes.run

    def record(step, tensors):
        if "mask" in tensors:
            mask = tensors["mask"]
            sizes.append(mask.shape[-1] * (mask.shape[-2] if mask.stride(-2) else 1))
        return run(step, tensors)

    monkeypatch.setattr(passes, "run", record)
    return sizes


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_per_sample_grads_equal_the_loop(calls, mask_elements, name, padded):
    model = MODELS[name]().eval()
    batch = {"input_ids": torch.randint(1, 50, (7, 7))} | (
        {"attention_mask": PADDING} if padded else {}
    )
    # In float64, eager attention turns a left-padded row into NaN.
    expected, keys = loop_grads(loss, model, batch, torch.float32), list(model.state_dict())
    assert_same_grads(per_sample_grads(loss, convert(model), batch), expected)
    # Left padding leaves a causal model with empty rows, which take a second call.
    assert calls == ["cpu"] * {"t5": 6, "bert": 4}.get(name, 8 if padded else 4)
    assert set(mask_elements) == ({7} if padded else set())
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "bert"])
def test_generate_with_a_cache(calls, name, cache):
    model = MODELS[name]().eval()
    mask = PADDING[[0, 5, 6]]
    options = {
        "input_ids": torch.randint(2, 50, (3, 7)) * mask,
        "attention_mask": mask,
        "max_new_tokens": 4,
        "pad_token_id": 0,
    }
    options |= {
        "output_logits": True,
        "return_dict_in_generate": True,
        "cache_implementation": cache,
    }
    expected = copy.deepcopy(model).generate(**options)
    torch.testing.assert_close(
        convert(model).generate(**options).logits, expected.logits, rtol=1e-4, atol=1e-4
    )
    assert len(calls) >= 8


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant):
    model = convert(MODELS["gpt2"]()).train()
    batch = {"input_ids": torch.randint(1, 50, (7, 7)), "attention_mask": PADDING}

    def grads():
        torch.manual_seed(1)
        model.zero_grad()
        loss(model, batch).backward()
        return [p.grad for p in model.parameters()]

    expected = grads()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(grads(), expected)


@pytest.mark.parametrize(
    ("name", "before", "count"),
    [("bert", "sdpa", 4), ("llama", "sdpa", 4), ("llama", "jaxattn", 4), ("llama", "eager", 8)],
)
@pytest.mark.sampled(4)
def test_a_converted_model_compiles_whole(calls, name, before, count):
    register_with_transformers()
    model = MODELS[name]().eval()
    model.set_attn_implementation(before)
    model = model if before == "jaxattn" else convert(model)
    batch = {"input_ids": torch.randint(1, 50, (7, 7)), "attention_mask": PADDING}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits)
    assert calls == ["cpu"] * count


def test_attn_implementation_after_one_call(calls, tmp_path):
    model = MODELS["llama"]().eval()
    model.save_pretrained(tmp_path)
    register_with_transformers()
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="jaxattn")
    tokens = torch.randint(1, 50, (2, 7))
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)
    assert calls == ["cpu", "cpu"]
