"""Runs the tokens of all examples through shared experts, in one grouped matrix product.

torch has no vmap rule for `grouped_mm`, nor for `histc`, which routers use to prepare its offsets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge._compat import functorch
from torch_bridge._factors import padding
from torch_bridge._factors.arithmetic import for_matmul
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers.weight import as_autocast_would

# Every expert gets this many extra rows of zeros. MKL rounds a product of up to three rows
# differently, so without them an example's last bits would depend on the other examples' routing.
_BLANK_ROWS = 3

# Takes rows sorted by expert, each row's segment (see `ExpertFactors`), and where each expert's
# rows end.
Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@runs_users_code
def through_experts(
    x: torch.Tensor, expert: torch.Tensor, experts: int, product: Product
) -> torch.Tensor:
    """Sorts the tokens `[examples, tokens, width]` by expert, applies `product`, and unsorts.

    The tensors are unwrapped, so they hold all examples.
    """
    count, tokens = len(x), expert.numel()
    numbers = torch.arange(tokens + experts * _BLANK_ROWS + count, device=x.device)
    of_tokens = (expert * count + numbers[:count, None]).flatten()
    blank = numbers[: experts * _BLANK_ROWS] // _BLANK_ROWS * count  # They join the first example.
    segment, order = torch.cat([of_tokens, blank]).sort(stable=True)
    ends = torch.searchsorted(segment, numbers[1 : experts + 1] * count, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, numbers[: len(order)])
    sort = _Reordering(order.clamp(max=tokens - 1), places[tokens:])
    unsort = _Reordering(places[:tokens])
    rows = functorch.outside_vmap(_Reorder.apply, x.flatten(0, 1), [sort, unsort])
    out = functorch.outside_vmap(_Reorder.apply, product(rows, segment, ends), [unsort, sort])
    return out.unflatten(0, x.shape[:2])


def expert_of_rows(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    """Maps `grouped_mm`'s offsets, `[examples, experts]`, to each row's expert."""
    numbers = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), numbers.repeat(len(offsets), 1), right=True)


@runs_users_code
def expert_by_expert(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Replaces `grouped_mm` for any dtype, width and device. It synchronises with a GPU."""
    groups = _groups_of(ends)
    if groups.lengths.sum() != len(rows):
        raise IndexError(f"an expert's number is out of range for {len(weights)} experts")
    if groups.are_batched_for(rows):
        return _in_rounds(as_autocast_would(rows), as_autocast_would(weights), groups)
    pairs = zip(rows.split(groups.lengths.tolist()), weights, strict=True)
    return torch.cat([x @ w for x, w in pairs])


def _groups_of(ends: torch.Tensor) -> padding.Groups:
    return padding.Groups.adjacent(np.diff(ends.tolist(), prepend=0))


@runs_users_code
def _in_rounds(rows: torch.Tensor, weights: torch.Tensor, groups: padding.Groups) -> torch.Tensor:
    if (rows.dtype, rows.shape[1]) != (weights.dtype, weights.shape[1]):
        raise RuntimeError("the rows and the experts' matrices differ in dtype or in width")
    with torch.autocast(rows.device.type, enabled=False):
        return functorch.outside_vmap(_InRounds.apply, rows, weights, groups)


class _InRounds(torch.autograd.Function):
    """Multiplies groups of rows by their experts, in a few batched products on padded rows.

    Plain autograd would keep the padded copies, and add their gradients with atomics.
    """

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor, groups: Any) -> torch.Tensor:
        ctx.groups = groups
        ctx.save_for_backward(rows if weights.requires_grad else None, weights)
        return padding.rows_times_matrices(rows, weights, groups)

    @staticmethod
    @runs_users_code  # Unpacking may start a recomputation.
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (rows, weights), of_rows, of_weights = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            of_rows = padding.rows_times_matrices(grad, weights.mT, ctx.groups)
        if ctx.needs_input_grad[1]:
            pair = for_matmul(rows), for_matmul(grad)
            of_weights = padding.add_group_products([pair], ctx.groups, None).to(weights.dtype)
        return of_rows, of_weights, None


class _Reordering(NamedTuple):
    sources: torch.Tensor
    blank: torch.Tensor | None = None  # The rows of the result that are zero.

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.index_select(0, self.sources)
        return rows if self.blank is None else rows.index_fill_(0, self.blank, 0)


class _Reorder(torch.autograd.Function):
    """Reorders rows. Its backward pass gathers by the inverse order, and so needs no atomics."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, both_ways: list[_Reordering]) -> torch.Tensor:
        reorder, ctx.inverse = both_ways
        return reorder(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.inverse(grad), None


def _of_all_examples(*tensors: torch.Tensor) -> tuple[int, list[torch.Tensor]] | None:
    """Returns the vmap's level and the tensors outside of it, or None if it maps none of them."""
    if (level := functorch.lone_vmap_level()) is None:
        return None
    unwrapped = [functorch.unwrap(x, level) for x in tensors]
    if (count := next((len(x) for x in unwrapped if x is not None), None)) is None:
        return None
    pairs = zip(tensors, unwrapped, strict=True)
    return level, [x.expand(count, *x.shape) if own is None else own for x, own in pairs]


def is_rows_by_experts(x: Any, weights: Any, offs: Any = None, bias: Any = None, **_: Any) -> bool:
    """Whether these arguments of `grouped_mm` send rows through a stack of matrices."""
    return (x.ndim, weights.ndim) == (2, 3) and offs is not None and bias is None


@runs_users_code
def grouped_mm(func: Any, *args: Any, **options: Any) -> Any:
    """The rule for weights that are no parameter. Mapped ones count as separate experts."""
    is_known = len(args) == 2 and is_rows_by_experts(*args, **options)
    if (
        not is_known
        or not len(args[0])
        or not (unwrapped := _of_all_examples(*args, options["offs"]))
    ):
        return NotImplemented
    level, (x, weights, offsets) = unwrapped
    expert, (count, experts) = expert_of_rows(offsets, x.shape[1]), offsets.shape
    # CUDA's grouped product takes fewer than 1,024 groups, and may launch a kernel for each.
    is_in_rounds = functorch.is_mapped(args[1]) and hardware_of(x).is_gpu
    if is_in_rounds and options.get("out_dtype") not in (None, x.dtype):
        return NotImplemented
    if functorch.is_mapped(args[1]):
        first = torch.arange(0, count * experts, experts, device=x.device)[:, None]
        expert = (expert + first).where(expert < experts, count * experts)
        is_transposed = weights.stride(2) == 1  # Either layout keeps its aligned strides.
        weights = weights.mT.flatten(0, 1).mT if is_transposed else weights.flatten(0, 1)
    else:
        weights = args[1]

    @runs_users_code
    def product(rows: torch.Tensor, _: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        if is_in_rounds:
            return _in_rounds(rows, weights, _groups_of(ends))
        return func(rows, weights, **options | {"offs": ends})

    return functorch.wrap(through_experts(x, expert, len(weights), product), level)


@runs_users_code
def histc(
    func: Any, input: Any, bins: int = 100, min: float = 0, max: float = 0, **rest: Any
) -> Any:
    """The rule for `histc`, with which routers count each expert's tokens."""
    if rest or not min < max or not (unwrapped := _of_all_examples(input)):
        return NotImplemented
    level, (x,) = unwrapped
    values = x.detach().reshape(len(x), -1)
    values = values if x.is_floating_point() else values.long()
    scaled = (values - min) * bins
    index = scaled / (max - min) if x.is_floating_point() else scaled // (max - min)
    is_within = (values >= min) & (values <= max)
    counts = torch.zeros((len(x), bins), dtype=torch.long, device=x.device)
    counts.scatter_add_(1, index.long().clamp(0, bins - 1), is_within.long())
    return functorch.wrap(counts.to(x.dtype), level)
