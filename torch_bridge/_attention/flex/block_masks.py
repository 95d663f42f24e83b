"""Converts torch's BlockMask to a state for each block of scores: hidden, partial or visible.

Compiled FlexAttention leaves a full block unmasked, masks a block that is not listed, and calls
`mask_mod` only in partial blocks. So hand-made block lists can define a mask that differs from
`mask_mod`, and both must be applied.
"""

from typing import Any

import torch

from jaxattn._score_functions.blocks import BLOCK, HIDDEN, PARTIAL, VISIBLE
from torch_bridge._attention.flex.terms import Grid

_UNBOUNDED_BLOCK = 1 << 30  # The block size of torch's empty BlockMask, which fits any length.


def lists_of(block_mask: Any, grid: Grid) -> list[torch.Tensor]:
    """Checks a BlockMask, and returns the counts and indices of its partial and its full blocks."""
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(
            f"block_mask must be a BlockMask, got {type(block_mask).__name__}; pass a function as "
            "mask_mod"
        )
    lengths, made_for = (grid.queries, grid.keys), tuple(block_mask.seq_lengths)
    if made_for != lengths and block_mask.BLOCK_SIZE[0] != _UNBOUNDED_BLOCK:
        raise ValueError(f"block_mask was made for the lengths {made_for}, got {lengths}")
    counts = block_mask.kv_num_blocks
    batch, heads = (1, 1, *counts.shape[:-1])[-2:]
    if counts.ndim > 3 or batch not in (1, grid.batch) or heads not in (1, grid.heads):
        raise ValueError(
            f"block_mask must have a batch size of 1 or {grid.batch} and 1 or {grid.heads} heads, "
            f"got {tuple(counts.shape[:-1])}; for per-sample gradients, make it inside the loss, "
            "or pass its function as mask_mod"
        )
    if counts.device != grid.device:
        raise ValueError(
            f"block_mask must be on query's device, {grid.device}, got {counts.device}"
        )
    lists = [
        counts,
        block_mask.kv_indices,
        block_mask.full_kv_num_blocks,
        block_mask.full_kv_indices,
    ]
    return [x for x in lists if x is not None]


def states_of(lists: list[torch.Tensor], size: tuple[int, int], grid: Grid) -> torch.Tensor:
    """Returns the states, `[batch, heads, query blocks, key blocks]`, at the BlockMask's size."""
    rows, columns = _block_count(grid.queries, size[0]), _block_count(grid.keys, size[1])
    if lists[0].shape[-1] < rows:
        raise ValueError(f"block_mask must list {rows} blocks of queries, got {lists[0].shape[-1]}")
    # Entries beyond a row's count are unused, so they are scattered to an extra last column.
    spare = max(columns, *(x.shape[-1] for x in lists[1::2]))
    numbers = torch.arange(spare + 1, device=grid.device)
    states = lists[1].new_full((*lists[0].shape, spare + 1), HIDDEN, dtype=torch.int32)
    for state, counts, indices in zip((PARTIAL, VISIBLE), lists[::2], lists[1::2], strict=False):
        is_listed = numbers[: indices.shape[-1]] < counts[..., None]
        states = states.scatter(-1, torch.where(is_listed, indices, numbers[-1:]), state)
    return states[(None,) * (4 - states.ndim)][..., :rows, :columns]


def is_multiple_of_kernel_block(size: tuple[int, int]) -> bool:
    return size[0] % BLOCK == size[1] % BLOCK == 0


def in_kernel_blocks(states: torch.Tensor, size: tuple[int, int], grid: Grid) -> torch.Tensor:
    """Splits the states into the kernels' blocks. Both sides of `size` are multiples of `BLOCK`."""
    for axis, side, length in zip((-2, -1), size, (grid.queries, grid.keys), strict=True):
        if side != BLOCK:
            starts = torch.arange(_block_count(length, BLOCK), device=grid.device) * BLOCK
            states = states.index_select(axis, starts // side)
    return states


def visible(
    states: torch.Tensor, size: tuple[int, int], grid: Grid, mask: Any, rows: slice = slice(None)
) -> torch.Tensor:
    """Returns these rows of the dense mask. `mask` is the result of `mask_mod` for those rows."""
    queries, keys = (torch.arange(n, device=grid.device) for n in (grid.queries, grid.keys))
    states = states.index_select(-2, queries[rows] // size[0])
    is_full, is_partial = ((states == x)[..., keys // size[1]] for x in (VISIBLE, PARTIAL))
    return is_full | (is_partial & mask)


def _block_count(length: int, side: int) -> int:
    return (length + side - 1) // side
