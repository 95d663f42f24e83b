"""Rules for the kinds of index that vmap treats as torch does. Any other takes the slow path.

If an index is an integer that differs by example, vmap treats it as an advanced index. Combined
with another advanced index, that changes the order of the result's axes. vmap also misplaces the
axes of some masks and of some assigned values.
"""

from typing import Any

import numpy as np
import torch

from torch_bridge._compat import functorch
from torch_bridge._per_sample.fallback import DATA_DEPENDENT_SHAPE, runs_users_code
from torch_bridge._per_sample.vmap import branches
from torch_bridge._per_sample.vmap.calls import is_mapped_integer
from torch_bridge._per_sample.vmap.ragged import Runner

_BASIC = frozenset({int, slice, type(None), type(...), np.int64, np.int32})
_INDEX_DTYPES = (torch.int64, torch.int32)


def is_basic(index: Any) -> bool:
    """Whether `x[index]` is a view."""
    return _BASIC.issuperset(map(type, index)) if type(index) is tuple else type(index) in _BASIC


def is_by_own_integers(index: Any) -> bool:
    """Whether all tensors in `index` are mapped scalars. A loop then gets a view, vmap a copy."""
    advanced = [x for x in (index if type(index) is tuple else (index,)) if type(x) not in _BASIC]
    return all(is_mapped_integer(x) and x.dtype in _INDEX_DTYPES for x in advanced)


@runs_users_code
def with_plain_slices(runner: Runner, index: Any) -> Any:
    """Replaces a mapped integer, as in `x[:length]`, by the int on which all examples agree."""

    def plain(x: Any) -> Any:
        is_mapped = is_mapped_integer(x)
        return runner.vote.common_value(x, x, DATA_DEPENDENT_SHAPE).item() if is_mapped else x

    if type(index) is slice:
        return slice(plain(index.start), plain(index.stop), plain(index.step))
    return tuple(with_plain_slices(runner, x) for x in index) if type(index) is tuple else index


def has_tensor_in_a_slice(index: Any) -> bool:
    for x in index if type(index) is tuple else (index,):
        if type(x) is slice and torch.Tensor in (type(x.start), type(x.stop), type(x.step)):
            return True
    return False


@runs_users_code
def select(runner: Runner, func: Any, x: torch.Tensor, index: Any) -> Any:
    """Returns `x[index]` for an index that is not basic."""
    parts = _as_integers(runner, x, index)
    return NotImplemented if parts is None else func(x, parts)


@runs_users_code
def assign(runner: Runner, func: Any, x: torch.Tensor, index: Any, value: Any) -> Any:
    """Does `x[index] = value`."""
    is_tensor = isinstance(value, torch.Tensor)
    if not is_tensor and type(value) not in (bool, int, float):
        return NotImplemented
    if is_basic(index):
        return func(x, index, value)
    if is_tensor and value.dtype != x.dtype:
        return NotImplemented
    is_row_mask = _is_mask(index) and index.shape == x.shape[: index.ndim]
    if is_row_mask and getattr(value, "ndim", 0) <= (inner := x.ndim - index.ndim):
        # The chosen rows all get one value, so their number does not matter.
        mask = index.reshape(*index.shape, *[1] * inner)
        if is_tensor:
            x.copy_(torch.where(mask, value, x))
        else:
            x.masked_fill_(mask, value)
        return None
    if (parts := _as_integers(runner, x, index)) is None:
        return NotImplemented
    advanced = [i for i, part in enumerate(parts) if type(part) not in _BASIC]
    is_one_shared = len(advanced) == 1 and not functorch.is_mapped(parts[advanced[0]])
    if is_one_shared or advanced == list(range(len(advanced))):
        return func(x, parts, value)
    return NotImplemented


def _as_integers(runner: Runner, x: torch.Tensor, index: Any) -> tuple[Any, ...] | None:
    """Returns an equivalent index whose advanced parts are all integers, or None if unsupported."""
    parts = index if type(index) is tuple else (index,)
    advanced = [i for i, part in enumerate(parts) if type(part) not in _BASIC]
    if all(_is_integers(parts[i]) for i in advanced):
        return parts
    if len(advanced) > 1 or not _is_mask(mask := parts[place := advanced[0]]):
        return None
    before, after = parts[:place], parts[place + 1 :]
    skipped = sum(part is not None and part is not ... for part in before)
    if any(part is ... for part in before):
        skipped = x.ndim - mask.ndim - sum(part is not None for part in after)
    if mask.shape != x.shape[skipped : skipped + mask.ndim]:
        return None
    if not functorch.is_mapped(mask):
        return *before, *mask.nonzero(as_tuple=True), *after
    return *before, *branches.nonzero(runner, None, mask, as_tuple=True), *after


def _is_integers(part: Any) -> bool:
    if type(part) is list:
        return bool(part) and all(type(x) is int for x in part)
    return type(part) is torch.Tensor and part.dtype in _INDEX_DTYPES and part.ndim > 0


def _is_mask(part: Any) -> bool:
    return type(part) is torch.Tensor and part.dtype is torch.bool and part.ndim > 0
