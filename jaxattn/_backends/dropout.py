"""The dropout mask in JAX. It has the same bits as common_ffi/dropout.h."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def draw_seeds(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws a seed for each example and head.

    The seeds are an ordinary operand, so vmap and sharding need no rule for dropout.
    """
    return jax.random.bits(key, shape, jnp.uint32).view(jnp.int32)  # torch has no uint32 to draw.


def is_kept(seeds: Any, query: Any, keys: Any, rate: float) -> Any:
    """Returns the dropout mask `[..., S]` of the query at position `query`, a scalar.

    `seeds` is `[..., 2]`, and `keys` holds the S key positions. The arrays are all JAX's or all
    NumPy's.
    """
    seeds, keys = seeds.view(jnp.uint32), keys[(None,) * (seeds.ndim - 1)]
    bits = _scramble(_position_code(seeds[..., :1], query) ^ _position_code(seeds[..., 1:], keys))
    return bits >= np.uint32(threshold(rate))


def threshold(rate: float) -> int:
    """An element is kept if its 32 bits are at least this."""
    return min(int(rate * 2**32), 2**32 - 1)


def kept_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def _scramble(x: jax.Array) -> jax.Array:
    x = x * np.uint32(MULTIPLIERS[0])
    return (x ^ (x >> 15)) * np.uint32(MULTIPLIERS[1])


def _position_code(seed: jax.Array, position: jax.Array) -> jax.Array:
    x = _scramble(_scramble(position.astype(jnp.uint32) + 1) ^ seed)
    return x ^ (x >> 16)
