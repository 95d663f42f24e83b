"""Joins the gradients of a batch's microbatches, and keeps them factored where all of them are."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from torch_bridge._factors.arithmetic import sent_to
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.head.factors import HeadFactors


def concatenated(
    microbatches: list[tuple[list[int], dict[str, Gradients]]],
) -> dict[str, Gradients]:
    """Returns the gradients of all examples, in the batch's order, and empties each microbatch.

    A microbatch is a pair of its examples' rows in the batch, and their gradients.
    """
    rows = list(itertools.chain.from_iterable(rows for rows, _ in microbatches))
    if len(microbatches) == 1 and rows == sorted(rows):
        return microbatches[0][1]
    return {
        name: _of_parameter([(rows, grads.pop(name)) for rows, grads in microbatches], len(rows))
        for name in list(microbatches[0][1])
    }


def _of_parameter(parts: list[tuple[list[int], Gradients]], count: int) -> Gradients:
    parameter = parts[0][1].parameter
    whole = Gradients(parameter, count)
    for _, part in parts:
        part.form_multiples()
        part.settle()
    indices = [sent_to(rows, parameter.device, torch.long) for rows, _ in parts]
    uses = [use for _, part in parts for use in part.heads]
    is_one_head = len(uses) == len(parts) and HeadFactors.are_of_one_head(uses)
    if uses and not is_one_head:
        for _, part in parts:
            part.expand_heads()
            part.settle()
    if any(part.dense for _, part in parts):
        formed = [part.formed() for _, part in parts]
        whole.add_dense(_scattered(formed, indices, count))
        return whole
    if is_one_head:
        whole.heads = [HeadFactors.merged(uses, lambda x: _scattered(_padded(x), indices, count))]
    if owners := [i for i, (_, part) in enumerate(parts) if part.products]:
        sides = zip(*(parts[i][1].products[0] for i in owners), strict=True)
        owned = [indices[i] for i in owners]
        whole.add_product(*(_scattered(_padded(side), owned, count) for side in sides))
    lookups_per_example = {sum(len(x.at) for x in part.lookups) / part.count for _, part in parts}
    is_even = len(lookups_per_example) == 1
    for index, (_, part) in zip(indices, parts, strict=True):
        for use in part.experts:
            whole.add_experts(use.renumbered(index, count))
        whole.lookups += [
            x._replace(example=index[x.example], is_even=x.is_even and is_even)
            for x in part.lookups
        ]
    return whole


def _padded(pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Pads the pieces to one length along axis 1. Rows of zeros add nothing to a gradient."""
    rows = max(x.shape[1] for x in pieces)
    return [F.pad(x, (0, 0) * (x.ndim - 2) + (0, rows - x.shape[1])) for x in pieces]


def _scattered(pieces: list[torch.Tensor], indices: list[torch.Tensor], count: int) -> torch.Tensor:
    """Returns `count` examples: those of each piece at its indices, and zeros at the others."""
    whole = pieces[0].new_zeros((count, *pieces[0].shape[1:]))
    for piece, index in zip(pieces, indices, strict=True):
        whole[index] = piece.to(whole.dtype)
    return whole
