"""Keys that are equal for two jaxprs only if they compute the same from the same inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import numpy as np

from jaxattn._core import unstable

# These carry Python rules that are new on every trace. Their jaxpr says what they compute.
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"}
_RELU_FILE = inspect.getfile(inspect.unwrap(jax.nn.relu))

_Describe = Callable[["unstable.JaxprEqn"], Hashable]


def of_values(jaxpr: unstable.Jaxpr) -> Hashable:
    """Leaves out custom derivative rules, so it holds only for a jaxpr that is run as it is."""
    return _fingerprint(jaxpr, _for_values)


def of_closed(closed: unstable.ClosedJaxpr) -> Hashable:
    """`of_values`, with the values of the constants."""
    return _value(closed, _for_values)


def of_derivatives(jaxpr: unstable.Jaxpr) -> Hashable | None:
    """Returns a key that also identifies the jaxpr's derivatives.

    Returns None if the jaxpr has a custom derivative rule, which may change between traces.
    """
    try:
        return _fingerprint(jaxpr, _for_derivatives)
    except _CustomRuleError:
        return None


class _CustomRuleError(Exception):
    pass


def _fingerprint(jaxpr: unstable.Jaxpr, describe: _Describe) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def atoms(xs: list[Any]) -> Hashable:
        return tuple(
            (x.aval, _array(x.val)) if isinstance(x, unstable.Literal) else numbers[x] for x in xs
        )

    def equation(eqn: unstable.JaxprEqn) -> Hashable:
        return eqn.primitive, atoms(eqn.invars), describe(eqn), unstable.member(eqn, "ctx")

    types = tuple(var.aval for var in variables)
    return len(jaxpr.constvars), types, tuple(map(equation, jaxpr.eqns)), atoms(jaxpr.outvars)


def _for_values(eqn: unstable.JaxprEqn) -> Hashable:
    params = dict(eqn.params)
    if eqn.primitive.name in _WITH_RULES:
        kinds = unstable.Jaxpr, unstable.ClosedJaxpr
        params = {name: x for name, x in params.items() if isinstance(x, kinds)}
    elif eqn.primitive is unstable.remat_p and params["differentiated"]:
        del params["policy"]  # A checkpoint's policy has had its effect.
    return _value(sorted(params.items()), _for_values)


def _for_derivatives(eqn: unstable.JaxprEqn) -> Hashable:
    if eqn.primitive is unstable.jit_p:
        # JAX too keeps the derivatives of a jitted function for as long as it keeps its jaxpr.
        return tuple(eqn.params.items())
    if eqn.primitive.name in _WITH_RULES:
        if not _is_relu(eqn):
            raise _CustomRuleError
        return _for_values(eqn)
    return _value(sorted(eqn.params.items()), _for_derivatives)


def _is_relu(eqn: unstable.JaxprEqn) -> bool:
    """`relu` is the one common JAX function whose derivative rule lies outside its `jit`."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    body = eqn.params["call_jaxpr"].jaxpr.eqns
    if [inner.primitive for inner in body] != [unstable.jit_p]:
        return False
    info = getattr(body[0].params["jaxpr"].jaxpr, "debug_info", None)
    return [getattr(info, x, None) for x in ("func_name", "func_filename")] == ["relu", _RELU_FILE]


def _value(x: Any, describe: _Describe) -> Hashable:
    if isinstance(x, unstable.ClosedJaxpr):
        return _fingerprint(x.jaxpr, describe), tuple(map(_array, x.consts))
    if isinstance(x, unstable.Jaxpr):
        return _fingerprint(x, describe)
    if isinstance(x, tuple | list):
        return tuple(_value(item, describe) for item in x)
    if isinstance(x, float | np.generic | np.ndarray):
        return _array(x)
    try:
        hash(x)
    except TypeError:
        return object()  # Equal to nothing.
    return cast(Hashable, (type(x), x))  # With the type, because 1 == True.


def _array(x: Any) -> Hashable:
    """Keys an array by its bits, which tell 0.0 from -0.0 and make NaN equal to itself."""
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.dtype, _array(jax.random.key_data(x))
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return object()
    x = np.asarray(x)
    return object() if x.dtype == object else (x.dtype, x.shape, x.tobytes())
