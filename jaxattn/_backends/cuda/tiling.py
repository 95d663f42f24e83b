"""Chooses tile sizes that fit a GPU's registers and shared memory.

The kernels assert at compile time that they agree with the sizes computed here.
"""

import functools
import itertools
import math
from typing import NamedTuple

from jaxattn._backends.cuda.specs import GpuSpec

# At up to 255 registers a thread, an SM holds eight warps, which is enough to hide latencies.
_RESIDENT_WARPS = 8

# Above this head or value dim, four warps share each row. See cuda_ffi/kernels/depth_splits.cuh.
WIDEST_UNSPLIT_DIM = 256


class TileBudget(NamedTuple):
    """The sizes of a kernel's operands, and the registers that it may spend on accumulators."""

    element_bytes: int
    head_dim: int  # Both dims are padded to a multiple of 16 for each of the depth splits.
    value_dim: int
    depth_splits: int
    accumulators: int  # A thread's registers for all its accumulators.
    scores: int  # How many of those may hold a tile's scores.
    bias_bytes: int  # The size of one element of the bias, or 0 without a bias.
    mask: bool
    segments: bool
    term_kinds: tuple[str, ...]  # The kind of each term of the score and mask functions.
    has_term_grad_tile: bool

    def fits(self, accumulators: int, scores: int) -> bool:
        return accumulators <= self.accumulators and scores <= self.scores

    def tile_bytes(self, rows: int, columns: int) -> int:
        """Returns the size of a SharedTile, whose rows are padded by 16 bytes."""
        return rows * (columns * self.element_bytes + 16)

    def tile_pair_bytes(self, rows: int) -> int:
        """Returns the size of a key and a value tile, or of a query and an output gradient tile."""
        return self.tile_bytes(rows, self.head_dim) + self.tile_bytes(rows, self.value_dim)

    def operand_bytes(self, query_tile: int, key_tile: int, backward: bool) -> int:
        """Returns the size of ScoreOperands: the tiles of a bias, a mask, segment ids and terms."""
        padding = 32 if self.bias_bytes == 4 and not backward else 16
        bias_row = key_tile * self.bias_bytes + padding if self.bias_bytes else 0
        mask_row = 16 * (key_tile // 16 | 1) if self.mask else 0
        lengths = {"query": query_tile, "key": key_tile, "diagonal": query_tile + key_tile}
        words = sum(lengths.get(kind, 4) for kind in self.term_kinds)
        words += (query_tile + key_tile) * self.segments
        return query_tile * (bias_row + mask_row) + 4 * words

    def score_grad_bytes(self, query_tile: int, key_tile: int) -> int:
        """Returns the size of the buffer that holds either a ScoreGradTile or a TermGradTile."""
        # In float32, the scores' gradient is transposed as it is stored.
        grads = (query_tile, key_tile) if self.element_bytes == 4 else (key_tile, query_tile)
        term_grads = 4 * query_tile * (key_tile + 6) if self.has_term_grad_tile else 0
        return max(self.tile_bytes(*grads), term_grads)

    def exchange_bytes(self, query_tile: int, key_tile: int) -> int:
        """Returns the size of a DepthExchange: each split's share of a tile of dot products."""
        return 4 * self.depth_splits * query_tile * key_tile if self.depth_splits > 1 else 0

    def scan_bytes(self, warps: int) -> int:
        """Returns the shared memory in which the warps agree on the tiles to skip."""
        return 16 * warps if self.mask or self.segments else 0


class Tiling(NamedTuple):
    """How one block divides its work. Only the backward pass uses the fields with defaults."""

    warps: int
    query_tile: int
    key_tile: int
    shared_bytes: int
    dim_splits: int = 1  # The warps that share a key, each with a slice of its gradients' columns.
    stages: int = 1  # The query tiles in shared memory at once: 2 is double buffering.
    query_grad_tile_floats: int = 0  # The scratch for one tile's partial query gradient.
    key_grads_tile_floats: int = 0  # The scratch for one tile's partial key and value gradients.
    reloads_keys: bool = False  # Keys and values take turns in one tile, if nothing else fits.

    def resident_blocks(self, spec: GpuSpec) -> int:
        return min(spec.resident_blocks(self.shared_bytes), _RESIDENT_WARPS // self.warps)


@functools.cache
def forward_tiling(budget: TileBudget, spec: GpuSpec) -> Tiling:
    ranked = []
    for warps, warp_queries, key_tile in itertools.product((2, 4, 8), (32, 16), (64, 32, 16)):
        query_tile = warps // budget.depth_splits * warp_queries
        shared = budget.tile_bytes(query_tile, budget.head_dim) + budget.tile_pair_bytes(key_tile)
        shared += budget.operand_bytes(query_tile, key_tile, False) + budget.scan_bytes(warps)
        shared += budget.exchange_bytes(query_tile, key_tile)
        tiling = Tiling(warps, query_tile, key_tile, shared)
        scores, columns = warp_queries * key_tile // 32, budget.value_dim // budget.depth_splits
        fits = budget.fits(scores + warp_queries * columns // 32, scores)
        if fits and 0 < query_tile <= 128 and (blocks := tiling.resident_blocks(spec)):
            # Two warps are for when nothing else fits. A key tile costs two barriers, so 16 keys
            # are a last resort too. A warp with 32 queries uses each key that it reads twice.
            rank = (warps > 2, key_tile > 16, blocks * warps, warp_queries, key_tile, -warps)
            ranked.append((rank, tiling))
    return max(ranked)[1]


@functools.cache
def backward_tiling(budget: TileBudget, spec: GpuSpec) -> Tiling:
    ranked = []
    splits = (1, 2, 4) if budget.depth_splits == 1 else (budget.depth_splits,)
    reloading = (False,) if budget.depth_splits == 1 else (False, True)
    for warps, dim_splits, warp_keys, query_tile, stages, reloads in itertools.product(
        (4, 8), splits, (32, 16), (64, 32, 16), (2, 1), reloading
    ):
        key_tile = warps // dim_splits * warp_keys
        stage = budget.tile_pair_bytes(query_tile) + 16 * query_tile
        stage += budget.operand_bytes(query_tile, key_tile, True)
        keys, values = (budget.tile_bytes(key_tile, x) for x in (budget.head_dim, budget.value_dim))
        shared = (max(keys, values) if reloads else keys + values) + stages * stage
        shared += budget.score_grad_bytes(query_tile, key_tile)
        shared += 2 * budget.exchange_bytes(query_tile, key_tile) + budget.scan_bytes(warps)
        query_slice = _slice_width(budget.head_dim, warps * 16 // query_tile)
        query_columns = math.ceil(budget.head_dim / query_slice) * query_slice
        columns = sum(_slice_width(dim, dim_splits) for dim in (budget.head_dim, budget.value_dim))
        floats = (query_tile * query_columns, warps * warp_keys * columns)
        tiling = Tiling(warps, query_tile, key_tile, shared, dim_splits, stages, *floats, reloads)
        scores = 2 * warp_keys * query_tile // 32  # The scores and their gradients.
        accumulators = warp_keys * columns // 32 + max(scores, query_slice // 2)
        if budget.fits(accumulators, scores) and (blocks := tiling.resident_blocks(spec)):
            # Splitting the dims repeats two of the five products. Longer key tiles mean fewer
            # passes over the partial query gradient, but past 128 they leave short sequences too
            # few blocks. A warp with 32 keys uses each query that it reads twice.
            rank = (-dim_splits, blocks * warps, key_tile <= 128, key_tile, query_tile > 16, stages)
            ranked.append(((not reloads, *rank, warp_keys, query_tile), tiling))
    return max(ranked)[1]


def hopper_forward_tiling(dim: int) -> Tiling:
    """Two warpgroups of 64 queries each, and two stages of keys and values."""
    query_tile = key_tile = 128
    return Tiling(8, query_tile, key_tile, shared_bytes=2 * dim * (query_tile + 4 * key_tile))


def hopper_backward_tiling(dim: int, has_features: bool) -> Tiling:
    """Two warpgroups of 64 keys each, with as many queries as leave the registers room."""
    query_tile, key_tile, stages = 128 if dim == 64 and not has_features else 64, 128, 2
    stage = query_tile * (4 * dim + 16)
    shared = key_tile * 4 * dim + stages * stage + 2 * key_tile * query_tile
    return Tiling(8, query_tile, key_tile, shared, 1, stages, query_tile * dim, 2 * key_tile * dim)


def _slice_width(columns: int, slices: int) -> int:
    return math.ceil(columns / 16 / slices) * 16
