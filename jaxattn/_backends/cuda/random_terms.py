"""Draws random terms for a score or mask function, and passes them to the self-check's reference.

The check cannot use the user's own values, which are not known when a kernel is chosen.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxattn._core.operands import Sizes
from jaxattn._score_functions import blocks
from jaxattn._score_functions.derivative import values_only, with_slopes
from jaxattn._score_functions.evaluate import evaluate
from jaxattn._score_functions.program import Functions, Term
from jaxattn._testing.reference import Array

_DRAWS = 40
# A function may take a logarithm or divide, so some draws keep a term away from zero.
_FLOAT_RANGES = ((-1.0, 1.0), (0.5, 1.5), (2.0, 3.0), (0.1, 0.4), (-1.5, -0.5))
_INT_RANGES = ((0, 4), (1, 5), (5, 9), (-3, 4), (-4, 0), (0, 200))
# Beyond this spread of the logits, one key takes all the weight, and the check shows little.
_MAX_LOGIT_RANGE = 30


class RandomTerms(NamedTuple):
    """Values for the terms of some functions, which differ for every example and head."""

    functions: Functions
    sizes: Sizes
    operands: dict[str, Array]
    needs_positive_scores: bool

    def per_score(self, example: tuple[int, ...] = ()) -> list[Array]:
        """Returns each term by slot, in a shape that broadcasts against the scores."""
        arrays = (self.operands[name][example] for name in self.functions.names)
        return [
            x[..., _diagonals(self.sizes)]
            if term.kind == "diagonal"
            else {"query": x[..., None], "dense": x}.get(term.kind, x[..., None, :])
            for term, x in zip(self.functions.terms, arrays, strict=True)
        ]

    def visible(self) -> Array:
        """Returns the dense mask that the mask function and its blocks stand for."""
        assert self.functions.mask
        (shown,) = evaluate(values_only(self.functions.mask), np, None, self.per_score())
        states = self.operands["blocks"].repeat(blocks.BLOCK, -1).repeat(blocks.BLOCK, -2)
        states = states[..., : self.sizes.queries, : self.sizes.keys]
        return np.where(states == blocks.PARTIAL, shown != 0, states == blocks.VISIBLE)

    def score_function(self, scores: Array, example: tuple[int, ...]) -> tuple[Array, Array, Any]:
        """Serves as the `score_function` of `reference.expect`."""
        new, slope, *term_slopes = self._evaluate(scores, example)
        return new, slope, functools.partial(self._pull_back, term_slopes)

    def suitability(self, random: np.random.Generator) -> int:
        """Rates these values for the check, from 0 (the scores are not finite) to 3.

        A good draw keeps the logits close together, and masks some scores but not all.
        """
        is_mild = is_mixed = True
        if self.functions.score:
            lowest = 0.01 if self.needs_positive_scores else -6
            scores = random.uniform(lowest, 6, self.sizes.shape("bias")).astype(np.float32)
            new, *slopes = self._evaluate(scores, ())
            if not (np.isfinite(slopes).all() and (new < np.inf).all() and (new > -np.inf).any()):
                return 0
            is_mild = np.ptp(new[new > -np.inf]) < _MAX_LOGIT_RANGE
        if self.functions.mask:
            (shown,) = evaluate(values_only(self.functions.mask), np, None, self.per_score())
            is_mixed = 0.02 < np.mean(shown != 0) < 0.98
        return 1 + int(is_mild) + int(is_mixed)

    def _evaluate(self, scores: Array, example: tuple[int, ...]) -> list[Array]:
        assert self.functions.score
        program = with_slopes(self.functions.score, self.functions.differentiable)
        results = evaluate(program, np, scores, self.per_score(example))
        return [np.broadcast_to(x, scores.shape) for x in results]

    def _pull_back(self, term_slopes: list[Array], logits_grad: Array) -> dict[str, Array]:
        grads = {}
        for slot, slope in zip(self.functions.differentiable, term_slopes, strict=True):
            kind, grad = self.functions.terms[slot].kind, logits_grad * slope
            if kind == "diagonal":
                diagonals = _diagonals(self.sizes).ravel()
                grad = np.stack([np.bincount(diagonals, head.ravel()) for head in grad])
            elif kind != "dense":
                grad = grad.sum(axis=-1 if kind == "query" else -2)
            grads[self.functions.names[slot]] = grad
        return grads


@np.errstate(all="ignore")
def draw(functions: Functions, sizes: Sizes) -> RandomTerms:
    """Returns the most suitable of several draws. Raises ValueError if none can be used."""
    random, best, best_rank = np.random.default_rng(0), None, 0
    for attempt in range(_DRAWS):
        operands = {
            name: _values(random, term, sizes.shape(name), min(attempt, 2))
            for name, term in zip(functions.names, functions.terms, strict=True)
        }
        if functions.mask:
            operands["blocks"] = _states(sizes)
        terms = RandomTerms(functions, sizes, operands, not best_rank and attempt >= _DRAWS // 2)
        if (rank := terms.suitability(random)) > best_rank:
            best, best_rank = terms, rank
        if best_rank == 3:
            break
    if best is None:
        raise ValueError("score_mod gives NaN or infinity on all the inputs that the check tried")
    return best


def _values(random: np.random.Generator, term: Term, shape: tuple[int, ...], attempt: int) -> Array:
    """The first two attempts give every term the same range, and later ones mix the ranges."""
    shape = (*shape[:-1], 1) if term.kind == "head" else shape
    if term.dtype == "bool":
        return random.random(shape) < 0.7
    ranges = _INT_RANGES if term.dtype == "int32" else _FLOAT_RANGES
    low, high = ranges[attempt if attempt < 2 else random.integers(len(ranges))]
    values = random.uniform(low, high, shape)
    return (np.floor(values) if term.dtype == "int32" else values).astype(term.dtype)


def _states(sizes: Sizes) -> Array:
    """Returns block states of all three kinds.

    They need not agree with the mask function, which the kernels run only in partial blocks.
    """
    shape = sizes.shape("blocks")
    cycle = [blocks.PARTIAL, blocks.VISIBLE, blocks.PARTIAL, blocks.HIDDEN, blocks.PARTIAL]
    return np.resize(np.array(cycle, np.int32), shape)


def _diagonals(sizes: Sizes) -> Array:
    queries, keys = np.ogrid[: sizes.queries, : sizes.keys]
    return keys - queries + sizes.queries - 1
