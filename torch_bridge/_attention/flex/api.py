"""The public function with torch's FlexAttention signature."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from jaxattn._core.options import Implementation
from torch_bridge._attention.arguments import check_tensor
from torch_bridge._attention.flex import block_masks, calls


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., torch.Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: Callable[..., torch.Tensor] | None = None,
    dropout_p: float = 0.0,
    implementation: Implementation | None = None,
) -> Any:
    """A drop-in for `torch.nn.attention.flex_attention.flex_attention`, fused without compiling.

    The functions may capture tensors. Captured float tensors get gradients, including per-sample
    gradients under `vmap(grad)`.

    Args:
        query: `[batch, heads, T, dim]`. All three inputs may lack the batch axis.
        key: `[batch, key_heads, S, dim]`.
        value: `[batch, key_heads, S, value_dim]`.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns the new score. It gets scalars:
            the scaled score in at least float32, and indices in int32. They are int64 if arithmetic
            with Python numbers could overflow int32; a captured int32 tensor is taken to be small.
        block_mask: A `BlockMask`. As in compiled FlexAttention, both its block lists and its
            `mask_mod` apply.
        kernel_options: Tuning for torch's own kernels, which has no effect here.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` returns whether the query sees the key. Use it in
            place of `block_mask`: the blocks that it hides are found and skipped at each call.
        dropout_p: The probability of dropping an attention weight.
        implementation: As for `jaxattn.dot_product_attention`.

    Returns:
        `[batch, heads, T, value_dim]`. With `return_lse`, also the log-sum-exp `[batch, heads, T]`,
        which is differentiable. With `return_aux`, also an `AuxOutput`.
    """
    _check_inputs(query, key, value, enable_gqa)
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    if return_lse and return_aux is not None:
        raise ValueError(
            "return_lse cannot be combined with return_aux; use return_aux=AuxRequest(lse=True)"
        )
    if torch.jit.is_tracing():
        raise NotImplementedError("torch.jit.trace cannot record flex_attention; use torch.export")
    has_batch = query.ndim == 4
    if not has_batch:
        query, key, value = query[None], key[None], value[None]

    options: dict[str, Any] = {}
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError(
                "block_mask cannot be combined with mask_mod; merge their functions with and_masks"
            )
        options["block_lists"] = block_masks.lists_of(block_mask, calls.grid_of(query, key))
        options["block_size"], mask_mod = tuple(block_mask.BLOCK_SIZE), block_mask.mask_mod
    with_lse = return_lse if return_aux is None else return_aux.lse
    with_max = return_aux is not None and return_aux.max_scores
    results = calls.attend(
        query,
        key,
        value,
        score_mod,
        mask_mod,
        scale=scale,
        enable_gqa=enable_gqa,
        dropout_p=dropout_p,
        implementation=implementation,
        return_lse=with_lse,
        return_max=with_max,
        **options,
    )
    out, *others = results if with_lse or with_max else (results,)
    if not has_batch:
        out, others = out[0], [x[0] for x in others]
    if return_aux is None:
        return (out, others[0]) if with_lse else out
    return out, AuxOutput(others[0] if with_lse else None, others[-1] if with_max else None)


def _check_inputs(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    """Checks the shapes that give the functions their indices. `attention` checks the rest."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, torch.Tensor):
            check_tensor(name, x, query)
        if x.ndim not in (3, 4) or x.ndim != query.ndim:
            raise ValueError(
                "query, key and value must all be [batch, heads, length, dim], or all be [heads, "
                f"length, dim], got {name} of shape {tuple(x.shape)}"
            )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value must have key's batch, heads and length, {tuple(key.shape[:-1])}, got "
            f"{tuple(value.shape[:-1])}"
        )
    heads, key_heads = query.shape[-3], key.shape[-3]
    if heads != key_heads and not (enable_gqa and key_heads and heads % key_heads == 0):
        expected = f"a divisor of {heads}" if enable_gqa else f"{heads} (without enable_gqa)"
        raise ValueError(f"key's number of heads must be {expected}, got {key_heads}")
