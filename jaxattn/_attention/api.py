"""The public JAX functions."""

import dataclasses
import functools
import inspect
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxattn._attention import functions, rules, sharding
from jaxattn._attention.arguments import as_array, make_operands
from jaxattn._attention.functions import MaskMod, ScoreMod, Traced
from jaxattn._backends import selection
from jaxattn._core import unstable
from jaxattn._core.operands import Arrays, Options, Pass, Sizes, Variant, accumulator_dtype
from jaxattn._core.options import Implementation, allows_tf32, check_flag, check_options
from jaxattn._score_functions.hoisting import Unfusable

_OPTION_NAMES = (
    "scale",
    "is_causal",
    "local_window_size",
    "dropout_rate",
    "softcap",
    "implementation",
)


class _Keywords(TypedDict, total=False):
    """The keywords that do not change the result's type. Only the overloads use this."""

    scale: float | jax.Array | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    implementation: Implementation | None
    query_offset: ArrayLike
    query_segment_ids: ArrayLike | None
    key_segment_ids: ArrayLike | None
    dropout_rate: float
    dropout_key: jax.Array | None
    softcap: float | None
    sinks: ArrayLike | None
    precision: lax.PrecisionLike
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    return_residual: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | None = ...,
    *,
    return_residual: bool,
    **keywords: Unpack[_Keywords],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    query_segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Fused attention, and a drop-in for `jax.nn.dot_product_attention`.

    `jax.vmap(jax.grad(...))` of it is one forward and one backward call. All masks combine by AND,
    and a query that sees no key gives zeros, in the output and in the gradients. Forward mode
    (`jax.jvp`, `jax.jacfwd`) needs `implementation="xla"`.

    Args:
        query: `[batch..., T, heads, dim]`.
        key: `[batch..., S, key_heads, dim]`, where `key_heads` divides `heads`.
        value: `[batch..., S, key_heads, value_dim]`.
        bias: Added to the logits; broadcasts to `[batch..., heads, T, S]`.
        mask: Boolean, True where a query may see a key; broadcasts like `bias`.
        scale: Multiplies the dot products. By default `1 / sqrt(dim)`.
        is_causal: A query sees no key past its own position.
        query_seq_lengths: `[batch...]`. Later queries give zeros and affect nothing.
        key_value_seq_lengths: `[batch...]`. Later keys affect nothing.
        local_window_size: A query sees this many keys to each side of it, or `(left, right)`.
        implementation: None chooses the fastest back end that supports the call. A named back end
            never falls back: it raises if it cannot run.
        return_residual: Also return each row's log-sum-exp, `[batch..., T, heads]`. As in jax.nn,
            it has the query's dtype and no gradient flows through it.
        query_offset: Query `i` stands at position `i + query_offset` for `is_causal` and the
            window. A scalar or `[batch...]`; it may be traced.
        query_segment_ids: `[batch..., T]`. A query sees only the keys of its own segment.
        key_segment_ids: `[batch..., S]`.
        dropout_rate: The probability of dropping each attention weight.
        dropout_key: One PRNG key; needed when `dropout_rate` is above 0.
        softcap: Logits become `softcap * tanh(logits / softcap)` before the bias is added.
        sinks: `[heads]`. An extra logit in every row's softmax, with a value vector of zeros.
        precision: As for `jax.lax.dot`. On a GPU, float32 uses TF32 unless this is `"highest"`.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns a new score, as in FlexAttention.
            It is written for scalars, and applied after the scale and softcap and before the bias.
            `b` indexes the flattened batch axes, `h` is the query's head, and `q_idx` does not
            include `query_offset`. Floating-point arrays that it captures get gradients.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` returns True where a query may see a key. It may
            capture arrays too. The kernels skip the tiles that it hides.

    Returns:
        `[batch..., T, heads, value_dim]`, and the log-sum-exp if `return_residual`.
    """
    return attend(dict(locals()))


def explain(*args: Any, **kwargs: Any) -> selection.Choice:
    """Tells which back end `dot_product_attention` uses for these arguments, without running it.

    The result has `implementation`, the back end's name, and `reason`, which says why a call falls
    back to `"xla"` and is otherwise None. Its `kernels` names the family of CUDA kernels, if any
    run, and its `note` is set if a score or mask function needs an array as large as the scores.
    Arrays may be given as `jax.ShapeDtypeStruct`. It raises whatever the call would.
    """
    given = with_defaults(*args, **kwargs)
    abstract = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    platform = _platform_of(given["query"], given["key"], given["value"])
    choices = []

    def choose(traced: Arrays) -> None:
        call = _prepare(*_check(given | traced))
        variant = Variant.of(call.options, call.operands)
        choice = call.choice or selection.choose(call.options.implementation, variant, platform)
        choices.append(dataclasses.replace(choice, note=call.note))

    jax.eval_shape(choose, abstract)
    return choices[0]


def with_defaults(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns all the arguments of dot_product_attention, by name."""
    bound = inspect.signature(dot_product_attention).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def attend(given: dict[str, Any], shared_dropout: bool = False) -> Any:
    """Computes attention. With `shared_dropout`, all examples and heads have one dropout mask."""
    checked = _check(given)
    try:
        return _attention(*checked, bool(given["return_residual"]), shared_dropout)
    except TypeError as error:
        if "forward-mode" not in str(error):  # JAX has no exception class for it.
            raise
        raise TypeError(
            "JAX allows no forward-mode autodiff (jvp, jacfwd) through the fused kernels' "
            'custom_vjp; pass implementation="xla", whose memory is also linear in the length'
        ) from None


def _check(given: dict[str, Any]) -> tuple[Options, Traced | None, Arrays, list[Any]]:
    """Splits the arguments into options, functions, arrays, and what the functions capture."""
    check_flag("return_residual", given["return_residual"])
    others = (*_OPTION_NAMES, "precision", "return_residual", "score_mod", "mask_mod")
    arguments = {
        name: as_array(name, x)
        for name, x in given.items()
        if name in ("query", "key", "value") or (name not in others and x is not None)
        if not (name == "query_offset" and type(x) is int and x == 0)
    }
    settings = {name: given[name] for name in _OPTION_NAMES}
    if isinstance(scale := settings["scale"], unstable.Tracer):
        if scale.shape:
            raise ValueError(f"scale must be a scalar, got shape {scale.shape}")
        arguments["scale"], settings["scale"] = scale, 1.0
    options = check_options(
        head_dim=(1, *arguments["query"].shape)[-1],
        allow_tf32=allows_tf32(given["precision"]),
        **settings,
    )
    if not options.dropout_rate:
        arguments.pop("dropout_key", None)
    elif "dropout_key" not in arguments:
        raise ValueError(f"dropout_rate={options.dropout_rate} needs a dropout_key, got None")
    traced, captured = functions.trace(given, arguments["query"].dtype)
    return options, traced, arguments, captured


class _Call(NamedTuple):
    """A checked call, in the form that a back end takes."""

    options: Options
    operands: Arrays
    choice: selection.Choice | None  # Set if the call goes to `xla` on every platform.
    unhoisted: Traced | None = None  # Functions that `xla` runs as the user wrote them.
    note: str | None = None


def _prepare(
    options: Options,
    traced: Traced | None,
    arguments: Arrays,
    captured: list[Any],
    shared_dropout: bool = False,
) -> _Call:
    operands = _operands(arguments, shared_dropout)
    sizes, requested = Sizes.of(operands), options.implementation
    choice = selection.choose_on_any_platform(requested, Variant.of(options, operands))
    if traced is None or 0 in (*sizes.batch, sizes.heads, sizes.queries, sizes.keys):
        return _Call(options, operands, choice)
    try:
        hoisted = functions.Hoisted(traced, captured, sizes)
    except Unfusable as error:
        choice = choice or selection.refuse(requested, str(error))
    else:
        if not (choice and hoisted.plan.note):  # `xla` can do without a dense operand.
            options = dataclasses.replace(options, functions=hoisted.plan.functions)
            return _Call(options, operands | hoisted.operands(), choice, note=hoisted.plan.note)
    return _Call(options, operands, choice, traced)


@functools.partial(jax.jit, static_argnums=(0, 1, 4, 5))
def _attention(
    options: Options,
    traced: Traced | None,
    arguments: Arrays,
    captured: list[Any],
    return_residual: bool,
    shared_dropout: bool,
) -> Any:
    call = _prepare(options, traced, arguments, captured, shared_dropout)
    options, operands, dtype = call.options, call.operands, arguments["query"].dtype
    if call.choice:
        selection.warn_once_of_fallback(call.choice)
        run = functools.partial(functions.run_on_xla, call.unhoisted)
        results = sharding.with_automatic_axes(run, Pass(options), operands, captured)
    else:
        results = rules.attend(options, operands)

    # Like jax.nn, drop batch axes that only the key had.
    out = results["out"].reshape(*arguments["query"].shape[:-1], operands["value"].shape[-1])
    out = out.astype(dtype)
    if not return_residual:
        return out
    stats = lax.stop_gradient(results["stats"])
    log_sum_exp = jnp.swapaxes(stats[..., 0] + jnp.log(stats[..., 1]), -1, -2)
    return out, log_sum_exp.astype(dtype).reshape(out.shape[:-1])


def _operands(arguments: Arrays, shared_dropout: bool = False) -> Arrays:
    operands = make_operands(arguments, shared_dropout)
    return _with_scaled_query(operands, arguments["scale"]) if "scale" in arguments else operands


def _with_scaled_query(operands: Arrays, scale: jax.Array) -> Arrays:
    """Multiplies the query by a traced scale, because the kernels take only a static one."""
    query = operands["query"]
    wide = accumulator_dtype(query.dtype)
    if "query_lengths" in operands:  # A NaN in the padding must not reach the scale's gradient.
        positions = lax.broadcasted_iota(jnp.int32, query.shape[:-2], query.ndim - 3)
        query = jnp.where(
            (positions < operands["query_lengths"][..., None])[..., None, None], query, 0
        )
    scaled = query.astype(wide) * scale.astype(wide)
    if query.dtype == jnp.float16:  # The scaled query may overflow float16.
        operands = {n: x.astype(wide) if x.dtype == query.dtype else x for n, x in operands.items()}
    return operands | {"query": scaled.astype(operands["key"].dtype)}


def _platform_of(*arrays: Any) -> str:
    """Returns the platform on which JAX would run a computation of these arrays."""
    placed = [
        next(iter(x.devices()))
        for x in arrays
        if isinstance(x, jax.Array) and not isinstance(x, unstable.Tracer) and x.committed
    ]
    device = placed[0] if placed else jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return selection.platform_name(device)
