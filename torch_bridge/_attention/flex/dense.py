"""The fallback for functions that the kernels cannot run: torch applies them to all the scores."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from jaxattn._backends import selection
from torch_bridge._attention.entry import attention
from torch_bridge._attention.flex import terms
from torch_bridge._attention.flex.terms import AXES, Grid
from torch_bridge._attention.steps import accumulator_dtype

_DUMMY_HEAD_DIM = 8  # The smallest head dim whose rows are aligned in every dtype.


def scores_of(query: torch.Tensor, key: torch.Tensor, scale: float | None) -> torch.Tensor:
    accumulator = accumulator_dtype(query.dtype)
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    key = key.to(accumulator).repeat_interleave(query.shape[1] // key.shape[1], 1)
    return (query.to(accumulator) * scale) @ key.mT


def attend(logits: torch.Tensor, mask: Any, value: torch.Tensor, grid: Grid, **options: Any) -> Any:
    """Attends with precomputed logits, by passing them as the bias of zero queries and keys."""
    query = value.new_zeros(grid.batch, grid.heads, grid.queries, _DUMMY_HEAD_DIM)
    key = value.new_zeros(*value.shape[:-1], _DUMMY_HEAD_DIM)
    return attention(query, key, value, bias=logits.expand(grid.shape), attn_mask=mask, **options)


def report_fallback(implementation: str | None, reason: str) -> None:
    """Raises if the caller asked for a fused back end, and warns if `implementation` is None."""
    if selection.refuse(implementation, reason).reason:
        _warn_once(reason)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jaxattn falls back to computing all scores in torch, with T x S memory: {reason}. "
        "Pass implementation='xla' to do so without this warning.",
        stacklevel=2,
    )


def apply(function: Callable[..., Any], grid: Grid, *scores: torch.Tensor) -> torch.Tensor:
    """Maps a function that cannot be traced over all positions, as torch's eager code does."""
    positions = [
        torch.arange(count, device=grid.device).view([-1 if n == axis else 1 for n in range(AXES)])
        for axis, count in enumerate(grid.shape)
    ]

    def at_one_score(*values: torch.Tensor) -> torch.Tensor:
        with _ScalarIndices():
            # The function may write to its arguments.
            return function(*[x.clone() for x in values])

    return terms.over_all_scores(at_one_score, [*scores, *positions])


class _ScalarIndices(TorchFunctionMode):
    """Lets a function index with scalar tensors under vmap."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return terms.call_at_one_score(func, args, kwargs or {})
