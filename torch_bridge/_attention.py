"""torch's attention signature: checks its arguments and turns them into operands."""

import math
from typing import Any

import torch

from jaxattn._api import Implementation
from jaxattn._options import check_options
from torch_bridge import _autograd
from torch_bridge._passes import Tensors

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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
) -> torch.Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Under `torch.func.vmap(grad)` it is one forward and one backward call. Tensors are
    `[batch..., heads, length, dim]`. `implementation` is as for `jaxattn.dot_product_attention`.
    """
    is_boolean = isinstance(attn_mask, torch.Tensor) and attn_mask.dtype == torch.bool
    return attention(
        query,
        key,
        value,
        **{"mask" if is_boolean else "bias": attn_mask},
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        implementation=implementation,
    )


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    implementation: str | None,
    softcap: Any = None,
    bias: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    inputs = {"query": query, "key": key, "value": value}
    for name, x in (*inputs.items(), ("attn_mask", bias), ("attn_mask", mask), ("sinks", sinks)):
        if x is not None or name in inputs:
            _check_tensor(name, x, query)
    inputs = _autocast(inputs)
    _check_inputs(inputs)
    options = check_options(
        head_dim=query.shape[-1],
        scale=scale,
        is_causal=is_causal,
        local_window_size=None,
        dropout_rate=dropout_p,
        dropout_name="dropout_p",
        softcap=softcap,
        allow_tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
        implementation=implementation,
    )

    inputs = _broadcast(inputs, enable_gqa)
    operands = {name: x.transpose(-3, -2) for name, x in inputs.items()}
    *heads, queries, _ = inputs["query"].shape
    scores, dtype = (*heads, queries, key.shape[-2]), inputs["query"].dtype
    wide = torch.promote_types(dtype, torch.float32)
    if bias is not None:
        if not bias.is_floating_point():
            raise TypeError(f"attn_mask must have a boolean or floating dtype, got {bias.dtype}")
        operands["bias"] = _fit("attn_mask", bias if bias.dtype == dtype else bias.to(wide), scores)
    if mask is not None:
        operands["mask"] = _fit("attn_mask", mask, scores)
    if sinks is not None:
        operands["sinks"] = _fit("sinks", sinks.to(wide), tuple(heads))
    if options.dropout_rate:
        # Drawn by torch, so that manual_seed, vmap's randomness and checkpointing all apply.
        seeds = torch.randint(-(2**31), 2**31, (*heads, 2), dtype=torch.int32, device=query.device)
        operands["seeds"] = seeds

    out = _autograd.attend(options, operands).transpose(-3, -2)
    return out.squeeze(0) if max(query.ndim, key.ndim, value.ndim) == 2 else out


def _check_tensor(name: str, x: Any, query: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one"
        )
    if x.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on a cpu or cuda device, got {x.device}")
    if x.device != query.device:
        raise ValueError(f"{name} must be on query's device, {query.device}, got {x.device}")


def _autocast(inputs: Tensors) -> Tensors:
    device = inputs["query"].device.type
    if not torch.is_autocast_enabled(device):
        return inputs
    dtype = torch.get_autocast_dtype(device)
    return {name: x.to(dtype) if x.dtype in _DTYPES[:3] else x for name, x in inputs.items()}


def _check_inputs(inputs: Tensors) -> None:
    query, key, value = inputs.values()
    if query.dtype not in _DTYPES:
        raise TypeError(f"query must have one of the dtypes {_DTYPES}, got {query.dtype}")
    for name, x in inputs.items():
        if x.ndim < 2:
            raise ValueError(f"{name} must have shape [..., length, dim], got {tuple(x.shape)}")
        if x.dtype != query.dtype:
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {x.dtype}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have query's head dim, {query.shape[-1]}, got {key.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have key's length, {key.shape[-2]}, got {value.shape[-2]}")


def _broadcast(inputs: Tensors, enable_gqa: bool) -> Tensors:
    """Views with the same batch axes, in which key and value have the same number of heads."""
    rank = max(3, *(x.ndim for x in inputs.values()))
    query, key, value = (x[(None,) * (rank - x.ndim)] for x in inputs.values())
    counts = [x.shape[-3] for x in (query, key, value)]
    heads = counts[0] if enable_gqa else next((n for n in counts if n != 1), 1)
    for name, n in zip(inputs, counts, strict=True):
        if n not in (1, heads) and not (enable_gqa and n and heads % n == 0):
            expected = (
                f"a divisor of {heads}" if enable_gqa else f"1 or {heads} (without enable_gqa)"
            )
            raise ValueError(f"{name}'s number of heads must be {expected}, got {n}")
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
    except RuntimeError:
        shapes = {name: tuple(x.shape) for name, x in inputs.items()}
        raise ValueError(
            f"the batch axes of query, key and value must broadcast, got {shapes}"
        ) from None

    def expand(x: torch.Tensor, count: int) -> torch.Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, *x.shape[-2:])

    key_heads = math.lcm(*counts[1:])
    return {
        "query": expand(query, heads),
        "key": expand(key, key_heads),
        "value": expand(value, key_heads),
    }


def _fit(name: str, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(n not in (1, full) for n, full in pairs):
        raise ValueError(f"{name} must broadcast to {shape}, got {tuple(x.shape)}")
    return x[(None,) * (len(shape) - x.ndim)]
