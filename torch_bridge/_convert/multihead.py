"""`torch.nn.functional.multi_head_attention_forward` on fused attention."""

import collections
import inspect
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._attention.entry import attention

_PARAMETERS = inspect.signature(F.multi_head_attention_forward).parameters
_DEFAULTS = [p.default for p in _PARAMETERS.values() if p.default is not p.empty]
# The arguments of torch's function, by name.
_Call: Any = collections.namedtuple("_Call", _PARAMETERS, defaults=_DEFAULTS)  # type: ignore[misc]


def multi_head_attention_forward(implementation: str | None, args: Any, kwargs: Any) -> Any:
    call: Any = _Call(*args, **kwargs)
    if call.need_weights or call.static_k is not None or call.static_v is not None:
        # Fused attention never materialises the attention weights.
        return F.multi_head_attention_forward(*args, **kwargs)
    if call.is_causal and call.attn_mask is None:
        raise RuntimeError(
            "is_causal=True is only a hint that attn_mask is causal; pass attn_mask too"
        )

    batched = call.query.ndim == 3
    query, key, value = (x if batched else x[:, None] for x in _project(call))
    bias, is_causal = _bias(call, query, key)
    appended = [(call.bias_k, call.bias_v)] if call.bias_k is not None else []
    if call.add_zero_attn:
        appended.append((torch.zeros_like(key[:1]), torch.zeros_like(value[:1])))
    for extra_key, extra_value in appended:
        key = torch.cat([key, extra_key.to(key.dtype).expand_as(key[:1])])
        value = torch.cat([value, extra_value.to(value.dtype).expand_as(value[:1])])
        bias = None if bias is None else F.pad(bias, (0, 1))

    heads = (
        torch.unflatten(x, -1, (call.num_heads, -1)).permute(1, 2, 0, 3)
        for x in (query, key, value)
    )
    dropout = call.dropout_p if call.training else 0.0
    out = attention(
        *heads, bias=bias, dropout_p=dropout, is_causal=is_causal, implementation=implementation
    )
    out = F.linear(out.permute(2, 0, 1, 3).flatten(2), call.out_proj_weight, call.out_proj_bias)
    return out if batched else out[:, 0], None


def _project(call: Any) -> Any:
    if call.use_separate_proj_weight:
        weights = (call.q_proj_weight, call.k_proj_weight, call.v_proj_weight)
    elif call.query is call.key and call.key is call.value:
        return F.linear(call.query, call.in_proj_weight, call.in_proj_bias).chunk(3, dim=-1)
    else:
        weights = call.in_proj_weight.chunk(3)
    biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    inputs = (call.query, call.key, call.value)
    return [F.linear(*three) for three in zip(inputs, weights, biases, strict=True)]


def _bias(call: Any, query: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor | None, bool]:
    """Returns the masks as one bias, and whether `is_causal` replaces `attn_mask`."""
    (queries, batch, _), keys = query.shape, key.shape[0]
    padding, mask = call.key_padding_mask, call.attn_mask
    # With a padding mask, torch ignores the is_causal hint, so appended keys stay visible.
    is_causal = call.is_causal and (
        padding is None or (call.bias_k is None and not call.add_zero_attn)
    )
    terms = []
    if padding is not None:
        _check_shape("key_padding_mask", padding, (batch, keys)[3 - call.query.ndim :])
        terms.append(padding.reshape(batch, 1, 1, keys))
    if mask is not None and not is_causal:
        _check_shape("attn_mask", mask, (batch * call.num_heads, queries, keys)[mask.ndim == 2 :])
        terms.append(mask if mask.ndim == 2 else torch.unflatten(mask, 0, (batch, -1)))
    # Here True hides a key, unlike in scaled_dot_product_attention.
    terms = [torch.where(x, -torch.inf, 0.0) if x.dtype == torch.bool else x for x in terms]
    return (sum(terms[1:], terms[0]) if terms else None), is_causal


def _check_shape(name: str, x: torch.Tensor, expected: tuple[int, ...]) -> None:
    if not torch.jit.is_tracing() and x.shape != expected:
        raise ValueError(f"{name} must have shape {expected}, got {tuple(x.shape)}")
