"""Variable-length attention over sequences that are packed into one row, without a dense mask."""

from typing import Any, NamedTuple

import torch

from torch_bridge._attention.entry import attention


class Sequences(NamedTuple):
    """Where the sequences lie along a packed length axis."""

    offsets: torch.Tensor  # Each sequence's start, and then the end of the last: `cu_seqlens`.
    lengths: torch.Tensor | None = None  # None if each sequence ends where the next starts.
    # The maximum length. If None, finding it may synchronise with the GPU.
    longest: int | None = None

    def sizes(self) -> torch.Tensor:
        return self.offsets.diff() if self.lengths is None else self.lengths

    def rows(self, total: int) -> torch.Tensor:
        """Returns each sequence's positions, `[sequences, longest]`, padded with `total`."""
        sizes = self.sizes()
        longest = int(sizes.max()) if self.longest is None else self.longest
        within = torch.arange(longest, device=sizes.device)
        return torch.where(within < sizes[:, None], self.offsets[:-1, None] + within, total)


def segment_ids(offsets: torch.Tensor, total: int) -> torch.Tensor:
    """Returns each position's int32 segment id: the number of offsets at or before it."""
    positions = torch.arange(total, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), positions, right=True, out_int32=True)


def attend_packed(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    queries: Sequences,
    keys: Sequences,
    from_bottom_right: bool = False,
    **options: Any,
) -> Any:
    """Sequence `i` of the queries attends to sequence `i` of the keys.

    Tensors are `[batch..., heads, total, dim]`. Causality and windows align each pair of sequences
    at their starts or, with `from_bottom_right`, at their ends. Pass one object as `queries` and
    `keys` if they are known to be equal.
    """
    has_diagonal = options.get("is_causal") or options.get("local_window_size") is not None
    has_gaps = queries.lengths is not None or keys.lengths is not None
    if not has_gaps and (queries is keys or not has_diagonal):
        query_ids = segment_ids(queries.offsets, query.shape[-2])
        key_ids = query_ids if queries is keys else segment_ids(keys.offsets, key.shape[-2])
        options |= {"query_segment_ids": query_ids, "key_segment_ids": key_ids}
        return attention(query, key, value, **options)

    # Segment ids are not enough here: `query_offset` cannot differ between the sequences of a row,
    # and NaN in a gap would spread. So copy each sequence to its own padded row.
    total = query.shape[-2]
    query_rows, key_rows = queries.rows(total), keys.rows(key.shape[-2])
    query_lengths, key_lengths = queries.sizes(), keys.sizes()
    results = attention(
        _padded(query, query_rows),
        _padded(key, key_rows),
        _padded(value, key_rows),
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        query_offset=key_lengths - query_lengths if from_bottom_right else 0,
        **options,
    )
    if not isinstance(results, tuple):
        return _packed(results, query_rows, total)
    out, log_sum_exp = results
    log_sum_exp = _packed(log_sum_exp[..., None], query_rows, total)[..., 0]
    return _packed(out, query_rows, total), log_sum_exp


def _padded(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Turns `[..., heads, total, dim]` into `[..., sequences, heads, longest, dim]`."""
    return x.transpose(-3, -2)[..., rows.clamp(max=x.shape[-2] - 1), :, :].transpose(-3, -2)


def _packed(x: torch.Tensor, rows: torch.Tensor, total: int) -> torch.Tensor:
    """The inverse of `_padded`, with zeros in the gaps. Padding goes to a discarded extra row."""
    x = x.transpose(-3, -2).flatten(-4, -3)
    packed = x.new_zeros(*x.shape[:-3], total + 1, *x.shape[-2:]).index_copy(-3, rows.flatten(), x)
    return packed.narrow(-3, 0, total).transpose(-3, -2)
