"""Gets a function through `vmap` even if JAX has no rule for it, as for `lax.ragged_dot`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap

Function = Callable[..., list[Any]]


def with_loop_fallback(function: Function) -> Function:
    """Returns `function`, which `vmap` now runs once for each example if it cannot batch it."""
    wrapped: Any = custom_vmap(lambda *values: function(*values))

    @wrapped.def_vmap
    def batch(size: int, is_mapped: list[bool], *values: Any) -> Any:
        def of_example(own: list[Any]) -> list[Any]:
            return function(*(x if y is None else y for x, y in zip(values, own, strict=True)))

        examples = [x if mapped else None for x, mapped in zip(values, is_mapped, strict=True)]
        try:
            results = jax.vmap(of_example)(examples)
        except Exception:  # JAX has no one class for this. The loop raises any other error again.
            results = _loop(of_example, examples)
        return results, [True] * len(results)

    return wrapped


def _loop(of_example: Function, examples: list[Any]) -> list[Any]:
    """Loops over the examples. On an explicit mesh they must first be gathered."""
    axes = jax.typeof(jax.tree.leaves(examples)[0]).sharding.spec[0]
    if axes is None:
        return lax.map(of_example, examples)

    def divided(tree: list[Any], axes: Any) -> list[Any]:
        def reshard(x: jax.Array) -> jax.Array:
            return jax.reshard(x, jax.P(axes, *tuple(jax.typeof(x).sharding.spec)[1:]))

        return jax.tree.map(reshard, tree)

    return divided(lax.map(of_example, divided(examples, None)), axes)
