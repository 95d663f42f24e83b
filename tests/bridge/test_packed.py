"""Jagged tensors and transformers' packed batches, against each sequence by itself."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

from tests.bridge.attention import ours, plain, results
from tests.bridge.models import MODELS, model_loss
from tests.bridge.support import assert_same_grads, loop_grads
from torch_bridge import convert, per_sample_grads

QUERIES, KEYS = [3, 1, 0, 70], [5, 2, 4, 9]


def offsets_of(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device)


def jagged(values, offsets, lengths=None):
    """Gives `[total, heads, dim]` the shape `[batch, heads, ragged, dim]`."""
    nested = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
    return nested.transpose(1, 2) if values.ndim == 3 else nested


def each_alone(query, key, value, keys, **options):
    triples = zip(query.split(QUERIES), key.split(keys), value.split(keys), strict=True)
    outputs = [plain(*(x.movedim(0, -2) for x in triple), **options) for triple in triples]
    return torch.cat([out.movedim(-2, 0) for out in outputs])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("keys", [QUERIES, KEYS], ids=["self", "cross"])
@pytest.mark.parametrize("heads", [(4, 2), ()], ids=["grouped_heads", "no_heads"])
def test_jagged_tensors(device, calls, operand_names, heads, keys, is_causal):
    shapes = [(sum(QUERIES), *heads[:1], 8), (sum(keys), *heads[1:], 8), (sum(keys), *heads[1:], 6)]
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    options = {"is_causal": is_causal, "enable_gqa": bool(heads)}
    rows = offsets_of(QUERIES, device)
    columns = rows if keys is QUERIES else offsets_of(keys, device)

    def together(*tensors):
        query, key, value = map(jagged, tensors, (rows, columns, columns))
        out = ours(query, key, value, **options)
        assert out.shape == (*query.shape[:-1], 6)
        return (out.transpose(1, 2) if heads else out).values()

    expected = results(each_alone, tensors, keys=keys, **options)
    torch.testing.assert_close(results(together, tensors), expected)
    assert calls == [device, device]
    assert operand_names.isdisjoint({"mask", "bias"})


def test_gaps_between_jagged_sequences_affect_nothing():
    offsets, lengths = torch.tensor([9, 1, 6, 12]), torch.tensor([3, 4, 1])
    real, x = torch.tensor([9, 10, 11, 1, 2, 3, 4, 6]), torch.randn(8, 2, 8)
    options = {"is_causal": True, "local_window_size": 1, "return_residual": True}

    def attend(values, *structure):
        nested = jagged(values, *structure)
        out, log_sum_exp = (
            y.transpose(1, 2).values() for y in ours(nested, nested, nested, **options)
        )
        return out + log_sum_exp[..., None]

    def with_gaps(x):
        return attend(torch.full((12, 2, 8), torch.nan).index_copy(0, real, x), offsets, lengths)[
            real
        ]

    expected = results(lambda x: attend(x, offsets_of([3, 4, 1])), [x])
    torch.testing.assert_close(results(with_gaps, [x]), expected)


def test_equal_lengths_at_other_offsets():
    x, lengths = torch.randn(8, 2, 8), torch.tensor([2, 3])
    query, key = (jagged(x, torch.tensor(starts), lengths) for starts in ([0, 2, 8], [5, 1, 8]))
    expected = [plain(q, k, k) for q, k in zip(query.unbind(), key.unbind(), strict=True)]
    torch.testing.assert_close(list(ours(query, key, key).unbind()), expected)
    with pytest.raises(ValueError, match="value must be built on the same offsets"):
        ours(query, key, query)


def test_a_ragged_batch_axis():
    x = torch.randn(5, 2, 7, 8)
    nested = torch.nested.nested_tensor_from_jagged(x, offsets_of([2, 3]))
    torch.testing.assert_close(ours(nested, nested, nested).values(), plain(x, x, x))


class Block(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (2, 4)).transpose(1, 2)
        out = F.scaled_dot_product_attention(heads, heads, heads)
        return x + out.transpose(1, 2).flatten(-2)


@pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:The .grad attribute"
)  # Both are dynamo's.
def test_a_converted_module_on_jagged_tensors_also_compiled(calls):
    model, x, offsets = Block(8, 8), torch.randn(9, 8), offsets_of([4, 2, 3])

    def alone(x):
        heads = [
            nn.Linear.forward(model, part).view(-1, 2, 4).transpose(0, 1)
            for part in x.split([4, 2, 3])
        ]
        return x + torch.cat([plain(h, h, h).transpose(0, 1).flatten(1) for h in heads])

    expected = results(alone, [x])
    torch.testing.assert_close(
        results(lambda x: convert(model)(jagged(x, offsets)).values(), [x]), expected
    )

    def forward(x):
        heads = nn.Linear.forward(model, x).unflatten(-1, (2, 4)).transpose(1, 2)
        return x + ours(heads, heads, heads).transpose(1, 2).flatten(-2)

    torch.compiler.reset()
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results(lambda x: compiled(jagged(x, offsets)).values(), [x]), expected
    )
    assert calls == ["cpu"] * 4


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype")
def test_what_jagged_tensors_exclude_is_named():
    x, other = (jagged(torch.randn(5, 2, 8), offsets_of(n)) for n in ([2, 3], [4, 1]))
    strided = torch.nested.nested_tensor([torch.randn(2, 3, 8)])
    with pytest.raises(TypeError, match=r"query must be a dense .* with layout=torch\.jagged"):
        ours(strided, strided, strided)
    with pytest.raises(TypeError, match=r"layout=torch\.jagged, and key is not"):
        ours(x, x.values(), x)
    with pytest.raises(ValueError, match="value must be built on the same offsets tensor as key"):
        ours(x, x, other)
    with pytest.raises(ValueError, match="nested tensors cannot be combined with attn_mask"):
        ours(x, x, x, torch.zeros(5, 5))
    with pytest.raises(ValueError, match="nested tensors cannot be combined with query_offset"):
        ours(x, x, x, query_offset=1)


def logits_and_grads(model, batches):
    logits = torch.cat([model(**batch).logits for batch in batches], dim=1)
    return logits, torch.autograd.grad(logits.sin().sum(), list(model.parameters()))


@pytest.mark.parametrize(
    ("name", "before", "with_offsets", "use_cache"),
    [
        *((name, "eager", False, False) for name in ("llama", "mistral", "gemma2", "gpt2")),
        ("mistral", "sdpa", True, False),
        ("mistral", "sdpa", True, True),
        ("llama", "flash_attention_2", False, True),
    ],
)
def test_a_flattened_batch(operand_names, name, before, with_offsets, use_cache):
    stock = MODELS[name]().eval()
    examples = [{"input_ids": torch.randint(1, 50, (length,))} for length in (5, 1, 8)]
    expected = logits_and_grads(stock, [{"input_ids": x["input_ids"][None]} for x in examples])
    batch = tf.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)(examples)
    model = copy.deepcopy(stock)
    model.config._attn_implementation = before
    actual = logits_and_grads(convert(model), [batch | {"use_cache": use_cache}])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert operand_names & {"mask", "bias", "query_segments"} == {"query_segments"}


def test_per_sample_grads_of_rows_that_are_packed_differently(operand_names):
    model, tokens = MODELS["mistral"]().eval(), torch.randint(1, 50, (2, 7))
    model.config.use_cache = False
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5, 0]])
    batch = {"input_ids": tokens, "labels": tokens, "position_ids": positions}
    expected = loop_grads(model_loss, model, batch, torch.float32)
    assert_same_grads(per_sample_grads(model_loss, convert(model), batch), expected)
    assert operand_names & {"mask", "bias", "query_segments"} == {"query_segments"}


def test_offsets_of_other_tokens_change_nothing():
    model, tokens = convert(MODELS["llama"]().eval()), torch.randint(1, 50, (1, 7))
    logits = model(
        tokens, cu_seq_lens_q=offsets_of([2, 3]), cu_seq_lens_k=offsets_of([2, 3])
    ).logits
    torch.testing.assert_close(logits, model(tokens).logits)
