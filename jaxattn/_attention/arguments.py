"""Checks the array arguments of the JAX function, and turns them into operands."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._backends import dropout
from jaxattn._core import unstable
from jaxattn._core.operands import Arrays, Shape, Sizes, accumulator_dtype, check_element_count

_INT32 = np.iinfo(np.int32)
_SEGMENTS = ("query_segments", "key_segments")

# argument: (operand, what its axes mean)
_INTEGER_ARGUMENTS = {
    "query_seq_lengths": ("query_lengths", "[batch...]"),
    "key_value_seq_lengths": ("key_lengths", "[batch...]"),
    "query_offset": ("query_offset", "[batch...]"),
    "query_segment_ids": ("query_segments", "[batch..., T]"),
    "key_segment_ids": ("key_segments", "[batch..., S]"),
}


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    on_host = name in _INTEGER_ARGUMENTS and not _holds_tracer(value)
    try:
        x = np.asarray(value) if on_host else value
        array = jnp.asarray(x)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None
    # JAX silently wraps what does not fit, and two segments could become one.
    if on_host and x.dtype.kind in "iu" and (wrapped := x[x != x.astype(array.dtype)]).size:
        raise ValueError(
            f"{name} must fit in {array.dtype}, got {wrapped[0]}; use smaller numbers, or enable "
            "jax_enable_x64"
        )
    return array


def check_attention_inputs(query: jax.Array, key: jax.Array, value: jax.Array) -> Arrays:
    inputs = {"query": query, "key": key, "value": value}
    for name, x in inputs.items():
        if x.ndim < 3:
            raise ValueError(
                f"{name} must have shape [batch..., length, heads, dim], got {x.shape}"
            )
        if x.dtype != query.dtype:
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {x.dtype}")
        if not all(isinstance(n, int) for n in x.shape):
            raise ValueError(
                f"{name} must have a static shape, got the symbolic {x.shape}; export each "
                "shape separately"
            )
        check_element_count(x.size)
    if not jnp.issubdtype(query.dtype, jnp.floating):
        raise TypeError(f"query must have a floating dtype, got {query.dtype}")

    # As in jax.nn, an input may leave out leading batch axes of size 1.
    rank = max(x.ndim for x in inputs.values())
    q, k, v = (_with_rank(x, rank) for x in inputs.values())
    expected = (*q.shape[:-3], *k.shape[-3:-1], q.shape[-1])
    if k.shape != expected:
        raise ValueError(
            f"key must have query's batch axes and head dim: expected {expected}, got {key.shape}"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            "value must have key's batch axes, length and heads: "
            f"expected {(*k.shape[:-1], v.shape[-1])}, got {value.shape}"
        )
    heads, key_heads = q.shape[-2], k.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise ValueError(f"query's heads must be a multiple of key's {key_heads}, got {heads}")
    return {"query": q, "key": k, "value": v}


def make_operands(arguments: Arrays, shared_dropout: bool = False) -> Arrays:
    """Returns the kernels' operands. `arguments` has the given arrays by their public names."""
    operands = check_attention_inputs(arguments["query"], arguments["key"], arguments["value"])
    sizes, dtype = Sizes.of(operands), operands["query"].dtype
    wide = accumulator_dtype(dtype)

    def fitted(name: str, operand: str, axes: str, kinds: tuple[Any, ...], kind: str) -> jax.Array:
        x = arguments[name]
        if not any(jnp.issubdtype(x.dtype, k) for k in kinds):
            raise TypeError(f"{name} must have {kind} dtype, got {x.dtype}")
        return _broadcastable(name, x, sizes.shape(operand), axes)

    real, scores = (jnp.floating, jnp.integer), "[batch..., heads, T, S]"
    if "bias" in arguments:
        # As in jax.nn, a boolean bias is added as 0 or 1, and is not a mask.
        bias = fitted("bias", "bias", scores, (*real, jnp.bool_), "a real")
        operands["bias"] = bias if bias.dtype == dtype else bias.astype(wide)
    if "mask" in arguments:
        operands["mask"] = fitted("mask", "mask", scores, (jnp.bool_,), "a boolean")
    if "sinks" in arguments:
        operands["sinks"] = fitted("sinks", "sinks", "[heads]", real, "a real").astype(wide)
    for name, (operand, axes) in _INTEGER_ARGUMENTS.items():
        if name in arguments:
            x = fitted(name, operand, axes, (jnp.integer,), "an integer")
            operands[operand] = x if operand in _SEGMENTS else _saturate_to_int32(x)
    if ids := [operands[name] for name in _SEGMENTS if name in operands]:
        if len(ids) == 1:
            raise ValueError(
                "query_segment_ids and key_segment_ids must be given together, got one; for "
                "self-attention, pass the same ids as both"
            )
        operands.update(zip(_SEGMENTS, _int32_segments(*ids), strict=True))
    if "dropout_key" in arguments:
        key = _check_key(arguments["dropout_key"])
        shape = (*[1] * len(sizes.batch), 1, 2) if shared_dropout else sizes.shape("seeds")
        operands["seeds"] = dropout.draw_seeds(key, shape)
    return operands


def _saturate_to_int32(x: jax.Array) -> jax.Array:
    """Clamps a length or an offset to int32, where it still hides the same keys."""
    limits = jnp.iinfo(x.dtype)
    if limits.max > _INT32.max:
        x = jnp.clip(x, max(limits.min, _INT32.min), _INT32.max)
    return x.astype(jnp.int32)


def _int32_segments(query_ids: jax.Array, key_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    if max(query_ids.itemsize, key_ids.itemsize) > 4 and key_ids.size:
        # Replace each id by its rank among the keys' ids, which keeps distinct ids distinct.
        query_ids, key_ids = query_ids.astype(jnp.int64), key_ids.astype(jnp.int64)
        known = jnp.sort(key_ids, axis=None)
        ranks = jnp.searchsorted(known, query_ids)
        query_ids = jnp.where(known[ranks] == query_ids, ranks, -1)
        key_ids = jnp.searchsorted(known, key_ids)
    return query_ids.astype(jnp.int32), key_ids.astype(jnp.int32)


def _check_key(key: jax.Array) -> jax.Array:
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.ndim != (0 if typed else 1) or not (typed or key.dtype == jnp.uint32):
        raise TypeError(
            f"dropout_key must be one PRNG key, got {key.dtype}{list(key.shape)}; "
            "use jax.vmap for a key per example"
        )
    return key


def _broadcastable(name: str, x: jax.Array, shape: Shape, axes: str) -> jax.Array:
    spare = max(x.ndim - len(shape), 0)
    if all(n == 1 for n in x.shape[:spare]):  # jax.nn allows extra leading axes of size 1.
        fitted = _with_rank(x.reshape(x.shape[spare:]) if spare else x, len(shape))
        if all(n in (1, full) for n, full in zip(fitted.shape, shape, strict=True)):
            return fitted
    raise ValueError(f"{name} must broadcast to {axes} = {shape}, got {x.shape}")


def _with_rank(x: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(x, range(rank - x.ndim)) if x.ndim < rank else x


def _holds_tracer(value: Any) -> bool:
    return any(isinstance(leaf, unstable.Tracer) for leaf in jax.tree.leaves(value))
