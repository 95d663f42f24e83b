"""The arithmetic of the head. An array with one value for each token has a last axis of size 1.

The label's probability is kept apart from the others'. Near 1 it would round away their sum, which
is all of a well-fitted token's loss and gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._head import tiles
from jaxattn._head.tiles import Tile


class Options(NamedTuple):
    """The static arguments of `linear_cross_entropy`."""

    scale: float
    softcap: float | None
    smoothing: float
    precision: Any  # As it was at the call, so that every pass gets the same logits.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """The output layer of a language model, or one tile of its vocabulary."""

    weight: jax.Array  # [vocabulary, width]
    bias: jax.Array | None  # [vocabulary], in the dtype of the sums.
    options: Options = dataclasses.field(metadata={"static": True})

    @property
    def vocabulary(self) -> int:
        return len(self.weight)

    def cut(self, tile: Tile) -> "Head":
        return jax.tree.map(tile.take, self)

    def multiply(self, x: jax.Array, y: jax.Array, axes: tuple[int, int]) -> jax.Array:
        """Contracts one axis of each in the weight's dtype, with sums in float32 or better."""
        dtype, numbers = self.weight.dtype, (((axes[0] % x.ndim,), (axes[1],)), ((), ()))
        x, y = x.astype(dtype), y.astype(dtype)
        return lax.dot_general(x, y, numbers, self.options.precision, sum_dtype(y))

    def logits(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        products = self.multiply(hidden, self.weight, (-1, 1))
        return self.capped(products, self.bias)

    def capped(self, products: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The logits, and the softcap's derivative at them."""
        if bias is not None:
            products += lax.broadcast_to_rank(bias, products.ndim)
        scale, cap, *_ = self.options
        if cap is None:
            return products * scale, jnp.ones((1,) * products.ndim, products.dtype)
        tanh = jnp.tanh(products * (scale / cap))
        return cap * tanh, 1 - tanh * tanh


class Softmax(NamedTuple):
    """What the forward pass keeps of each token, to find its probabilities again."""

    hidden: jax.Array
    labels: jax.Array
    largest: jax.Array  # The largest logit other than the label's.
    unit: jax.Array  # The probability of that logit.
    miss: jax.Array  # One minus the label's probability.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitGrads:
    """All that is needed to compute the gradient by `hidden @ weight.T`, one tile at a time."""

    head: Head
    softmax: Softmax
    cotangents: jax.Array  # The gradients by the tokens' losses.

    def tile(self, tile: Tile) -> jax.Array:
        """`[..., tile.size]`, in the dtype of the sums."""
        hidden, labels, largest, unit, miss = self.softmax
        scale, _, smoothing, _ = self.head.options
        logits, slopes = self.head.cut(tile).logits(hidden)
        is_label = tile.rows(hidden.ndim) == labels
        errors = jnp.where(is_label, smoothing - miss, jnp.exp(logits - largest) * unit)
        if smoothing:
            errors -= smoothing / self.head.vocabulary
        return jnp.where(tile.owns(hidden.ndim), errors * slopes * (scale * self.cotangents), 0)


def map_tokens(function: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map` that leaves each `Head` as it is."""
    return jax.tree.map(lambda x: x if is_head(x) else function(x), tree, is_leaf=is_head)


def is_head(x: Any) -> bool:
    return isinstance(x, Head)


def sum_dtype(x: jax.Array) -> Any:
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


class _Sums(NamedTuple):
    """An online softmax over the other logits, and what label smoothing needs of all logits."""

    largest: jax.Array
    total: jax.Array
    rows: jax.Array  # The head's rows, weighted as the terms of `total` are.
    all_logits: jax.Array
    all_rows: jax.Array


def forward(
    head: Head, hidden: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array, Softmax]:
    """Returns the losses, each one's gradient for its own hidden state, and the softmax.

    Finding that gradient here saves computing the logits again. If it is unused, it is dead code.
    """
    dtype, (scale, _, smoothing, _) = sum_dtype(hidden), head.options

    def add(sums: _Sums, tile: Tile) -> _Sums:
        part, is_own = head.cut(tile), tile.owns(hidden.ndim)
        logits, slopes = part.logits(hidden)
        others = jnp.where(is_own & (tile.rows(hidden.ndim) != labels), logits, -jnp.inf)
        largest = lax.stop_gradient(jnp.maximum(sums.largest, others.max(-1, keepdims=True)))
        decay, terms = jnp.exp(sums.largest - largest), jnp.exp(others - largest)
        return _Sums(
            largest,
            sums.total * decay + terms.sum(-1, keepdims=True),
            sums.rows * decay + part.multiply(terms * slopes, part.weight, (-1, 0)),
            sums.all_logits + jnp.where(is_own, logits, 0).sum(-1, keepdims=True),
            sums.all_rows + part.multiply(jnp.where(is_own, slopes, 0), part.weight, (-1, 0)),
        )

    zero, zeros = jnp.zeros_like(labels, dtype), jnp.zeros_like(hidden, dtype)
    start = _Sums(zero + jnp.finfo(dtype).min, zero, zeros, zero, zeros)
    sums = tiles.fold(add, start, head.vocabulary)

    row = jnp.take(head.weight, labels[..., 0], 0, mode="clip").astype(dtype)
    bias = None if head.bias is None else jnp.take(head.bias, labels, mode="clip")
    logit, slope = head.capped((hidden.astype(dtype) * row).sum(-1, keepdims=True), bias)
    total = jnp.where(sums.total == 0, 1, sums.total)  # If there is no other logit above -inf.
    log_odds = (sums.largest - logit) + jnp.log(total)
    losses, miss = jax.nn.softplus(log_odds), jax.nn.sigmoid(log_odds)
    unit = miss / total
    grads = unit * sums.rows + (smoothing - miss) * slope * row
    if smoothing:
        losses += smoothing * (logit - sums.all_logits / head.vocabulary)
        grads -= smoothing / head.vocabulary * sums.all_rows
    return losses, scale * grads, Softmax(hidden, labels, sums.largest, unit, miss)


def parameter_grads(grads: LogitGrads) -> Head:
    """The gradients of the weight and the bias."""
    head, hidden = grads.head, grads.softmax.hidden

    # XLA's CPU back end is twice as fast at this order of the product, which the barriers keep.
    columns = lax.optimization_barrier(hidden.reshape(-1, hidden.shape[-1]).T)

    def write(totals: Head, tile: Tile) -> Head:
        left = grads.tile(tile).reshape(-1, tile.size)
        weight = lax.optimization_barrier(head.multiply(columns, left, (1, 0))).T
        bias = None if head.bias is None else left.sum(0)
        return jax.tree.map(tile.put, totals, Head(weight, bias, head.options))

    return tiles.fold(write, jax.tree.map(jnp.zeros_like, head), head.vocabulary)


def parameter_tangent(
    head: Head, softmax: Softmax, weight: jax.Array | None, bias: jax.Array | None
) -> jax.Array:
    """The losses' derivative in the direction of this weight and bias."""
    grads = LogitGrads(head, softmax, jnp.ones_like(softmax.miss))

    def change(tile: Tile) -> jax.Array:
        moved: Any = 0
        if weight is not None:
            moved += head.multiply(softmax.hidden, tile.take(weight), (-1, 1))
        if bias is not None:
            moved += lax.broadcast_to_rank(tile.take(bias), softmax.miss.ndim)
        return (grads.tile(tile) * moved).sum(-1, keepdims=True)

    def add(total: jax.Array, tile: Tile) -> jax.Array:
        return total + jax.checkpoint(lambda: change(tile))()  # Or reverse mode saves all tiles.

    return tiles.fold(add, jnp.zeros_like(softmax.miss), head.vocabulary)
