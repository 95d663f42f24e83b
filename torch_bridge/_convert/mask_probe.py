"""Tries out a mask function that looks like a band, because a release may change what it means."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._compat.isolation import isolated
from torch_bridge._convert.band import NO_LIMIT

_NEAR = 3  # The positions this close to an edge, or to a query, are all tried.
_FAR = 5000
_verdicts: dict[Any, bool] = {}


def is_band(
    function: Callable[..., Any], window: tuple[int, int], roles: dict[types.CodeType, str]
) -> bool:
    """Whether the function shows just the keys in the window, and in the query's own sequence.

    It runs on the CPU, on made-up tensors. `roles` says, for each code that closes over a tensor,
    whether that holds "ids" or "positions". There is one sequence unless some tensor holds ids.
    """
    key = _description(function), window
    if key not in _verdicts:
        try:
            _verdicts[key] = _agrees(function, window, roles)
        except Exception:
            _verdicts[key] = False
    return _verdicts[key]


def _description(x: Any) -> Any:
    """Returns all that decides a mask function's meaning, apart from its tensors' values."""
    if isinstance(x, types.FunctionType):
        return x.__code__, *(_description(cell.cell_contents) for cell in x.__closure__ or ())
    if isinstance(x, tuple):
        return tuple(map(_description, x))
    return x if isinstance(x, int) else type(x)


@isolated
def _agrees(function: Any, window: tuple[int, int], roles: dict[types.CodeType, str]) -> bool:
    arange = functools.partial(torch.arange, device="cpu")
    left, right = window
    reach = max(_FAR, *(2 * abs(side) for side in window if side != NO_LIMIT), 0)
    # The second example has a short sequence, and then a long one.
    starts = torch.tensor([[0], [2 * _NEAR]], device="cpu")
    tokens = arange(2 * reach)
    ids = (tokens >= starts).long()
    made_up, used = {"ids": ids, "positions": tokens - starts * ids}, set()

    def rebuilt(x: Any, role: str | None) -> Any:
        if isinstance(x, types.FunctionType):
            contents = [
                rebuilt(c.cell_contents, roles.get(x.__code__)) for c in x.__closure__ or ()
            ]
            cells = tuple(map(types.CellType, contents))
            return types.FunctionType(x.__code__, x.__globals__, None, x.__defaults__, cells)
        if isinstance(x, torch.Tensor):
            used.add(role)
            return made_up[str(role)]
        return tuple(rebuilt(y, role) for y in x) if isinstance(x, tuple) else x

    near = arange(-_NEAR, _NEAR + 1)
    queries = torch.cat([arange(4 * _NEAR), reach + near, 2 * reach - 1 - arange(_NEAR)])[:, None]
    steps = [0, -left, right, *(sign * 2**n for sign in (-1, 1) for n in range(3, 20, 2))]
    keys = (queries + torch.cat([step + near for step in steps])).clamp(0, 2 * reach - 1)
    examples = arange(2).view(2, 1, 1, 1)
    shown = rebuilt(function, None)(examples, examples[:1], queries[None, None], keys[None, None])
    expected = (keys >= queries - left) & (keys <= queries + right)
    if "ids" in used:
        expected = expected & (ids[examples, queries] == ids[examples, keys])
    return shown.dtype == torch.bool and bool((shown == expected).all())
