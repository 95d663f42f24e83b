"""A key that is equal for two jaxprs only if they compute the same from the same inputs."""

from collections.abc import Hashable
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

# These carry Python rules that are new on every trace. Their jaxpr says what they compute.
_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"}


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Leaves out custom derivative rules, so it holds only for a jaxpr that is run as it is."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    variables = [*inputs, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def atoms(xs: list[Any]) -> Hashable:
        return tuple((x.aval, _array(x.val)) if isinstance(x, Literal) else numbers[x] for x in xs)

    return (
        tuple(var.aval for var in variables),
        tuple((eqn.primitive, atoms(eqn.invars), _params(eqn), eqn.ctx) for eqn in jaxpr.eqns),
        atoms(jaxpr.outvars),
    )


def _params(eqn: JaxprEqn) -> Hashable:
    params = dict(eqn.params)
    if eqn.primitive.name in _WITH_RULES:
        params = {name: x for name, x in params.items() if isinstance(x, Jaxpr | ClosedJaxpr)}
    elif eqn.primitive is primitives.remat_p and params["differentiated"]:
        del params["policy"]  # A checkpoint's policy has had its effect.
    return tuple((name, _value(x)) for name, x in sorted(params.items()))


def _value(x: Any) -> Hashable:
    if isinstance(x, ClosedJaxpr):
        return fingerprint(x.jaxpr), tuple(map(_array, x.consts))
    if isinstance(x, Jaxpr):
        return fingerprint(x)
    if isinstance(x, tuple | list):
        return tuple(map(_value, x))
    if isinstance(x, float | np.generic | np.ndarray):
        return _array(x)
    try:
        hash(x)
    except TypeError:
        return object()  # Equal to nothing.
    return cast(Hashable, (type(x), x))  # With the type, because 1 == True.


def _array(x: Any) -> Hashable:
    """By its bits, which tell 0.0 from -0.0 and make NaN equal to itself."""
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.dtype, _array(jax.random.key_data(x))
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return object()
    x = np.asarray(x)
    return object() if x.dtype == object else (x.dtype, x.shape, x.tobytes())
