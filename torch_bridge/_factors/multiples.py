"""The extra term in the gradient of a normalised weight, as in weight normalisation.

Normalising a weight's rows subtracts from each row of the gradient a multiple of the parameter's
own row, and likewise for columns. That term has full rank, so factors cannot hold it. The gradient
is kept as `left.mT @ right + multiples * parameter`, where `multiples` is `[examples, p, 1]` or
`[examples, 1, q]`.
"""

import torch

from torch_bridge._factors import arithmetic, gram_matrices
from torch_bridge._factors.arithmetic import Factors, acc_dtype, for_matmul


def vary_both_ways(*tensors: torch.Tensor | None) -> bool:
    """Whether a product of these, each `[n, p or 1, q or 1]`, varies along rows and columns."""
    return all(any(x is not None and x.shape[axis] > 1 for x in tensors) for axis in (1, 2))


def in_full_range(factors: Factors) -> Factors:
    """Casts float16 factors to float32, since scaling them could overflow or underflow."""
    left, right = factors
    return (left.float(), right.float()) if left.dtype == torch.float16 else factors


def row_sums(left: torch.Tensor, right: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Returns `[examples, p]`: the row sums of `(left.mT @ right) * weights`, or without them."""
    if weights is None:
        return (left * right.sum(2, keepdim=True, dtype=acc_dtype(right.dtype))).sum(1)
    rows = for_matmul(right).flatten(0, 1)[None]
    dots = arithmetic.multiply(rows, weights.to(rows.dtype).T[None])
    return dots.view(left.shape).mul_(left).sum(1)


def squared_norms(
    left: torch.Tensor, right: torch.Tensor, multiples: torch.Tensor, matrix: torch.Tensor
) -> torch.Tensor:
    """Returns `[3, examples]`: what the multiples add to the `SquaredNorms` of the factors.

    The error bound treats them as further rows of the factors, with one-hot rows in `left`.
    """
    if multiples.shape[2] > 1:
        left, right, multiples, matrix = right, left, multiples.mT, matrix.T
    per_row, rows = multiples[..., 0].double(), for_matmul(right).flatten(0, 1)[None]
    values = matrix.to(dtype := acc_dtype(rows.dtype))
    first, *others = (
        gram_matrices.cross_gram(rows, part[None])
        for part in arithmetic.split_for_matmul(values, rows)
    )
    dots = sum(others, first).view(left.shape)
    cross = 2 * (per_row * dots.mul_(left).sum(1)).sum(1)
    row_squares = arithmetic.sum_of_squares(arithmetic.chunk_norms(values))
    squares = (per_row.square() * row_squares).sum(1)
    error = arithmetic.arithmetic_of(rows).gram_error(values.shape[1]) * (squares + cross.abs())
    # Any product may flush to zero, and be multiplied by a large number afterwards.
    magnitudes = left.abs().sum(1, dtype=dtype).double() + left.shape[1]
    lost = (per_row.abs() * (per_row.abs() + 2 * magnitudes)).sum(1)
    underflow = torch.finfo(dtype).tiny * (values.shape[1] * lost + 1)
    # This must underflow to zero where the factors' norm does, or their sum could be negative.
    return torch.cat([torch.stack([squares + cross, error]).to(dtype).double(), underflow[None]])
