"""Keys that are equal for two jaxprs only if they compute the same from the same inputs."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

# These carry Python rules that are new on every trace. Their jaxpr says what they compute.
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"}
_RELU_FILE = inspect.getfile(inspect.unwrap(jax.nn.relu))

_Describe = Callable[[JaxprEqn], Hashable]


def of_values(jaxpr: Jaxpr) -> Hashable:
    """Leaves out custom derivative rules, so it holds only for a jaxpr that is run as it is."""
    return _fingerprint(jaxpr, _for_values)


def of_derivatives(jaxpr: Jaxpr) -> Hashable | None:
    """Holds for the jaxpr's derivatives too. None if it has a custom rule, which may change."""
    try:
        return _fingerprint(jaxpr, _for_derivatives)
    except _CustomRuleError:
        return None


class _CustomRuleError(Exception):
    pass


def _fingerprint(jaxpr: Jaxpr, describe: _Describe) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def atoms(xs: list[Any]) -> Hashable:
        return tuple((x.aval, _array(x.val)) if isinstance(x, Literal) else numbers[x] for x in xs)

    return (
        len(jaxpr.constvars),
        tuple(var.aval for var in variables),
        tuple((eqn.primitive, atoms(eqn.invars), describe(eqn), eqn.ctx) for eqn in jaxpr.eqns),
        atoms(jaxpr.outvars),
    )


def _for_values(eqn: JaxprEqn) -> Hashable:
    params = dict(eqn.params)
    if eqn.primitive.name in _WITH_RULES:
        params = {name: x for name, x in params.items() if isinstance(x, Jaxpr | ClosedJaxpr)}
    elif eqn.primitive is primitives.remat_p and params["differentiated"]:
        del params["policy"]  # A checkpoint's policy has had its effect.
    return _value(sorted(params.items()), _for_values)


def _for_derivatives(eqn: JaxprEqn) -> Hashable:
    if eqn.primitive is primitives.jit_p:
        # JAX too keeps the derivatives of a jitted function for as long as it keeps its jaxpr.
        return tuple(eqn.params.items())
    if eqn.primitive.name in _WITH_RULES:
        if not _is_relu(eqn):
            raise _CustomRuleError
        return _for_values(eqn)
    return _value(sorted(eqn.params.items()), _for_derivatives)


def _is_relu(eqn: JaxprEqn) -> bool:
    """`relu` is the one common JAX function whose derivative rule lies outside its `jit`."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    body = eqn.params["call_jaxpr"].jaxpr.eqns
    if [inner.primitive for inner in body] != [primitives.jit_p]:
        return False
    info = body[0].params["jaxpr"].jaxpr.debug_info
    return (info.func_name, info.func_filename) == ("relu", _RELU_FILE)


def _value(x: Any, describe: _Describe) -> Hashable:
    if isinstance(x, ClosedJaxpr):
        return _fingerprint(x.jaxpr, describe), tuple(map(_array, x.consts))
    if isinstance(x, Jaxpr):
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
