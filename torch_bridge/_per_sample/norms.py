"""Squared norms in float64, from float32 sums that are too short to drift.

A library may add a row serially: over 150,000 equal numbers that is off by 3e-4.
"""

import math

import torch

_CHUNK = 256
_STRIP = 64
# The most that two such sums were seen to be off together, in units of eps.
SUM_ERROR = 10


def of_rows(x: torch.Tensor) -> torch.Tensor:
    x = x.reshape(len(x), math.prod(x.shape[1:]))
    whole = x.shape[1] // _CHUNK
    parts = (x[:, : whole * _CHUNK].unflatten(1, (whole, _CHUNK)), x[:, None, whole * _CHUNK :])
    norms = torch.cat([torch.linalg.vector_norm(part, dim=2) for part in parts], 1)
    return norms.double().square().sum(1)


def of_product(*factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """That of each example's `left.mT @ right`, from Gram matrices, and its error in eps."""
    (count, rows, _), limits = factors[0].shape, torch.finfo(factors[0].dtype)
    squares, magnitudes, terms = factors[0].new_zeros((3, count), dtype=torch.float64)
    chunked = [_in_chunks(x) for x in factors]
    for start in range(0, rows, _STRIP):  # Only the lower triangle.
        grams = [
            _sum_of_chunks(x[:, :, start : start + _STRIP] @ x[:, :, : start + _STRIP].mT)
            for x in chunked
        ]
        # What underflow may have hidden counts as a term whose rounding is as large.
        left, right = (
            gram.diagonal(start, 1, 2) + x.shape[2] * limits.tiny / limits.eps
            for gram, x in zip(grams, factors, strict=True)
        )
        terms += (left * right).sqrt().sum(1)
        products = grams[0].mul_(grams[1])
        products[:, :, :start] *= 2
        squares += products.sum((1, 2))
        magnitudes += products.abs_().sum((1, 2))
    # An entry is off by a share of itself where rounding is biased, and of its rows' norms anyway.
    return squares, SUM_ERROR * magnitudes + terms.square()


def _in_chunks(x: torch.Tensor) -> torch.Tensor:
    """[examples, chunks, rows, at most _CHUNK], padded with zeros."""
    count, rows, width = x.shape
    if width <= _CHUNK:
        return x[:, None]
    chunks = math.ceil(width / _CHUNK)
    size = math.ceil(width / chunks)
    whole, result = width // size, x.new_empty((count, chunks, rows, size))
    result[:, :whole] = x[:, :, : whole * size].unflatten(2, (whole, size)).transpose(1, 2)
    if whole < chunks:
        result[:, whole:] = 0
        result[:, whole, :, : width - whole * size] = x[:, :, whole * size :]
    return result


def _sum_of_chunks(x: torch.Tensor) -> torch.Tensor:
    return x.sum(1).double() if x.shape[1] <= 16 else x.sum(1, dtype=torch.float64)
