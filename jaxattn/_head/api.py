"""The public function."""

import functools
import numbers

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxattn._core import unstable
from jaxattn._core.options import check_positive
from jaxattn._core.varying import vary, varying_axes
from jaxattn._head import rules
from jaxattn._head.softmax import Head, Options, sum_dtype

_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = -100,
) -> jax.Array:
    """Each token's cross-entropy for the logits `hidden @ weight.T + bias`, without storing them.

    They are computed a tile of the vocabulary at a time, in the loss, in its gradient, and in
    `clipped_grad_sum`, `factored_grads` and the privacy engine.

    Args:
        hidden: `[..., width]`. The products are in the dtype of `hidden` and `weight`, or in
            float32 or better if those differ. Their sums and the softmax are in float32 or better.
        weight: `[vocabulary, width]`, like an embedding table. Pass a Flax `Dense` as `kernel.T`.
        labels: Integers, `[...]`. One outside the vocabulary gives a loss and a gradient of NaN.
        bias: `[vocabulary]`. Without softcap and smoothing, `-inf` gives a class no probability.
        logit_scale: A static number above 0 that multiplies the logits, including the bias.
        softcap: If given, the scaled logits z become `softcap * tanh(z / softcap)`.
        label_smoothing: The share of the target that is spread evenly over the vocabulary.
        ignore_index: Tokens with this label have a loss of 0, and add nothing to any gradient.

    Returns:
        The losses, `[...]`, in float32 or better. Without smoothing they are the labels' negative
        log-probabilities.
    """
    arrays = {"hidden": hidden, "weight": weight, "labels": labels, "bias": bias}
    operands = {name: jnp.asarray(x) for name, x in arrays.items() if x is not None}
    _check_operands(**operands)
    if (smoothing := check_positive("label_smoothing", label_smoothing, or_zero=True)) > 1:
        raise ValueError(f"label_smoothing must be at most 1, got {label_smoothing}")
    if not isinstance(ignore_index, numbers.Integral | None) or isinstance(ignore_index, bool):
        raise TypeError(f"ignore_index must be a static integer or None, got {ignore_index!r}")
    if isinstance(logit_scale, unstable.Tracer):
        raise TypeError(
            "logit_scale must be known when the call is traced; for one that is learned, multiply "
            "hidden and bias by it"
        )
    options = Options(
        check_positive("logit_scale", logit_scale),
        None if softcap is None else check_positive("softcap", softcap),
        smoothing,
        jax.default_matmul_precision.value or lax.Precision.DEFAULT,
    )
    return _on_any_mesh(options, None if ignore_index is None else int(ignore_index), operands)


def _check_operands(
    hidden: jax.Array, weight: jax.Array, labels: jax.Array, bias: jax.Array | None = None
) -> None:
    for name, x in {"hidden": hidden, "weight": weight, "bias": bias}.items():
        if x is not None and x.dtype not in _DTYPES:
            raise TypeError(f"{name} must be a float of 16, 32 or 64 bits, got {x.dtype}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    if not hidden.ndim or labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"hidden must be [..., width] and labels [...], got {hidden.shape} and {labels.shape}"
        )
    if weight.shape[1:] != hidden.shape[-1:] or not weight.size:
        cure = "; pass its transpose" if weight.shape[:1] == hidden.shape[-1:] else ""
        expected = f"[vocabulary, {hidden.shape[-1]}] and not empty"
        raise ValueError(f"weight must be {expected}, got {weight.shape}{cure}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have the shape {weight.shape[:1]}, got {bias.shape}")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_any_mesh(
    options: Options, ignored: int | None, operands: dict[str, jax.Array]
) -> jax.Array:
    """Runs with automatic mesh axes, because JAX cannot slice an explicitly sharded vocabulary."""
    run = functools.partial(_losses, options, ignored)
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in operands.values()]
    if not (mesh := next((x for x in meshes if x.explicit_axes), None)):
        return run(operands)
    spec = jax.P(*tuple(jax.typeof(operands["hidden"]).sharding.spec)[:-1])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=spec)(operands)


def _losses(options: Options, ignored: int | None, operands: dict[str, jax.Array]) -> jax.Array:
    operands = vary(operands, varying_axes(operands))
    hidden, weight, bias = operands["hidden"], operands["weight"], operands.get("bias")
    if hidden.dtype != weight.dtype:
        dtype = jnp.promote_types(sum_dtype(hidden), sum_dtype(weight))
        hidden, weight = hidden.astype(dtype), weight.astype(dtype)
    head = Head(weight, None if bias is None else bias.astype(sum_dtype(weight)), options)
    labels = operands["labels"].astype(int)[..., None]
    is_kept = jnp.ones_like(labels, bool) if ignored is None else labels != ignored
    is_valid = (labels >= 0) & (labels < len(weight))
    hidden = jnp.where(is_kept, hidden, 0)  # Padding may hold NaN.
    losses = rules.losses(head, hidden, jnp.where(is_valid, labels, 0).astype(jnp.int32))
    nan_if_invalid = jnp.where(is_kept & ~is_valid, jnp.nan, 1).astype(losses.dtype)
    return jnp.where(is_kept, losses * nan_if_invalid, 0)[..., 0]
