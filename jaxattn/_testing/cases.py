"""Random attention problems, and how to run one on a back end and compare it with the reference."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._attention.api import dot_product_attention
from jaxattn._core.operands import DIFFERENTIABLE, Arrays, Shape
from jaxattn._testing import functions, reference

Arguments = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """Describes a random attention problem.

    By default every axis has a size of its own, so that no two can be swapped unnoticed.
    """

    batch: Shape = (2,)
    queries: int = 37
    keys: int = 45
    heads: int = 6
    key_heads: int = 3
    dim: int = 32
    value_dim: int | None = None
    dtype: str = "float32"
    # Which of the axes "bhts" the bias or the mask has. It is broadcast along the others.
    bias: str | None = None
    bias_dtype: str | None = None
    mask: str | None = None
    lengths: bool = False
    segments: bool = False
    sinks: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seed: int = 0
    # Takes the captured arrays by name, and returns `score_mod`, `mask_mod` or both in a dict.
    functions: Callable[..., dict[str, Any]] | None = None
    # Each is an array, or the letters of a random one's axes: "bhts", and "r" for T + S - 1.
    captured: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def arguments(self) -> Arguments:
        """Returns the arguments of dot_product_attention, and `loss_weights`."""
        random = np.random.default_rng(self.seed)
        batch, t, s, value_dim = self.batch, self.queries, self.keys, self.value_dim or self.dim

        def normal(*shape: int, dtype: str = self.dtype) -> Any:
            return random.standard_normal(shape).astype(jnp.dtype(dtype))

        def scores(axes: str) -> list[int]:
            letters = "b" * len(batch) + "hts"
            sizes = zip(letters, (*batch, self.heads, t, s), strict=True)
            return [n if letter in axes else 1 for letter, n in sizes]

        arguments = {
            "query": normal(*batch, t, self.heads, self.dim),
            "key": normal(*batch, s, self.key_heads, self.dim),
            "value": normal(*batch, s, self.key_heads, value_dim),
            "loss_weights": normal(*batch, t, self.heads, value_dim),
            "precision": "highest",
        }
        if self.bias is not None:
            arguments["bias"] = normal(*scores(self.bias), dtype=self.bias_dtype or self.dtype)
        if self.mask is not None:
            arguments["mask"] = random.random(scores(self.mask)) < 0.7
        if self.lengths:
            arguments["query_seq_lengths"] = random.integers(t // 2, t + 1, batch, np.int32)
            arguments["key_value_seq_lengths"] = random.integers(s // 2, s + 1, batch, np.int32)
        if self.segments:
            arguments["query_segment_ids"] = random.integers(0, 3, (*batch, t), np.int32)
            arguments["key_segment_ids"] = random.integers(0, 3, (*batch, s), np.int32)
        if self.sinks:
            arguments["sinks"] = normal(self.heads)
        if self.options.get("dropout_rate"):
            arguments["dropout_key"] = jax.random.key(self.seed)
        if self.functions:
            arguments["functions"] = self.functions
        sizes = dict(zip("bhtsr", (math.prod(batch), self.heads, t, s, t + s - 1), strict=True))
        for name, x in self.captured.items():
            if isinstance(x, str):
                x = np.asarray(normal(*(sizes[letter] for letter in x), dtype="float32"))
            arguments[reference.CAPTURED + name] = x
        return arguments | dict(self.options)


def split(arguments: Arguments) -> tuple[Arguments, Arguments]:
    """The arrays, and the options."""
    arrays = {n: x for n, x in arguments.items() if isinstance(x, np.ndarray | jax.Array)}
    return arrays, {name: x for name, x in arguments.items() if name not in arrays}


def results_of(arrays: Arrays, **options: Any) -> Arrays:
    """Computes with dot_product_attention the results that `reference.expect` predicts."""
    arguments: Arguments = {**arrays, **options}
    weights = arguments.pop("loss_weights")
    wide = np.float64 if weights.dtype == np.float64 else np.float32

    def loss(inputs: Arguments) -> tuple[jax.Array, Arrays]:
        given = keywords(arguments | inputs)
        out, log_sum_exp = dot_product_attention(**given, return_residual=True)
        value = jnp.sum(weights.astype(wide) * jnp.sin(out.astype(wide)))
        return value, {"out": out, "log_sum_exp": log_sum_exp}

    inputs = {n: arrays[n] for n in DIFFERENTIABLE if n in arrays} | {
        name: x
        for name, x in functions.captured_in(arrays).items()
        if jnp.issubdtype(x.dtype, jnp.floating) and "score_mod" in keywords(arguments)
    }
    grads, outputs = jax.grad(loss, has_aux=True)(inputs)
    return outputs | grads


def keywords(arguments: Arguments) -> Arguments:
    """Returns a case's arguments as dot_product_attention takes them."""
    captured = functions.captured_in(arguments)
    others = {*captured, "functions", "loss_weights"}
    bound = functions.bind(arguments["functions"], captured) if "functions" in arguments else {}
    return {name: x for name, x in arguments.items() if name not in others} | bound


def kernel_calls(program: str) -> list[str]:
    """The back end of each fused call in a program's StableHLO or HLO text."""
    return re.findall(r'(?:custom_call @|custom_call_target=")jaxattn_(\w+)', program)


def device_for(implementation: str) -> Any:
    if implementation == "xla":
        return jax.local_devices()[0]
    return jax.local_devices(backend="cuda" if implementation == "cuda" else "cpu")[0]


def run(arguments: Arguments, implementation: str) -> Arrays:
    arrays, options = split(arguments)
    arrays = jax.device_put(arrays, device_for(implementation))
    function = functools.partial(results_of, **options, implementation=implementation)
    lowered = jax.jit(function).lower(arrays)
    calls = kernel_calls(lowered.as_text())
    if calls != ([] if implementation == "xla" else [implementation] * 2):
        raise RuntimeError(
            f"expected a forward and a backward call to {implementation}, got {calls}"
        )
    return lowered.compile()(arrays)


def kept_by_dropout(arguments: Arguments) -> Any:
    """The mask `[batch..., heads, T, S]`, read off the xla back end's output for one-hot values."""
    *batch, queries, heads, _ = arguments["query"].shape
    keys = arguments["key"].shape[-3]
    weights = dot_product_attention(
        np.zeros((*batch, queries, heads, 1), np.float32),
        np.zeros((*batch, keys, 1, 1), np.float32),
        np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (*batch, keys, 1, keys)),
        dropout_rate=arguments["dropout_rate"],
        dropout_key=arguments["dropout_key"],
        implementation="xla",
    )
    return np.asarray(weights).swapaxes(-2, -3) > 0


def expect(arguments: Arguments, implementation: str) -> reference.Expected:
    dtype = arguments["query"].dtype
    on_gpu = implementation == "cuda_emulator" or device_for(implementation).platform != "cpu"
    tf32 = on_gpu and dtype == np.float32 and arguments.get("precision") != "highest"
    if arguments.get("dropout_rate"):
        arguments = arguments | {"kept": kept_by_dropout(arguments)}
    if "functions" in arguments:
        arguments = functions.for_reference(arguments)
    return reference.expect(arguments, reference.Arithmetic(dtype, tf32))
