"""Plain attention in NumPy, one example at a time, and the one rule for comparing against it.

This shares no code with the back ends. The tests and `python -m jaxattn check` both rely on it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Results = dict[str, Array]

CAPTURED = "captured_"  # Begins the name of an array that a score or mask function captures.

# How many trailing axes of each argument belong to one example.
_EXAMPLE_RANKS = {
    **dict.fromkeys(("query", "key", "value", "bias", "mask", "kept", "loss_weights"), 3),
    **dict.fromkeys(("query_segment_ids", "key_segment_ids", "sinks"), 1),
    **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths", "query_offset"), 0),
}


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The precision to imitate. Matrix products read and write `dtype`, and the rest is `wide`."""

    dtype: Any = np.float64
    tf32: bool = False

    @property
    def wide(self) -> Any:
        return np.float64 if self.dtype == np.float64 else np.float32

    @property
    def rounding(self) -> float:
        """One rounding of a result or of a product's operand, and a few in the accumulator."""
        last_place = 2.0**-10 if self.tf32 else float(jnp.finfo(self.dtype).eps)
        return last_place + 4 * float(np.finfo(self.wide).eps)

    def stored(self, x: Array) -> Array:
        return x.astype(self.dtype).astype(self.wide)

    def product(self, a: Array, b: Array) -> Array:
        a, b = self.stored(a), self.stored(b)
        if self.tf32:
            a, b = (((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for x in (a, b))
        return self.stored(a @ b)


@dataclasses.dataclass(frozen=True)
class Expected:
    """The exact results by name, and the largest error that each may have."""

    values: Results
    tolerances: dict[str, float]

    def errors(self, actual: Mapping[str, Any]) -> dict[str, float]:
        """Each result's largest error as a share of its tolerance. Above 1 is a mismatch."""
        errors = {}
        for name, x in actual.items():
            if x.shape != self.values[name].shape:
                raise ValueError(f"{name}: expected {self.values[name].shape}, got {x.shape}")
            error = _distance(np.asarray(x), self.values[name])
            errors[name] = error / max(self.tolerances[name], 1e-300)
        return errors


def expect(arguments: Mapping[str, Any], arithmetic: Arithmetic) -> Expected:
    """The float64 output, log-sum-exp and gradients of `sum(loss_weights * sin(output))`.

    `arguments` are those of dot_product_attention, with `loss_weights` and, in place of a dropout
    key, the boolean `kept`. A result may be off by twice the error of plain attention in
    `arithmetic`, plus a rounding of its largest value before any terms cancel.

    `score_function` takes one example's scores and its index. It returns the new scores, their
    slopes, and a function from the logits' gradient to further results by name.
    """
    exact = _loop(arguments, lambda x: _one_example(x, Arithmetic()))
    plain = _loop(arguments, lambda x: _one_example(x, arithmetic))
    terms = _loop(arguments, lambda x: _one_example(x, Arithmetic(), cancel=False))
    for name in plain:
        if name == "bias" or name.startswith(CAPTURED):  # These have dtypes of their own.
            plain[name] = plain[name].astype(arguments[name].dtype)
    tolerances = {}
    for name, value in exact.items():
        size = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in (value, terms[name]))
        tolerances[name] = 2 * _distance(plain[name], value) + arithmetic.rounding * size
    if not np.isfinite(list(tolerances.values())).all():
        raise ValueError(f"plain attention is not finite here: {tolerances}")
    return Expected(exact, tolerances)


def _distance(x: Array, exact: Array) -> float:
    differs = x.astype(np.float64) != exact  # Equal infinities are no error.
    distance = np.abs(x.astype(np.float64)[differs] - exact[differs]).max(initial=0)
    return float("inf") if np.isnan(distance) else float(distance)


def _loop(arguments: Mapping[str, Any], attend: Callable[[dict[str, Any]], Results]) -> Results:
    batch = np.shape(arguments["query"])[:-3]
    arrays = {}
    for name in arguments.keys() & _EXAMPLE_RANKS.keys():
        x = np.asarray(arguments[name])
        own = ((1, 1, 1, *x.shape)[-3:])[3 - _EXAMPLE_RANKS[name] :]
        arrays[name] = np.broadcast_to(x, batch + own)
    examples = [
        attend({**arguments, "example": index, **{name: x[index] for name, x in arrays.items()}})
        for index in np.ndindex(batch)
    ]
    results = {}
    for name, first in examples[0].items():
        x = np.reshape([example[name] for example in examples], batch + first.shape)
        if name.startswith(CAPTURED):
            x = x.sum(tuple(range(len(batch))))
        elif name in ("bias", "sinks"):
            shape = np.shape(arguments[name])
            padded = (1,) * (x.ndim - len(shape)) + shape
            x = x.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)
        results[name] = x
    return results


def _visible(x: Mapping[str, Any], queries: int, keys: int) -> Array:
    i, j = np.ogrid[:queries, :keys]
    position = i + int(x.get("query_offset", 0))
    visible = (i < x.get("query_seq_lengths", queries)) & (j < x.get("key_value_seq_lengths", keys))
    if x.get("is_causal"):
        visible &= j <= position
    if x.get("local_window_size") is not None:
        left, right = np.broadcast_to(x["local_window_size"], 2)
        visible &= (position - left <= j) & (j <= position + right)
    if "query_segment_ids" in x:
        visible &= x["query_segment_ids"][:, None] == x["key_segment_ids"]
    return visible & x.get("mask", True)


def _one_example(x: Mapping[str, Any], arithmetic: Arithmetic, cancel: bool = True) -> Results:
    wide, product = arithmetic.wide, arithmetic.product
    q, k, v, w = (
        x[n].astype(wide).swapaxes(0, 1) for n in ("query", "key", "value", "loss_weights")
    )
    (heads, queries, dim), (key_heads, keys, _) = q.shape, k.shape
    k, v = (np.repeat(y, heads // key_heads, axis=0) for y in (k, v))

    scale = float(x.get("scale", dim**-0.5))
    logits, slope = product(q, k.mT) * scale, 1.0
    if cap := x.get("softcap"):
        squashed = np.tanh(logits / cap)
        logits, slope = cap * squashed, 1 - squashed**2
    pull_back = None
    if function := x.get("score_function"):
        logits, own_slope, pull_back = function(logits, x["example"])
        slope = slope * own_slope
    logits = np.where(
        _visible(x, queries, keys), logits + np.asarray(x.get("bias", 0), wide), -np.inf
    )
    sink = np.broadcast_to(np.asarray(x.get("sinks", [-np.inf]), wide)[:, None], (heads, queries))
    sink = np.where(np.arange(queries) < x.get("query_seq_lengths", queries), sink, -np.inf)
    logits = np.concatenate([logits, sink[..., None]], axis=-1)

    top = logits.max(axis=-1, keepdims=True)
    empty = top == -np.inf
    weights = np.exp(logits - np.where(empty, 0, top))
    total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    weights, sink_weight = weights[..., :-1] / total, weights[..., -1:] / total
    dropout = np.asarray(x["kept"] / (1 - x["dropout_rate"]) if "kept" in x else 1, wide)
    out = product(weights * dropout, v)

    out_grad = w * np.cos(out)
    weights_grad = product(out_grad, v.mT) * dropout
    delta = (weights * weights_grad).sum(axis=-1, keepdims=True)
    logits_grad = weights * (weights_grad - delta if cancel else weights_grad)
    sink_grad = -sink_weight * delta if cancel else np.abs(sink_weight * delta)

    def per_key_head(grad: Array) -> Array:
        return grad.reshape(key_heads, -1, *grad.shape[1:]).sum(axis=1)

    by_head = {
        "out": out,
        "log_sum_exp": (top + np.log(total))[..., 0],
        "query": product(logits_grad * slope, k) * scale,
        "key": per_key_head(product((logits_grad * slope).mT, q)) * scale,
        "value": per_key_head(product((weights * dropout).mT, out_grad)),
    }
    results = {name: y.swapaxes(0, 1) for name, y in by_head.items()}
    if "bias" in x:
        results["bias"] = logits_grad
    if "sinks" in x:
        results["sinks"] = sink_grad.sum(axis=(1, 2))
    return results | (pull_back(logits_grad) if pull_back else {})
