"""The jaxpr of one example's loss and gradient.

The loss is traced on every call, because nothing else tells whether what it closes over changed.
Differentiating takes twice as long again, so an eager call does that only for a new jaxpr.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxattn._clipping.jaxpr.reads import Reads
from jaxattn._core import fingerprint, unstable


@dataclasses.dataclass(frozen=True, eq=False)
class Gradient:
    """The traced loss and gradient of one example."""

    jaxpr: unstable.Jaxpr  # (constants, params, example) -> (loss, *aux, *grads)
    example_inputs: int
    aux: Any  # The structure of what the loss returns beside its value.

    @classmethod
    def of(
        cls, loss: Callable[..., Any], argnum: int, *arguments: Any
    ) -> tuple[Gradient, list[Any]]:
        """Differentiates `loss`, whose last argument is the example. Also returns the constants."""
        differentiate = jax.value_and_grad(loss, argnum, has_aux=True)
        traced, ((_, aux), _) = jax.make_jaxpr(differentiate, return_shape=True)(*arguments)
        return cls(traced.jaxpr, len(arguments[-1]), jax.tree.structure(aux)), list(traced.consts)

    @property
    def results(self) -> list[Any]:
        """The types of the loss and of the leaves of `aux`."""
        return [x.aval for x in self.jaxpr.outvars[: 1 + self.aux.num_leaves]]

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        return fingerprint.of_values(self.jaxpr)

    @functools.cached_property
    def reads(self) -> Reads:
        return Reads.of(self.jaxpr, self.example_inputs, range(1, len(self.results)))


@dataclasses.dataclass(frozen=True)
class _Loss:
    """A traced loss, as a key of the cache of gradients. It compares by its fingerprint."""

    jaxpr: unstable.Jaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable
    result: Any  # The structure of what the loss returns.
    example_inputs: int


def trace(
    loss: Callable[..., Any], weights: Sequence[Any], example: Sequence[Any], is_eager: bool
) -> tuple[Gradient, list[Any]]:
    """Returns the gradient of `loss(weights, example) -> (value, aux)`, and its constants."""
    if is_eager and unstable.eval_jaxpr:
        forward, result = jax.make_jaxpr(loss, return_shape=True)(weights, example)
        # A custom rule must run within the loss, while what it closes over still has its value.
        if (key := fingerprint.of_derivatives(forward.jaxpr)) is not None:
            known = _Loss(forward.jaxpr, key, jax.tree.structure(result), len(example))
            gradient, consts = _differentiate(known)
            return gradient, [*consts, *forward.consts]
    return Gradient.of(loss, 0, weights, example)


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(x, unstable.Tracer) for x in jax.tree.leaves(tree))


def is_being_traced() -> bool:
    """Whether any JAX transformation is active, even if none of the caller's values is traced."""
    current = unstable.get_opaque_trace_state()
    with unstable.eval_context():
        return current != unstable.get_opaque_trace_state()


@functools.lru_cache(maxsize=32)
def _differentiate(loss: _Loss) -> tuple[Gradient, list[Any]]:
    """Traces the gradient. Its leading inputs are its own constants, and then the loss's."""

    def evaluate(consts: list[Any], weights: list[Any], example: list[Any]) -> Any:
        return loss.result.unflatten(unstable.eval_jaxpr(loss.jaxpr, consts, *weights, *example))

    consts, inputs = ([x.aval for x in xs] for xs in (loss.jaxpr.constvars, loss.jaxpr.invars))
    split = len(inputs) - loss.example_inputs
    return Gradient.of(evaluate, 1, consts, inputs[:split], inputs[split:])
