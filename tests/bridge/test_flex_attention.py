"""flex_attention as a drop-in for torch's: its results, its arguments and its BlockMask."""

import inspect

import pytest
import torch
import torch.nn.attention.flex_attention as torchs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask
from torch.testing import assert_close

from tests.bridge import flex
from tests.bridge.attention import assert_matches_torch
from tests.bridge.flex import BATCH, HEADS, KEYS, QUERIES, VARIANTS, captured, causal, inputs
from torch_bridge import flex_attention, scaled_dot_product_attention


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_has_the_references_results_and_gradients(name, device, calls, operand_names):
    tensors = inputs(device=device) | captured(device=device)
    flex.assert_right(VARIANTS[name], tensors)
    assert calls == [device] * 2
    assert not [x for x in operand_names if x in ("mask", "bias") or x.startswith("dense")]


@pytest.mark.sampled(9)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_in_16_bits_on_each_route(name, dtype, route, device):
    flex.assert_right(VARIANTS[name], inputs(dtype=dtype, device=device) | captured(device=device))


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_on_xla(name):
    flex.assert_right(VARIANTS[name], inputs() | captured(), implementation="xla")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "gates", "documents"])
def test_a_variant_on_the_emulated_cuda_kernels(name, calls):
    tensors = inputs(batch=2, dtype=torch.bfloat16) | captured(batch=2)
    flex.assert_right(VARIANTS[name], tensors, implementation="cuda_emulator")
    assert calls == ["cuda_emulator"] * 2


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_with_its_block_mask_equals_torchs_eager_forward_pass(name, calls):
    tensors, (score_mod, mask_mod) = inputs(), VARIANTS[name](captured())
    block_mask = mask_mod and create_block_mask(mask_mod, BATCH, HEADS, QUERIES, KEYS, "cpu")
    arguments = *tensors.values(), score_mod, block_mask, 0.3, True
    with flex.torchs_eager_code():
        expected = torchs.flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    actual = flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    assert type(actual[1]) is type(expected[1])
    assert_close(actual, expected)
    assert calls == ["cpu"]


def test_it_takes_torchs_arguments_in_torchs_order():
    ours, theirs = (
        inspect.signature(f).parameters for f in (flex_attention, torchs.flex_attention)
    )
    described = [[(x.name, x.kind, x.default) for x in found.values()] for found in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]


def test_int64_ids_are_compared_in_full():
    ids = torch.tensor([1, 2**32 + 1, -(2**32) + 1, -1, 2**31, 1, 2**40])
    variant = lambda _: (None, lambda b, h, q, k: ids[q] <= ids[k])  # noqa: E731
    flex.assert_right(variant, inputs(queries=6, keys=7))


def test_float64_keeps_its_precision():
    tensors = flex.widened(inputs(queries=9, keys=11) | captured())
    variant = lambda x: (VARIANTS["t5"](x)[0], causal)  # noqa: E731
    actual = flex.results(flex.ours, variant, tensors, implementation="xla")
    assert_close(actual, flex.results(flex.plain, variant, tensors), rtol=1e-12, atol=1e-12)


def test_a_16_bit_table_sums_its_gradient_in_float32():
    tensors = inputs(batch=1, queries=2, keys=4000) | {"table": torch.zeros(32, HEADS).bfloat16()}
    tensors["value"] = torch.where(torch.arange(4000)[:, None] > 60, 1.0, -9.0).expand(1, 2, -1, 8)
    found, exact = (
        flex.results(attend, VARIANTS["t5"], x)["table"]
        for attend, x in ((flex.ours, tensors), (flex.plain, flex.widened(tensors)))
    )
    assert (found - exact).abs().max() <= 2**-7 * exact.abs().max()


@pytest.mark.parametrize("dims", [(512, 512), (320, 24), (40, 384)])
def test_head_dims_to_512_are_fused(dims, device, calls):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    shapes = [(2, 4, 21, dims[0]), (2, 2, 33, dims[0]), (2, 2, 33, dims[1])]
    tensors = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    assert_matches_torch(tensors, enable_gqa=True, is_causal=True)
    named = dict(zip(("query", "key", "value"), tensors, strict=True))
    flex.assert_right(VARIANTS["t5"], named | captured(device=device))
    assert calls == [device] * 4


def listed(states, state):
    is_listed = (states == state).int()
    return is_listed.sum(-1).int(), is_listed.argsort(dim=-1, descending=True, stable=True).int()


@pytest.mark.parametrize("size", [(128, 128), (256, 128), (32, 64)])
@pytest.mark.parametrize("mask_mod", [None, causal])
def test_blocks_that_were_listed_by_hand_count_as_in_compiled_torch(size, mask_mod, operand_names):
    queries, keys = 270, 300
    states = torch.randint(3, (BATCH, 1, -(-queries // size[0]), -(-keys // size[1])))
    lists = *listed(states, 1), *listed(states, 2)
    block_mask = BlockMask.from_kv_blocks(*lists, size, mask_mod, (queries, keys))

    def meaning(b, h, q, k):
        state = states[b, 0, q // size[0], k // size[1]]
        return (state == 2) | ((state == 1) & (mask_mod(b, h, q, k) if mask_mod else True))

    tensors = inputs(queries=queries, keys=keys)
    flex.assert_right(
        lambda _: (), tensors, oracle=lambda _: (None, meaning), block_mask=block_mask
    )
    assert ("mask" in operand_names) == (size == (32, 64))


def test_hidden_blocks_are_never_read():
    query, key, value = inputs(queries=256, keys=384).values()
    documents = torch.arange(384) // 128
    mask_mod = lambda b, h, q, k: documents[q] == documents[k]  # noqa: E731
    expected = flex.ours(query, key, value, None, mask_mod)
    value[:, :, 256:] = torch.nan
    assert_close(flex.ours(query, key, value, None, mask_mod), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mask_mod", "is_built_in"),
    [
        (causal, True),
        (lambda b, h, q, k: (q + 15 >= k) & (q - k < 9), True),
        (lambda b, h, q, k: (k - q).abs() <= 140, True),
        (lambda b, h, q, k: q > k + 3, True),
        (lambda b, h, q, k: (q - k) % 2 == 0, False),
        (lambda b, h, q, k: q - k != 133, False),
        (lambda b, h, q, k: q + h >= k, False),
        (lambda b, h, q, k: q < 0, False),
    ],
)
def test_a_mask_that_is_a_window_becomes_that_option(mask_mod, is_built_in, operand_names):
    flex.assert_right(lambda _: (None, mask_mod), inputs(batch=1))
    assert ("blocks" not in operand_names) == is_built_in


@pytest.mark.parametrize("name", ["t5", "documents"])
def test_the_largest_logits_are_exact(name, monkeypatch):
    monkeypatch.setattr("torch_bridge._attention.flex.calls._SCORES_PER_CHUNK", 100_000)
    tensors, (score_mod, mask_mod) = inputs(), VARIANTS[name](captured())
    block_mask = mask_mod and create_block_mask(mask_mod, BATCH, None, QUERIES, KEYS, "cpu")
    request = AuxRequest(max_scores=True)
    _, aux = flex_attention(
        *tensors.values(), score_mod, block_mask, None, True, return_aux=request
    )
    logits = flex.logits_of(tensors["query"], tensors["key"], score_mod, mask_mod)
    assert aux.lse is None
    assert_close(aux.max_scores, logits.amax(-1))


def test_the_log_sum_exp_alone_has_a_gradient():
    def total(attend, query):
        return attend(query, *others, *VARIANTS["alibi"](tensors))[1].sum()

    (query, *others), tensors = inputs().values(), captured()
    for grad in (torch.func.grad, lambda f: lambda x: torch.autograd.grad(f(x), x)[0]):
        found, expected = (
            grad(lambda x, f=f: total(f, x))(query.requires_grad_())
            for f in (flex.ours, flex.plain)
        )
        assert_close(found, expected)


def test_dropout_drops_what_it_does_for_the_same_dense_bias():
    tensors = inputs() | captured()

    def with_a_bias(query, key, value, score_mod, mask_mod):
        bias = flex.logits_of(0 * query, key, score_mod, mask_mod)
        out = scaled_dot_product_attention(query, key, value, bias, 0.3, enable_gqa=True)
        return out, flex.plain(query, key, value, score_mod, mask_mod)[1]

    torch.manual_seed(1)
    expected = flex.results(with_a_bias, VARIANTS["alibi"], tensors)
    torch.manual_seed(1)
    actual = flex.results(flex.ours, VARIANTS["alibi"], tensors, dropout_p=0.3)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_inputs_may_lack_the_batch_and_keys_may_be_shared_by_it():
    (query, key, value), functions = inputs().values(), VARIANTS["gates"](captured())
    expected = flex.plain(query, key[:1], value[:1], *functions)
    assert_close(flex.ours(query, key[:1], value[:1], *functions), expected)
    assert_close(flex.ours(query[0], key[0], value[0], *functions), [x[0] for x in expected])


@pytest.mark.parametrize("sizes", [(0, 5, 6), (2, 0, 6), (2, 5, 0), (2, 1, 1), (2, 1, 140)])
@pytest.mark.parametrize("name", ["relative", "documents"])
def test_empty_and_single_axes(name, sizes):
    tensors = inputs(*sizes) | captured(sizes[0])
    found, expected = (flex.results(f, VARIANTS[name], tensors) for f in (flex.ours, flex.plain))
    assert_close(found, {x: expected[x] for x in found})
    assert not any(x.any() for name, x in expected.items() if name not in found)


def test_autocast_casts_the_inputs_but_is_off_inside_the_function():
    tensors, weights = inputs(), torch.randn(HEADS, 5)
    score_mod = lambda s, b, h, q, k: s + (weights[h] @ weights[0]) * (q - k) / 50  # noqa: E731
    expected = flex.ours(*(x.bfloat16() for x in tensors.values()), score_mod)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(flex.ours(*tensors.values(), score_mod), expected, rtol=0, atol=0)


def block_mask_for(batch=None, queries=5):
    return create_block_mask(causal, batch, None, queries, 6, "cpu")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (lambda: {"query": 1.0}, TypeError, "query must be a torch.Tensor, got float"),
        (lambda: {"key": torch.ones(6, 16)}, ValueError, r"got key of shape \(6, 16\)"),
        (lambda: {"enable_gqa": False}, ValueError, r"must be 4 \(without enable_gqa\), got 2"),
        (lambda: {"value": torch.ones(3, 1, 6, 8)}, ValueError, "value must have key's batch"),
        (lambda: {"score_mod": 2}, TypeError, "score_mod must be a function, got int"),
        (lambda: {"score_mod": causal}, TypeError, "takes 4 positional arguments but 5"),
        (lambda: {"score_mod": lambda *_: None}, ValueError, "must return a scalar tensor"),
        (lambda: {"score_mod": lambda s, *_: s[None]}, ValueError, r"got shape \(1,\)"),
        (lambda: {"score_mod": lambda s, *_: max(s, 0)}, TypeError, "use torch.where"),
        (lambda: {"mask_mod": lambda b, h, q, k: q - k}, TypeError, "boolean, got torch.int32"),
        (lambda: {"mask_mod": lambda b, h, q, k: torch.ones(3)[q] > k}, IndexError, "out of"),
        (lambda: {"block_mask": causal}, TypeError, "pass a function as mask_mod"),
        (lambda: {"block_mask": block_mask_for(queries=4)}, ValueError, r"\(4, 6\), got \(5, 6\)"),
        (lambda: {"block_mask": block_mask_for(2)}, ValueError, "batch size of 1 or 3"),
        (lambda: {"block_mask": block_mask_for()[0]}, RuntimeError, "sliced BlockMask"),
        (lambda: {"block_mask": block_mask_for(), "mask_mod": causal}, ValueError, "and_masks"),
        (lambda: {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "combined"),
        (lambda: {"dropout_p": 2}, ValueError, "dropout_p must be from 0 to 1"),
    ],
)
def test_a_mistake_is_refused_by_name(changes, error, words):
    with pytest.raises(error, match=words):
        flex_attention(**inputs(queries=5, keys=6) | {"enable_gqa": True} | changes())
