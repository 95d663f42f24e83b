"""The graph into which JAX or torch traces a function, and what each of its values depends on."""

from typing import Any, NamedTuple

import numpy as np

from jaxattn._score_functions.evaluate import astype, operation
from jaxattn._score_functions.program import FLOAT_OPS

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_WIDE_TYPES = ("int32", "int64", "float32", "float64")


class Value(NamedTuple):
    """One operation of a graph. `args` are the numbers of earlier values."""

    op: str
    dtype: str | None  # None if it is not a scalar.
    args: tuple[int, ...] = ()
    detail: Any = None  # A constant's number, or an opaque operation's name.


class Graph:
    """A score or mask function as a list of values, in the order in which they are computed.

    A value's number is its index in that list. The methods return the new value's number.
    """

    score, batch, head, query, key = range(5)

    def __init__(self, score_dtype: str = "float32") -> None:
        indices = (Value(name, "int32") for name in ("batch", "head", "query", "key"))
        self.values = [Value("score", score_dtype), *indices]

    def constant(self, number: Any, dtype: str) -> int:
        with np.errstate(all="ignore"):
            number = astype(np.asarray(number), dtype, np).item()
        return self._add(Value("constant", dtype, (), number))

    def apply(self, op: str, dtype: str, *args: int) -> int:
        """Adds an operation that `evaluate.operation` knows, on scalars of one dtype."""
        inputs = [self.values[x] for x in args]
        if (op == "cast" and inputs[0].dtype == dtype) or (
            op == "stop_gradient" and "float" not in dtype
        ):
            return args[0]
        # Only what is exact is folded. Frameworks differ in the last bit of a logarithm, and on a
        # float that is too large for an integer.
        truncates = op == "cast" and "float" in str(inputs[0].dtype) and "int" in dtype
        if all(x.op == "constant" for x in inputs) and not truncates and op not in FLOAT_OPS:
            with np.errstate(all="ignore"):
                numbers = [astype(np.asarray(x.detail), str(x.dtype), np) for x in inputs]
                return self.constant(operation(op, dtype, np)(*numbers), dtype)
        return self._add(Value(op, dtype, args))

    def opaque(self, name: str, dtype: str | None, *args: int) -> int:
        """Adds a value that only the framework can compute, such as a lookup in an array."""
        return self._add(Value("opaque", dtype, args, name))

    def _add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1


class Dependence(NamedTuple):
    """Which inputs a value depends on. That decides whether it can be computed as a vector."""

    on: frozenset[str]  # Some of "score", "batch", "head", "query" and "key".
    # How much the value grows when q_idx and kv_idx both grow by 1, or None if that varies.
    # If it is 0, the value depends on the two only through their difference.
    drift: int | None
    bound: int | None = None  # A bound on its magnitude, if it is an integer of known range.

    @property
    def kind(self) -> str | None:
        """The kind of term that can hold the value, or None if it depends on the score."""
        if "score" in self.on:
            return None
        if {"query", "key"} <= self.on:
            return "diagonal" if self.drift == 0 else "dense"
        return "query" if "query" in self.on else "key" if "key" in self.on else "head"


def dependences(graph: Graph, longest: int) -> list[Dependence]:
    """Returns the dependence of each value, for positions up to `longest`."""
    results: list[Dependence] = []
    for value in graph.values:
        if value.op in ("query", "key"):
            results.append(Dependence(frozenset([value.op]), 1, longest))
        elif value.op in ("score", "batch", "head"):
            results.append(Dependence(frozenset([value.op]), None if value.op == "score" else 0))
        elif value.op == "constant":
            is_whole = float(value.detail).is_integer()
            results.append(Dependence(frozenset(), 0, abs(int(value.detail)) if is_whole else None))
        else:
            inputs = [results[x] for x in value.args]
            on = frozenset().union(*(x.on for x in inputs))
            bound = _bound(value.op, [x.bound for x in inputs])
            results.append(Dependence(on, _drift(graph, value, inputs, bound), bound))
    return results


def _bound(op: str, bounds: list[int | None]) -> int | None:
    known = [x for x in bounds if x is not None]
    if len(known) < len(bounds) or op not in ("add", "sub", "mul", "neg", "cast"):
        return None
    return known[0] * known[1] if op == "mul" else sum(known)


def _may_wrap(dtype: str | None, bound: int | None) -> bool:
    """An int64 offset of unknown size is taken to be far from 2**63."""
    if dtype == "int32":
        return bound is None or bound >= 2**31
    return dtype == "int64" and (bound or 0) >= 2**63


def _drift(graph: Graph, value: Value, inputs: list[Dependence], bound: int | None) -> int | None:
    drifts = [x.drift for x in inputs if x.drift is not None]
    if len(drifts) < len(inputs):
        return None
    if not any(drifts):
        return 0
    # A difference is right even if its sides wrap around, but their order and a wider copy are not.
    if value.op not in ("add", "sub", "mul", "neg", "where") and any(
        _may_wrap(graph.values[x].dtype, dependence.bound)
        for x, dependence in zip(value.args, inputs, strict=True)
    ):
        return None
    if value.op in _COMPARISONS:
        return 0 if drifts[0] == drifts[1] else None
    # Narrow integers wrap, and floats round unless they are small whole numbers.
    is_exact = "float" not in str(value.dtype) or (bound is not None and bound <= 2**24)
    if value.dtype not in _WIDE_TYPES or not is_exact:
        return None
    match value.op:
        case "cast":
            return drifts[0]
        case "neg":
            return -drifts[0]
        case "add":
            return drifts[0] + drifts[1]
        case "sub":
            return drifts[0] - drifts[1]
        case "mul":
            factors = [graph.values[x] for x in value.args]
            return next((int(x.detail) * sum(drifts) for x in factors if x.op == "constant"), None)
        case "minimum" | "maximum" if drifts[0] == drifts[1]:
            return drifts[0]
        case "where" if drifts[0] == 0 and drifts[1] == drifts[2]:
            return drifts[1]
    return None
