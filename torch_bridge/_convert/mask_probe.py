"""Tests that a recognised transformers mask function still computes the window that we expect."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._compat.isolation import isolated
from torch_bridge._convert.band import UNBOUNDED

_NEAR = 3  # Every key this close to a query, or to an edge of its window, is tested.
_FAR = 5000
_results: dict[Any, bool] = {}


def is_band(
    function: Callable[..., Any], window: tuple[int, int], roles: dict[types.CodeType, str]
) -> bool:
    """Whether the function lets a query see exactly the keys in its window and its own sequence.

    The function runs on the CPU, with test data in place of the tensors that it closes over.
    `roles` maps the code of each such closure to what its tensor holds: "ids" or "positions".
    Without ids, a row is one sequence.
    """
    key = _cache_key(function), window
    if key not in _results:
        try:
            _results[key] = _agrees(function, window, roles)
        except Exception:
            _results[key] = False
    return _results[key]


def _cache_key(x: Any) -> Any:
    """Returns a cache key: all that determines a mask function, except its tensors' values."""
    if isinstance(x, types.FunctionType):
        return x.__code__, *(_cache_key(cell.cell_contents) for cell in x.__closure__ or ())
    if isinstance(x, tuple):
        return tuple(map(_cache_key, x))
    return x if isinstance(x, int) else type(x)


@isolated
def _agrees(function: Any, window: tuple[int, int], roles: dict[types.CodeType, str]) -> bool:
    arange = functools.partial(torch.arange, device="cpu")
    left, right = window
    reach = max(_FAR, *(2 * abs(side) for side in window if side != UNBOUNDED), 0)
    # The second example has a short sequence, and then a long one.
    starts = torch.tensor([[0], [2 * _NEAR]], device="cpu")
    tokens = arange(2 * reach)
    ids = (tokens >= starts).long()
    test_data, used = {"ids": ids, "positions": tokens - starts * ids}, set()

    def rebuilt(x: Any, role: str | None) -> Any:
        if isinstance(x, types.FunctionType):
            contents = [
                rebuilt(c.cell_contents, roles.get(x.__code__)) for c in x.__closure__ or ()
            ]
            cells = tuple(map(types.CellType, contents))
            return types.FunctionType(x.__code__, x.__globals__, None, x.__defaults__, cells)
        if isinstance(x, torch.Tensor):
            used.add(role)
            return test_data[str(role)]
        return tuple(rebuilt(y, role) for y in x) if isinstance(x, tuple) else x

    near = arange(-_NEAR, _NEAR + 1)
    queries = torch.cat([arange(4 * _NEAR), reach + near, 2 * reach - 1 - arange(_NEAR)])[:, None]
    steps = [0, -left, right, *(sign * 2**n for sign in (-1, 1) for n in range(3, 20, 2))]
    keys = (queries + torch.cat([step + near for step in steps])).clamp(0, 2 * reach - 1)
    examples = arange(2).view(2, 1, 1, 1)
    actual = rebuilt(function, None)(examples, examples[:1], queries[None, None], keys[None, None])
    expected = (keys >= queries - left) & (keys <= queries + right)
    if "ids" in used:
        expected = expected & (ids[examples, queries] == ids[examples, keys])
    return actual.dtype == torch.bool and bool((actual == expected).all())
