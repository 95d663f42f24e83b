"""Runs operations and programs on whole arrays. `xp` is numpy, jax.numpy or torch."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._score_functions.program import Program, constant_value

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in "add sub mul neg abs xor lt le gt ge eq ne".split()},  # noqa: SIM905
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "cast": lambda x: x,
    "to_float": lambda x: x,
}


def evaluate(
    program: Program, xp: Any, score: Any, terms: Sequence[Any] | Mapping[int, Any]
) -> list[Any]:
    """Returns the outputs. `terms` has, by slot, arrays that broadcast against the score.

    Floats are computed in the score's dtype, or in float32 if it is None.
    """
    floats = "float32" if score is None else dtype_name(score)
    values: list[Any] = []
    for node in program.nodes:
        dtype = floats if node.dtype == "float32" else node.dtype
        if node.op == "score":
            values.append(score)
        elif node.op == "term":
            values.append(astype(terms[node.args[0]], dtype, xp))
        elif node.op == "constant":
            values.append(xp.asarray(constant_value(node), dtype=getattr(xp, dtype)))
        else:
            values.append(operation(node.op, dtype, xp)(*(values[x] for x in node.args)))
    return [values[x] for x in program.outputs]


def operation(op: str, dtype: str, xp: Any) -> Callable[..., Any]:
    """Returns a function for an operation of a Program or of a Graph, whose result has `dtype`."""
    is_float = "float" in dtype
    special: dict[str, Callable[..., Any]] = {
        "div": operator.truediv if is_float else lambda a, b: _quotient(a, b, xp),
        "rem": xp.fmod if is_float else lambda a, b: a - b * _quotient(a, b, xp),
        "where": lambda c, a, b: xp.where(astype(c, "bool", xp), a, b),
        "sigmoid": {"jax.numpy": jax.nn.sigmoid, "numpy": lambda x: 1 / (1 + xp.exp(-x))}.get(
            xp.__name__, lambda x: x.sigmoid()
        ),
        "round_bfloat16": lambda x: _rounded(x, "bfloat16", xp),
        "round_float16": lambda x: _rounded(x, "float16", xp),
        "stop_gradient": lambda x: _stop_gradient(x, xp),
        "with_slope": lambda value, x, slope: _with_slope(value, x, slope, xp),
    }
    function = special.get(op) or _OPERATORS.get(op) or getattr(xp, op)
    return lambda *args: astype(function(*args), dtype, xp)


def dtype_name(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def astype(x: Any, dtype: str, xp: Any) -> Any:
    return x.to(getattr(xp, dtype)) if xp.__name__ == "torch" else x.astype(jnp.dtype(dtype))


def arange_like(count: int, x: Any, xp: Any) -> Any:
    """Returns positions on the device of `x`."""
    return xp.arange(count, **{"device": x.device} if xp.__name__ == "torch" else {})


def _quotient(a: Any, b: Any, xp: Any) -> Any:
    """Integer division as XLA does it: towards zero, and -1 for a divisor of 0."""
    safe = xp.where((b == 0) | (b == -1), 1, b)  # Dividing by either can raise SIGFPE.
    return xp.where(b == 0, -1, xp.where(b == -1, -a, (a - xp.fmod(a, safe)) // safe))


def _stop_gradient(x: Any, xp: Any) -> Any:
    return x.detach() if xp.__name__ == "torch" else jax.lax.stop_gradient(x) if xp is jnp else x


def _rounded(x: Any, dtype: str, xp: Any) -> Any:
    """Rounds `x` to `dtype` and back. As in the kernels, its gradient is not rounded."""
    fixed = _stop_gradient(x, xp)
    narrow = astype(fixed, dtype, xp)
    if xp is jnp:  # XLA may drop a cast that is undone at once.
        narrow = jax.lax.optimization_barrier(narrow)
    return _with_slope(astype(narrow, dtype_name(x), xp), x, xp.ones_like(fixed), xp)


def _with_slope(value: Any, x: Any, slope: Any, xp: Any) -> Any:
    """Returns `value`, with `slope * dx` added to its derivative."""
    if xp is jnp:
        return _jax_with_slope(*jnp.broadcast_arrays(value, x, slope))
    # The change is zero, and the trapezoid rule gives it the right first and second derivatives.
    # Subtracting it keeps the sign of a zero value.
    change = xp.where(xp.isfinite(x), _stop_gradient(x, xp) - x, 0)
    return value - change * xp.nan_to_num(slope / 2 + _stop_gradient(slope, xp) / 2)


@jax.custom_jvp
def _jax_with_slope(value: jax.Array, x: jax.Array, slope: jax.Array) -> jax.Array:
    return value


@_jax_with_slope.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _jax_with_slope(*primals), tangents[0] + primals[2] * tangents[1]
