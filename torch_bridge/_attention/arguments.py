"""Checks the tensor arguments, and turns them into operands with jaxattn's names."""

import math
from typing import Any

import torch

from torch_bridge._attention.steps import Tensors, accumulator_dtype

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def make_operands(tensors: Tensors, enable_gqa: bool) -> Tensors:
    """Returns the kernels' operands. `tensors` maps public argument names to the user's tensors."""
    operands = autocast({name: tensors[name] for name in ("query", "key", "value")})
    _check_inputs(operands)
    operands = _broadcast(operands, enable_gqa)
    if len(tensors) == len(operands):
        return operands
    *batch, heads, queries, _ = operands["query"].shape
    keys, dtype = operands["key"].shape[-2], operands["query"].dtype
    accumulator = accumulator_dtype(dtype)

    for name in ("bias", "attn_mask"):
        if name not in tensors:
            continue
        x = _broadcastable_to(name, tensors[name], (*batch, heads, queries, keys))
        if name == "attn_mask" and x.dtype == torch.bool:
            operands["mask"] = x
        elif not x.is_floating_point():
            kind = "a floating" if name == "bias" else "a boolean or floating"
            raise TypeError(f"{name} must have {kind} dtype, got {x.dtype}")
        else:
            x = x + operands["bias"] if "bias" in operands else x
            operands["bias"] = x if x.dtype == dtype else x.to(accumulator)
    # The operands of a score or mask function need no conversion.
    operands |= {name: x for name, x in tensors.items() if name == "blocks" or "_term" in name}
    if "sinks" in tensors:
        operands["sinks"] = _broadcastable_to(
            "sinks", tensors["sinks"].to(accumulator), (*batch, heads)
        )

    if ("query_segment_ids" in tensors) != ("key_segment_ids" in tensors):
        raise ValueError(
            "query_segment_ids and key_segment_ids must be given together, got one; for "
            "self-attention, pass the same ids as both"
        )
    integer_arguments: dict[str, tuple[Any, ...]] = {
        "query_seq_lengths": ("query_lengths",),
        "key_value_seq_lengths": ("key_lengths",),
        "query_offset": ("query_offset",),
        "query_segment_ids": ("query_segments", queries),
        "key_segment_ids": ("key_segments", keys),
    }
    for name, (operand, *trailing_shape) in integer_arguments.items():
        if name in tensors:
            x = _broadcastable_to(name, tensors[name], (*batch, *trailing_shape))
            if x.dtype not in _INTEGERS:
                raise TypeError(f"{name} must have an integer dtype, got {x.dtype}")
            operands[operand] = x if x.dtype == torch.int64 else x.int()
    return operands


def check_tensor(name: str, x: Any, query: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        kind = "nested" if x.is_nested else x.layout
        cure = "; query, key and value may be nested with layout=torch.jagged" * x.is_nested
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one{cure}")
    if not (x.is_cpu or x.is_cuda or x.is_meta):
        raise ValueError(f"{name} must be on a cpu or cuda device, got {x.device}")
    if x is not query and x.device != query.device:
        raise ValueError(f"{name} must be on query's device, {query.device}, got {x.device}")


def autocast(inputs: Tensors) -> Tensors:
    """Casts the inputs as autocast does for torch's own attention. float64 is left as it is."""
    device = "cuda" if inputs["query"].is_cuda else "cpu"
    if inputs["query"].is_meta or not torch.is_autocast_enabled(device):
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
    """Expands the inputs to the same batch axes, and key and value to the same number of heads."""
    q, k, v = [x.shape[:-2] for x in inputs.values()]
    if q and len(q) == len(k) == len(v) and k == v and q[:-1] == k[:-1]:
        is_grouped = enable_gqa and k[-1] and q[-1] % k[-1] == 0
        if is_grouped or q[-1] == k[-1]:
            return inputs
    rank = max(3, *(x.ndim for x in inputs.values()))
    query, key, value = (x[(None,) * (rank - x.ndim)] for x in inputs.values())
    counts = [x.shape[-3] for x in (query, key, value)]
    heads = counts[0] if enable_gqa else next((n for n in counts if n != 1), 1)
    for name, n in zip(inputs, counts, strict=True):
        if n not in (1, heads) and not (enable_gqa and n and heads % n == 0):
            expected = (
                f"a divisor of {heads}" if enable_gqa else f"1 or {heads} (without enable_gqa)"
            )
            raise ValueError(
                f"{name}'s number of heads must be {expected}, got {n}; check that the heads and "
                "length axes are not swapped"
            )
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


def _broadcastable_to(name: str, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Checks that `x` broadcasts to `shape`, and adds leading axes to give it that rank."""
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(n not in (1, full) for n, full in pairs):
        raise ValueError(f"{name} must broadcast to {shape}, got {tuple(x.shape)}")
    return x if x.ndim == len(shape) else x[(None,) * (len(shape) - x.ndim)]
