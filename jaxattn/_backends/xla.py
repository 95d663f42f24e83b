"""The `xla` back end: plain JAX, a block of queries at a time, differentiable in every mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._backends import dropout
from jaxattn._core.operands import (
    AXES,
    NO_LIMIT,
    Arrays,
    Options,
    Pass,
    Sizes,
    accumulator_dtype,
    differentiable,
    result_types,
)
from jaxattn._score_functions import blocks
from jaxattn._score_functions.evaluate import evaluate
from jaxattn._score_functions.program import Functions

# Scores exist for this many queries at once, and are recomputed for the backward pass, so memory
# is linear in the length.
_QUERY_BLOCK = 128
# A long head dim is summed in chunks of about this width, and in at most this many.
_CHUNK_WIDTH, _MAX_CHUNKS = 256, 16


# Takes one query's scores [..., heads, keys], its position, and where they are visible so far.
# Returns the new scores, and where they are visible now.
RowFunction = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def run(step: Pass, operands: Arrays, function: RowFunction | None = None) -> Arrays:
    """Runs a pass. A forward pass may get `function`, for functions that the kernels cannot run."""
    if "out_grad" in operands:
        return _backward(step, operands)
    results = forward_with_lse(step.options, operands, function)
    return {name: results[name] for name in ("out", "stats")}


def forward_with_lse(
    options: Options, operands: Arrays, function: RowFunction | None = None
) -> Arrays:
    """Runs the forward pass. It also returns "lse", each row's differentiable log-sum-exp."""
    sizes = Sizes.of(operands)
    dtype = operands["query"].dtype
    wide = accumulator_dtype(dtype)
    if 0 in (*sizes.batch, sizes.queries, sizes.heads):
        types = result_types(Pass(options), operands)
        results = {name: jnp.zeros(x.shape, x.dtype) for name, x in types.items()}
        return results | {"lse": results["stats"][..., 0]}

    shared, per_query = {}, {"position": jnp.arange(sizes.queries, dtype=jnp.int32)}
    for name, x in operands.items():
        if name in ("query", "key", "value"):
            x = _broadcast(x.astype(wide), sizes.shape(name))
        if name in ("key", "value") and "key_lengths" in operands:
            real = _key_positions(sizes) < operands["key_lengths"][..., None]
            x = jnp.where(real[..., None, None], x, 0)
        if name in ("key", "value") and _mask_marks_padding(operands, sizes):
            x = jnp.where(jnp.moveaxis(operands["mask"], -1, -3), x, 0)
        if "t" not in AXES[name]:
            shared[name] = x
        elif x.shape[axis := len(sizes.batch) + AXES[name].index("t")] == sizes.queries:
            per_query[name] = jnp.moveaxis(x, axis, 0)
        else:
            shared[name] = jnp.squeeze(x, axis)
    if "bias" in shared:
        shared["bias"] = shared["bias"].astype(wide)  # Its gradient is summed over the blocks.

    attend = jax.checkpoint(functools.partial(_attend_one_query, options, sizes, function))
    out, stats, lse = lax.map(lambda row: attend(shared | row), per_query, batch_size=_QUERY_BLOCK)
    return {
        "out": jnp.moveaxis(out, 0, -3).astype(dtype),
        "stats": jnp.moveaxis(stats, 0, -2),
        "lse": jnp.moveaxis(lse, 0, -1),
    }


def _mask_marks_padding(operands: Arrays, sizes: Sizes) -> bool:
    """Whether the mask hides the same keys from every query, as common_ffi/visibility.h decides."""
    return "mask" in operands and operands["mask"].shape[-3:-1] in ((1, 1), (sizes.key_heads, 1))


def _attend_one_query(
    options: Options, sizes: Sizes, function: RowFunction | None, row: Arrays
) -> tuple[jax.Array, ...]:
    """Returns one query's output [..., heads, dim], its softmax's statistics, and log-sum-exp."""
    precision = lax.Precision.DEFAULT if options.allow_tf32 else lax.Precision.HIGHEST
    grouped = (*sizes.batch, sizes.key_heads, sizes.heads // sizes.key_heads)
    flat = (*sizes.batch, sizes.heads)
    query, live = row["query"], None
    if "query_lengths" in row:
        live = (row["position"] < row["query_lengths"])[..., None, None]
        query = jnp.where(live, query, 0)

    # Scaled first: XLA would fuse a later multiplication with the subtraction of the maximum, and
    # the rounding that this skips overflows exp for very large logits.
    query = query.reshape(*grouped, sizes.head_dim) * options.scale
    products = (
        jnp.einsum("...kgd,...skd->...kgs", q, k, precision=precision)
        for q, k in zip(_chunks(query), _chunks(row["key"]), strict=True)
    )
    logits = functools.reduce(jnp.add, products).reshape(*flat, sizes.keys)
    if options.softcap:
        logits = options.softcap * jnp.tanh(logits / options.softcap)
    masks = [x for x in (live, row.get("mask")) if x is not None]
    masks += _position_masks(options, sizes, row)
    if options.functions:
        function = functools.partial(_run_programs, options.functions, sizes, row)
    if function:
        visible = functools.reduce(jnp.logical_and, masks, jnp.ones(logits.shape, bool))
        logits, visible = function(logits, row["position"], visible)
        masks = [visible]
    if "bias" in row:
        logits += row["bias"].astype(logits.dtype)
    for visible in masks:
        logits = jnp.where(visible, logits, -jnp.inf)

    sink = row["sinks"][..., None] if "sinks" in row else -jnp.inf
    if live is not None:
        sink = jnp.where(live, sink, -jnp.inf)
    maximum = jnp.max(lax.stop_gradient(logits), axis=-1, keepdims=True, initial=-jnp.inf)
    maximum = jnp.maximum(maximum, lax.stop_gradient(sink))
    shift = jnp.where(maximum == -jnp.inf, 0, maximum)
    weights = jnp.exp(logits - shift)
    total = weights.sum(axis=-1, keepdims=True) + jnp.exp(sink - shift)
    weights /= jnp.where(total == 0, 1, total)

    if "seeds" in row:
        rate = options.dropout_rate
        kept = dropout.is_kept(row["seeds"], row["position"], jnp.arange(sizes.keys), rate)
        weights = jnp.where(kept, weights * dropout.kept_scale(rate), 0)
    weights = weights.reshape(*grouped, sizes.keys)
    columns = [  # In chunks, because the backward pass sums over the value dim.
        jnp.einsum("...kgs,...ske->...kge", weights, v, precision=precision)
        for v in _chunks(row["value"])
    ]
    out = jnp.concatenate(columns, -1).reshape(*flat, sizes.value_dim)
    if live is not None:
        out = jnp.where(live, out, 0)
    lse = jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1, total)))
    return out, lax.stop_gradient(jnp.concatenate([maximum, total], axis=-1)), lse[..., 0]


def _run_programs(
    functions: Functions, sizes: Sizes, row: Arrays, scores: Any, position: Any, visible: Any
) -> tuple[jax.Array, jax.Array]:
    """Applies the programs of the mask and score functions to one query's scores."""
    terms = []
    for name, term in zip(functions.names, functions.terms, strict=True):
        x = row[name][..., None] if term.kind == "query" else row[name]
        if term.kind == "diagonal" and x.shape[-1] > 1:
            x = lax.dynamic_slice_in_dim(x, sizes.queries - 1 - position, sizes.keys, -1)
        terms.append(x)
    if functions.mask:
        states = jnp.take(row["blocks"], position // blocks.BLOCK, -2, mode="clip")
        states = jnp.take(states, jnp.arange(sizes.keys) // blocks.BLOCK, -1, mode="clip")
        (shown,) = evaluate(functions.mask, jnp, None, terms)
        visible &= jnp.where(states == blocks.PARTIAL, shown != 0, states == blocks.VISIBLE)
    if functions.score:
        # Zeroing masked scores and terms keeps their NaNs out of the gradients.
        scores, *terms = (jnp.where(visible, x, jnp.zeros((), x.dtype)) for x in (scores, *terms))
        (scores,) = evaluate(functions.score, jnp, scores, terms)
    return scores, visible


def _chunks(x: jax.Array) -> list[jax.Array]:
    """Splits a long last axis, because XLA may sum it serially and lose precision."""
    count = min(x.shape[-1] // _CHUNK_WIDTH, _MAX_CHUNKS)
    return jnp.array_split(x, count, -1) if count > 1 else [x]


def _position_masks(options: Options, sizes: Sizes, row: Arrays) -> list[jax.Array]:
    """Returns one query's masks for key lengths, segments and the window, each [..., 1, keys]."""
    keys = _key_positions(sizes)
    masks = []
    if "key_lengths" in row:
        masks.append(keys < row["key_lengths"][..., None])
    if "query_segments" in row:
        masks.append(row["query_segments"][..., None] == row["key_segments"])

    distance = keys - row["position"]
    offset = row["query_offset"][..., None] if "query_offset" in row else 0
    left, right = options.window
    if left != NO_LIMIT:
        masks.append(distance >= _saturating_add(offset, -left))
    if right != NO_LIMIT:
        masks.append(distance <= _saturating_add(offset, right))
    return [mask[..., None, :] for mask in masks]


def _saturating_add(x: jax.Array | int, y: int) -> jax.Array:
    return jnp.clip(x, -(2**31) - min(y, 0), 2**31 - 1 - max(y, 0)) + y


def _key_positions(sizes: Sizes) -> jax.Array:
    return jnp.expand_dims(jnp.arange(sizes.keys, dtype=jnp.int32), range(len(sizes.batch)))


def _broadcast(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x if x.shape == shape else jnp.broadcast_to(x, shape)


def _backward(step: Pass, operands: Arrays) -> Arrays:
    """Recomputes the forward pass, so that it is itself differentiable in the inputs."""
    types = result_types(step, operands)
    cotangents = {x: operands[f"{x}_grad"] for x in ("out", "lse") if f"{x}_grad" in operands}
    others = ("out", "stats", "out_grad", "lse_grad")
    inputs = {name: x for name, x in operands.items() if name not in others}
    primals = {
        name: _broadcast(inputs[name].astype(grad.dtype), grad.shape)
        for name in differentiable(step.options)
        if (grad := types.get(f"{name}_grad")) is not None
    }

    def forward(primals: Arrays) -> Arrays:
        results = forward_with_lse(step.options, inputs | primals)
        return {name: results[name] for name in cotangents}

    results, pull_back = jax.vjp(forward, primals)
    (grads,) = pull_back({n: _broadcast(x, results[n].shape) for n, x in cotangents.items()})
    return {f"{name}_grad": grad for name, grad in grads.items()}
