"""Differentiates programs, so that no back end needs derivative rules.

A slope is the derivative of the new score by the old score, or by a term.
"""

import functools
from collections.abc import Iterable

from jaxattn._score_functions.program import DERIVATIVE_OPS, Builder, Node, Program


@functools.lru_cache(256)
def values_only(program: Program) -> Program:
    """Returns the program without the operations that only affect derivatives."""
    build = Builder()
    values = _copy(program, build)
    return build.program(values[x] for x in program.outputs)


def with_slopes(program: Program, slots: Iterable[int]) -> Program:
    """Returns a program for the new score, and its slopes by the score and by each of the terms."""
    return _with_slopes(program, tuple(slots))


@functools.lru_cache(256)
def _with_slopes(program: Program, slots: tuple[int, ...]) -> Program:
    build, (output,) = Builder(), program.outputs
    values = _copy(program, build)
    slopes = {output: build.constant(1.0)}  # Reverse mode: the output's slope by each node.
    for number, node in reversed(list(enumerate(program.nodes))):
        if number in slopes and node.inputs and node.dtype == "float32":
            args = [values[x] for x in node.inputs]
            shares = _pull_back(build, node.op, slopes[number], values[number], *args)
            for x, share in zip(node.inputs, shares, strict=False):
                if share is not None:
                    slopes[x] = build("add", slopes[x], share) if x in slopes else share
    by_leaf = {program.nodes[number]: slope for number, slope in slopes.items()}
    leaves = [Node("score", "float32"), *(Node("term", "float32", (slot,)) for slot in slots)]
    return build.program([values[output], *(by_leaf.get(x, build.constant(0.0)) for x in leaves)])


def _copy(program: Program, build: Builder) -> list[int]:
    values: list[int] = []
    for node in program.nodes:
        if node.inputs:
            node = node._replace(args=tuple(values[x] for x in node.args))
        values.append(node.args[0] if node.op in DERIVATIVE_OPS else build.add(node))
    return values


def _pull_back(build: Builder, op: str, slope: int, out: int, *args: int) -> list[int | None]:
    """Returns each argument's share of the result's slope. Ties are split as in JAX."""
    zero, half, one, minus_one = map(build.constant, (0.0, 0.5, 1.0, -1.0))

    def times(x: int, y: int = slope) -> int:
        return y if x == one else x if y == one else build("mul", y, x)

    a, b = args[0], args[-1]
    match op:
        case "add":
            return [slope, slope]
        case "sub":
            return [slope, times(minus_one)]
        case "mul":
            return [times(b), times(a)]
        case "div":
            share = build("div", slope, b)
            return [share, times(minus_one, times(out, share))]
        case "minimum" | "maximum":
            share = build("where", build("eq", a, b), times(half), slope)
            return [build("where", build("eq", x, out), share, zero) for x in args]
        case "abs":
            return [build("where", build("le", zero, a), slope, times(minus_one))]
        case "where":
            return [None, build("where", a, slope, zero), build("where", a, zero, slope)]
        case "exp":
            return [times(out)]
        case "log":
            return [build("div", slope, a)]
        case "log1p":
            return [build("div", slope, build("add", a, one))]
        case "tanh":
            return [times(build("sub", one, build("mul", out, out)))]
        case "sigmoid":
            return [times(build("mul", out, build("sub", one, out)))]
        case "sqrt":
            return [build("div", times(half), out)]
        case "round_bfloat16" | "round_float16":
            return [slope]
        case "with_slope":
            return [slope, times(b)]
        case "stop_gradient" | "to_float":
            return []
    raise ValueError(f"there is no derivative rule for {op}")
