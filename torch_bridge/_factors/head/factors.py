"""The factors of a head's gradient. The left one is as large as the logits, and is recomputed."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch

from torch_bridge._compat.tensors import storage_of
from torch_bridge._factors.arithmetic import Factors, joined
from torch_bridge._factors.head.tiles import Chunk, Head, chunks_of


class HeadTokens(NamedTuple):
    """What is kept of each token, to recompute the gradient with respect to its logits.

    That gradient is `softmax_scale * softmax + uniform_grad`, except at the label, where it is
    `label_grad + uniform_grad`. Each field is `[examples, tokens, ...]`.
    """

    inputs: torch.Tensor
    labels: torch.Tensor
    logsumexp: torch.Tensor
    softmax_scale: torch.Tensor
    label_grad: torch.Tensor
    uniform_grad: torch.Tensor


class HeadFactors(NamedTuple):
    """Stands for the factors `(left, right)`, where `left` is the gradient of the head's output."""

    head: Head
    tokens: HeadTokens
    has_uniform_part: bool  # Whether `uniform_grad` may be nonzero, as with label smoothing.
    is_for_bias: bool  # The bias counts as a weight whose input is always 1.

    @property
    def right(self) -> torch.Tensor:
        inputs = self.tokens.inputs
        return inputs.new_ones((*inputs.shape[:2], 1)) if self.is_for_bias else inputs

    @classmethod
    def are_of_one_head(cls, uses: Sequence[Self]) -> bool:
        return all(map(uses[0]._has_same_head, uses[1:]))

    @classmethod
    def merged(
        cls,
        uses: Sequence[Self],
        join: Callable[[Sequence[torch.Tensor]], torch.Tensor] = lambda parts: joined(parts, 1),
    ) -> Self:
        """Joins several uses of one head field by field, by default along the tokens."""
        fields = map(join, zip(*(x.tokens for x in uses), strict=True))
        has_uniform_part = any(x.has_uniform_part for x in uses)
        return uses[0]._replace(tokens=HeadTokens(*fields), has_uniform_part=has_uniform_part)

    def with_own_head(self) -> Self:
        """Copies the head's weight and bias, so that the factors survive an optimizer step."""
        weight, bias, scale, cap = self.head
        bias = None if bias is None else bias.clone()
        return self._replace(head=Head(weight.clone(), bias, scale, cap))

    def map_tokens(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Applies `function` to each field of `tokens`, as when selecting examples."""
        return self._replace(tokens=HeadTokens(*map(function, self.tokens)))

    def chunks(self) -> list[Chunk]:
        """Returns chunks that cover all tokens with a nonzero gradient."""
        *_, softmax_scale, label_grad, uniform_grad = self.tokens
        return chunks_of((softmax_scale != 0) | (label_grad != 0) | (uniform_grad != 0))

    def left_tiles(
        self, chunks: Sequence[Chunk]
    ) -> Iterator[tuple[Chunk, Iterator[tuple[slice, torch.Tensor]]]]:
        """Yields each chunk with its tiles of `left`, each `[examples, tokens, columns]`.

        The tiles have the same bits on every pass, so the sum adds exactly what the norm measured.
        """
        head = self.head.cast_to(self.tokens.inputs.dtype)
        for chunk in chunks:
            yield chunk, self._tiles_of(head, chunk)

    def expanded(self) -> Factors:
        """Returns ordinary factors, of which the left one is as large as the logits."""
        right = self.right
        left = right.new_zeros((*right.shape[:2], len(self.head.weight)))
        for chunk, tiles in self.left_tiles(self.chunks()):
            for columns, tile in tiles:
                left[(*chunk, columns)] = tile
        return left, right

    def _tiles_of(self, head: Head, chunk: Chunk) -> Iterator[tuple[slice, torch.Tensor]]:
        shape = chunk.of(self.tokens.labels).shape
        x, labels, logsumexp, *weights = (chunk.of(field).flatten(0, 1) for field in self.tokens)
        softmax_scale, label_grad, uniform_grad = (weight * head.slope for weight in weights)
        # An ignored token has no logsumexp, and its exponentials must not overflow.
        shift = logsumexp.where(softmax_scale != 0, torch.inf)[:, None]
        for tile in head.tiles(x, labels.clamp(min=0)):
            grads = tile.logits.sub_(shift).exp_().mul_(softmax_scale[:, None])
            tile.flat.scatter_(0, tile.label_indices, label_grad)
            if self.has_uniform_part:
                grads += uniform_grad[:, None]
            if tile.slopes is not None:
                grads *= tile.slopes
            yield tile.columns, grads.to(x.dtype).view(*shape, -1)

    def _has_same_head(self, other: Self) -> bool:
        first, second = (
            (x.head.scale, x.head.cap, x.is_for_bias, x.tokens.inputs.dtype) for x in (self, other)
        )
        return first == second and all(map(_are_equal, self.head[:2], other.head[:2]))


def _are_equal(x: torch.Tensor | None, y: torch.Tensor | None) -> bool:
    """Compares the values if the memory differs, since each use copies a constant bias."""
    if x is None or y is None:
        return x is y
    views = [(storage_of(z), z.storage_offset(), z.shape, z.stride()) for z in (x, y)]
    return views[0] == views[1] or (x.dtype == y.dtype and x.equal(y))
