"""The indices that vmap reads otherwise than torch does, without an error.

An example's own integer, a tensor without axes, is a Python integer to torch, and gives a view.
vmap takes it for an advanced index, which gives a copy and may order the axes differently. vmap
also misplaces the axes of a mask that has several, if the index has another advanced part.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_bridge._compat import functorch
from torch_bridge._compat.tensors import version_of
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code

_BASIC = frozenset({int, slice, type(None), type(...)})
_MASK_DTYPES = (torch.bool, torch.uint8)
_WRITTEN = (
    "it indexes a tensor by an example's integer, and then changes that tensor or the result in "
    "place; write with one index, as in x[i, j] = y, or use out-of-place operations"
)


def is_mapped_integer(x: Any) -> bool:
    return functorch.is_mapped(x) and not (x.ndim or x.is_floating_point() or x.is_complex())


def is_advanced(part: Any) -> bool:
    """Whether this part of an index makes torch copy."""
    return type(part) not in _BASIC and not isinstance(part, np.integer)


def is_misread(index: Any) -> bool:
    """Whether `index` must go through `select`."""
    parts = index if isinstance(index, tuple | list) else (index,)
    if _BASIC.issuperset(map(type, parts)):
        return False
    return any(map(_is_scalar, parts)) or (type(index) is tuple and bool(_misplaced_masks(parts)))


def parts_of(index: Any) -> tuple[Any, ...]:
    if type(index) is list and not all(np.isscalar(part) for part in index):
        # torch reads such a list as a tuple, and has announced that it will stop.
        raise NeedsLoopError("it indexes with a list of indices for several axes; use a tuple")
    return index if isinstance(index, tuple) else (index,)


@runs_users_code
def without_misplaced_masks(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replaces each of those masks by the indices of its true elements."""
    result = list(parts)
    for place in reversed(_misplaced_masks(parts)):
        result[place : place + 1] = torch.as_tensor(parts[place]).nonzero(as_tuple=True)
    return tuple(result)


@runs_users_code
def select(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """Applies the integers of `index`, and returns the rest of it, to be applied next."""
    parts = without_misplaced_masks(parts_of(index))
    if not any(map(_is_scalar, parts)):
        return x, parts
    scalars: list[Any] = []
    for part in parts:
        scalars += [part] if part is ... or _is_scalar(part) else [slice(None)] * _axes_of(part)
    return x[tuple(scalars)], tuple(part for part in parts if not _is_scalar(part))


class Selections:
    """The copies that stand for views. They are exact while neither side is written."""

    def __init__(self) -> None:
        self._made: list[tuple[torch.Tensor, torch.Tensor, tuple[Any, ...], Any]] = []
        self._is_checked = False  # A checkpoint's second run only repeats the first.

    @runs_users_code
    def get(self, call: Callable[..., Any], x: torch.Tensor, index: Any) -> torch.Tensor:
        """Returns `x[index]`. `call` runs a torch function, given its arguments and keywords."""
        selected, rest = select(x, index)
        result = call(torch.Tensor.__getitem__, (selected, rest), {})
        if not self._is_checked and not any(map(is_advanced, rest)):
            self._made.append((x, result, parts_of(index), (_state(x), _state(result))))
        return result

    def note_assignment(self, x: torch.Tensor, index: Any, value: Any) -> None:
        """`x[i] += y` ends by writing the copy back, so it loses nothing."""
        if self._made:
            base, result, parts, (state, _) = self._made[-1]
            is_same_index = [*map(id, parts)] == [*map(id, parts_of(index))]
            if base is x and result is value and is_same_index and state == _state(x):
                self._made.pop()

    def check(self) -> None:
        """Call this after the forward pass."""
        made, self._made, self._is_checked = self._made, [], True
        if any(states != (_state(x), _state(result)) for x, result, _, states in made):
            raise NeedsLoopError(_WRITTEN)


def _state(x: torch.Tensor) -> tuple[bool, int]:
    return functorch.is_mapped(x), version_of(x)  # A write may first make a tensor mapped.


def _misplaced_masks(parts: Sequence[Any]) -> list[int]:
    """Their places. A mask that differs between examples is one that vmap refuses instead."""
    advanced = [place for place, part in enumerate(parts) if is_advanced(part)]
    if len(advanced) < 2:
        return []
    return [i for i in advanced if not functorch.is_mapped(parts[i]) and _axes_of(parts[i]) > 1]


def _is_scalar(part: Any) -> bool:
    return is_mapped_integer(part) and part.dtype not in _MASK_DTYPES


@runs_users_code
def _axes_of(part: Any) -> int:
    """How many of the indexed tensor's axes one part of an index stands for."""
    if not is_advanced(part):
        return int(part is not None)
    tensor = part if isinstance(part, torch.Tensor) else torch.as_tensor(part)
    return tensor.ndim if tensor.dtype in _MASK_DTYPES else 1
