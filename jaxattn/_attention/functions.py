"""Traces a call's score and mask functions, and prepares them for the kernels or for `xla`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._attention.jaxpr_graph import JaxprGraph
from jaxattn._backends import xla
from jaxattn._core import fingerprint
from jaxattn._core.operands import Arrays, Pass, Sizes, accumulator_dtype
from jaxattn._score_functions import hoisting
from jaxattn._score_functions.blocks import block_states

ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], Any]
MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], Any]


@dataclasses.dataclass(frozen=True)
class Traced:
    """The jaxpr of `score_mod` and `mask_mod`, without the arrays that they capture.

    It is a static argument of `jit`, so two that compare equal share a compiled program.
    """

    jaxpr: Any = dataclasses.field(compare=False)  # (score, b, h, q_idx, kv_idx) -> results
    names: tuple[str, ...]  # The functions that were given, in the order of the results.
    key: Hashable


def trace(given: dict[str, Any], query_dtype: Any) -> tuple[Traced | None, list[Any]]:
    """Returns the traced functions, or None if there are none, and the arrays that they capture.

    They are traced on every call, because their closures may have changed.
    """
    names = tuple(name for name in ("score_mod", "mask_mod") if given[name] is not None)
    if not names:
        return None, []
    dtype = accumulator_dtype(query_dtype)

    def call(name: str, *arguments: jax.Array) -> jax.Array:
        if not callable(function := given[name]):
            raise TypeError(f"{name} must be a function or None, got {type(function).__name__}")
        try:
            result = function(*arguments[name == "mask_mod" :])
        except jax.errors.TracerBoolConversionError as error:
            cure = "in place of `and`, `or` and `if`, write & and |, or jnp.where"
            raise TypeError(f"{name} is traced, so it cannot branch in Python; {cure}") from error
        except jax.errors.TracerArrayConversionError as error:
            cure = "use jax.numpy, and pass a captured NumPy array through jnp.asarray"
            raise TypeError(
                f"{name} is traced, so NumPy cannot read its arguments; {cure}"
            ) from error
        if not (isinstance(result, int | float) or hasattr(result, "dtype")):
            raise TypeError(f"{name} must return a scalar, got {type(result).__name__}")
        x = jnp.asarray(result)
        if x.shape:
            raise ValueError(f"{name} takes scalars and must return one, got shape {x.shape}")
        if jnp.iscomplexobj(x) or (x.dtype == bool) != (name == "mask_mod"):
            kind = "a boolean" if name == "mask_mod" else "a real number"
            raise TypeError(f"{name} must return {kind}, got {x.dtype}")
        return x if name == "mask_mod" else x.astype(dtype)

    types = [jax.ShapeDtypeStruct((), x) for x in (dtype, *[jnp.int32] * 4)]
    closed = jax.make_jaxpr(lambda *xs: [call(name, *xs) for name in names])(*types)
    key = fingerprint.of_derivatives(closed.jaxpr) or object()
    # jit's cache would keep captured arrays alive, and a newer JAX's jaxpr holds them. So only
    # its other parts are copied.
    parts = {x: getattr(closed.jaxpr, x) for x in ("constvars", "invars", "eqns", "outvars")}
    return Traced(SimpleNamespace(**parts), names, key), list(closed.consts)


class Hoisted:
    """Splits the functions into a program for the kernels and terms that JAX computes beforehand.

    The constructor raises `Unfusable` if the kernels cannot run them.
    """

    def __init__(self, traced: Traced, captured: Sequence[Any], sizes: Sizes) -> None:
        self._graph, self._sizes = JaxprGraph(traced.jaxpr, captured, for_kernels=True), sizes
        results = dict(zip(traced.names, self._graph.results, strict=True))
        score, mask = results.get("score_mod"), results.get("mask_mod")
        self.plan = hoisting.hoist(self._graph, score, mask, max(sizes.queries, sizes.keys))

    def operands(self) -> Arrays:
        """Computes the terms and, for a mask function, the state of each block of scores."""
        functions, sizes = self.plan.functions, self._sizes
        terms = [
            hoisting.as_operand(self._compute(part), part, term, jnp)
            for part, term in zip(self.plan.parts, functions.terms, strict=True)
        ]
        operands = dict(zip(functions.names, terms, strict=True))
        if functions.mask:
            fixed = lax.stop_gradient(terms)
            operands["blocks"] = block_states(functions, fixed, sizes.queries, sizes.keys, jnp)
        return operands

    def _compute(self, part: hoisting.Part) -> jax.Array:
        sizes = self._sizes
        batch = sizes.batch if part.by_batch else (1,) * len(sizes.batch)
        positions = hoisting.positions(part.kind, sizes.queries, sizes.keys, _arange)

        def element(*indices: jax.Array) -> Any:
            return self._graph.compute([part.value], None, *indices)[0]

        # Mapping each index along its own axis keeps a lookup by one of them a vector.
        function: Callable[..., jax.Array]
        if part.kind == "dense":
            function, positions = (
                _vmap_over(_vmap_over(element, 3), 2),
                (positions[0][:, 0], positions[1][0]),
            )
        else:
            function = jax.vmap(element, (None, None, 0, 0))
            positions = tuple(jnp.broadcast_arrays(*positions))  # type: ignore[assignment]
        heads = _arange(sizes.heads if part.by_head else 1)
        x = _vmap_over(_vmap_over(function, 1), 0)(_arange(math.prod(batch)), heads, *positions)
        return x.reshape(*batch, *x.shape[1:])


def run_on_xla(
    traced: Traced | None, step: Pass, operands: Arrays, captured: Sequence[Any]
) -> Arrays:
    """Runs a forward pass with the functions as they were written, whatever their operations."""
    if traced is None:
        return xla.run(step, operands)
    graph, sizes = JaxprGraph(traced.jaxpr, captured, for_kernels=False), Sizes.of(operands)
    results = dict(zip(traced.names, graph.results, strict=True))

    def on_row(name: str, scores: jax.Array, position: jax.Array) -> jax.Array:
        def element(score: jax.Array, b: jax.Array, h: jax.Array, k: jax.Array) -> Any:
            return graph.compute([results[name]], score, b, h, position, k)[0]

        function = functools.reduce(lambda f, index: _vmap_over(f, 0, index), (3, 2, 1), element)
        flat = scores.reshape(-1, sizes.heads, sizes.keys)
        return function(flat, *map(_arange, flat.shape)).reshape(scores.shape)

    def apply(scores: jax.Array, position: jax.Array, visible: jax.Array) -> Any:
        if "mask_mod" in results:
            visible &= on_row("mask_mod", lax.stop_gradient(scores), position)
        if "score_mod" in results:  # Zeroing masked scores keeps their NaNs out of the gradients.
            scores = on_row("score_mod", jnp.where(visible, scores, 0), position)
        return scores, visible

    return xla.run(step, operands, apply)


def _vmap_over(function: Callable[..., Any], *mapped: int) -> Callable[..., Any]:
    """Maps a function of four arguments over some of them."""
    return jax.vmap(function, tuple(0 if i in mapped else None for i in range(4)))


def _arange(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)
