"""How the head behaves under JAX's transforms.

The part of the derivative that comes from the head's parameters is a linear primitive. Unlike the
backward rule of a `custom_vjp`, it is batched before it is transposed, and treats the mapped axis
as more tokens. So `grad(vmap(...))` forms one weight gradient, and not one for each mapped row.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxattn._core import unstable
from jaxattn._head import softmax
from jaxattn._head.softmax import Head, LogitGrads

# The operation that marks a weight's gradient. Its other operands are the leaves of the
# `LogitGrads` that it came from, whose structure is the parameter "structure".
WEIGHT_GRADIENT = "jaxattn_head_gradient"


@jax.custom_jvp
def losses(head: Head, hidden: jax.Array, labels: jax.Array) -> jax.Array:
    return softmax.forward(head, hidden, labels)[0]


def _differentiate(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    values, hidden_grads, kept = _opaque_forward(*primals)
    hidden, weight, bias = (
        None if isinstance(x, SymbolicZero) else x
        for x in (tangents[1], tangents[0].weight, tangents[0].bias)
    )
    terms = []
    if hidden is not None:
        terms.append((hidden_grads * hidden.astype(values.dtype)).sum(-1, keepdims=True))
    if weight is not None or bias is not None:
        leaves, structure = jax.tree.flatten((primals[0], kept, weight, bias))
        terms.append(_tangent().bind(*leaves, structure=structure))
    return values, functools.reduce(jax.lax.add, terms or [jax.numpy.zeros_like(values)])


losses.defjvp(_differentiate, symbolic_zeros=True)
# A checkpoint's policy cannot look into a custom rule, and so cannot save every tile's logits.
_opaque_forward = jax.custom_jvp(softmax.forward)
_opaque_forward.defjvp(functools.partial(jax.jvp, softmax.forward))


@functools.cache
def _tangent() -> Any:
    """`softmax.parameter_tangent` as a primitive, of the leaves of its arguments."""
    primitive = _primitive("jaxattn_head_tangent", _compute_tangent)
    primitive.def_abstract_eval(lambda *types, structure: structure.unflatten(types)[1].miss)
    unstable.primitive_batchers[primitive] = _batch_tangent
    unstable.primitive_transposes[primitive] = _transpose_tangent
    return primitive


def _compute_tangent(*leaves: jax.Array, structure: Any) -> jax.Array:
    return softmax.parameter_tangent(*structure.unflatten(leaves))


def _batch_tangent(leaves: Sequence[Any], axes: Sequence[Any], structure: Any) -> Any:
    head, kept, *direction = structure.unflatten(leaves)
    head_axes, kept_axes, *direction_axes = structure.unflatten(axes)
    if jax.tree.leaves([head_axes, direction_axes]):  # Each row has a head of its own.
        compute = functools.partial(_compute_tangent, structure=structure)
        return jax.vmap(compute, tuple(axes))(*leaves), 0
    kept = jax.vmap(lambda x: x, (kept_axes,))(kept)
    return _tangent().bind(*jax.tree.leaves((head, kept, *direction)), structure=structure), 0


def _transpose_tangent(cotangents: Any, *leaves: Any, structure: Any) -> list[Any]:
    head, kept, *direction = structure.unflatten(leaves)
    logit_grads = LogitGrads(head, kept, unstable.instantiate_zeros(cotangents))
    grads = softmax.parameter_grads(logit_grads)
    sources, of_sources = jax.tree.flatten(logit_grads)
    both = _marker().bind(grads.weight, *sources, structure=of_sources), grads.bias
    wanted = [
        grad if unstable.is_undefined_primal(x) else None
        for x, grad in zip(direction, both, strict=True)
        if x is not None
    ]
    return [None] * (len(leaves) - len(wanted)) + wanted


@functools.cache
def _marker() -> Any:
    """Returns its first operand, and tells clipping how that was made. Transforms drop it."""
    primitive = _primitive(WEIGHT_GRADIENT, lambda gradient, *_, structure: gradient)
    primitive.def_abstract_eval(lambda gradient, *_, structure: gradient)
    unstable.primitive_batchers[primitive] = lambda leaves, axes, structure: (leaves[0], axes[0])
    return primitive


def _primitive(name: str, compute: Any) -> Any:
    """A primitive that runs, and is differentiated, as the JAX function `compute`."""

    def differentiate(primals: Any, tangents: Any, **params: Any) -> Any:
        tangents = tuple(map(unstable.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(compute, **params), tuple(primals), tangents)

    primitive = unstable.Primitive(name)
    primitive.def_impl(compute)
    unstable.register_lowering(primitive, unstable.lower_fun(compute, multiple_results=False))
    unstable.primitive_jvps[primitive] = differentiate
    return primitive
