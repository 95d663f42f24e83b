"""Translates JAX's scalar primitives into the operations of a `Graph`."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxattn._score_functions.graph import Graph

_SAME_NAME = "add sub mul div rem neg abs not and or xor lt le gt ge eq ne exp log log1p tanh sqrt"
_OPS = {name: name for name in _SAME_NAME.split()} | {
    "add_any": "add",
    "min": "minimum",
    "max": "maximum",
    "logistic": "sigmoid",
    "convert_element_type": "cast",
    "stop_gradient": "stop_gradient",
}


class Rewriter:
    """Adds the operations for one primitive, whose result has `dtype`, to a graph.

    Both methods return the number of the new value, or None for a primitive that they do not know.
    """

    def __init__(self, graph: Graph, dtype: str) -> None:
        self._graph, self._dtype = graph, dtype

    def exact(self, name: str, args: Sequence[int], params: Mapping[str, Any]) -> int | None:
        """Rewrites a primitive so that its values and derivatives stay exactly those of JAX."""
        if name in _OPS:
            return self._apply(_OPS[name], *args)
        match name, args:
            case "select_n", [which, *cases]:
                return self._select(which, cases)
            case "square" | "integer_pow", [x]:
                return self._power(x, params.get("y", 2))
            case "sign", [x]:
                above = self._where("gt", x, 0, self._constant(1), self._apply("stop_gradient", x))
                return self._where("lt", x, 0, self._constant(-1), above)
        return None

    def approximate(self, name: str, args: Sequence[int]) -> int | None:
        """Rewrites a primitive in a way that may change the last bits of its result.

        Use it only on the score. On positions, those bits could change an index, as in T5's
        buckets.
        """
        apply, constant, values = self._apply, self._constant, self._graph.values
        fixed = [values[x].detail if values[x].op == "constant" else None for x in args]
        match name, args, fixed:
            case "rsqrt", [x], _:
                return apply("div", constant(1), apply("sqrt", x))
            case "exp2", [x], _:
                return apply("exp", apply("mul", x, constant(math.log(2))))
            case "expm1", [x], _:
                power, t = apply("exp", x), apply("tanh", apply("mul", x, constant(0.5)))
                small = apply("div", apply("add", t, t), apply("sub", constant(1), t))
                value = self._where("lt", x, 1, small, apply("sub", power, constant(1)))
                return apply("with_slope", apply("stop_gradient", value), x, power)
            case "clamp", [low, x, high], [int() | float(), _, int() | float()]:
                value = apply("minimum", apply("maximum", x, low), high)
                inside = self._where("lt", x, fixed[2], x, apply("stop_gradient", value))
                return self._where("gt", x, fixed[0], inside, apply("stop_gradient", value))
            case "pow", [x, _], [_, 0.5]:
                return apply("sqrt", x)
            case "pow", [x, _], [_, int() | float() as n] if float(n).is_integer():
                return self._power(x, int(n))
            case "pow", [_, x], [float() as base, _] if base > 0:
                return apply("exp", apply("mul", apply("cast", x), constant(math.log(base))))
        return None

    def _select(self, which: int, cases: Sequence[int]) -> int:
        if self._graph.values[which].dtype == "bool":
            return self._apply("where", which, cases[-1], cases[0])

        def or_later(earlier: int, number: int) -> int:
            return self._where("ge", which, number, cases[number], earlier)

        return functools.reduce(or_later, range(1, len(cases)), cases[0])

    def _where(self, comparison: str, x: int, number: Any, then: int, otherwise: int) -> int:
        bound = self._graph.constant(number, str(self._graph.values[x].dtype))
        return self._apply(
            "where", self._graph.apply(comparison, "bool", x, bound), then, otherwise
        )

    def _power(self, x: int, n: int) -> int:
        if n < 0:
            return self._apply("div", self._constant(1), self._power(x, -n))
        if n < 2:
            return x if n else self._constant(1)
        square = self._apply("mul", *[self._power(x, n // 2)] * 2)
        return self._apply("mul", square, x) if n % 2 else square

    def _apply(self, op: str, *args: int) -> int:
        return self._graph.apply(op, self._dtype, *args)

    def _constant(self, number: float) -> int:
        return self._graph.constant(number, self._dtype)
