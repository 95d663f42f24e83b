"""Pads a microbatch to one of a few sizes with copies of an example, and drops their results.

The copies take the same branches as their original, and no example's result depends on another's.
"""

from typing import Any

import torch

from torch_bridge._factors.experts import ExpertFactors
from torch_bridge._factors.gradients import Gradients, Lookups
from torch_bridge._factors.head.factors import HeadFactors
from torch_bridge._per_sample.batch.examples import Rows, indices_of
from torch_bridge._per_sample.compiled.results import Result

_FINER_FROM = 16


def padded_size(count: int, microbatch_size: int | None) -> int:
    """Rounds `count` up to 1, 2, 4, 8, 16, 24, 32, 48, 64, ..., but at most the microbatch size.

    It does not depend on which sizes have been traced, so a resumed run draws the same dropout.
    """
    size = 1 << (count - 1).bit_length()
    if size > _FINER_FROM and count <= size * 3 // 4:
        size = size * 3 // 4
    return min(size, microbatch_size or size)


def padded_rows(rows: Rows, size: int) -> Rows:
    indices = indices_of(rows)
    return rows if len(indices) == size else indices + indices[:1] * (size - len(indices))


def without_padding(result: Result, count: int) -> Result:
    losses, grads, aux = result
    if len(losses) == count:
        return result
    for gradients in grads.values():
        _keep_first(gradients, count)
    leaves = [None if x is None else x[:count] for x in aux.leaves]
    return losses[:count], grads, aux._replace(leaves=leaves)


def _keep_first(gradients: Gradients, count: int) -> None:
    """Keeps the first `count` examples. It visits every attribute, so that none can be missed."""
    size, fields = gradients.count, vars(gradients)

    def first(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            assert len(x) == size, "a gradient's tensor has the examples along its first axis"
            return x[:count]
        if type(x) is Lookups and x.is_even:
            entries = len(x.at) // size * count
            return x._replace(
                example=x.example[:entries], at=x.at[:entries], values=x.values[:entries]
            )
        if type(x) is ExpertFactors:
            numbers = torch.arange(size, device=x.segment.device)
            return x.renumbered(numbers.masked_fill(numbers >= count, -1), count)
        if type(x) is HeadFactors:
            return x.map_tokens(first)
        if type(x) is Lookups:
            return x.select(list(range(count)))
        return type(x)(map(first, x)) if type(x) in (list, tuple) else _plain(x)

    pieces, missing = [], count
    for piece in gradients.dense:
        if missing > 0:
            pieces.append(piece[:missing])
        missing -= len(piece)
    others = {name: first(x) for name, x in fields.items() if name not in ("parameter", "dense")}
    fields.update(others, dense=pieces, count=count)


def _plain(x: Any) -> Any:
    assert not isinstance(x, tuple | dict), f"{type(x).__name__} cannot select some examples"
    return x
