"""One timed step of attention with a score or mask function, by us or by a peer.

A step returns the output, and the gradients of the query, the key, the value and a learned table.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from shapes import Shape
from steps import Step
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import torch_bridge

Tensors = dict[str, torch.Tensor]

SCORE_FUNCTIONS, MASK_FUNCTIONS = ("table", "ALiBi"), ("prefix-LM", "documents")
_POSITIONS = 512  # In the learned table. Larger distances are clamped to its ends.
_SHARED = ("table", "slopes")


def _tensors(shape: Shape, device: str) -> Tensors:
    tensors = {
        name: torch.tensor(x).to(device, getattr(torch, shape.dtype)).transpose(1, 2)
        for name, x in shape.inputs().items()
    }
    generator = torch.Generator().manual_seed(0)
    captured = {
        "table": torch.randn(shape.heads, _POSITIONS, generator=generator),
        "slopes": 2 ** (-8 * torch.arange(1, shape.heads + 1) / shape.heads),
        "prefix": torch.tensor(shape.prefix_lengths),
        "documents": torch.tensor(shape.document_ids),
    }
    return tensors | {name: x.to(device) for name, x in captured.items()}


def _functions(shape: Shape, x: Tensors) -> tuple[Any, Any]:
    """Returns the score function and the mask function. They also work on whole tensors."""
    half = _POSITIONS // 2
    score_mods: dict[Any, Any] = {
        "table": lambda s, b, h, q, k: s + x["table"][h, (k - q).clamp(-half, half - 1) + half],
        "ALiBi": lambda s, b, h, q, k: s - x["slopes"][h] * (k - q).abs(),
    }
    mask_mods: dict[Any, Any] = {
        "prefix-LM": lambda b, h, q, k: (q >= k) | (k < x["prefix"][b]),
        "documents": lambda b, h, q, k: (q >= k) & (x["documents"][b, q] == x["documents"][b, k]),
    }
    causal = (lambda b, h, q, k: q >= k) if shape.causal else None
    return score_mods.get(shape.function), mask_mods.get(shape.function, causal)


def _positions(x: Tensors) -> list[torch.Tensor]:
    batch, heads, length, _ = x["query"].shape
    counts, device = (batch, heads, length, length), x["query"].device
    return [torch.arange(n, device=device).view(-1, *[1] * (3 - i)) for i, n in enumerate(counts)]


def _ours(shape: Shape, x: Tensors, *operands: torch.Tensor) -> Any:
    score_mod, mask_mod = _functions(shape, x)
    options: dict[str, Any] = {"enable_gqa": True, "implementation": x["query"].device.type}
    query, key, value = operands
    return torch_bridge.flex_attention(query, key, value, score_mod, mask_mod=mask_mod, **options)


def _built_in(shape: Shape, x: Tensors, *operands: Any) -> Any:
    """Our attention on the same visible scores, with no function. It has no bias."""
    options: dict[str, Any] = {"is_causal": shape.causal and shape.function != "prefix-LM"}
    if shape.function == "documents":
        options |= dict.fromkeys(("query_segment_ids", "key_segment_ids"), x["documents"])
    options |= {"attn_mask": x.get("mask"), "enable_gqa": True}
    return torch_bridge.scaled_dot_product_attention(*operands, **options)


def _dense(shape: Shape, x: Tensors, *operands: Any) -> Any:
    """torch's attention with a dense bias. Only its math back end gives a bias a gradient."""
    (score_mod, mask_mod), positions = _functions(shape, x), _positions(x)
    bias = score_mod(0, *positions)[None]
    bias = bias.where(mask_mod(*positions), -torch.inf) if mask_mod else bias
    with sdpa_kernel(SDPBackend.MATH if shape.function == "table" else SDPBackend.FLASH_ATTENTION):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*operands, attn_mask=bias, enable_gqa=True)  # type: ignore[misc]


def _compiled_flex_attention(shape: Shape, tensors: Tensors) -> Callable[..., Any]:
    """Returns torch's compiled FlexAttention. Its BlockMask is made once, and is not timed."""
    _, mask_mod = _functions(shape, tensors)
    sizes = shape.batch, None, shape.queries, shape.queries
    device = tensors["query"].device
    blocks = mask_mod and flex_attention.create_block_mask(mask_mod, *sizes, device)
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)

    def attend(shape: Shape, x: Tensors, query: Any, key: Any, value: Any) -> Any:
        return compiled(query, key, value, _functions(shape, x)[0], blocks, enable_gqa=True)

    return attend


def step_of(shape: Shape, device: str, mapped: bool, way: str = "ours") -> Step:
    """`way` is "ours", "built in", "dense" or "FlexAttention". `mapped` adds vmap(grad)."""
    tensors = _tensors(shape, device)
    ways: dict[str, Callable[..., Any]] = {"ours": _ours, "built in": _built_in, "dense": _dense}
    attend = ways.get(way) or _compiled_flex_attention(shape, tensors)
    if way == "built in" and shape.function == "prefix-LM":  # Only a dense mask can express it.
        tensors["mask"] = _functions(shape, tensors)[1](*_positions(tensors))
    learns = shape.function == "table" and way != "built in"
    names = ["query", "key", "value", *["table"] * learns]

    def step(given: Tensors) -> list[torch.Tensor]:
        def forward(*leaves: torch.Tensor) -> torch.Tensor:
            return attend(shape, given | dict(zip(names, leaves, strict=True)), *leaves[:3])

        if mapped:
            out, pull_back, *_ = torch.func.vjp(forward, *(given[name] for name in names))
            return [out, *pull_back(given["out_grad"])]
        leaves = [given[name].detach().requires_grad_() for name in names]
        out = forward(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, given["out_grad"])]

    if not mapped:
        return functools.partial(step, tensors)
    dims = {name: None if name in _SHARED else 0 for name in tensors}
    examples = {name: x if name in _SHARED else x[:, None] for name, x in tensors.items()}
    # One example's dense scores already take gigabytes.
    chunk_size = 1 if way == "dense" and shape.queries > 2048 else None
    return functools.partial(torch.func.vmap(step, (dims,), chunk_size=chunk_size), examples)
