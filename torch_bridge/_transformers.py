"""Our entries in transformers' attention and mask interfaces."""

import functools
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from torch_bridge._attention import attention

# Models pass their forward's keywords on to the attention function. These tensors are among them,
# and either do not concern attention or are already in the mask.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "position_ids",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    }
)


def register(implementation: str | None) -> str:
    """Returns the name for `attn_implementation`."""
    name = "jaxattn" if implementation is None else f"jaxattn_{implementation}"
    AttentionInterface.register(name, functools.partial(_attend, implementation))
    AttentionMaskInterface.register(name, _make_mask)  # Without one, masks are silently dropped.
    return name


def _make_mask(**arguments: Any) -> torch.Tensor | None:
    """transformers' boolean mask, without the shortcuts that read the padding and so break vmap."""
    if arguments.get("attention_mask") is not None:
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(**arguments)


def _attend(
    implementation: str | None,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    _refuse_unknown(module, others)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # As for transformers' sdpa: a mask holds the causality, and one query sees the whole cache.
    is_causal = is_causal and attention_mask is None and query.shape[-2] > 1
    bias, mask = position_bias, attention_mask
    if mask is not None and mask.dtype != torch.bool:
        bias, mask = mask if bias is None else bias + mask, None
    out = attention(
        query,
        key,
        value,
        bias=bias,
        mask=mask,
        sinks=s_aux,
        dropout_p=dropout,
        is_causal=is_causal,
        scale=scaling,
        softcap=softcap,
        enable_gqa=True,
        implementation=implementation,
    )
    return out.transpose(1, 2).contiguous(), None


def _refuse_unknown(module: torch.nn.Module, others: dict[str, Any]) -> None:
    configured = getattr(getattr(module, "config", None), "output_attentions", False)
    if others.get("output_attentions", configured):
        raise ValueError(
            "a converted model cannot honour output_attentions=True: fused attention never forms "
            "the attention weights; call model.set_attn_implementation('eager') to get them"
        )
    for name, x in others.items():
        if isinstance(x, torch.Tensor) and name not in _BYSTANDERS:
            raise ValueError(
                f"jaxattn cannot honour the argument {name!r} of {type(module).__name__}"
            )
