"""memory_efficient_attention, with stand-ins that have the names and fields of xformers' masks.

xformers' own classes come only with its GPU builds.
"""

import itertools
import re
import types

import pytest
import torch

from tests.bridge.attention import plain, results
from torch_bridge import memory_efficient_attention

ANY = 99  # A side of the window that hides nothing here.
BIAS = torch.linspace(-1, 1, 35).view(5, 7)
SIZE, SIDES = {"_window_size": 2}, {"window_left": 1, "window_right": 2}
# Each mask has its fields, its left and right window, and whether its diagonal ends bottom right.
WHOLE = {
    "LowerTriangularMask": ({}, ANY, 0, False),
    "LowerTriangularMaskWithTensorBias": ({"_bias": BIAS}, ANY, 0, False),
    "LowerTriangularFromBottomRightMask": ({}, ANY, 0, True),
    "LowerTriangularFromBottomRightLocalAttentionMask": (SIZE, 1, 0, True),
    "LocalAttentionFromBottomRightMask": (SIDES, 1, 2, True),
}
BLOCKS = {
    "BlockDiagonalMask": ({}, ANY, ANY, False),
    "BlockDiagonalCausalMask": ({}, ANY, 0, False),
    "BlockDiagonalCausalLocalAttentionMask": (SIZE, 1, 0, False),
    "BlockDiagonalCausalFromBottomRightMask": ({}, ANY, 0, True),
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": (SIZE, 1, 0, True),
}
BLOCKS_WITH_GAPS = {
    "BlockDiagonalPaddedKeysMask": ({}, ANY, ANY, False),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": ({}, ANY, 0, True),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": (SIZE, 1, 0, True),
    "BlockDiagonalLocalAttentionPaddedKeysMask": (SIDES, 1, 2, True),
    "BlockDiagonalGappyKeysMask": ({}, ANY, ANY, False),
    "BlockDiagonalCausalWithOffsetGappyKeysMask": ({}, ANY, 0, True),
}


def mask_object(name, **fields):
    return type(name, (types.SimpleNamespace,), {})(**fields)


def sequence_info(lengths, starts=None):
    fields = {"seqlen": torch.tensor(lengths, dtype=torch.int32)} if starts else {}
    starts = starts or [0, *itertools.accumulate(lengths)]
    return types.SimpleNamespace(
        seqstart=torch.tensor(starts, dtype=torch.int32),
        seqstart_py=starts,
        max_seqlen=max(lengths),
        **fields,
    )


def band(queries, keys, left, right, from_bottom_right):
    shift = (keys - queries) * from_bottom_right
    return torch.ones(queries, keys).triu(shift - left).tril(shift + right).log()


def assert_equals_torch(tensors, attn_bias, mask, ours_gets=None):
    def by_torch(*tensors):
        return plain(*(x.movedim(1, -2) for x in tensors), mask, scale=0.5).movedim(-2, 1)

    actual = results(
        memory_efficient_attention, ours_gets or tensors, attn_bias=attn_bias, scale=0.5
    )
    torch.testing.assert_close(actual, results(by_torch, tensors))
    assert actual[0].is_contiguous()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("heads", [(), (3,), (4, 3)], ids=["3d", "4d", "5d"])
def test_layouts_with_and_without_a_bias(heads):
    tensors = [torch.randn(2, length, *heads, 8) for length in (5, 7, 7)]
    for bias in (None, torch.randn(2, *heads, 5, 7)):
        assert_equals_torch(tensors, bias, bias)


@pytest.mark.parametrize("name", WHOLE)
def test_a_mask_over_the_whole_row(name):
    fields, *pattern = WHOLE[name]
    tensors = [torch.randn(2, length, 3, 8) for length in (5, 7, 7)]
    mask = band(5, 7, *pattern) + fields.get("_bias", 0)
    assert_equals_torch(tensors, mask_object(name, **fields), mask)


@pytest.mark.parametrize(
    ("name", "keys", "starts"),
    [
        *((name, keys, None) for name in BLOCKS for keys in ([3, 0, 1, 5], [4, 2, 6, 5])),
        *((name, [4, 2, 6, 5], [0, 7, 14, 21, 28]) for name in BLOCKS_WITH_GAPS),
        ("BlockDiagonalCausalWithOffsetGappyKeysMask", [4, 2, 6, 5], [9, 0, 1, 3, 15]),
    ],
)
def test_a_block_diagonal_mask_is_never_dense(operand_names, name, keys, starts):
    fields, *pattern = (BLOCKS | BLOCKS_WITH_GAPS)[name]
    queries = [3, 0, 1, 5]
    rows, columns = sequence_info(queries), sequence_info(keys, starts)
    mask = torch.full((9, columns.seqstart_py[-1]), -torch.inf)
    for row, column, t, s in zip(
        rows.seqstart_py, columns.seqstart_py, queries, keys, strict=False
    ):
        mask[row : row + t, column : column + s] = band(t, s, *pattern)
    query, *others = (torch.randn(1, mask.shape[axis], 3, 8) for axis in (0, 1, 1))
    in_a_gap = mask.isinf().all(0)[:, None, None] & ("Local" not in name and bool(starts))
    dirty = [query, *(x.masked_fill(in_a_gap, torch.nan) for x in others)]
    attn_bias = mask_object(name, q_seqinfo=rows, k_seqinfo=columns, **fields)
    assert_equals_torch([query, *others], attn_bias, mask, ours_gets=dirty)
    assert operand_names.isdisjoint({"mask", "bias"})
    assert ("query_segments" in operand_names) == (keys == queries or name == "BlockDiagonalMask")


def test_dropout_and_refusals():
    x, info = torch.randn(2, 5, 3, 8), sequence_info([4, 2])
    assert not memory_efficient_attention(x, x, x, p=1.0).any()
    with pytest.raises(TypeError, match="got PagedBlockDiagonalPaddedKeysMask; pass what its"):
        memory_efficient_attention(x, x, x, mask_object("PagedBlockDiagonalPaddedKeysMask"))
    with pytest.raises(ValueError, match="BlockDiagonalMask is for a query of length 6, got 5"):
        memory_efficient_attention(
            x, x, x, mask_object("BlockDiagonalMask", q_seqinfo=info, k_seqinfo=info)
        )
    with pytest.raises(ValueError, match=re.escape("got key of shape (5, 3, 8)")):
        memory_efficient_attention(x, x[0], x)
