"""An `attention_fn` for Flax's linen and nnx attention modules. It does not import Flax."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._attention import api

__all__ = ["attention_fn"]


def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: lax.PrecisionLike = None,
    is_causal: bool = False,
    implementation: api.Implementation | None = None,
    score_mod: api.ScoreMod | None = None,
    mask_mod: api.MaskMod | None = None,
    force_fp32_for_softmax: bool = False,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> jax.Array:
    """Pass this as `attention_fn` to `linen.MultiHeadAttention` or `nnx.MultiHeadAttention`.

    It takes the arguments of Flax's own `dot_product_attention`. The softmax is always in float32
    or better, so `force_fp32_for_softmax` changes nothing. The last three arguments need the
    attention weights, which are never formed, and are refused. Bind `implementation`, `score_mod`
    and `mask_mod` with `functools.partial`.
    """
    # linen passes only the keywords that a signature names, and silently drops the others.
    refused = {
        "sow_weights=True": module,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, given in refused.items():
        if given is not None:
            raise ValueError(
                f"jaxattn.flax.attention_fn cannot honour {name}: "
                "fused attention never forms the attention weights; use Flax's own for this layer"
            )
    rate = 0.0 if deterministic else dropout_rate
    if rate and dropout_rng is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng or deterministic=True, got None")
    dtype = dtype or jnp.result_type(query, key, value)
    given = api.with_defaults(
        *(jnp.asarray(x, dtype) for x in (query, key, value)),
        bias=bias,
        mask=None if mask is None else jnp.asarray(mask).astype(bool),  # Flax's masks are floats.
        is_causal=is_causal,
        dropout_rate=rate,
        dropout_key=dropout_rng,
        precision=precision,
        implementation=implementation,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    return api.attend(given, shared_dropout=broadcast_dropout)
