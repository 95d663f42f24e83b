import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.support import ROOT, assert_close, kernel_calls, run_python

pytestmark = pytest.mark.usefixtures("lenient_promotion", "on_cpu")

X = np.random.default_rng(0).standard_normal((3, 7, 16), np.float32)
BIAS = np.random.default_rng(1).standard_normal((1, 2, 7, 7), np.float32)
MASK = (np.tri(7) * (np.arange(7) < np.array([7, 4, 2])[:, None, None, None])).astype(np.float32)


def linen_layer(attention_fn=jaxattn.flax.attention_fn, **options):
    return nn.MultiHeadAttention(num_heads=2, attention_fn=attention_fn, use_bias=False, **options)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest jax.


def nnx_layer(nnx, attention_fn=jaxattn.flax.attention_fn, **options):
    return nnx.MultiHeadAttention(
        2, 16, attention_fn=attention_fn, use_bias=False, decode=False, rngs=nnx.Rngs(0), **options
    )


def per_example_grads(apply):
    return jax.vmap(
        jax.grad(lambda *arguments: jnp.sin(apply(*arguments)).sum(), (0, 1)), (None, None, 0, 0)
    )


def test_linen_with_a_float_mask_and_a_bias():
    params = linen_layer().init(jax.random.key(0), X)

    def grads(attention_fn):
        return per_example_grads(
            lambda p, bias, x, mask: linen_layer(functools.partial(attention_fn, bias=bias)).apply(
                p, x, mask=mask
            )
        )

    arguments = (params, BIAS[0], X, MASK)
    assert kernel_calls(grads(jaxattn.flax.attention_fn), *arguments) == ["cpu", "cpu"]
    assert_close(
        grads(jaxattn.flax.attention_fn)(*arguments), grads(nn.dot_product_attention)(*arguments)
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_nnx_with_a_mask_and_a_bias(nnx, is_causal):
    mask = np.broadcast_to(MASK[:, :, -1:], MASK.shape)

    def grads(attention_fn):
        def apply(state, bias, x, mask):
            graph = nnx.graphdef(nnx_layer(nnx, functools.partial(attention_fn, bias=bias)))
            return nnx.merge(graph, state)(x, mask=mask > 0, is_causal=is_causal)

        return per_example_grads(apply)(nnx.state(nnx_layer(nnx)), BIAS[0], X, mask)

    assert_close(grads(jaxattn.flax.attention_fn), grads(nnx.dot_product_attention))


def assert_drops_out(apply):
    np.testing.assert_array_equal(apply(0, True), apply(1, True))
    assert not np.allclose(apply(0, False), apply(0, True))
    assert not np.allclose(apply(0, False), apply(1, False))


def test_linen_passes_dropout_on():
    layer = linen_layer(dropout_rate=0.5)
    params = layer.init(jax.random.key(0), X, deterministic=True)
    assert_drops_out(
        lambda seed, off: layer.apply(
            params, X, deterministic=off, rngs={"dropout": jax.random.key(seed)}
        )
    )


def test_nnx_passes_dropout_on(nnx):
    layer = nnx_layer(nnx, dropout_rate=0.5)
    assert_drops_out(lambda seed, off: layer(X, deterministic=off, rngs=nnx.Rngs(dropout=seed)))


@pytest.mark.parametrize("broadcast", [True, False])
def test_broadcast_dropout_shares_one_mask(broadcast):
    zeros, one_hot = (
        jnp.zeros((3, 64, 2, 8)),
        jnp.broadcast_to(jnp.eye(64)[:, None], (3, 64, 2, 64)),
    )
    out = jaxattn.flax.attention_fn(
        zeros,
        zeros,
        one_hot,
        dropout_rate=0.25,
        dropout_rng=jax.random.key(0),
        broadcast_dropout=broadcast,
    )
    masks = np.asarray(out > 0).swapaxes(1, 2).reshape(6, -1)
    assert len(np.unique(masks, axis=0)) == (1 if broadcast else 6)
    assert masks.mean() == pytest.approx(0.75, abs=0.03)


def test_dtype_is_honoured():
    x = X.reshape(3, 7, 2, 8)
    assert jaxattn.flax.attention_fn(x, x, x, dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert jaxattn.flax.attention_fn(x.astype(jnp.bfloat16), x, x).dtype == jnp.float32


def test_what_needs_the_weights_is_refused_by_name():
    with pytest.raises(ValueError, match="cannot honour sow_weights=True"):
        linen_layer().init(jax.random.key(0), X, sow_weights=True)
    einsums = {
        "qk_attn_weights_einsum_cls": lambda: jnp.einsum,
        "attn_weights_value_einsum_cls": lambda: jnp.einsum,
    }
    with pytest.raises(ValueError, match="cannot honour qk_attn_weights_einsum"):
        linen_layer(**einsums).init(jax.random.key(0), X)


def test_nnx_is_refused_the_weights_too(nnx):
    with pytest.raises(ValueError, match="cannot honour sow_weights=True"):
        nnx_layer(nnx)(X, sow_weights=True)


@pytest.mark.slow
def test_the_example_prints_a_norm_per_example():
    lines = run_python(ROOT / "examples/flax_per_example_grads.py").stdout.splitlines()
    norms = {float(line.split()[-1]) for line in lines}
    assert len(norms) == 4
    assert all(0 < norm < 100 for norm in norms)
