"""The factors of a head's gradient, of which the wide one is computed again whenever it is read."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch

from torch_bridge._compat.tensors import storage_of
from torch_bridge._factors.arithmetic import Factors, joined
from torch_bridge._factors.head.tiles import Chunk, Head, chunks_of


class HeadTokens(NamedTuple):
    """A token's gradient by its logits is `of_softmax * softmax + of_all`, but at its label.

    There it is `at_label + of_all`. Each field is `[examples, tokens, ...]`.
    """

    inputs: torch.Tensor
    labels: torch.Tensor
    logsumexp: torch.Tensor
    of_softmax: torch.Tensor
    at_label: torch.Tensor
    of_all: torch.Tensor


class HeadFactors(NamedTuple):
    """Stands for the factors `(left, right)`, where `left` is the gradient of the head's output."""

    head: Head
    tokens: HeadTokens
    has_uniform_part: bool  # Whether `of_all` may be anything but zero.
    is_for_bias: bool

    @property
    def right(self) -> torch.Tensor:
        inputs = self.tokens.inputs
        return inputs.new_ones((*inputs.shape[:2], 1)) if self.is_for_bias else inputs

    @classmethod
    def are_of_one_head(cls, uses: Sequence[Self]) -> bool:
        return all(map(uses[0]._has_the_head_of, uses[1:]))

    @classmethod
    def merged(cls, uses: Sequence[Self]) -> Self:
        """Joins several uses of one head along the tokens."""
        fields = (joined(field, 1) for field in zip(*(x.tokens for x in uses), strict=True))
        has_uniform_part = any(x.has_uniform_part for x in uses)
        return uses[0]._replace(tokens=HeadTokens(*fields), has_uniform_part=has_uniform_part)

    def with_own_head(self) -> Self:
        """Returns factors that outlast a change of the model."""
        weight, bias, scale, cap = self.head
        bias = None if bias is None else bias.clone()
        return self._replace(head=Head(weight.clone(), bias, scale, cap))

    def regrouped(self, regroup: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return self._replace(tokens=HeadTokens(*map(regroup, self.tokens)))

    def chunks(self) -> list[Chunk]:
        """Covers the tokens that have a gradient."""
        *_, of_softmax, at_label, of_all = self.tokens
        return chunks_of((of_softmax != 0) | (at_label != 0) | (of_all != 0))

    def left_tiles(
        self, chunks: Sequence[Chunk]
    ) -> Iterator[tuple[Chunk, Iterator[tuple[slice, torch.Tensor]]]]:
        """Yields each chunk with its columns of `left`, as `[examples, tokens, columns]`.

        A chunk's tiles have the same bits on every pass, so a sum adds what a norm has measured.
        """
        head = self.head.cast_to(self.tokens.inputs.dtype)
        for chunk in chunks:
            yield chunk, self._tiles_of(head, chunk)

    def expanded(self) -> Factors:
        """Returns the factors themselves, which are as large as the logits."""
        right = self.right
        left = right.new_zeros((*right.shape[:2], len(self.head.weight)))
        for chunk, tiles in self.left_tiles(self.chunks()):
            for columns, tile in tiles:
                left[(*chunk, columns)] = tile
        return left, right

    def _tiles_of(self, head: Head, chunk: Chunk) -> Iterator[tuple[slice, torch.Tensor]]:
        shape = chunk.of(self.tokens.labels).shape
        x, labels, logsumexp, *weights = (chunk.of(field).flatten(0, 1) for field in self.tokens)
        of_softmax, at_label, of_all = (weight * head.slope for weight in weights)
        # An ignored token has no logsumexp, and its exponentials must not overflow.
        shift = logsumexp.where(of_softmax != 0, torch.inf)[:, None]
        for tile in head.tiles(x, labels.clamp(min=0)):
            grads = tile.logits.sub_(shift).exp_().mul_(of_softmax[:, None])
            tile.flat.scatter_(0, tile.at_labels, at_label)
            if self.has_uniform_part:
                grads += of_all[:, None]
            if tile.slopes is not None:
                grads *= tile.slopes
            yield tile.columns, grads.to(x.dtype).view(*shape, -1)

    def _has_the_head_of(self, other: Self) -> bool:
        first, second = (
            (x.head.scale, x.head.cap, x.is_for_bias, x.tokens.inputs.dtype) for x in (self, other)
        )
        return first == second and all(map(_are_equal, self.head[:2], other.head[:2]))


def _are_equal(x: torch.Tensor | None, y: torch.Tensor | None) -> bool:
    """Each use has its own copy of a constant bias, so only its values can tell."""
    if x is None or y is None:
        return x is y
    places = [(storage_of(z), z.storage_offset(), z.shape, z.stride()) for z in (x, y)]
    return places[0] == places[1] or (x.dtype == y.dtype and x.equal(y))
