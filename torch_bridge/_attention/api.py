"""The public attention functions: torch's signature and xformers'."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from jaxattn._core.options import Implementation
from torch_bridge._attention import subclasses
from torch_bridge._attention.entry import attention
from torch_bridge._attention.jagged import attend_jagged
from torch_bridge._attention.xformers_masks import attend_with_mask


class _Keywords(TypedDict, total=False):
    """The keywords that do not change the result's type. Only the overloads use this."""

    scale: float | None
    enable_gqa: bool
    implementation: Implementation | None
    bias: torch.Tensor | None
    query_seq_lengths: torch.Tensor | None
    key_value_seq_lengths: torch.Tensor | None
    local_window_size: int | tuple[int, int] | None
    query_offset: int | torch.Tensor
    query_segment_ids: torch.Tensor | None
    key_segment_ids: torch.Tensor | None
    softcap: float | None
    sinks: torch.Tensor | None


@overload
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    return_residual: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...
@overload
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    return_residual: bool,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]: ...
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    implementation: Implementation | None = None,
    bias: torch.Tensor | None = None,
    query_seq_lengths: torch.Tensor | None = None,
    key_value_seq_lengths: torch.Tensor | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: int | torch.Tensor = 0,
    query_segment_ids: torch.Tensor | None = None,
    key_segment_ids: torch.Tensor | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_residual: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Under `torch.func.vmap(grad)`, all examples share one forward and one backward kernel call.
    `implementation` and the keywords after it are those of `jaxattn.dot_product_attention`.

    Args:
        query: `[batch..., heads, T, dim]`. All three inputs may be jagged nested tensors.
        key: `[batch..., key_heads, S, dim]`.
        value: `[batch..., key_heads, S, value_dim]`.
        attn_mask: Broadcasts to `[batch..., heads, T, S]`. If it is boolean, True lets a query see
            a key. If it is a float tensor, it is added to the logits.
        bias: Added to the logits. Use it to combine a bias with a boolean `attn_mask`.

    Returns:
        `[batch..., heads, T, value_dim]`. With `return_residual`, also the log-sum-exp
        `[batch..., heads, T]`, in at least float32. It has no gradient.
    """
    # This cannot wait until `attention`, because Dynamo drops a tensor's subclass on the way there.
    if attn_mask is not None and subclasses.is_causal_bias(attn_mask):
        if is_causal or type(query_offset) is not int or query_offset:
            raise ValueError(
                "a CausalBias as attn_mask cannot be combined with is_causal or "
                "query_offset; remove them"
            )
        query_offset = subclasses.causal_offset(attn_mask, query, key)
        attn_mask, is_causal = None, True
    # Check the type first, because a torch function mode would see `is_nested` as a call.
    is_jagged = type(query) is not torch.Tensor and getattr(query, "is_nested", False)
    attend = attend_jagged if is_jagged else attention
    return attend(
        query,
        key,
        value,
        attn_mask=attn_mask,
        bias=bias,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        query_offset=query_offset,
        query_segment_ids=query_segment_ids,
        key_segment_ids=key_segment_ids,
        sinks=sinks,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        implementation=implementation,
        local_window_size=local_window_size,
        softcap=softcap,
        return_residual=return_residual,
    )


def memory_efficient_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    implementation: Implementation | None = None,
) -> torch.Tensor:
    """A drop-in for `xformers.ops.memory_efficient_attention`. It does not import xformers.

    Tensors are `[batch, length, heads, dim]`, `[batch, length, dim]` or `[batch, length, groups,
    heads, dim]`, and so is the result. `attn_bias` is a floating tensor, or one of xformers'
    triangular, local or block-diagonal masks, none of which is made dense.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
        if x.ndim not in (3, 4, 5) or x.ndim != query.ndim:
            raise ValueError(
                "query, key and value must share one layout: [batch, length, heads, dim], [batch, "
                "length, dim] or [batch, length, groups, heads, dim], got "
                f"{name} of shape {tuple(x.shape)}"
            )
    query, key, value = (x.movedim(1, -2) for x in (query, key, value))
    options = {"dropout_p": p, "scale": scale, "implementation": implementation}
    out = attend_with_mask(query, key, value, attn_bias, **options).movedim(-2, 1)
    # xformers returns a contiguous tensor. Without groups, ours is already laid out like the query.
    return out.contiguous() if out.ndim == 5 else out
