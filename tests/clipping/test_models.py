"""Models in which other libraries mistake a shared axis for the example's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.clipping.support import assert_equals_loop, held_whole, integers, normal

nn = pytest.importorskip("flax.linen")
traverse_util = pytest.importorskip("flax.traverse_util")

pytestmark = [
    pytest.mark.usefixtures("lenient_promotion"),
    pytest.mark.filterwarnings("ignore:jaxattn falls back.*got float64"),  # Only the oracle may.
]


def random_like(shapes):
    leaves, structure = jax.tree.flatten(shapes)
    return structure.unflatten(normal(i, *x.shape, scale=0.3) for i, x in enumerate(leaves))


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embedding = nn.Embed(50, 32, name="tied")
        x = embedding(tokens) + nn.Embed(11, 32, name="positions")(jnp.arange(tokens.shape[1]))
        attention = nn.MultiHeadAttention(
            2, use_bias=False, dropout_rate=0.25, attention_fn=jaxattn.flax.attention_fn
        )
        x += attention(x, mask=nn.make_causal_mask(tokens), deterministic=False)
        return embedding.attend(x)


def test_a_language_model_with_8_2_and_0_labelled_tokens():
    def loss(params, batch, key):
        logits = LanguageModel().apply(params, batch["tokens"], rngs={"dropout": key})
        losses = -jnp.take_along_axis(nn.log_softmax(logits), batch["labels"][..., None], -1)
        return (losses[..., 0] * batch["is_labelled"]).sum() / batch["is_labelled"].sum()

    is_labelled = np.arange(8) < np.array([[8], [2], [0], [8], [2]])
    batch = {"tokens": integers(0, 50, 5, 8), "labels": integers(1, 50, 5, 8)}
    batch["is_labelled"], key = is_labelled, jax.random.key(0)
    params = random_like(jax.eval_shape(LanguageModel().init, key, batch["tokens"]))
    program, result = assert_equals_loop(loss, params, batch, key=key)
    assert (result.norms > 0).tolist() == [True, True, False, True, True]
    assert held_whole(program, traverse_util.flatten_dict(params), 5) == set()


def test_a_bias_table_and_a_padding_row_when_the_batch_size_equals_the_lengths():
    def loss(params, tokens):
        rows = params["table"][tokens]
        x = jnp.where(tokens[..., None] == 0, jax.lax.stop_gradient(rows), rows).reshape(1, 4, 2, 8)
        bias = params["relative"][:, 3 + np.arange(4)[:, None] - np.arange(4)]
        return jnp.exp(jaxattn.dot_product_attention(x, x, x, bias[None])).sum()

    params = {"table": normal(0, 9, 16), "relative": normal(1, 2, 7)}
    _, result = assert_equals_loop(loss, params, integers(2, 3, 4, 4))
    assert np.any(result.grads["table"], axis=1)[:3].tolist() == [False, True, True]


def test_nnx_with_a_convolution_and_batch_norm_that_sees_one_example():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest jax.

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Conv(2, 3, (2, 2), rngs=rngs), nnx.BatchNorm(3, rngs=rngs))

    graph, *shapes = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    params, statistics = random_like(shapes)

    def loss(params, images):
        own = jax.tree.map(lambda x: jnp.asarray(x, images.dtype), statistics)
        model = nnx.merge(graph, params, own, copy=True)
        return jnp.exp(model(images)).sum()

    assert_equals_loop(loss, params, normal(0, 5, 4, 6, 2))
