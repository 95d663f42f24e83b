"""Translates xformers' mask objects into the kernels' options, without importing xformers."""

from typing import Any, NamedTuple

import torch

from torch_bridge._attention.entry import attention
from torch_bridge._attention.packed import Sequences, attend_packed


class _Diagonal(NamedTuple):
    """Whether a mask is causal, and whether its diagonal ends in the bottom right corner."""

    is_causal: bool
    from_bottom_right: bool


_NONE, _TOP_LEFT = _Diagonal(False, False), _Diagonal(True, False)
_BOTTOM_RIGHT, _TWO_SIDED = _Diagonal(True, True), _Diagonal(False, True)

# Classes are matched by exact name, because a subclass may be a different mask.
_MASKS = {
    "LowerTriangularMask": _TOP_LEFT,
    "LowerTriangularMaskWithTensorBias": _TOP_LEFT,
    "LowerTriangularFromBottomRightMask": _BOTTOM_RIGHT,
    "LowerTriangularFromBottomRightLocalAttentionMask": _BOTTOM_RIGHT,
    "LocalAttentionFromBottomRightMask": _TWO_SIDED,
    "BlockDiagonalMask": _NONE,
    "BlockDiagonalCausalMask": _TOP_LEFT,
    "BlockDiagonalCausalLocalAttentionMask": _TOP_LEFT,
    "BlockDiagonalCausalFromBottomRightMask": _BOTTOM_RIGHT,
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": _BOTTOM_RIGHT,
    "BlockDiagonalPaddedKeysMask": _NONE,
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": _BOTTOM_RIGHT,
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": _BOTTOM_RIGHT,
    "BlockDiagonalLocalAttentionPaddedKeysMask": _TWO_SIDED,
    "BlockDiagonalGappyKeysMask": _NONE,
    "BlockDiagonalCausalWithOffsetGappyKeysMask": _BOTTOM_RIGHT,
}


def attend_with_mask(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> Any:
    """Attends under xformers' `attn_bias`, `mask`. Tensors are `[batch..., heads, length, dim]`."""
    kind = type(mask).__name__
    # In some releases a mask object is a tensor, whose elements do not hold the mask.
    if mask is None or (isinstance(mask, torch.Tensor) and "Mask" not in kind):
        return attention(query, key, value, bias=mask, **options)
    if kind not in _MASKS:
        raise TypeError(
            "attn_bias must be a tensor, or one of xformers' triangular, local or block-diagonal "
            f"masks that is not paged, got {kind}; pass what its materialize method returns"
        )
    options["is_causal"], from_bottom_right = _MASKS[kind]
    if _MASKS[kind] == _TWO_SIDED:
        options["local_window_size"] = mask.window_left, mask.window_right
    elif "Local" in kind:  # This size counts the query's own position.
        options["local_window_size"] = mask._window_size - 1
    if kind.endswith("TensorBias"):
        options["bias"] = mask._bias
    if not kind.startswith("BlockDiagonal"):
        offset = key.shape[-2] - query.shape[-2] if from_bottom_right else 0
        return attention(query, key, value, query_offset=offset, **options)

    queries = _sequences(kind, "query", mask.q_seqinfo, query)
    keys = _sequences(kind, "key", mask.k_seqinfo, key)
    if len(queries.offsets) != len(keys.offsets):
        raise ValueError(f"the {kind} must have as many sequences of queries as of keys")
    if keys.lengths is None and mask.q_seqinfo.seqstart_py == mask.k_seqinfo.seqstart_py:
        keys = queries
    return attend_packed(query, key, value, queries, keys, from_bottom_right, **options)


def _sequences(kind: str, name: str, info: Any, x: torch.Tensor) -> Sequences:
    if (total := info.seqstart_py[-1]) != x.shape[-2]:
        raise ValueError(f"the {kind} is for a {name} of length {total}, got {x.shape[-2]}")
    lengths = info.seqlen.to(x.device) if hasattr(info, "seqlen") else None
    return Sequences(info.seqstart.to(x.device), lengths, info.max_seqlen)
