"""Each example's squared gradient norm, with a bound on its error. See docs/clipping.md.

Most functions here return `[3, parameters, examples]`: the fields of `SquaredNorms`, stacked.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxattn._core.clipping import SUM_ERROR, SquaredNorms
from torch_bridge._factors import arithmetic, gram_matrices, multiples
from torch_bridge._factors.arithmetic import Item, for_matmul, joined, sent_to
from torch_bridge._factors.blocks import Block, DenseBlock, FactorBlock
from torch_bridge._factors.experts import Segments
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._factors.head import reductions
from torch_bridge._factors.special_blocks import (
    EmbeddingBlock,
    ExpertBlock,
    HeadBlock,
    NormalisedBlock,
)

_GRAM_COPIES = 4  # About how many tensors of a Gram matrix's size a ghost norm needs at once.
_MIN_PADDED_ROWS = 8  # The fewest rows to which an expert's segment is padded.


def squared_norms(
    blocks: Sequence[Block], device: torch.device, by_parameter: bool
) -> tuple[list[str], torch.Tensor]:
    """Returns the parameters' names, and their `SquaredNorms` as `[3, parameters, examples]`.

    Without `by_parameter`, several parameters may share a row, and only the rows' sum is of use.
    """
    by_kind: dict[Any, list[Any]] = collections.defaultdict(list)
    for block in blocks:
        rows = block.like.shape[1] if isinstance(block, FactorBlock | NormalisedBlock) else None
        by_kind[type(block), block.like.device, block.like.dtype, rows].append(block)
    results: list[torch.Tensor] = []
    for (kind, *_), similar in by_kind.items():
        if kind is DenseBlock:
            results += map(_of_each_dense, similar) if by_parameter else [_of_all_dense(similar)]
        elif kind is FactorBlock:
            results += _of_all_stacks(similar)
        elif kind is NormalisedBlock:
            results.append(_of_normalised(similar))
        elif kind is HeadBlock:
            results += (reductions.squared_norms(x.factors, x.chunks)[:3, None] for x in similar)
        elif kind is EmbeddingBlock:
            results += map(_of_embedding, similar)
        else:
            results.append(_of_experts(similar))
    names = [name for similar in by_kind.values() for block in similar for name in block.names]
    return names, joined([x.to(device) for x in results], 1)


def _of_all_dense(blocks: list[DenseBlock]) -> torch.Tensor:
    norms = joined([joined(list(map(arithmetic.chunk_norms, x.pieces))) for x in blocks], 1)
    elements = sum(sum(block.widths) for block in blocks)
    return _with_error_bounds(arithmetic.sum_of_squares(norms)[None], elements, norms.dtype)


def _of_each_dense(block: DenseBlock) -> torch.Tensor:
    def squares(piece: torch.Tensor) -> torch.Tensor:
        norms = map(arithmetic.chunk_norms, block.by_width(piece))
        return joined(list(map(arithmetic.sum_of_squares, norms)))

    by_piece = list(map(squares, block.pieces))
    return _with_error_bounds(joined(by_piece, 1), max(block.widths), block.like.dtype)


def _in_batches(
    items: Iterable[Item], size_of: Callable[[Item], int], most: int
) -> Iterator[list[Item]]:
    """Yields runs of items whose sizes add up to at most `most`, or single items."""
    batch: list[Item] = []
    size = 0
    for item in items:
        item_size = size_of(item)
        if batch and size + item_size > most:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item_size
    yield batch


def _working_size(stack: FactorBlock) -> int:
    """Returns how many elements its ghost norms allocate, for Gram matrices and for casts."""
    _, left, right = stack
    count, rows, _ = left.shape
    size = count * min(rows, hardware_of(left).gram_rows) * rows * _GRAM_COPIES
    is_widened = left.dtype.itemsize == 2 and not arithmetic.runs_on_tensor_cores(left)
    return size + is_widened * (left.numel() + right.numel())


def _of_all_stacks(stacks: list[FactorBlock]) -> list[torch.Tensor]:
    most = hardware_of(stacks[0].like).max_stack_elements
    return list(map(_of_stacks, _in_batches(stacks, _working_size, most)))


def _of_normalised(blocks: list[NormalisedBlock]) -> torch.Tensor:
    added = [
        multiples.squared_norms(x.factors.left, x.factors.right, x.multiples, x.matrix)
        for x in blocks
    ]
    return joined(_of_all_stacks([x.factors for x in blocks]), 1) + torch.stack(added, 1)


def _of_stacks(stacks: list[FactorBlock]) -> torch.Tensor:
    squares = gram_matrices.ghost_norms([(for_matmul(x), for_matmul(y)) for _, x, y in stacks])
    return torch.stack(squares).view(3, sum(len(stack.names) for stack in stacks), -1)


class _PaddedSegments(NamedTuple):
    """Some segments of one parameter's experts, which are padded to the same number of rows."""

    parameter: int
    segments: Segments
    numbers: np.ndarray


def _of_experts(blocks: list[ExpertBlock]) -> torch.Tensor:
    """Only tokens of the same example and expert are paired, so the Gram matrices are small."""
    like, examples = blocks[0].like, blocks[0].segments.lengths.shape[1]
    hardware, by_rows = hardware_of(like), collections.defaultdict(list)
    for parameter, (_, segments) in enumerate(blocks):
        unit = _padding_multiple(segments, hardware.segment_multiple)
        lengths = _padded_lengths(segments.lengths.ravel(), unit)
        width = sum(x.shape[1] for x in segments.factors[:2])
        for rows in np.unique(lengths[lengths > 0]).tolist():
            numbers = np.flatnonzero(lengths == rows).tolist()
            is_gathered_whole = hardware.is_gpu or rows > hardware.gram_rows
            size = rows * (_GRAM_COPIES * min(rows, hardware.gram_rows) + is_gathered_whole * width)
            for selection in arithmetic.batches(numbers, hardware.max_tile_elements // size):
                by_rows[rows].append(_PaddedSegments(parameter, segments, np.array(selection)))
    totals = like.new_zeros((len(blocks) * examples, 3), dtype=torch.float64)
    for rows, items in sorted(by_rows.items()):
        most = (
            hardware.max_stack_elements // (_GRAM_COPIES * rows * rows)
            if rows <= hardware.gram_rows
            else 0
        )
        for batch in _in_batches(items, lambda x: len(x.numbers), most):
            owners = np.concatenate([x.parameter * examples + x.numbers % examples for x in batch])
            squares = torch.stack(_of_segments(batch, rows), 1)
            arithmetic.add_rows(totals, sent_to(owners, like.device, torch.long), squares)
    return totals.T.unflatten(1, (len(blocks), examples))


def _of_segments(batch: list[_PaddedSegments], rows: int) -> SquaredNorms:
    like = batch[0].segments.factors.left
    if rows > hardware_of(like).gram_rows:
        pairs = (x.segments.padded(x.numbers, rows) for x in batch)
        return gram_matrices.ghost_norms([(for_matmul(a), for_matmul(b)) for a, b in pairs])
    left, right = map(joined, zip(*(x.segments.grams(x.numbers, rows) for x in batch), strict=True))
    p, q = (max(x.segments.factors[side].shape[1] for x in batch) for side in range(2))
    return gram_matrices.ghost_norms_of_grams((left, right), (p, q), arithmetic.arithmetic_of(like))


def _padding_multiple(segments: Segments, most: int) -> int:
    """Returns a power of two that suits the mean length, so short segments get little padding."""
    ample = max(int(4 * segments.lengths.mean()), _MIN_PADDED_ROWS)
    return min(1 << (ample - 1).bit_length(), most)


def _padded_lengths(lengths: np.ndarray, unit: int) -> np.ndarray:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16, ... times `unit`, so that few shapes occur."""
    step = unit * 2 ** (np.frexp(np.maximum(lengths - 1, 0) // unit)[1] - 2).clip(min=0)
    return -(-lengths // step) * step


def _of_embedding(table: EmbeddingBlock) -> torch.Tensor:
    _, example, _, values, _ = table.lookups
    by_entry = arithmetic.sum_of_squares(arithmetic.chunk_norms(values))
    squares = arithmetic.add_rows(by_entry.new_zeros(table.examples), example, by_entry)[None]
    elements = math.prod(table.shape)
    if not table.head:
        return _with_error_bounds(squares, elements, values.dtype)
    if isinstance(table.head, HeadBlock):
        results = reductions.squared_norms(
            table.head.factors, table.head.chunks, _rows_by_example(table)
        )
        of_head, cross = results[:3, None], 2 * results[3]
    else:
        of_head, cross = _of_stacks([table.head]), 2 * _cross_terms(table, table.head)
    # The error bound treats the lookups as further rows of the factors, one-hot in `left`.
    error = arithmetic.arithmetic_of(table.like).gram_error(values.shape[1])
    underflow = torch.full_like(squares, torch.finfo(values.dtype).tiny * elements)
    rows = torch.stack([squares + cross, error * (squares + cross.abs()), underflow])
    return of_head + rows


def _rows_by_example(table: EmbeddingBlock) -> reductions.TiedRows:
    _, example, at, values, is_even = table.lookups
    if is_even:
        at, values = (x.unflatten(0, (table.examples, -1)) for x in (at, values))
    else:  # Only sparse inputs are uneven, and slicing those has already cost a GPU sync.
        counts = torch.bincount(example, minlength=table.examples).tolist()
        pad = torch.nn.utils.rnn.pad_sequence
        at, values = (pad(list(x.split(counts)), batch_first=True) for x in (at, values))
    return at, values


def _cross_terms(table: EmbeddingBlock, head: FactorBlock) -> torch.Tensor:
    """Returns the inner product of each example's looked-up rows with the tied layer's gradient."""
    at, values = _rows_by_example(table)
    indexed, other = (head.right, head.left) if table.lookups.axis else (head.left, head.right)
    picked = indexed.gather(2, at[:, None].expand(-1, indexed.shape[1], -1))
    terms = gram_matrices.cross_gram(other.to(values.dtype), values).mul_(picked)
    return terms.sum(2).double().sum(1)


def _with_error_bounds(squares: torch.Tensor, elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Stacks the squared norms of formed gradients with their error and underflow bounds."""
    underflow = torch.full_like(squares, torch.finfo(dtype).tiny * elements)
    return torch.stack([squares, SUM_ERROR * squares, underflow])
