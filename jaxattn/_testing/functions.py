"""Gives score and mask functions to the reference, by calling them on every score.

Nothing is hoisted or interpreted here. Their derivatives are JAX's own, in the reference's dtype.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._testing.reference import CAPTURED


def captured_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if name.startswith(CAPTURED)}


def bind(functions: Callable[..., dict[str, Any]], captured: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `score_mod` and `mask_mod`, or one of them."""
    return functions(**{n.removeprefix(CAPTURED): jnp.asarray(x) for n, x in captured.items()})


def for_reference(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replaces `functions` by a dense mask and a `score_function`."""
    *batch, queries, heads, _ = arguments["query"].shape
    indices = np.indices((heads, queries, arguments["key"].shape[-3]), np.int32)
    examples = np.arange(np.prod(batch, dtype=int), dtype=np.int32).reshape(batch)
    captured = captured_in(arguments)
    floats = {n: x for n, x in captured.items() if jnp.issubdtype(x.dtype, jnp.floating)}

    def on_example(name: str, floats: dict[str, Any], b: Any, *scores: Any) -> Any:
        function = bind(arguments["functions"], captured | floats)[name]
        flat = [x.reshape(-1) for x in (*scores, jnp.full(indices.shape[1:], b), *indices)]
        return jax.vmap(function)(*flat).reshape(indices.shape[1:])

    @jax.jit
    def differentiate(floats: dict[str, Any], b: Any, scores: Any, cotangent: Any) -> Any:
        def new_scores(floats: dict[str, Any], scores: Any) -> Any:
            return on_example("score_mod", floats, b, scores).astype(scores.dtype)

        new, pull_back = jax.vjp(new_scores, floats, scores)
        return new, pull_back(jnp.ones_like(new))[1], pull_back(cotangent)[0]

    def score_function(scores: Any, example: Any) -> Any:
        def run(cotangent: Any) -> Any:
            wide = {n: np.asarray(x, scores.dtype) for n, x in floats.items()}
            with jax.enable_x64(scores.dtype == np.float64), jax.numpy_dtype_promotion("standard"):
                return jax.device_get(differentiate(wide, examples[example], scores, cotangent))

        return *run(scores)[:2], lambda grad: run(grad.astype(scores.dtype))[2]

    def given() -> dict[str, None]:
        return dict.fromkeys(bind(arguments["functions"], captured))

    names, changes = jax.eval_shape(given), dict[str, Any]()
    if "score_mod" in names:
        changes["score_function"] = score_function
    if "mask_mod" in names:
        mask = jax.jit(jax.vmap(functools.partial(on_example, "mask_mod", {})))(examples.ravel())
        changes["mask"] = np.reshape(mask, (*batch, *mask.shape[1:])) & arguments.get("mask", True)
    return arguments | changes
