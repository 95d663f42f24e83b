"""convert and per_sample_grads, on tiny models with random weights."""

import copy

import pytest
import torch
import transformers
from torch import nn

from tests.bridge.models import images, model_loss, tiny_vit
from tests.bridge.support import assert_same_grads, loop_grads
from torch_bridge import convert, per_sample_grads


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_a_converted_vit_gives_the_loops_gradients(device, calls, microbatch_size):
    model, batch = tiny_vit().to(device), images(3, device)
    expected = loop_grads(model_loss, model, batch)
    assert calls == []
    assert_same_grads(
        per_sample_grads(model_loss, convert(model), batch, microbatch_size=microbatch_size),
        expected,
    )
    assert calls == [device] * (8 if microbatch_size else 4)  # Two layers, two passes.
    assert all(p.grad is None for p in model.parameters())


def test_the_cuda_kernels_give_the_same_vit_gradients(calls):
    model, batch = tiny_vit(), images()
    expected = loop_grads(model_loss, model, batch)
    assert_same_grads(
        per_sample_grads(model_loss, convert(model, implementation="cuda_emulator"), batch),
        expected,
    )
    assert calls == ["cuda_emulator"] * 4


def test_convert_keeps_the_model_and_leaves_others_alone(calls):
    model, batch = nn.ModuleDict({"wrapped": tiny_vit()}), images()
    stock, parameters, keys = (
        copy.deepcopy(model),
        list(model.parameters()),
        list(model.state_dict()),
    )
    assert convert(model) is model
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    expected = stock["wrapped"](**batch).logits
    assert calls == []
    torch.testing.assert_close(copy.deepcopy(model)["wrapped"](**batch).logits, expected)
    assert calls == ["cpu", "cpu"]


def test_dropout_is_independent_for_each_example():
    model = convert(tiny_vit(attention_probs_dropout_prob=0.5))
    batch = {name: x.expand(4, *x.shape[1:]) for name, x in images(1).items()}
    assert (
        len(per_sample_grads(model_loss, model.train(), batch)["classifier.bias"].unique(dim=0))
        == 4
    )


def test_attention_weights_are_refused_by_name():
    with pytest.raises(ValueError, match="cannot honour output_attentions=True"):
        convert(tiny_vit())(**images(), output_attentions=True)


def test_an_unknown_tensor_argument_is_refused_by_name():
    with pytest.raises(ValueError, match="cannot honour the argument 'head_mask' of ViT"):
        convert(tiny_vit())(**images(), head_mask=torch.ones(4))


def test_what_cannot_be_converted_is_named_and_nothing_changes():
    with pytest.raises(ValueError, match="found no attention to convert in Linear"):
        convert(nn.Linear(2, 2))
    bloom = transformers.BloomModel(
        transformers.BloomConfig(vocab_size=50, hidden_size=8, n_layer=1, n_head=2)
    )
    with pytest.raises(ValueError, match=r"in BloomModel\. BloomAttention at 'h\.0\.self_att"):
        convert(bloom)
    model = nn.ModuleList([tiny_vit(), bloom])
    with pytest.raises(ValueError, match="implementation must be None or one of"):
        convert(model, implementation="flash")
    assert model[0].config._attn_implementation == "sdpa"
    with pytest.warns(
        UserWarning, match="some attention was not converted: BloomAttention at '1.h"
    ):
        convert(model)
    assert [part.config._attn_implementation for part in model] == ["jaxattn", "eager"]
