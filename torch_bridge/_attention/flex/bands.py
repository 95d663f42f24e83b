"""Recognises mask functions that are just causality or a sliding window, which are built in."""

import functools

import numpy as np

from jaxattn._core.operands import NO_LIMIT
from jaxattn._score_functions import hoisting
from jaxattn._score_functions.evaluate import astype, operation
from torch_bridge._attention.flex.lowering import Lowered


@functools.lru_cache(256)
def window_of(lowered: Lowered, longest: int) -> tuple[int, int] | None:
    """Returns the mask as a `(left, right)` window, or None if it is anything else.

    It evaluates the mask at every distance that sequences of length `longest` can have.
    """
    if lowered.mask is None or not lowered.is_static[lowered.mask]:
        return None
    dependence = lowered.dependences[lowered.mask]
    if dependence.drift != 0 or not dependence.on <= {"query", "key"}:
        return None
    arange = functools.partial(np.arange, dtype=np.int32)
    query, key = hoisting.positions("diagonal", longest, longest, arange)

    @functools.cache
    def at_each_difference(number: int) -> np.ndarray:
        op, dtype, args, detail = lowered.graph.values[number]
        if op == "opaque":
            raise NotImplementedError(detail)
        if op == "constant":
            return astype(np.asarray(detail), str(dtype), np)
        if op in ("query", "key"):
            return query if op == "query" else key
        return operation(op, str(dtype), np)(*map(at_each_difference, args))

    try:
        with np.errstate(all="ignore"):
            is_visible = np.broadcast_to(at_each_difference(lowered.mask), query.shape)
    except NotImplementedError:
        return None
    finally:
        at_each_difference.cache_clear()
    (indices,) = is_visible.nonzero()
    if not len(indices) or indices[-1] - indices[0] + 1 != len(indices):
        return None
    left, right = longest - 1 - int(indices[0]), int(indices[-1]) - (longest - 1)
    return NO_LIMIT if is_visible[0] else left, NO_LIMIT if is_visible[-1] else right
