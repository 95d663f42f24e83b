"""Norms and sums of a head's per-example gradients, each in one pass over the tiles.

If an example has at least as many tokens as the head's input width, its gradient is formed a tile
at a time. Otherwise it gets a ghost norm. The sum makes the same choice, so that both round alike.
"""

from collections.abc import Iterator, Sequence

import torch

from jaxattn._core.clipping import SUM_ERROR
from torch_bridge._factors import arithmetic, gram_matrices
from torch_bridge._factors.arithmetic import acc_dtype, for_matmul, formed_product
from torch_bridge._factors.head.factors import HeadFactors
from torch_bridge._factors.head.tiles import Chunk

Tiles = Iterator[tuple[slice, torch.Tensor]]
# The rows that a tied embedding adds: indices `[examples, n]` and values `[examples, n, width]`.
TiedRows = tuple[torch.Tensor, torch.Tensor]


def add_formed(total: torch.Tensor, factors: HeadFactors) -> None:
    """Adds the gradients to `total`, which is `[examples, vocabulary, width]`."""
    right = factors.right
    for chunk, tiles in factors.left_tiles(factors.chunks()):
        inputs = chunk.of(right)
        for columns, left in tiles:
            if left.dtype == total.dtype:
                total[chunk.examples, columns].baddbmm_(left.mT, inputs)
            else:
                total[chunk.examples, columns] += formed_product(left, inputs)


def squared_norms(
    factors: HeadFactors, chunks: Sequence[Chunk], tied: TiedRows | None = None
) -> torch.Tensor:
    """Returns `[4, examples]`: the fields of `SquaredNorms`, and the inner product with `tied`."""
    right = factors.right
    results = right.new_zeros((4, len(right)), dtype=torch.float64)
    for chunk, tiles in factors.left_tiles(chunks):
        inputs = chunk.of(right)
        tied_rows = (tied[0][chunk.examples], tied[1][chunk.examples]) if tied else None
        measure = _formed_norms if _should_form(inputs) else _ghost_norms
        for result, x in zip(results, measure(tiles, inputs, tied_rows), strict=False):
            result[chunk.examples] = x
    return results


def add_weighted_sum(
    total: torch.Tensor,
    factors: HeadFactors,
    chunks: Sequence[Chunk],
    examples: Sequence[int],
    weights: torch.Tensor,
) -> None:
    """Adds the weighted gradients of `examples` (ascending) to `total`: `[vocabulary, width]`."""
    right = factors.right

    def positions_in(chunk: Chunk) -> list[int]:
        return [
            n for n, i in enumerate(examples) if chunk.examples.start <= i < chunk.examples.stop
        ]

    for chunk, tiles in factors.left_tiles(list(filter(positions_in, chunks))):
        inputs, positions = chunk.of(right), positions_in(chunk)
        chunk_weights = weights[positions[0] : positions[-1] + 1]
        kept: slice | torch.Tensor = slice(None)
        # The tiles still cover the other examples, since new shapes could round differently.
        if len(positions) < len(inputs):
            rows = [examples[n] - chunk.examples.start for n in positions]
            kept = arithmetic.sent_to(rows, inputs.device, torch.long)
        for columns, left in tiles:
            if _should_form(inputs):
                total[columns].view(-1).addmv_(
                    formed_product(left, inputs)[kept].flatten(1).T, chunk_weights
                )
            else:
                pair = for_matmul(left[kept]), for_matmul(inputs[kept])
                arithmetic.weighted_products(*pair, chunk_weights, total[None, columns])


def _should_form(inputs: torch.Tensor) -> bool:
    return inputs.shape[1] >= inputs.shape[2]


def _formed_norms(tiles: Tiles, inputs: torch.Tensor, tied: TiedRows | None) -> list[torch.Tensor]:
    squares = inputs.new_zeros(len(inputs), dtype=torch.float64)
    rows, elements = torch.zeros_like(tied[1]) if tied else inputs, 0
    for columns, left in tiles:
        grads = formed_product(left, inputs)
        squares += arithmetic.sum_of_squares(arithmetic.chunk_norms(grads.flatten(1)))
        elements += grads[0].numel()
        if tied:
            rows = _gather_from_tile(grads, 1, tied[0][:, :, None], columns, rows)
    underflow = torch.full_like(squares, torch.finfo(acc_dtype(inputs.dtype)).tiny * elements)
    cross = [(rows * tied[1]).sum(2).double().sum(1)] if tied else []
    return [squares, SUM_ERROR * squares, underflow, *cross]


def _ghost_norms(tiles: Tiles, inputs: torch.Tensor, tied: TiedRows | None) -> list[torch.Tensor]:
    (count, length, width), vocabulary = inputs.shape, 0
    gram = inputs.new_zeros((count, length, length), dtype=torch.float64)
    picked = inputs.new_zeros((count, length, tied[0].shape[1] if tied else 0))
    for columns, left in tiles:
        gram += gram_matrices.gram(for_matmul(left))
        vocabulary = columns.stop
        if tied:
            picked = _gather_from_tile(left, 2, tied[0][:, None], columns, picked)
    input_gram = gram_matrices.gram(for_matmul(inputs))
    grams, rounding = (gram.to(input_gram.dtype), input_gram), arithmetic.arithmetic_of(inputs)
    squares = list(gram_matrices.ghost_norms_of_grams(grams, (vocabulary, width), rounding))
    if tied:
        terms = gram_matrices.cross_gram(inputs.to(tied[1].dtype), tied[1]).mul_(picked)
        squares.append(terms.sum(2).double().sum(1))
    return squares


def _gather_from_tile(
    tile: torch.Tensor, axis: int, index: torch.Tensor, columns: slice, earlier: torch.Tensor
) -> torch.Tensor:
    """Returns the tile's entries at `index`, or `earlier` where the index is in another tile."""
    index = index - columns.start
    nearest = index.clamp(0, tile.shape[axis] - 1)
    return tile.gather(axis, nearest.expand(earlier.shape)).where(nearest == index, earlier)
