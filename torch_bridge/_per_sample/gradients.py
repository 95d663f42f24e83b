"""One parameter's gradients for some examples, kept as factors while those are smaller."""

import math
from typing import NamedTuple

import torch

from torch_bridge._per_sample import norms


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
    """

    def __init__(self, parameter: torch.Tensor, count: int) -> None:
        self.count, self._parameter = count, parameter
        self._matrix = (math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:]))
        self._dtype = wide(parameter.dtype)
        self._dense: torch.Tensor | None = None
        self._products: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._rows: list[Rows] = []

    def add_dense(self, x: torch.Tensor) -> None:
        x = x.reshape(self.count, *self._parameter.shape).to(self._dtype)
        self._dense = x if self._dense is None else self._dense + x  # Autograd may share either.

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        """Both are [examples, rows, width]."""
        self._products.append((left, right))
        # From here on the product is smaller than its factors, and cheaper than their Grams.
        if sum(x.shape[1] for x, _ in self._products) * sum(self._matrix) >= math.prod(
            self._matrix
        ):
            self._form_products()

    def add_rows(self, rows: Rows) -> None:
        self._rows.append(rows)

    def formed(self) -> torch.Tensor:
        """[examples, *shape]"""
        self._form_products()
        if self._rows or self._dense is None:
            scattered = self._parameter.new_zeros((self.count, *self._matrix), dtype=self._dtype)
            while self._rows:
                axis, example, index, values = self._rows.pop()
                target = scattered.mT if axis else scattered
                target.index_put_((example, index), values.to(self._dtype), accumulate=True)
            self.add_dense(scattered)
        assert self._dense is not None
        return self._dense

    def squared_norms(self) -> tuple[torch.Tensor, torch.Tensor]:
        """In float64, and with them a bound on their rounding errors."""
        self._settle()
        squares = self._parameter.new_zeros(self.count, dtype=torch.float64)
        if self._dense is not None:
            squares += norms.of_rows(self._dense)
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
        parts = [self._dense, *(rows.values for rows in self._rows)]
        products = any(left.any() and right.any() for left, right in self._products)
        return not products and not any(x.any() for x in parts if x is not None)

    def of(self, examples: torch.Tensor) -> "Gradients":
        """Only those examples, whose numbers ascend."""
        examples = examples.to(self._parameter.device)
        chosen = Gradients(self._parameter, len(examples))
        chosen._dense = None if self._dense is None else self._dense[examples]
        chosen._products = [(left[examples], right[examples]) for left, right in self._products]
        for rows in self._rows:
            kept = rows.of(torch.isin(rows.example, examples))
            chosen.add_rows(kept._replace(example=torch.searchsorted(examples, kept.example)))
        return chosen

    def add_weighted_sum(self, total: torch.Tensor, weights: torch.Tensor) -> None:
        weights, total = weights.to(total.device, total.dtype), total.view(self._matrix)
        if self._dense is not None:
            total.view(-1).addmv_(self._dense.reshape(self.count, -1).T, weights)
        for factors in self._products:
            left, right = (x.to(self._dtype) for x in factors)
            if left.shape[2] < right.shape[2]:
                left = left * weights[:, None, None]
            else:
                right = right * weights[:, None, None]
            total.addmm_(left.flatten(0, 1).T, right.flatten(0, 1))
        for axis, example, index, values in self._rows:
            (total.T if axis else total).index_add_(0, index, values * weights[example, None])

    def _form_products(self) -> None:
        if self._products:
            left, right = (x.to(self._dtype) for x in self._joined_products())
            self._products = []
            self.add_dense(left.mT @ right)

    def _joined_products(self) -> tuple[torch.Tensor, torch.Tensor]:
        if len(self._products) == 1:
            return self._products[0]
        left, right = (torch.cat(side, 1) for side in zip(*self._products, strict=True))
        return left, right

    def _settle(self) -> None:
        """Leaves the dense part alone, or at most one product and one set of distinct rows."""
        if self._dense is not None or len({rows.axis for rows in self._rows}) > 1:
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
