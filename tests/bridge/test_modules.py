"""convert on torch's own layers, and on modules that call torch's attention function."""

import itertools

import pytest
import torch
from torch import nn

from tests.bridge.models import Direct, assert_converts, helper, images, outputs_and_grads, tiny_vit
from tests.bridge.support import HAS_TORCHSCRIPT, assert_same_grads, loop_grads
from tests.support import run_python
from torch_bridge import convert, per_sample_grads


def additive(hidden):
    return torch.randn(hidden.shape).masked_fill(hidden, -torch.inf)


CAUSAL = torch.ones(5, 7, dtype=torch.bool).triu(1)
PADDING = torch.arange(7) >= torch.tensor([[7], [4], [2]])
MASKS = {
    "none": {},
    "bool": {"attn_mask": CAUSAL, "key_padding_mask": PADDING},
    "float": {
        "attn_mask": additive(CAUSAL.expand(12, 5, 7)),
        "key_padding_mask": additive(PADDING),
    },
    "hint": {"attn_mask": CAUSAL, "is_causal": True},
    "hint_and_padding": {"attn_mask": CAUSAL, "is_causal": True, "key_padding_mask": PADDING},
}
LAYERS = {
    "plain": {},
    "batch_first": {"batch_first": True},
    "no_bias_own_dims": {"bias": False, "kdim": 6, "vdim": 10},
    "appended_keys": {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
}


@pytest.mark.parametrize(("layer", "masks"), list(itertools.product(LAYERS, MASKS)))
def test_multihead_attention(calls, layer, masks):
    model = nn.MultiheadAttention(16, 4, **LAYERS[layer])
    for p in model.parameters():
        nn.init.normal_(p, std=0.3)
    inputs = [torch.randn(3, n, dim) for n, dim in ((5, 16), (7, model.kdim), (7, model.vdim))]
    inputs = [x if model.batch_first else x.transpose(0, 1) for x in inputs]
    assert_converts(model, *inputs, **MASKS[masks], need_weights=False)
    assert calls == ["cpu", "cpu"]


def test_multihead_attention_unbatched_with_dropout_and_with_weights(calls):
    model, x = nn.MultiheadAttention(16, 4, dropout=0.5).eval(), torch.randn(7, 16)
    converted = assert_converts(model, x, x, x, key_padding_mask=PADDING[1], need_weights=False)
    torch.testing.assert_close(
        converted(x, x, x, average_attn_weights=False), model(x, x, x, average_attn_weights=False)
    )
    assert calls == ["cpu", "cpu"]
    assert not torch.allclose(
        *(converted.train()(x, x, x, need_weights=False)[0] for _ in range(2))
    )
    with pytest.raises(ValueError, match=r"attn_mask must have shape \(7, 7\), got \(1, 7\)"):
        converted(x, x, x, attn_mask=PADDING[:1], need_weights=False)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
@pytest.mark.parametrize(("batch_first", "norm_first"), [(True, False), (False, True)])
def test_transformer(calls, batch_first, norm_first):
    model = nn.Transformer(
        16, 4, 1, 1, 24, dropout=0.0, batch_first=batch_first, norm_first=norm_first
    )
    source, target = (torch.randn((3, n, 16) if batch_first else (n, 3, 16)) for n in (7, 5))
    masks = {
        "tgt_mask": CAUSAL[:, :5],
        "src_key_padding_mask": PADDING,
        "memory_key_padding_mask": PADDING,
    }
    converted = assert_converts(model, source, target, **masks)
    assert calls == ["cpu"] * 6
    with torch.no_grad():  # Where torch has a fast path that skips the attention module.
        torch.testing.assert_close(
            converted.eval()(source, target, **masks), model(source, target, **masks)
        )
    assert calls == ["cpu"] * 9


def test_a_fully_masked_head_is_nan_only_where_torch_forms_the_weights():
    model, x = nn.MultiheadAttention(16, 4), torch.randn(7, 16)
    mask = torch.zeros(4, 7, 7, dtype=torch.bool).index_fill(0, torch.tensor(2), True)
    converted = assert_converts(model, x, x, x, attn_mask=mask, need_weights=False)
    assert converted(x, x, x, attn_mask=mask, need_weights=False)[0].isfinite().all()
    assert all(m(x, x, x, attn_mask=mask)[0].isnan().all() for m in (converted, model))


def test_per_sample_grads_of_an_encoder(calls):
    layer = nn.TransformerEncoderLayer(16, 4, 24, dropout=0.0, batch_first=True)
    model, batch = (
        nn.TransformerEncoder(layer, 2),
        {"src": torch.randn(3, 7, 16), "src_key_padding_mask": PADDING},
    )

    def loss(model, batch):
        return model(**batch).sin().sum()

    expected = loop_grads(loss, model, batch)
    assert_same_grads(per_sample_grads(loss, convert(model).eval(), batch), expected)
    assert calls == ["cpu"] * 4


class ThroughAHelper(nn.Linear):
    def forward(self, x):
        return helper(super().forward(x))


@pytest.mark.parametrize("build", [Direct, lambda: ThroughAHelper(16, 16)])
def test_a_module_that_calls_torchs_function(calls, build):
    model, x = build(), torch.randn(3, 7, 16)
    converted = assert_converts(model, x)
    assert calls == ["cpu", "cpu"]
    assert isinstance(converted, type(model))
    convert(converted, implementation="cuda_emulator")(x)
    assert calls == ["cpu", "cpu", "cuda_emulator"]


@pytest.mark.parametrize(
    "build", [Direct, lambda: nn.TransformerEncoderLayer(16, 4, 24, dropout=0.0)]
)
def test_a_converted_module_compiles_whole(calls, build):
    model, x = convert(build()), torch.randn(3, 7, 16)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outputs_and_grads(compiled, x), outputs_and_grads(model, x))
    assert calls == ["cpu"] * 4


def test_an_error_in_forward_leaves_torch_as_it_was(calls):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        convert(Direct())(torch.randn(3, 7, 15))
    helper(torch.randn(3, 7, 16))
    assert calls == []


UNPICKLE = """
import sys, torch
model, inputs, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close([model[0](inputs[0]).logits, model[1](inputs[1])], expected)
from torch_bridge._attention import passes
print(passes.plan_for.cache_info().currsize)
"""


@pytest.mark.slow
def test_a_converted_model_unpickles_in_a_new_process(tmp_path):
    model = convert(nn.ModuleList([tiny_vit(), nn.TransformerEncoderLayer(16, 4, 24)]).eval())
    inputs = [images()["pixel_values"], torch.randn(3, 7, 16)]
    torch.save(
        (model, inputs, [model[0](inputs[0]).logits, model[1](inputs[1])]), tmp_path / "model.pt"
    )
    assert run_python("-c", UNPICKLE, tmp_path / "model.pt").stdout.strip() == "2"
    stored = (tmp_path / "model.pt").read_bytes()
    for name in (
        b"torch_bridge._intercept\nnew_converted",
        b"torch_bridge._convert\n_Registration",
    ):
        assert name in stored  # Earlier releases' files name these too.


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
def test_a_diffusers_unets_backward_and_trace(calls, tmp_path):
    diffusers = pytest.importorskip("diffusers")  # Not on every GPU machine.
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    model.register_forward_hook(lambda module, inputs, output: output.sample)

    def inputs():
        return torch.randn(2, 4, 8, 8), torch.tensor([3, 700]), torch.randn(2, 5, 12)

    converted = assert_converts(model, *inputs())
    assert calls == ["cpu"] * 16  # Four blocks, self- and cross-attention, two passes.
    if not HAS_TORCHSCRIPT:
        return
    torch.jit.trace(converted, inputs()).save(tmp_path / "unet.pt")
    new, loaded = inputs(), torch.jit.load(tmp_path / "unet.pt")
    assert str(loaded.inlined_graph).count("jaxattn::attention") == 8
    torch.testing.assert_close(
        outputs_and_grads(loaded, *new), outputs_and_grads(model, *new), rtol=1e-4, atol=1e-4
    )
