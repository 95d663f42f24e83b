"""Reads a parameter's gradient as a sum of terms, one for each use, and picks how to hold it.

Whatever is not recognised leaves the gradient as JAX computed it: slower, but never wrong.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jaxattn._clipping.factors.gradients import Dense
from jaxattn._clipping.factors.layout import LEFT, RIGHT
from jaxattn._clipping.factors.stacking import STATIC
from jaxattn._clipping.jaxpr.nodes import KEEP_ORDER, MOVES, Node, is_zero
from jaxattn._clipping.jaxpr.terms import DTYPES, Term, term_of

# The operations of a scan's stacked results and carries. Such a node is the sum of its operands
# and of its parameter "terms".
SCAN_STACK, SCAN_TOTAL = "scan_stack", "scan_total"

_MAX_VISITS = 10_000  # Sums that share operands can have exponentially many paths.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uses:
    """A gradient as a sum of terms that all have one layout."""

    terms: list[Term]
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)


Form = Uses | Dense


def cheapest_form(gradient: Node) -> Form | None:
    """Returns the factors or the dense gradient, whichever is smaller. A zero gradient is None."""
    if 0 in gradient.shape or (terms := terms_of(gradient)) == []:
        return None
    if terms and (aligned := _aligned(terms)) and _is_cheaper(aligned):
        return Uses(aligned, gradient.shape)
    source = gradient
    while source.operation in KEEP_ORDER and source.operands[0].shape == source.shape:
        source = source.operands[0]
    return Dense(gradient.value, int(source.operation == SCAN_STACK))  # See `Operand.example_axis`.


def terms_of(gradient: Node, start: Node | None = None) -> list[Term] | None:
    """The terms that add up to `gradient`, or None if it is no such sum.

    If `start` is given, `gradient` must be `start` plus the terms.
    """
    terms: list[Term] = []
    # Each node comes with the transposes and slices that lead from it to the gradient, in order.
    pending: list[tuple[Node, tuple[Node, ...]]] = [(gradient, ())]
    for _ in range(_MAX_VISITS):
        if not pending:
            return terms if start is None else None
        node, moves = pending.pop()
        if node is start and not moves:
            start = None  # Another visit to it finds an input, which is no term.
            continue
        if is_zero(node):
            continue
        if node.dtype not in DTYPES or 0 in node.shape:
            return None
        new_terms: Sequence[Term] = ()
        summands = node.operands
        if node.operation in MOVES:
            moves = (node, *moves)
        elif node.operation in (SCAN_STACK, SCAN_TOTAL):
            if (new_terms := node.params["terms"]) is None:
                return None
        elif term := term_of(node):
            new_terms, summands = [term], summands[:1] if term.is_lookup else ()
        elif not _adds_up_its_operands(node):
            return None
        for term in new_terms:
            if (moved := _moved(term, moves)) is None:
                return None
            terms.append(moved)
        pending += [(summand, moves) for summand in summands]
    return None


def _is_cheaper(terms: Sequence[Term]) -> bool:
    if any(term.is_head for term in terms):  # Its left factor takes no memory.
        return True
    # For T rows, Gram matrices take T * T * (left + right) operations and the product takes
    # T * left * right. So the form that is smaller is also the faster one.
    left, right = terms[0].layout.size(LEFT), terms[0].layout.size(RIGHT)
    multiplied = sum(term.right.rows for term in terms if not term.is_lookup)
    looked_up = sum(term.right.rows for term in terms if term.is_lookup)
    if not multiplied:
        return looked_up < left  # Lookups alone need no Gram matrix.
    return multiplied * (left + right) + looked_up * (looked_up + right) < left * right


def _adds_up_its_operands(node: Node) -> bool:
    """Whether it is their sum element by element, in row-major order."""
    if node.operation not in {"add", "add_any", *KEEP_ORDER}:
        return False
    if node.operation == "reshape" and node.params["dimensions"] is not None:
        return False
    axes = list(node.params.get("broadcast_dimensions", ()))
    sizes = {math.prod(x.shape) for x in (node, *node.operands)}
    return len(sizes) == 1 and axes == sorted(axes)


def _moved(term: Term | None, moves: Sequence[Node]) -> Term | None:
    for move in moves:
        shape = list(move.operands[0].shape)
        if move.operation == "transpose":
            term = term and term.transposed(shape, move.params["permutation"])
            continue
        for axis, kept in _kept_indices(move).items():
            term = term and term.sliced(shape, axis, kept)
            shape[axis] = len(kept)
    return term


def _kept_indices(move: Node) -> dict[int, range]:
    """For each axis of its operand that a flip or a slice may change."""
    shape, params = move.operands[0].shape, move.params
    if move.operation == "rev":
        return {axis: range(shape[axis])[::-1] for axis in params["dimensions"]}
    if move.operation == "slice":
        steps = params["strides"] or [1] * len(shape)
        return dict(enumerate(map(range, params["start_indices"], params["limit_indices"], steps)))
    sizes = params["sizes"] if move.operation == "split" else [1] * shape[params["axis"]]
    start = sum(sizes[: move.place])
    return {params["axis"]: range(start, start + sizes[move.place])}


def _aligned(terms: Sequence[Term]) -> list[Term] | None:
    """Swaps factors so that all terms have one layout, or returns None if that is impossible."""
    common = next((x for x in terms if x.is_lookup or x.is_head), terms[0]).layout
    aligned = [x if x.layout == common else x.swapped() for x in terms]
    return aligned if all(term.layout == common for term in aligned) else None
