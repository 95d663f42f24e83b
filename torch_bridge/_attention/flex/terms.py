"""Computes a traced function's values with torch's own operators, for many positions at once.

So autograd, vmap and the per-sample rules treat a captured tensor as they do anywhere else. Each
value has four leading axes: batch, heads, queries and keys. An axis has size 1 if the value does
not depend on it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from jaxattn._score_functions import hoisting
from jaxattn._score_functions.evaluate import operation
from jaxattn._score_functions.graph import Graph
from jaxattn._score_functions.hoisting import Part
from jaxattn._score_functions.program import Term
from torch_bridge._attention.flex import tape
from torch_bridge._attention.flex.lowering import Lowered
from torch_bridge._attention.flex.tape import Call
from torch_bridge._compat import functorch
from torch_bridge._compat.isolation import isolated

AXES = 4


class Grid(NamedTuple):
    """The shape and the device of a call's attention scores."""

    batch: int
    heads: int
    queries: int
    keys: int
    device: torch.device

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.queries, self.keys


class Evaluator:
    """Computes the values of a lowered function for one call.

    `cache` is shared between calls, and holds the vectors that depend on no captured tensor.
    """

    def __init__(
        self, lowered: Lowered, captured: Sequence[Any], grid: Grid, cache: dict[Any, Any] | None
    ) -> None:
        self._lowered, self._captured, self._grid, self._cache = lowered, captured, grid, cache
        self._values: dict[tuple[int, str], torch.Tensor] = {}

    def select_rows(self, scores: torch.Tensor, first_row: int) -> None:
        """Sets the scores that dense values are computed from. Their rows start at `first_row`."""
        rows = self._arange(scores.shape[-2]).view(1, 1, -1, 1) + first_row
        self._values = {(Graph.score, "dense"): scores, (Graph.query, "dense"): rows}

    def operand(self, part: Part, term: Term) -> torch.Tensor:
        """Returns a term as the kernels read it."""
        if self.is_cacheable(part.value, part.kind):
            return self.cached(part, lambda evaluator: evaluator.operand(part, term))
        x = self.value(part.value, part.kind)
        if part.half == "high":  # In per-sample gradients, a shift would run once for each example.
            x, part = x // 2**32, part._replace(half=None)
        x = hoisting.as_operand(x, part, term, torch)
        return x if part.kind == "dense" else x.flatten(2)

    def cached(self, name: Any, compute: Callable[["Evaluator"], Any]) -> Any:
        """Returns `compute(evaluator)` from the cache. `compute` must read no captured tensor."""
        if self._cache is None:
            return compute(self)
        if name not in self._cache:
            fresh = Evaluator(self._lowered, self._captured, self._grid, None)
            self._cache[name] = isolated(compute)(fresh)
        return self._cache[name]

    def value(self, number: int, kind: str) -> torch.Tensor:
        """Returns a value of the graph, at the positions that a term of this kind holds."""
        if self._lowered.dependences[number].kind == "head":
            kind = "head"
        if (number, kind) not in self._values:
            if self.is_cacheable(number, kind):
                return self.cached((number, kind), lambda evaluator: evaluator.value(number, kind))
            self._values[number, kind] = self._compute(number, kind)
        return self._values[number, kind]

    def is_cacheable(self, number: int, kind: str) -> bool:
        return self._cache is not None and kind != "dense" and self._lowered.is_static[number]

    def _arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._grid.device)

    def _compute(self, number: int, kind: str) -> torch.Tensor:
        grid, lowered = self._grid, self._lowered
        value, source = lowered.graph.values[number], lowered.sources.get(number)
        if isinstance(source, int):
            x = self._captured[source]  # torch lets a scalar on the CPU mix with any device.
            return (x if x.ndim else x.to(grid.device))[(None,) * AXES]
        if source is not None:
            return self._call(source, number, kind)
        match value.op:
            case "batch":
                return self._arange(grid.batch).view(-1, 1, 1, 1)
            case "head":
                return self._arange(grid.heads).view(1, -1, 1, 1)
            case "query" | "key":
                both = hoisting.positions(kind, grid.queries, grid.keys, self._arange)
                x = both[value.op == "key"]
                return x[(None,) * (AXES - x.ndim)]
            case "constant":
                dtype = getattr(torch, str(value.dtype))
                return torch.full((1,) * AXES, value.detail, dtype=dtype, device=grid.device)
        inputs = [self.value(x, kind) for x in value.args]
        return operation(value.op, str(value.dtype), torch)(*inputs)

    def _call(self, call: Call, number: int, kind: str) -> torch.Tensor:
        numbers, (func, args, _) = self._lowered.numbers, call

        def look_up(x: int) -> Any:
            return self.value(numbers[x], kind) if x in numbers else self._captured[~x]

        if self._lowered.types.is_lookup(call):
            indices = list(map(look_up, tape.indices_of(call) or ()))
            if args[0] < 0:
                return _look_up(self._captured[~args[0]], indices, AXES)
            table = look_up(args[0])
            leading = [_positions_along(table, axis) for axis in range(AXES)]
            return _look_up(table, [*leading, *indices], AXES)
        # Captured tensors are passed unchanged, so that the per-sample rules recognise parameters.
        mapped = sorted({x for x in tape.references(call) if x >= 0})

        def with_values(*values: torch.Tensor) -> Any:
            given = dict(zip(mapped, values, strict=True))
            operands, kwargs = tape.arguments_of(
                call, lambda x: given[x] if x >= 0 else self._captured[~x]
            )
            return call_at_one_score(func, operands, kwargs)

        if func in (F.embedding, F.linear) and mapped == [*args[:1]]:  # They take any leading axes.
            return with_values(look_up(args[0]))
        if number in self._lowered.broadcasts:
            operands, kwargs = tape.arguments_of(call, look_up)
            return func(*operands, **kwargs)
        return over_all_scores(with_values, [look_up(x) for x in mapped])


def _positions_along(x: torch.Tensor, axis: int) -> Any:
    count = x.shape[axis]
    shape = [-1 if other == axis else 1 for other in range(AXES)]
    return 0 if count == 1 else torch.arange(count, device=x.device).view(shape)


def _look_up(table: torch.Tensor, indices: list[Any], rank: int) -> torch.Tensor:
    """Returns `table[indices]`, with a gradient that is deterministic and summed in float32.

    Each index is an int, or a tensor with `rank` axes.
    """
    for axis in reversed(range(len(indices))):
        if not isinstance(indices[axis], torch.Tensor):
            table = table.select(axis, indices.pop(axis))
    if not indices:
        return table[(None,) * rank]
    # Under vmap, `requires_grad` is False even for a tensor that gets a gradient.
    may_get_gradient = table.requires_grad or functorch.transform_depth()
    if not (may_get_gradient and table.is_floating_point()):
        return table[tuple(indices)]
    # Thousands of positions share an entry, so its gradient must not be summed in 16 bits.
    upcast = table.float() if table.dtype in (torch.float16, torch.bfloat16) else table
    if not table.is_cpu:
        return upcast[tuple(indices)].to(table.dtype)
    # On a CPU, the gradient of indexing is summed by several threads in no fixed order.
    rows = upcast.flatten(0, len(indices) - 1)
    row_numbers = torch.arange(rows.shape[0], device=rows.device).view(table.shape[: len(indices)])
    row_numbers = row_numbers[tuple(indices)]
    entries = rows.index_select(0, row_numbers.flatten())
    return entries.view(*row_numbers.shape, *rows.shape[1:]).to(table.dtype)


def call_at_one_score(func: Any, args: Any, kwargs: Any) -> Any:
    """Calls `func` under vmap. Indexing by a scalar tensor is rewritten, as it calls `item()`."""
    if func is tape.GET_ITEM:
        x, index = args
        index = index if type(index) is tuple else (index,)
        is_scalar = [_is_integer_scalar(part) for part in index]
        if any(is_scalar):
            return _select(x, index, is_scalar)
    return func(*args, **kwargs)


def _is_integer_scalar(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and not x.ndim and x.dtype in (torch.int32, torch.int64)


def _select(x: torch.Tensor, index: tuple[Any, ...], is_scalar: list[bool]) -> torch.Tensor:
    """Indexes as if each scalar tensor were an int, which removes its axis before other indices."""
    widths = [
        0 if part is None or part is ... else part.ndim if _is_mask(part) else 1 for part in index
    ]
    widths = [x.ndim - sum(widths) if y is ... else n for y, n in zip(index, widths, strict=True)]
    chosen = [position for position, flag in enumerate(is_scalar) if flag]
    x = x.movedim([sum(widths[:position]) for position in chosen], list(range(len(chosen))))
    x = _look_up(x, [index[position][None] for position in chosen], 1).squeeze(0)
    return x[tuple(part for part, flag in zip(index, is_scalar, strict=True) if not flag)]


def _is_mask(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype == torch.bool


def over_all_scores(
    function: Callable[..., torch.Tensor], values: Sequence[torch.Tensor], axes: int = AXES
) -> torch.Tensor:
    """Maps a function of one score over the leading axes, along which the values broadcast."""
    if not axes:
        return function(*values)
    dims = tuple(None if x.shape[0] == 1 else 0 for x in values)
    values = [x[0] if dim is None else x for x, dim in zip(values, dims, strict=True)]
    inner = functools.partial(over_all_scores, function, axes=axes - 1)
    return torch.vmap(inner, (list(dims),))(values) if 0 in dims else inner(values)[None]
