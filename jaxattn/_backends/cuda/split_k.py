"""Split-K for the backward pass: several blocks share one key head, so that the GPU is full.

They divide its key tiles and, with grouped heads, its query heads. Each block leaves partial sums
in scratch, and a last kernel adds them in a fixed order. If scratch has no room for enough partial
sums, the blocks also divide the queries, and add to one shared sum over several launches, called
rounds. cuda_ffi/kernels/backward_kernel.cuh explains them.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

_MAX_WAVES = 4
_MAX_KEY_SPLITS = 32
_MAX_ROUNDS = 128
# Rounds must win by this factor: their blocks share no cached queries, which the estimate ignores.
_MIN_SPEEDUP_OF_ROUNDS = 1.25
_MIN_SPEEDUP_OF_MORE_SCRATCH = 1.1  # Within this factor of the best time, the least scratch wins.


class BackwardWork(NamedTuple):
    """The sizes that decide how a backward pass is split."""

    key_pairs: int  # The number of (example, key head) pairs.
    group_size: int  # The query heads for each key head.
    key_tiles: int
    queries_in_key_tiles: float  # The number of queries, divided by the key tile's size.
    query_grad_bytes: int  # The scratch that each split of the keys needs.
    key_grads_bytes: int  # The scratch that each split of the heads needs.


class Splits(NamedTuple):
    """How a backward pass is split. A launch has `keys * heads * rounds` blocks per key head."""

    keys: int
    heads: int
    rounds: int = 1


class _Estimate(NamedTuple):
    time: float  # The unit is one head's queries against one key tile.
    scratch: int
    heads: int
    keys: int
    rounds: int = 1


def backward_splits(work: BackwardWork, resident_blocks: int) -> Splits:
    """Returns the splits with the least estimated time, on a GPU that holds this many blocks."""
    best = min(_in_one_launch(work, resident_blocks))
    if work.key_pairs * best.keys * best.heads < resident_blocks:
        in_rounds = list(_in_rounds(work, resident_blocks))
        fastest = min((x.time for x in in_rounds), default=math.inf)
        if fastest * _MIN_SPEEDUP_OF_ROUNDS < best.time:
            close = [x for x in in_rounds if x.time <= fastest * _MIN_SPEEDUP_OF_MORE_SCRATCH]
            best = min(close, key=lambda x: (x.scratch, x.time))
    return Splits(best.keys, best.heads, best.rounds)


def _in_one_launch(work: BackwardWork, resident_blocks: int) -> Iterator[_Estimate]:
    for head_splits, key_splits, tiles, scratch in _divisions(work, resident_blocks, False):
        heads = work.group_size // head_splits
        # Adding up a partial query gradient costs about half a unit, and partial key gradients
        # cost as much as one more query for each key.
        reduction = 0.5 * heads + (tiles / work.queries_in_key_tiles if head_splits > 1 else 0)
        waves = math.ceil(work.key_pairs * key_splits * head_splits / resident_blocks)
        yield _Estimate(waves * (heads * tiles + reduction), scratch, head_splits, key_splits)


def _in_rounds(work: BackwardWork, resident_blocks: int) -> Iterator[_Estimate]:
    """Yields estimates for passes that run in several rounds.

    Each round has two waves of blocks, so that short causal chunks fill in behind long ones.
    """
    for head_splits, key_splits, tiles, scratch in _divisions(work, resident_blocks, True):
        heads = work.group_size // head_splits
        most = 2 * resident_blocks // (work.key_pairs * key_splits * head_splits)
        most = min(most, tiles, _MAX_ROUNDS)
        if most < 2:
            continue
        own_tiles = math.ceil(tiles / most)
        for rounds in {most, tiles // own_tiles} - {1}:
            # The unit here is a square of scores, one key tile wide. The constants pay for filling
            # the pipeline for each head, and for loading each key tile and storing its gradients.
            squares = heads * (math.ceil(work.queries_in_key_tiles / rounds) + 0.5) + 2
            each_round = 2 * own_tiles * squares + 2  # With the launch itself.
            time = rounds * each_round / work.queries_in_key_tiles + heads / rounds
            yield _Estimate(time, scratch, head_splits, key_splits, rounds)


def _divisions(
    work: BackwardWork, resident_blocks: int, in_rounds: bool
) -> Iterator[tuple[int, int, int, int]]:
    """Yields (head splits, key splits, tiles in the longest split, scratch) where scratch fits."""
    max_splits = math.ceil(_MAX_WAVES * resident_blocks / work.key_pairs)
    # Scratch is limited to 1 GiB or four float32 query gradients, whichever is more, so that a
    # backward pass fits wherever its forward pass did with room to spare. Rounds may exceed that,
    # because they need one float32 copy of each gradient.
    max_scratch = max(2**30, 4 * work.query_grad_bytes)
    max_scratch = max(max_scratch, in_rounds * (work.query_grad_bytes + work.key_grads_bytes))
    for head_splits in range(1, min(work.group_size, max_splits) + 1):
        if work.group_size % head_splits:
            continue
        key_grads_bytes = head_splits * work.key_grads_bytes if head_splits > 1 or in_rounds else 0
        for key_splits, tiles in _useful_key_splits(work.key_tiles):
            scratch = key_splits * work.query_grad_bytes + key_grads_bytes
            if key_splits * head_splits > max_splits or scratch > max_scratch:
                break
            yield head_splits, key_splits, tiles, scratch


@functools.lru_cache(256)
def _useful_key_splits(tiles: int) -> list[tuple[int, int]]:
    """Returns (splits, tiles in the longest split), with the fewest splits for each such length."""
    fewest = {math.ceil(tiles / n): n for n in range(min(tiles, _MAX_KEY_SPLITS), 0, -1)}
    return sorted((splits, longest) for longest, splits in fewest.items())


def term_grad_splits(pairs: int, key_tiles: int, resident_blocks: int) -> int:
    """Returns how many blocks divide each head's keys, to find a score function's gradients.

    Their partial sums are only vectors, so a few waves of blocks never need much scratch.
    """
    most = min(key_tiles, math.ceil(_MAX_WAVES * resident_blocks / pairs))
    return min(
        range(1, most + 1),
        key=lambda n: math.ceil(pairs * n / resident_blocks) * math.ceil(key_tiles / n),
    )
