"""Evaluates a jaxpr, and remembers which operation made each value."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from jaxattn._clipping.jaxpr import batching
from jaxattn._clipping.jaxpr.nodes import Node
from jaxattn._clipping.jaxpr.scans import record_scan
from jaxattn._core import unstable

# On an explicit mesh, JAX cannot infer how these are sharded once vmap adds a sharded axis.
_UNTYPED_UNDER_VMAP = ("conv_general", "dynamic_", "gather", "scatter")
# Layers that share an input, as query, key and value do, repeat these. They are computed once.
_VIEWS = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


def record(jaxpr: unstable.Jaxpr, inputs: Sequence[Node], may_loop: bool = False) -> list[Node]:
    """Evaluates a jaxpr, and returns its results as nodes. `jit` and `checkpoint` are inlined.

    `inputs` are the constants, then the arguments. With `may_loop`, an operation that `vmap` cannot
    batch runs once for each example. That takes longer to trace.
    """
    nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Node]:
        return [
            Node(x.val, "literal", is_shared=True) if isinstance(x, unstable.Literal) else nodes[x]
            for x in atoms
        ]

    for eqn in jaxpr.eqns:
        with unstable.member(eqn, "ctx.manager"):
            nodes.update(zip(eqn.outvars, _apply(eqn, read(eqn.invars), may_loop), strict=True))
    return read(jaxpr.outvars)


def _apply(eqn: unstable.JaxprEqn, operands: list[Node], may_loop: bool) -> list[Node]:
    primitive, params = eqn.primitive, eqn.params
    if primitive is unstable.jit_p and not _sets_shardings(params):
        inner = params["jaxpr"]
        consts = [Node(x, is_shared=True) for x in inner.consts]
        return record(inner.jaxpr, [*consts, *operands], may_loop)
    if primitive is unstable.scan_p:
        return record_scan(eqn, operands, functools.partial(record, may_loop=may_loop))
    values = [operand.value for operand in operands]
    if primitive is unstable.remat_p:
        if params["differentiated"] and params["prevent_cse"]:
            # Without a barrier, XLA would keep the forward pass's values and recompute nothing.
            pairs = zip(lax.optimization_barrier(values), operands, strict=True)
            operands = [Node(value, is_shared=x.is_shared) for value, x in pairs]
        return record(params["jaxpr"], operands, may_loop)

    def evaluate() -> list[Node]:
        bind = functools.partial(_bind, eqn)
        results = enumerate((batching.with_loop_fallback(bind) if may_loop else bind)(*values))
        name, is_shared = primitive.name, all(x.is_shared for x in operands)
        return [Node(x, name, operands, params, primitive, i, is_shared) for i, x in results]

    if primitive.name not in _VIEWS:
        return evaluate()
    views, key = operands[0].views, (primitive, *params.items())
    if key not in views:
        views[key] = evaluate()
    return views[key]


def _bind(eqn: unstable.JaxprEqn, *values: Any) -> list[Any]:
    primitive, params = eqn.primitive, eqn.params

    def bind(*values: Any) -> list[Any]:
        results = primitive.bind(*values, **unstable.member(primitive, "get_bind_params")(params))
        return list(results) if primitive.multiple_results else [results]

    if axes := jax.sharding.get_abstract_mesh().explicit_axes:
        if primitive.name.startswith(_UNTYPED_UNDER_VMAP):
            params = {name: None if name == "out_sharding" else x for name, x in params.items()}
            types: list[Any] = [var.aval for var in eqn.outvars]
            specs = [result.sharding.spec for result in types]
            return jax.sharding.auto_axes(bind, axes=axes, out_sharding=specs)(*values)
        if primitive.name in ("cond", "while"):
            params = {name: _retraced(x) for name, x in params.items()}
    elif primitive is unstable.reduce_sum_p and jax.typeof(values[0]).shape[:1] == (1,):
        return [_sum_in_batch_of_one(values[0], params["axes"])]
    return bind(*values)


def _sum_in_batch_of_one(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """XLA's CPU back end is ten times slower at a sum of products that has an axis of size 1."""
    total = lax.reduce_sum(lax.squeeze(x, [0]), [axis - 1 for axis in axes if axis])
    return total if 0 in axes else lax.expand_dims(total, [0])


def _retraced(param: Any) -> Any:
    """Traces the bodies of control flow again, so that they pass through `_bind` too."""
    if type(param) is tuple:
        return tuple(map(_retraced, param))
    if not isinstance(param, unstable.ClosedJaxpr):
        return param

    def body(*values: Any) -> list[Any]:
        return [node.value for node in record(param.jaxpr, [*map(Node, (*param.consts, *values))])]

    return jax.make_jaxpr(body)(*param.in_avals)


def _sets_shardings(params: Mapping[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
