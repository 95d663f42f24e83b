"""Collects one parameter's gradients for some examples, as factors while those are smaller."""

import math
from typing import NamedTuple

import torch

from torch_bridge._factors.arithmetic import Factors, acc_dtype, formed_product, joined
from torch_bridge._factors.experts import ExpertFactors, Segments
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._factors.head import reductions
from torch_bridge._factors.head.factors import HeadFactors
from torch_bridge._factors.multiples import vary_both_ways

# A gradient is formed once it has at most this many times the elements of its factors. That costs
# some memory, and saves the time of the ghost norm's Gram matrices.
_MOST_GROWTH = 1.6
_LEAST_PIECE = 1 << 20  # In elements. See `in_pieces`: smaller pieces take too many calls.


def keeps_factors(rows: float, p: int, q: int, experts: int = 1) -> bool:
    """Whether a gradient is too large to form, compared with its factors of `rows` rows."""
    return experts * p * q > _MOST_GROWTH * rows * (p + q)


def matrix_shape(parameter: torch.Tensor) -> tuple[int, int]:
    """Returns the parameter's shape as a matrix: its first axis by all the others."""
    return math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:])


class Lookups(NamedTuple):
    """A sparse gradient, as an embedding has.

    Entry i adds `values[i]` to the gradient of `example[i]`, at index `at[i]` along `axis`.
    """

    axis: int
    example: torch.Tensor
    at: torch.Tensor
    values: torch.Tensor
    is_even: bool  # Whether all examples have equally many entries, as in an embedding.

    def select(self, examples: list[int]) -> "Lookups":
        """Returns the entries of these examples, whose numbers must ascend, renumbered from 0."""
        wanted = self.example.new_tensor(examples)
        entries = torch.isin(self.example, wanted).nonzero()[:, 0]
        renumbered = torch.searchsorted(wanted, self.example[entries])
        return self._replace(example=renumbered, at=self.at[entries], values=self.values[entries])


class Gradients:
    """Collects one parameter's gradients for `count` examples, during the backward pass.

    Each use of the parameter adds a term in the form that suits it: dense, a pair of factors,
    lookups, or the factors of experts or of a large head. The gradient is the sum of all terms.

    With `in_pieces`, a CPU forms a product a few examples at a time, so that malloc reuses the
    freed activations. One large allocation would be slow, because all its pages would be new.
    """

    def __init__(self, parameter: torch.Tensor, count: int, in_pieces: bool = False) -> None:
        self.parameter, self.count, self._in_pieces = parameter, count, in_pieces
        self.dense: list[torch.Tensor] = []  # `[examples, elements]`, cut along its first axis.
        self.products: list[Factors] = []
        self.lookups: list[Lookups] = []
        self.experts: list[ExpertFactors] = []
        self.heads: list[HeadFactors] = []
        self.multiples: torch.Tensor | None = None  # For a normalised weight: see multiples.py.
        self.has_unrecognised_use = False

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return matrix_shape(self.parameter)

    def add_dense(self, x: torch.Tensor) -> None:
        if x.ndim != 2:
            x = x.reshape(self.count, self.parameter.numel())
        if x.dtype != (dtype := acc_dtype(self.parameter.dtype)):
            x = x.to(dtype)
        if self.dense:  # Not in place, because either may be another parameter's gradient too.
            pieces = x.split([len(piece) for piece in self.dense])
            self.dense = [a + b for a, b in zip(self.dense, pieces, strict=True)]
        else:
            self.dense = [x]

    def add_product(self, left: torch.Tensor, right: torch.Tensor) -> None:
        (_, rows, p), q = left.shape, right.shape[2]
        if rows:
            for earlier, _ in self.products:
                rows += earlier.shape[1]
            self.products.append((left, right))
            if not keeps_factors(rows, p, q):
                self._form_products()

    def add_multiples(self, x: torch.Tensor) -> None:
        if vary_both_ways(self.multiples, x):
            self.form_multiples()
        x = x.to(acc_dtype(self.parameter.dtype))
        self.multiples = x if self.multiples is None else self.multiples + x

    def form_multiples(self) -> None:
        if self.multiples is not None:
            multiples, self.multiples = self.multiples, None
            matrix = self.parameter.detach().reshape(self.matrix_shape)
            if self.dense:
                formed = joined(self.dense).unflatten(1, matrix.shape)
                self.dense = [torch.addcmul(formed, multiples, matrix).flatten(1)]
            else:
                self.add_dense(multiples * matrix)

    def add_experts(self, use: ExpertFactors) -> None:
        experts, p, q = self.parameter.shape
        if len(use.segment):
            self.experts.append(use)
            rows = sum(len(x.left) for x in self.experts) / self.count
            if not keeps_factors(rows, p, q, experts):
                self._form_experts()

    def formed(self) -> torch.Tensor:
        """Returns the gradients as one tensor, `[examples, *shape]`."""
        self._form_products()
        self._form_experts()
        self.form_multiples()
        if self.lookups or self.heads or not self.dense:
            dtype = acc_dtype(self.parameter.dtype)
            scattered = self.parameter.new_zeros((self.count, *self.matrix_shape), dtype=dtype)
            while self.heads:
                reductions.add_formed(scattered, self.heads.pop())
            while self.lookups:
                axis, example, index, values, _ = self.lookups.pop()
                target = scattered.mT if axis else scattered
                target.index_put_((example, index), values.to(dtype), accumulate=True)
            self.add_dense(scattered)
        if len(self.dense) > 1:
            self.dense = [torch.cat(self.dense)]
        return self.dense[0].reshape(self.count, *self.parameter.shape)

    def settle(self) -> None:
        """Merges all terms into one of the combinations that a block can hold.

        - Only a dense term.
        - Only one `ExpertFactors`.
        - One pair of factors, and `multiples`.
        - Lookups along one axis, one pair of factors (a layer's or a head's), or both.
        """
        if self.dense or self.lookups or self.experts or self.heads or not self.products:
            self.form_multiples()
        if self.heads:
            self._settle_heads()
        if self.dense or self.products:
            self._form_experts()
        if len(self.experts) > 1:
            self.experts = [ExpertFactors.merged(self.experts)]
        if self.dense:
            self._form_products()
        if self.lookups and (self.dense or len({x.axis for x in self.lookups}) > 1):
            self.formed()
        if len(self.products) > 1:
            self.products = [self._joined_products()]

    def copy_shared_factors(self) -> None:
        """Copies the factors that may be views of a parameter or a buffer, which could change."""

        def copied(x: torch.Tensor) -> torch.Tensor:
            return x[:1].clone().expand(x.shape) if len(x) == 1 or not x.stride(0) else x

        self.form_multiples()
        self.products = [(copied(left), copied(right)) for left, right in self.products]
        self.dense = list(map(copied, self.dense))
        self.settle()
        self.heads = [x.with_own_head() for x in self.heads]

    def expand_heads(self) -> None:
        """Turns the heads' terms into ordinary factors, which are as large as the logits."""
        while self.heads:
            self.add_product(*self.heads.pop().expanded())

    def _settle_heads(self) -> None:
        tokens = sum(x.tokens.labels.shape[1] for x in self.heads)
        if self.dense or hardware_of(self.parameter).head_saving * self.matrix_shape[1] <= tokens:
            self.formed()
        elif self.products or any(x.axis for x in self.lookups):
            self.expand_heads()
        elif HeadFactors.are_of_one_head(self.heads):
            self.heads = [HeadFactors.merged(self.heads)]
        else:
            self.expand_heads()

    def _form_products(self) -> None:
        if not self.products:
            return
        left, right = self._joined_products()
        self.products = []
        if self.dense or not self._in_pieces or hardware_of(left).is_gpu:
            self.add_dense(formed_product(left, right))
            return
        freed = max(min(left.numel(), right.numel()), _LEAST_PIECE)
        size = max(1, freed // self.parameter.numel())
        pairs = zip(left.split(size), right.split(size), strict=True)
        self.dense = [
            formed_product(a, b).flatten(1).to(acc_dtype(self.parameter.dtype)) for a, b in pairs
        ]

    def _form_experts(self) -> None:
        if self.experts:
            use, self.experts = ExpertFactors.merged(self.experts), []
            (segments,) = Segments.all_of([(use, len(self.parameter))], self.count)
            self.add_dense(segments.formed())

    def _joined_products(self) -> Factors:
        """Joins several uses along the rows, so that the ghost norm includes their cross terms."""
        left, right = (joined(side, 1) for side in zip(*self.products, strict=True))
        return left, right
