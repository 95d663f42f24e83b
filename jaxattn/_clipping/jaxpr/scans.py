"""Runs a `scan` of the backward pass so that it also returns its weight gradients' factors.

A stacked weight's gradient is one of the scan's stacked results, and a shared weight's is a sum in
its carry. The scan returns both those and their factors, and JAX drops whichever goes unused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxattn._clipping.factors.stacking import Shared
from jaxattn._clipping.jaxpr import residuals
from jaxattn._clipping.jaxpr.nodes import Node
from jaxattn._clipping.jaxpr.operands import Loop
from jaxattn._clipping.jaxpr.residuals import Recipe
from jaxattn._clipping.jaxpr.uses import SCAN_STACK, SCAN_TOTAL, terms_of
from jaxattn._core import unstable

Record = Callable[["unstable.Jaxpr", Sequence[Node]], list[Node]]


class _Source(NamedTuple):
    """A value outside the scan, from which a saved one is recomputed."""

    value: Any
    is_stacked: bool  # Each step reads its own slice.


def record_scan(eqn: unstable.JaxprEqn, operands: list[Node], record: Record) -> list[Node]:
    """The scan's results. `record` evaluates its body."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    # The scan's own counts of carries and constants differ between releases of JAX, so use ranks.
    carried = _same_rank(eqn.outvars, body.jaxpr.outvars)
    whole = _same_rank(eqn.invars, body.jaxpr.invars)
    consts, initial = operands[: whole - carried], operands[whole - carried : whole]
    stacked = operands[whole:]
    # The stacks that are read, each once: for a value that is recomputed, those of its sources.
    read = {id(x.value): x.value for node in stacked for x in _sources(node) if x.is_stacked}
    recipes: list[Recipe | None] = []

    def step(carry: list[Any], slices: list[Any]) -> Any:
        at_step = dict(zip(read, slices, strict=True))
        shared = [Node(x) for x in (*body.consts, *(node.value for node in consts))]
        starts, own = [Node(x) for x in carry], [Node(_slice_of(x, at_step)) for x in stacked]
        results = record(body.jaxpr, [*shared, *starts, *own])
        terms = [*map(terms_of, results[:carried], starts), *map(terms_of, results[carried:])]
        # A term of `linear_cross_entropy` holds the weight, which the scan would store per step.
        terms = [None if any(x.is_head for x in uses or ()) else uses for uses in terms]
        recipes[:] = residuals.recipes([*shared[len(body.consts) :], *own], results[carried:])
        values = [x.value for x in results]
        # A factor that the forward pass saved is one of `slices`, and `scan` does not copy it.
        return values[:carried], (values[carried:], Shared.of(terms))

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry = [x.value for x in initial]
    totals, (stacks, terms) = lax.scan(step, carry, list(read.values()), **options)
    available = [_Source(x.value, is_stacked=False) for x in consts]
    available += [_Source(x, is_stacked=True) for x in (*(x.value for x in stacked), *stacks)]
    nodes = []
    for index, (value, its_terms) in enumerate(zip([*totals, *stacks], terms.tree(), strict=True)):
        loop = Loop(length, is_stacked=index >= carried)
        params: dict[str, Any] = {
            "terms": its_terms and [term.looped(loop) for term in its_terms if length]
        }
        if loop.is_stacked and (recipe := recipes[index - carried]):
            params |= {"recipe": recipe, "sources": [available[i] for i in recipe.sources]}
        operation = SCAN_STACK if loop.is_stacked else SCAN_TOTAL
        nodes.append(Node(value, operation, initial[index : index + 1], params))
    return nodes


def _sources(stack: Node) -> list[_Source]:
    return stack.params.get("sources") or [_Source(stack.value, is_stacked=True)]


def _slice_of(stack: Node, at_step: dict[int, Any]) -> Any:
    """One step's slice of `stack`. `at_step` has the slices of the stacks that are read, by id."""
    values = [at_step[id(x.value)] if x.is_stacked else x.value for x in _sources(stack)]
    return stack.params["recipe"].run(values) if stack.params.get("sources") else values[0]


def _same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """Counts the values that have no axis of steps outside the scan."""
    ranks = ([getattr(x.aval, "ndim", 0) for x in xs] for xs in (outer, inner))
    return sum(a == b for a, b in zip(*ranks, strict=True))
