"""Evaluates a jaxpr, and remembers which operation made each value."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    value: Any
    operation: str = "input"
    operands: Sequence["Node"] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.typeof(self.value).shape

    @property
    def dtype(self) -> Any:
        return jax.typeof(self.value).dtype


def record(jaxpr: Jaxpr, inputs: Sequence[Node]) -> list[Node]:
    """`inputs` are the constants, then the arguments. `jit` and `checkpoint` are inlined."""
    nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Node]:
        return [Node(x.val, "literal") if isinstance(x, Literal) else nodes[x] for x in atoms]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            nodes.update(zip(eqn.outvars, _apply(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(eqn: JaxprEqn, operands: list[Node]) -> list[Node]:
    primitive, params = eqn.primitive, eqn.params
    if primitive is primitives.jit_p and not _sets_shardings(params):
        inner = params["jaxpr"]
        return record(inner.jaxpr, [*map(Node, inner.consts), *operands])
    values = [operand.value for operand in operands]
    if primitive is primitives.remat_p:
        if params["differentiated"] and params["prevent_cse"]:
            # Or the compiler would keep the forward pass's values and recompute nothing.
            operands = [Node(value) for value in lax.optimization_barrier(values)]
        return record(params["jaxpr"], operands)
    results = primitive.bind(*values, **primitive.get_bind_params(params))
    results = results if primitive.multiple_results else [results]
    return [Node(result, primitive.name, operands, params) for result in results]


def _sets_shardings(params: Mapping[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
