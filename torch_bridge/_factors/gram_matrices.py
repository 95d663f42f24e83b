"""Gram matrices of factors, and the ghost norms from them. Nothing here syncs with a GPU."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence

import torch

from jaxattn._core import clipping
from jaxattn._core.clipping import Arithmetic, SquaredNorms
from torch_bridge._compat.tensors import storage_of
from torch_bridge._factors.arithmetic import Factors, arithmetic_of, for_matmul, joined, multiply
from torch_bridge._factors.hardware import hardware_of

# A Gram matrix is summed over chunks of columns: this many in float32, and such groups in float64.
_CHUNKS_IN_GROUP = 16


def ghost_norms(products: Sequence[Factors]) -> SquaredNorms:
    """Returns the squared Frobenius norm of each `left.mT @ right`, from Gram matrices.

    The factors are `[n, rows, width]`, all with the same rows and dtype. The pairs' results are
    concatenated. Only the lower triangle of a Gram matrix is computed, a few rows at a time.
    """
    first = products[0][0]
    rows, arithmetic = first.shape[1], arithmetic_of(first)
    step = math.ceil(rows / math.ceil(rows / hardware_of(first).gram_rows))
    sides = list(zip(*products, strict=True))
    # Layers that share their input, as a query and a key projection do, share its Gram matrix.
    distinct = {_view_key(x): x for side in sides for x in side}
    keys = [list(map(_view_key, side)) for side in sides]
    folded = {
        key: (_fold_column_groups(x, arithmetic.chunk), x.shape[0]) for key, x in distinct.items()
    }
    sums, squares = [], [first.new_empty(0)] * 2
    for start in range(0, rows, step):
        grams = {}
        for key, (x, count) in folded.items():
            pair = (x[:, start : start + step], x[:, : start + step]) if step < rows else (x, x)
            grams[key] = _gram(*pair, count, arithmetic.chunk)
        left, right = (joined([grams[key] for key in side]) for side in keys)
        for i, gram in enumerate((left, right)):
            diagonal = gram.diagonal(start, 1, 2)
            squares[i] = torch.cat([squares[i], diagonal], 1) if start else diagonal.contiguous()
        sums.append(clipping.gram_sums(torch, (left, right), (squares[0], squares[1])))
    p, q = (max(x.shape[2] for x in side) for side in sides)
    total = _add_up(x.double() for x in sums)
    return clipping.ghost_norms(torch, total, (squares[0], squares[1]), (p, q), arithmetic)


def ghost_norms_of_grams(
    grams: Factors, widths: tuple[int, int], arithmetic: Arithmetic
) -> SquaredNorms:
    """Returns what `ghost_norms` does, given both factors' whole Gram matrices and widths."""
    left, right = (x.diagonal(0, 1, 2).contiguous() for x in grams)
    sums = clipping.gram_sums(torch, grams, (left, right)).double()
    return clipping.ghost_norms(torch, sums, (left, right), widths, arithmetic)


def gram_of_rows(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Returns `[n, rows, rows]`: the Gram matrix of each `x[index[i]]`."""
    chunk, flat = arithmetic_of(x).chunk, index.flatten()

    def of_columns(columns: torch.Tensor) -> torch.Tensor:
        return gram(for_matmul(columns.index_select(0, flat)).unflatten(0, index.shape))

    if hardware_of(x).is_gpu:
        return of_columns(x)
    # A CPU gathers one chunk of columns at a time, and multiplies it while it is in the cache.
    groups = x.split(chunk * _CHUNKS_IN_GROUP, 1)
    first, *others = (_add_up(map(of_columns, group.split(chunk, 1))) for group in groups)
    return _add_up([first.double(), *others]).to(first.dtype) if others else first


def _view_key(x: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors that view the same memory in the same way."""
    # Not the address, which is zero for all the weights that a sharded model has released.
    return storage_of(x), x.storage_offset(), x.shape, x.stride()


def gram(x: torch.Tensor) -> torch.Tensor:
    """Returns `x @ x.mT`, summed in chunks of columns to bound its rounding error."""
    chunk = arithmetic_of(x).chunk
    folded = _fold_column_groups(x, chunk)
    return _gram(folded, folded, len(x), chunk)


def cross_gram(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Returns `x @ y.mT`, summed in the same way as `gram`."""
    chunk = arithmetic_of(x).chunk
    return _gram(_fold_column_groups(x, chunk), _fold_column_groups(y, chunk), len(x), chunk)


def _fold_column_groups(x: torch.Tensor, chunk: int) -> torch.Tensor:
    """On a GPU, moves a very wide factor's groups of columns to axis 0, to save launches."""
    groups = math.ceil(x.shape[2] / (chunk * _CHUNKS_IN_GROUP))
    if groups == 1 or not hardware_of(x).is_gpu:
        return x
    width = math.ceil(x.shape[2] / groups / chunk) * chunk
    whole, rest = divmod(x.shape[2], width)
    folded = x.new_empty((len(x), whole + bool(rest), x.shape[1], width))
    folded[:, :whole] = x[:, :, : whole * width].unflatten(2, (whole, width)).transpose(1, 2)
    if rest:
        folded[:, whole, :, :rest], folded[:, whole, :, rest:] = x[:, :, -rest:], 0
    return folded.flatten(0, 1)


def _gram(x: torch.Tensor, y: torch.Tensor, examples: int, chunk: int) -> torch.Tensor:
    """Returns each example's `x @ y.mT`, given results of `_fold_column_groups`."""
    width, group = x.shape[2], chunk * _CHUNKS_IN_GROUP
    if width > group:
        pairs = zip(x.split(group, 2), y.split(group, 2), strict=True)
        return _add_up(_gram(a, b, examples, chunk).double() for a, b in pairs).to(x.dtype)
    if width > chunk:
        pairs = zip(torch.split(x, chunk, 2), torch.split(y.mT, chunk, 1), strict=True)
        gram = _add_up(multiply(a, b) for a, b in pairs)
    else:
        gram = multiply(x, y.mT)
    if gram.shape[0] == examples:
        return gram
    return gram.unflatten(0, (examples, -1)).sum(1, dtype=torch.float64).to(gram.dtype)


def _add_up(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """Adds in place, so that the sum stays in the cache."""
    return functools.reduce(torch.Tensor.add_, parts)
