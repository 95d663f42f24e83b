"""Chooses tile sizes that fit a card's registers and shared memory.

The kernels assert at compile time that they agree with the sizes computed here.
"""

import functools
import itertools
import math
from typing import NamedTuple

from jaxattn._cuda.cards import Card

# At up to 255 registers a thread, an SM holds eight warps, and that many hide the latencies.
_RESIDENT_WARPS = 8


class Rows(NamedTuple):
    """What the tiling depends on."""

    element_bytes: int
    head_dim: int  # Both padded to a multiple of 16.
    value_dim: int
    accumulators: int  # The registers a thread can spare for running sums.

    def tile_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns * self.element_bytes + 16)

    def both_bytes(self, rows: int) -> int:
        return self.tile_bytes(rows, self.head_dim) + self.tile_bytes(rows, self.value_dim)


class Tiling(NamedTuple):
    warps: int
    query_tile: int
    key_tile: int
    shared_bytes: int
    dim_splits: int = 1
    stages: int = 1
    query_grad_tile_floats: int = 0

    def resident_blocks(self, card: Card) -> int:
        return min(card.resident_blocks(self.shared_bytes), _RESIDENT_WARPS // self.warps)


@functools.cache
def forward_tiling(rows: Rows, card: Card) -> Tiling:
    ranked = []
    for warps, warp_queries, key_tile in itertools.product((4, 8), (32, 16), (64, 32, 16)):
        query_tile = warps * warp_queries
        shared = rows.tile_bytes(query_tile, rows.head_dim) + rows.both_bytes(key_tile)
        tiling = Tiling(warps, query_tile, key_tile, shared)
        sums = warp_queries * (rows.value_dim + key_tile) // 32
        fits = sums <= rows.accumulators and query_tile <= 128
        if fits and (blocks := tiling.resident_blocks(card)):
            # Two barriers and a rescaling come with every key tile, so 16 keys are a last resort.
            # With 32 queries a warp uses each key that it loads twice.
            ranked.append(((key_tile > 16, blocks * warps, warp_queries, key_tile, -warps), tiling))
    return max(ranked)[1]


@functools.cache
def backward_tiling(rows: Rows, card: Card) -> Tiling:
    ranked = []
    for warps, splits, warp_keys, query_tile, stages in itertools.product(
        (4, 8), (1, 2, 4), (32, 16), (64, 32, 16), (2, 1)
    ):
        key_tile = warps // splits * warp_keys
        # The scores' gradient is stored transposed in float32.
        scores = (query_tile, key_tile) if rows.element_bytes == 4 else (key_tile, query_tile)
        queries = rows.both_bytes(query_tile) + 16 * query_tile
        shared = rows.both_bytes(key_tile) + stages * queries + rows.tile_bytes(*scores)
        query_sums = _slice_width(rows.head_dim, warps * 16 // query_tile) // 2
        tiling = Tiling(
            warps, query_tile, key_tile, shared, splits, stages, query_sums * warps * 32
        )
        columns = _slice_width(rows.head_dim, splits) + _slice_width(rows.value_dim, splits)
        sums = warp_keys * columns // 32 + max(warp_keys * query_tile // 16, query_sums)
        if sums <= rows.accumulators and (blocks := tiling.resident_blocks(card)):
            # A split repeats two of the five products. Long key tiles save passes over the query
            # gradient's sums; past 128 they leave short sequences too few blocks.
            rank = (-splits, blocks * warps, key_tile <= 128, key_tile, query_tile > 16, stages)
            ranked.append(((*rank, warp_keys, query_tile), tiling))
    return max(ranked)[1]


def key_parts(key_pairs: int, key_tiles: int, block_slots: int, part_bytes: int) -> int:
    """Into how many blocks to split each key head's tiles, so that the backward fills the card."""

    def cost(parts: int) -> float:
        # Each part also clears and later adds a query gradient: about half a key tile's work.
        return math.ceil(key_pairs * parts / block_slots) * (math.ceil(key_tiles / parts) + 0.5)

    # The scratch grows with the parts. They stop at four waves of blocks, and past four parts at
    # 1 GiB, so that a backward pass fits wherever its forward pass did with room to spare.
    most = min(key_tiles, 32, math.ceil(4 * block_slots / key_pairs), max(4, 2**30 // part_bytes))
    return min(range(1, most + 1), key=cost)


def _slice_width(columns: int, slices: int) -> int:
    return math.ceil(columns / 16 / slices) * 16
