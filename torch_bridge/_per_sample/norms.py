"""Squared norms in float64, from float32 sums that are too short to drift.

A library may add a row serially: over 150,000 equal numbers that is off by 3e-4.
"""

import functools
import math
from collections.abc import Iterable

import torch

_CHUNK = 128
_GROUP = 16 * _CHUNK  # Its chunks' sums are added in float32.
_STRIP = 64
SUM_ERROR = 10  # In eps, for the sums that torch takes in vector lanes or as a tree.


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
    strip = math.ceil(rows / math.ceil(rows / _STRIP)) if rows else 1
    for start in range(0, rows, strip):  # Only the lower triangle.
        grams = [_gram(x[:, start : start + strip], x[:, : start + strip]) for x in factors]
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
    bias = SUM_ERROR + sum(_drift(x.shape[2]) for x in factors)
    return squares, bias * magnitudes + terms.square()


def _drift(width: int) -> float:
    """In eps. A matrix product may add a chunk serially, and equal terms all round one way."""
    return min(width, _CHUNK) / 8


def _gram(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.device.type != "cpu":  # On a card, launches cost more than copies.
        return (_in_chunks(x) @ _in_chunks(y).mT).sum(1, dtype=torch.float64)
    return _add_up(
        _add_up(a @ b.mT for a, b in _split(*group, _CHUNK)).double()
        for group in _split(x, y, _GROUP)
    )


def _split(
    x: torch.Tensor, y: torch.Tensor, width: int
) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    return zip(x.split(width, 2), y.split(width, 2), strict=True)


def _add_up(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """In place, so that the sum stays in the cache."""
    return functools.reduce(torch.Tensor.add_, parts)


def _in_chunks(x: torch.Tensor) -> torch.Tensor:
    """[examples, chunks, rows, at most _CHUNK], padded with zeros."""
    chunks = math.ceil(x.shape[2] / _CHUNK)
    padded = torch.nn.functional.pad(x, (0, -x.shape[2] % chunks))
    return padded.unflatten(2, (chunks, -1)).transpose(1, 2)
