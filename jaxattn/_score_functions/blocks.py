"""Finds the blocks of scores that a mask function hides completely, or does not hide at all.

Running the function on every score would cost a good share of the attention. So it runs once per
block, in interval arithmetic, on the least and the greatest value that each term has there.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxattn._score_functions.derivative import values_only
from jaxattn._score_functions.evaluate import arange_like, astype
from jaxattn._score_functions.program import COMPARISONS, Functions, Node, Term, constant_value

BLOCK = 128  # Along both queries and keys. It is kMaskBlock in common_ffi/params.h.
HIDDEN, PARTIAL, VISIBLE = range(3)

Interval = tuple[Any, Any]  # Lower and upper bound. For a float they are NaN if nothing is known.


def block_states(
    functions: Functions,
    terms: Sequence[Any] | Mapping[int, Any],
    queries: int,
    keys: int,
    xp: Any,
) -> Any:
    """Returns the operand `blocks`: HIDDEN, PARTIAL or VISIBLE for each block of scores."""
    assert functions.mask is not None
    bounds = {
        slot: extremes(terms[slot], functions.terms[slot], queries, keys, xp)
        for slot in functions.mask.slots
    }
    return states_within(functions, bounds, xp)


def states_within(functions: Functions, bounds: Mapping[int, Interval], xp: Any) -> Any:
    """Returns the operand `blocks`, for the `extremes` of each term that the mask reads."""
    assert functions.mask is not None
    program, like = values_only(functions.mask), next(iter(bounds.values()))[0]
    intervals: list[Interval] = []
    is_truth: list[bool] = []  # Whether a node is always 0 or 1.
    for node in program.nodes:
        if node.op == "term":
            intervals.append(bounds[node.args[0]])
            is_truth.append(functions.terms[node.args[0]].dtype == "bool")
        elif node.op == "constant":
            intervals.append((_scalar(constant_value(node), node.dtype, like, xp),) * 2)
            is_truth.append(node.args[0] in (0, 1))
        else:
            on_truths = all(is_truth[x] for x in node.args[-2:])
            intervals.append(_apply(node, [intervals[x] for x in node.args], on_truths, xp))
            is_logical = node.op in ("and", "or", "where") and on_truths
            is_truth.append(node.op in COMPARISONS or is_logical)
    low, high = intervals[program.outputs[0]]
    states = astype(low > 0, "int32", xp) + astype(high > 0, "int32", xp)
    # The result is a scalar if it depends on no term's bounds, so broadcast it to a term's shape.
    return states if states.ndim else states + xp.zeros_like(like, dtype=xp.int32)


def extremes(x: Any, term: Term, queries: int, keys: int, xp: Any) -> Interval:
    """Returns the bounds of a term in each block, as [..., query blocks or 1, key blocks or 1]."""
    x, kind = astype(x, "int32", xp) if term.dtype == "bool" else x, term.kind
    is_diagonal = kind == "diagonal" and x.shape[-1] != 1
    if is_diagonal:  # A block holds 2 * BLOCK - 1 diagonals.
        runs = _in_blocks(x, -queries % BLOCK, -keys % BLOCK + 1, xp)
    else:
        runs = _in_blocks(x, 0, -(queries if kind == "query" else keys) % BLOCK, xp)

    def bound(reduce: Any, combine: Any) -> Any:
        if kind == "dense":
            by_keys = reduce(runs, -1).swapaxes(-1, -2)
            return reduce(_in_blocks(by_keys, 0, -queries % BLOCK, xp), -1).swapaxes(-1, -2)
        if kind == "query":
            return reduce(runs, -1)[..., :, None]
        if not is_diagonal:
            return reduce(runs, -1)[..., None, :]
        bounds = combine(reduce(runs[..., :-1, :], -1), reduce(runs[..., 1:, :-1], -1))
        rows, columns = (arange_like(-(-n // BLOCK), x, xp) for n in (queries, keys))
        return bounds[..., columns[None, :] - rows[:, None] + (rows.shape[0] - 1)]

    return bound(xp.amin, xp.minimum), bound(xp.amax, xp.maximum)


def _in_blocks(x: Any, before: int, after: int, xp: Any) -> Any:
    """Splits the last axis into blocks, after repeating its ends. A broadcast axis is one block."""
    *leading, extent = x.shape
    if extent == 1:
        return x[..., None]
    if before or after:
        first = xp.broadcast_to(x[..., :1], (*leading, before))
        x = xp.concatenate([first, x, xp.broadcast_to(x[..., -1:], (*leading, after))], -1)
    return x.reshape(*leading, (before + extent + after) // BLOCK, BLOCK)


def _apply(node: Node, args: list[Interval], on_truths: bool, xp: Any) -> Interval:
    (a_low, a_high), (b_low, b_high) = args[0], args[-1]
    if node.op in COMPARISONS:
        if node.op in ("lt", "le"):
            always = a_high < b_low if node.op == "lt" else a_high <= b_low
            never = a_low >= b_high if node.op == "lt" else a_low > b_high
        else:
            same, apart = (a_high <= b_low) & (b_high <= a_low), (a_high < b_low) | (b_high < a_low)
            always, never = (same, apart) if node.op == "eq" else (apart, same)
        return astype(always, "int32", xp), astype(~never, "int32", xp)
    match node.op:
        case "and" if on_truths:
            return a_low & b_low, a_high & b_high
        case "or" if on_truths:
            return a_low | b_low, a_high | b_high
        case "minimum" | "maximum":
            return getattr(xp, node.op)(a_low, b_low), getattr(xp, node.op)(a_high, b_high)
        case "to_float":
            return astype(a_low, "float32", xp), astype(a_high, "float32", xp)
        case "where":
            always, never = (a_low > 0) | (a_high < 0), (a_low == 0) & (a_high == 0)
            low, high = (
                xp.where(always, x, xp.where(never, y, either(x, y)))
                for x, y, either in zip(args[1], args[2], (xp.minimum, xp.maximum), strict=True)
            )
            return low, high
        case "add" | "sub" | "mul" | "abs":
            # Doing the operation in floats first shows whether it would wrap or overflow.
            floats = [(astype(x, "float32", xp), astype(y, "float32", xp)) for x, y in args]
            low, high = _arithmetic(node, floats, xp)
            limit = 2.0**30 if node.dtype == "int32" else float("inf")
            is_known = (low > -limit) & (high < limit)
            if node.dtype == "int32":
                low, high = _arithmetic(node, args, xp)
            least, greatest = _unknown(node.dtype, a_low, xp)
            return xp.where(is_known, low, least), xp.where(is_known, high, greatest)
    return _unknown(node.dtype, a_low, xp)


def _arithmetic(node: Node, args: list[Interval], xp: Any) -> Interval:
    (a_low, a_high), (b_low, b_high) = args[0], args[-1]
    if node.op == "add":
        return a_low + b_low, a_high + b_high
    if node.op == "sub":
        return a_low - b_high, a_high - b_low
    if node.op == "abs" or node.args[0] == node.args[1]:
        low, high = xp.maximum(a_low, -a_high).clip(0), xp.maximum(-a_low, a_high)
        return (low, high) if node.op == "abs" else (low * low, high * high)
    corners = [x * y for x in args[0] for y in args[1]]
    return functools.reduce(xp.minimum, corners), functools.reduce(xp.maximum, corners)


def _unknown(dtype: str, like: Any, xp: Any) -> Interval:
    ends = (-(2**31), 2**31 - 1) if dtype == "int32" else (float("nan"),) * 2
    low, high = (_scalar(x, dtype, like, xp) for x in ends)
    return low, high


def _scalar(number: float, dtype: str, like: Any, xp: Any) -> Any:
    """Makes a scalar on the device of `like`. A CUDA graph cannot capture a copy from the host."""
    device = {"device": like.device} if xp.__name__ == "torch" else {}
    return xp.full((), number, dtype=getattr(xp, dtype), **device)
