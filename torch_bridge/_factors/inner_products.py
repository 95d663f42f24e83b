"""Inner products of one parameter's per-example gradients: with a direction, and with each other.

Examples are kept apart by indexing, never by a weight of zero, so a NaN spoils only its own
example's results.
"""

import itertools
from collections.abc import Callable, Iterator

import torch

from torch_bridge._factors.arithmetic import (
    Factors,
    acc_dtype,
    add_rows,
    as_real,
    for_matmul,
    joined,
    multiply,
)
from torch_bridge._factors.blocks import Terms
from torch_bridge._factors.gradients import Lookups
from torch_bridge._factors.hardware import hardware_of

_MAX_FLOAT32_TERMS = 1 << 14  # A sum of more terms than this continues in float64.


def add_dot(total: torch.Tensor, terms: Terms, direction: torch.Tensor) -> None:
    """Adds each gradient's inner product with `direction`, a matrix, to `total`: `[examples]`."""
    if terms.experts:
        for expert, (a, b) in terms.experts.by_expert():
            add_dot(total, Terms(factors=(a, b)), direction[expert].reshape(a.shape[2], b.shape[2]))
    if terms.dense:
        vector = as_real(direction.to(terms.dense[0].dtype).flatten())
        size = hardware_of(vector).max_stack_elements // len(total) + 1
        for columns, part in zip(_columns(terms.dense, size), vector.split(size), strict=True):
            total += (columns * part).sum(1)
    if terms.factors:
        left, right = terms.factors
        dtype = acc_dtype(left.dtype)
        # The wider factor is multiplied first, so that the intermediate result is narrow.
        first, matrix, last = (
            (left, direction, right)
            if left.shape[2] > right.shape[2]
            else (right, direction.T, left)
        )
        total += (first.to(dtype) @ matrix.to(dtype)).mul_(last).sum(2).sum(1, dtype=total.dtype)
    if terms.lookups:
        axis, example, at, values, _ = terms.lookups
        rows = (direction.T if axis else direction)[at]
        add_rows(total, example, (values * rows).sum(1).to(total.dtype))


def add_gram(
    total: torch.Tensor, terms: Terms, shape: tuple[int, int], exact: bool = False
) -> None:
    """Adds the gradients' inner products to the lower triangle of `total`: `[examples, examples]`.

    Pairing all rows of the factors costs (examples * rows)^2 * (p + q). Forming the gradients, a
    tile at a time, costs examples * p * q * (rows + examples). The cheaper way is taken. The first
    loses its precision if an example's rows cancel, so `exact` takes the second, in float64.
    """
    if terms.experts:
        for _, (a, b) in terms.experts.by_expert():
            add_gram(total, Terms(factors=(a, b)), (a.shape[2], b.shape[2]), exact)
        return None
    count, (p, q), factors, lookups = len(total), shape, terms.factors, terms.lookups
    if terms.dense:
        tiles = _columns(terms.dense, hardware_of(total).max_stack_elements // count + 1)
    elif exact:
        tiles = _formed_tiles(factors, lookups, count, shape, torch.Tensor.double)
    else:
        rows = factors[0].shape[1] if factors else 0
        forming_cost = count * p * q * (rows + count)
        if factors and not lookups and (count * rows) ** 2 * (p + q) < 2 * forming_cost:
            return _add_ghost_gram(total, *map(for_matmul, factors))
        if lookups and not factors and lookups.is_even:
            _, _, at, values, _ = lookups
            if len(at) * values.numel() < 2 * forming_cost:
                return _add_ghost_gram(total, at.view(count, -1), values.unflatten(0, (count, -1)))
        tiles = _formed_tiles(factors, lookups, count, shape, for_matmul)
    for tile in tiles:
        for x in [tile.double()] if exact else tile.split(_MAX_FLOAT32_TERMS, 1):
            total += x @ x.T
    return None


def _add_ghost_gram(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds the inner products as a ghost norm would, but between all pairs of examples.

    An integer `left` holds the indices of one-hot rows, as for an embedding.
    """
    rows = right.shape[1]
    left, right = left.flatten(0, 1), right.flatten(0, 1)
    step = max(hardware_of(right).max_stack_elements // len(right), hardware_of(right).gram_rows)
    step -= step % rows if step > rows else 0
    example_of_row = torch.arange(len(right), device=right.device) // rows
    for start in range(0, len(right), step):
        current = slice(start, min(start + step, len(right)))
        examples = (current.stop - 1) // rows + 1  # The later ones are in the upper triangle.
        others = slice(examples * rows)
        products = multiply(right[None, current], right[None, others].mT)[0]
        if left.is_floating_point():
            products *= multiply(left[None, current], left[None, others].mT)[0]
        else:
            products *= left[current, None] == left[others]
        sums = products.unflatten(1, (examples, rows)).sum(2)
        add_rows(total[:, :examples], example_of_row[current], sums.to(total.dtype))


def _columns(pieces: list[torch.Tensor], size: int) -> Iterator[torch.Tensor]:
    """Yields `size` columns at a time of the matrix `torch.cat(pieces)`."""
    return map(joined, zip(*(as_real(x).split(size, 1) for x in pieces), strict=True))


def _formed_tiles(
    factors: Factors | None,
    lookups: Lookups | None,
    count: int,
    shape: tuple[int, int],
    cast: Callable[[torch.Tensor], torch.Tensor],
) -> Iterator[torch.Tensor]:
    """Yields `[examples, elements]`: the formed gradients, a few of the matrix's rows at a time."""
    if lookups and lookups.axis:
        shape, factors = shape[::-1], factors and factors[::-1]
    like = factors[0] if factors else lookups.values  # type: ignore[union-attr]
    height = max(hardware_of(like).max_tile_elements // (count * shape[1]), 1)
    edges = [*range(0, shape[0], height), shape[0]]
    if lookups:
        at, order = lookups.at.sort(stable=True)
        ends = torch.searchsorted(at, at.new_tensor(edges)).tolist()
    right = cast(factors[1]) if factors else like
    for i, (start, stop) in enumerate(itertools.pairwise(edges)):
        if factors:
            tile = multiply(cast(factors[0][:, :, start:stop]).mT, right)
        elif ends[i] < ends[i + 1]:
            tile = like.new_zeros((count, stop - start, shape[1]))
        else:
            continue
        if lookups:
            entries = order[ends[i] : ends[i + 1]]
            index = lookups.example[entries] * (stop - start) + lookups.at[entries] - start
            add_rows(tile.flatten(0, 1), index, lookups.values[entries].to(tile.dtype))
        yield tile.flatten(1)
