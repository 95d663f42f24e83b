"""Attention on torch's jagged nested tensors, computed on their packed values."""

from typing import Any

import torch

from torch_bridge._attention.entry import attention
from torch_bridge._attention.packed import Sequences, attend_packed
from torch_bridge._compat.nested import known_lengths, ragged_axis

# These arguments describe a padded batch, so they have no meaning for jagged tensors.
_DENSE_ONLY = (
    "attn_mask",
    "bias",
    "query_seq_lengths",
    "key_value_seq_lengths",
    "query_segment_ids",
    "key_segment_ids",
)


def attend_jagged(query: Any, key: Any, value: Any, **options: Any) -> Any:
    """Takes the keywords of scaled_dot_product_attention, and returns jagged results."""
    _check(query, key, value, options)
    axis = ragged_axis(query)
    values = [x.values() for x in (query, key, value)]
    if axis < query.ndim - 2:  # A batch axis is ragged, and all sequences have one length.
        results = attention(*values, **options)
    else:
        queries = _sequences_of(query)
        keys = queries if _share_offsets(query, key) else _sequences_of(key)
        has_heads = query.ndim > 3
        values = [x if has_heads else x[None] for x in values]
        results = attend_packed(values[0], values[1], values[2], queries, keys, **options)
        if not has_heads:
            results = tuple(x[0] for x in results) if isinstance(results, tuple) else results[0]
    if isinstance(results, tuple):
        return tuple(_jagged_like(query, x) for x in results)
    return _jagged_like(query, results)


def _check(query: Any, key: Any, value: Any, options: dict[str, Any]) -> None:
    """Raises for unsupported arguments, and removes the dense-only ones from `options`."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if getattr(x, "layout", None) != torch.jagged:
            raise TypeError(
                "query, key and value must all be dense, or all be nested with "
                f"layout=torch.jagged, and {name} is not"
            )
        if (
            x.ndim != query.ndim
            or x.shape[0] != query.shape[0]
            or ragged_axis(x) != ragged_axis(query)
        ):
            raise ValueError(
                f"{name} must have query's rank, batch size and ragged axis: got {tuple(x.shape)} "
                f"for a query of shape {tuple(query.shape)}"
            )
    axis = ragged_axis(query)
    if axis == query.ndim - 1:
        raise ValueError(f"the head dim cannot be ragged, got query of shape {tuple(query.shape)}")
    for name, x in [("value", value), *[("query", query)] * (axis < query.ndim - 2)]:
        if not _share_offsets(x, key):
            raise ValueError(f"{name} must be built on the same offsets tensor as key")
    offset = options.pop("query_offset")
    refused = [name for name in _DENSE_ONLY if options.pop(name) is not None]
    if refused or type(offset) is not int or offset:
        raise ValueError(
            f"nested tensors cannot be combined with {[*refused, 'query_offset'][0]}; pad them "
            "with to_padded_tensor, and pass query_seq_lengths and key_value_seq_lengths"
        )


def _share_offsets(x: Any, y: Any) -> bool:
    """Whether two jagged tensors hold their sequences at the same positions.

    torch's ragged size identifies the `lengths` tensor if there is one, and otherwise the offsets.
    """
    same_size = x.shape[ragged_axis(x)] == y.shape[ragged_axis(y)]
    return bool(same_size) and (x.lengths() is None or x.offsets() is y.offsets())


def _sequences_of(x: Any) -> Sequences:
    return Sequences(x.offsets(), x.lengths(), known_lengths(x)[1])


def _jagged_like(query: Any, values: torch.Tensor) -> torch.Tensor:
    """Wraps `values` with the query's offsets, so that a residual connection can add to it."""
    axis, (shortest, longest) = ragged_axis(query), known_lengths(query)
    nested = torch.nested.nested_tensor_from_jagged(
        values.transpose(0, axis - 1),
        query.offsets(),
        query.lengths(),
        min_seqlen=shortest,
        max_seqlen=longest,
    )
    return nested if axis == 1 else nested.transpose(1, axis)
