"""Computes a traced function's values with torch's own operators, for many positions at once.

So autograd, vmap and the per-sample rules treat a captured tensor as they do anywhere else. Each
value has four leading axes, for examples, heads, queries and keys, of size 1 where it is constant.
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
    """The shape of a call's scores, and where they are."""

    batch: int
    heads: int
    queries: int
    keys: int
    device: torch.device

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.queries, self.keys


class Evaluator:
    """`kept` holds, from call to call, the vectors that depend on no captured tensor."""

    def __init__(
        self, lowered: Lowered, captured: Sequence[Any], grid: Grid, kept: dict[Any, Any] | None
    ) -> None:
        self._lowered, self._captured, self._grid, self._kept = lowered, captured, grid, kept
        self._known: dict[tuple[int, str], torch.Tensor] = {}

    def give_rows(self, scores: torch.Tensor, first_row: int) -> None:
        """Makes the dense values those of these scores, which may be some of the queries'."""
        rows = self._arange(scores.shape[-2]).view(1, 1, -1, 1) + first_row
        self._known = {(Graph.score, "dense"): scores, (Graph.query, "dense"): rows}

    def operand(self, part: Part, term: Term) -> torch.Tensor:
        """Returns a term as the kernels read it."""
        if self.keeps(part.value, part.kind):
            return self.keep(part, lambda evaluator: evaluator.operand(part, term))
        x = self.value(part.value, part.kind)
        if part.half == "high":  # In per-sample gradients, a shift would run once for each example.
            x, part = x // 2**32, part._replace(half=None)
        x = hoisting.as_operand(x, part, term, torch)
        return x if part.kind == "dense" else x.flatten(2)

    def keep(self, name: Any, compute: Callable[["Evaluator"], Any]) -> Any:
        """Returns `compute(evaluator)`, which must read no captured tensor."""
        if self._kept is None:
            return compute(self)
        if name not in self._kept:
            fresh = Evaluator(self._lowered, self._captured, self._grid, None)
            self._kept[name] = isolated(compute)(fresh)
        return self._kept[name]

    def value(self, number: int, kind: str) -> torch.Tensor:
        """Returns a value of the graph, at the positions that a term of this kind holds."""
        if self._lowered.dependences[number].kind == "head":
            kind = "head"
        if (number, kind) not in self._known:
            if self.keeps(number, kind):
                return self.keep((number, kind), lambda evaluator: evaluator.value(number, kind))
            self._known[number, kind] = self._compute(number, kind)
        return self._known[number, kind]

    def keeps(self, number: int, kind: str) -> bool:
        return self._kept is not None and kind != "dense" and self._lowered.is_static[number]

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
        # The captured tensors stay as they are, so that the per-sample rules know them.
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
    """Returns `table[indices]`, for ints and tensors of this rank, with a sound gradient."""
    for axis in reversed(range(len(indices))):
        if not isinstance(indices[axis], torch.Tensor):
            table = table.select(axis, indices.pop(axis))
    if not indices:
        return table[(None,) * rank]
    may_get_gradient = table.requires_grad or functorch.transform_depth()  # vmap hides the flag.
    if not (may_get_gradient and table.is_floating_point()):
        return table[tuple(indices)]
    # Thousands of positions share an entry, so its gradient must not be summed in 16 bits.
    wide = table.float() if table.dtype in (torch.float16, torch.bfloat16) else table
    if not table.is_cpu:
        return wide[tuple(indices)].to(table.dtype)
    # On a CPU, the gradient of indexing is summed by several threads in no fixed order.
    rows = wide.flatten(0, len(indices) - 1)
    places = torch.arange(rows.shape[0], device=rows.device).view(table.shape[: len(indices)])
    places = places[tuple(indices)]
    found = rows.index_select(0, places.flatten())
    return found.view(*places.shape, *rows.shape[1:]).to(table.dtype)


def call_at_one_score(func: Any, args: Any, kwargs: Any) -> Any:
    """Makes a call under vmap, where indexing by a scalar tensor would try to read its value."""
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
    """A scalar tensor acts as an int does: it removes its axis before the rest is applied."""
    widths = [
        0 if part is None or part is ... else part.ndim if _is_mask(part) else 1 for part in index
    ]
    widths = [x.ndim - sum(widths) if y is ... else n for y, n in zip(index, widths, strict=True)]
    chosen = [place for place, flag in enumerate(is_scalar) if flag]
    x = x.movedim([sum(widths[:place]) for place in chosen], list(range(len(chosen))))
    x = _look_up(x, [index[place][None] for place in chosen], 1).squeeze(0)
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
