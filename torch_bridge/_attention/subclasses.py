"""Handles masks that subclass torch.Tensor, such as CausalBias, whose data may not be the mask."""

import sys
from typing import Any

import torch

_ORDINARY_HANDLERS = (
    torch.Tensor.__torch_function__.__func__,  # type: ignore[attr-defined]
    torch.nn.Parameter.__torch_function__,
)


def is_causal_bias(mask: Any) -> bool:
    if type(mask) in (torch.Tensor, torch.nn.Parameter):
        return False
    # Importing this module takes seconds. If the caller has not imported it, `mask` is not one.
    biases = sys.modules.get("torch.nn.attention.bias")
    return biases is not None and type(mask) is biases.CausalBias


def causal_offset(bias: Any, query: torch.Tensor, key: torch.Tensor) -> int:
    """Returns the `query_offset` at which `is_causal` means the same as torch's CausalBias."""
    made_for, lengths = (bias.seq_len_q, bias.seq_len_kv), (*query.shape[-2:-1], *key.shape[-2:-1])
    # As in torch, both cases mean `is_causal=True`, whatever the lengths.
    if bias.variant == type(bias.variant).UPPER_LEFT or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if made_for != lengths:
        raise ValueError(f"the CausalBias is for the lengths {made_for}, got {lengths}")
    return bias.seq_len_kv - bias.seq_len_q


def require_ordinary(name: str, mask: Any) -> None:
    if isinstance(mask, torch.Tensor):
        handler = type(mask).__torch_function__
        if getattr(handler, "__func__", handler) not in _ORDINARY_HANDLERS:
            raise TypeError(
                f"{name} is a {type(mask).__name__}, a tensor subclass with its own "
                "__torch_function__, so its data may not be the mask that it stands for; pass the "
                "mask as a plain torch.Tensor"
            )
