"""One parameter's gradients for some examples, kept as factors while those are smaller."""

import math
from typing import NamedTuple

import torch

from torch_bridge._per_sample import norms

# A product is formed once it is at most this many times the size of its factors. That spares the
# Grams, at a price in memory.
_MOST_GROWTH = 1.6
_LEAST_PIECE = 1 << 20  # In elements. Smaller pieces cost more in calls than they save.


class Rows(NamedTuple):
    """Entry i adds `values[i]` to one example's gradient, at index `at[i]` along `axis`."""

    axis: int
    example: torch.Tensor
    at: torch.Tensor
    values: torch.Tensor

    def of(self, entries: torch.Tensor | slice) -> "Rows":
        return Rows(self.axis, *(x[entries] for x in self[1:]))


class Gradients:
    """The sum of a dense part, of products `left.mT @ right`, and of scattered rows.

    For products and rows the parameter counts as a matrix: its first axis by all the others.

    With `in_pieces`, a product is formed a few examples at a time, so that it fits the holes that
    the backward pass leaves in the CPU's heap. Fresh pages would cost as much as the Grams do.
    """

    def __init__(self, parameter: torch.Tensor, count: int, in_pieces: bool = False) -> None:
        self.count, self._parameter = count, parameter
        self._in_pieces = in_pieces and parameter.device.type == "cpu"
        self._matrix = (math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:]))
        self._dtype = wide(parameter.dtype)
        self._dense: list[torch.Tensor] = []  # Pieces along the example axis.
        self._products: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._rows: list[Rows] = []

    def add_dense(self, x: torch.Tensor) -> None:
        x = x.reshape(self.count, *self._parameter.shape).to(self._dtype)
        if self._dense:  # Not in place, because autograd may share either.
            self._dense = [a + b for a, b in zip(self._dense, self._split(x), strict=True)]
        else:
            self._dense = [x]

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        """Both are [examples, rows, width]."""
        self._products.append((left, right))
        factors = sum(x.shape[1] for x, _ in self._products) * sum(self._matrix)
        if math.prod(self._matrix) <= _MOST_GROWTH * factors:
            self._form_products()

    def add_rows(self, rows: Rows) -> None:
        self._rows.append(rows)

    def formed(self) -> torch.Tensor:
        """[examples, *shape]"""
        self._form_products()
        if self._rows or not self._dense:
            scattered = self._parameter.new_zeros((self.count, *self._matrix), dtype=self._dtype)
            while self._rows:
                axis, example, index, values = self._rows.pop()
                target = scattered.mT if axis else scattered
                target.index_put_((example, index), values.to(self._dtype), accumulate=True)
            self.add_dense(scattered)
        if len(self._dense) > 1:
            self._dense = [torch.cat(self._dense)]
        return self._dense[0]

    def squared_norms(self) -> tuple[torch.Tensor, torch.Tensor]:
        """In float64, and with them a bound on their rounding errors."""
        self._settle()
        squares = self._parameter.new_zeros(self.count, dtype=torch.float64)
        if self._dense:
            squares += torch.cat([norms.of_rows(x) for x in self._dense])
        for rows in self._rows:
            squares.index_add_(0, rows.example, norms.of_rows(rows.values))
        errors = norms.SUM_ERROR * squares
        for product in self._products:
            factors = [x.to(self._dtype) for x in product]
            from_grams = norms.of_product(*factors)
            squares, errors = squares + from_grams[0], errors + from_grams[1]
            for rows in self._rows:
                squares += 2 * _inner_products(rows, *factors)
        return squares, errors * torch.finfo(self._dtype).eps

    def is_zero(self) -> bool:
        """Whether that shows without forming the gradient."""
        parts = [*self._dense, *(rows.values for rows in self._rows)]
        products = any(left.any() and right.any() for left, right in self._products)
        return not products and not any(x.any() for x in parts)

    def of(self, examples: torch.Tensor) -> "Gradients":
        """Only those examples, whose numbers ascend."""
        examples = examples.to(self._parameter.device)
        chosen = Gradients(self._parameter, len(examples))
        if self._dense:
            wanted = torch.isin(torch.arange(self.count, device=examples.device), examples)
            pieces = zip(self._dense, self._split(wanted), strict=True)
            chosen._dense = [x[rows] for x, rows in pieces if rows.any()]
        chosen._products = [(left[examples], right[examples]) for left, right in self._products]
        for rows in self._rows:
            kept = rows.of(torch.isin(rows.example, examples))
            chosen.add_rows(kept._replace(example=torch.searchsorted(examples, kept.example)))
        return chosen

    def add_weighted_sum(self, total: torch.Tensor, weights: torch.Tensor) -> None:
        weights, total = weights.to(total.device, total.dtype), total.view(self._matrix)
        for x, own in zip(self._dense, self._split(weights), strict=True):
            total.view(-1).addmv_(x.reshape(len(x), -1).T, own)
        for factors in self._products:
            left, right = (x.to(self._dtype) for x in factors)
            if left.shape[2] < right.shape[2]:
                left = left * weights[:, None, None]
            else:
                right = right * weights[:, None, None]
            total.addmm_(left.flatten(0, 1).T, right.flatten(0, 1))
        for axis, example, index, values in self._rows:
            (total.T if axis else total).index_add_(0, index, values * weights[example, None])

    def _split(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return x.split([len(piece) for piece in self._dense]) if self._dense else ()

    def _form_products(self) -> None:
        if not self._products:
            return
        left, right = (x.to(self._dtype) for x in self._joined_products())
        self._products = []
        if self._dense or not self._in_pieces:
            self.add_dense(left.mT @ right)
            return
        hole = max(min(left.numel(), right.numel()), _LEAST_PIECE)
        size = max(1, hole // math.prod(self._matrix))
        pairs = zip(left.split(size), right.split(size), strict=True)
        self._dense = [(a.mT @ b).reshape(len(a), *self._parameter.shape) for a, b in pairs]

    def _joined_products(self) -> tuple[torch.Tensor, torch.Tensor]:
        if len(self._products) == 1:
            return self._products[0]
        left, right = (torch.cat(side, 1) for side in zip(*self._products, strict=True))
        return left, right

    def _settle(self) -> None:
        """Leaves the dense part alone, or at most one product and one set of distinct rows."""
        if self._dense:
            self._form_products()
        if self._rows and (self._dense or len({rows.axis for rows in self._rows}) > 1):
            self.formed()
        if self._products:
            self._products = [self._joined_products()]
        if self._rows:
            (axis, *_), *parts = zip(*self._rows, strict=True)
            example, index, values = (torch.cat(x) for x in parts)
            size = self._matrix[axis]
            keys, slots = torch.unique(example * size + index, return_inverse=True)
            sums = values.new_zeros((len(keys), values.shape[1]), dtype=self._dtype)
            sums.index_add_(0, slots, values.to(self._dtype))
            self._rows = [Rows(axis, keys // size, keys % size, sums)]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _inner_products(rows: Rows, *factors: torch.Tensor) -> torch.Tensor:
    """Of each example's rows with its product, as where an embedding is tied to a head."""
    indexed, other = factors[rows.axis], factors[1 - rows.axis]
    counts = torch.bincount(rows.example, minlength=len(indexed)).tolist()
    examples = zip(indexed, other, rows.at.split(counts), rows.values.split(counts), strict=True)
    return torch.stack([(a[:, at] * (b.double() @ v.double().T)).sum() for a, b, at, v in examples])
