"""Flax NNX modules as `params`: their parameters, random streams and other state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.clipping.support import Loop, flat, integers, jit, normal, take

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest jax.

pytestmark = pytest.mark.usefixtures("lenient_promotion")

KEY, X = jax.random.key(0), normal(0, 5, 4)
clipped = functools.partial(jaxattn.clipped_grad_sum, max_grad_norm=np.inf)


class Network(nnx.Module):
    def __init__(self, rate=0.5):
        rngs = nnx.Rngs(0)
        self.linear, self.dropout = nnx.Linear(4, 32, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x, rngs=None):
        return jnp.sin(self.dropout(self.linear(x), rngs=rngs)).sum()


def merging(copy):
    graph, params, rest = nnx.split(Network(), nnx.Param, ...)
    return lambda params, x: nnx.merge(graph, params, rest, copy=copy)(x), params


def with_whole_state():
    graph, state = nnx.split(Network())
    return lambda state, x: nnx.merge(graph, state)(x), state


def closing_over_a_stream():
    rngs = nnx.Rngs(1)
    return lambda model, x: model(x, rngs), Network()


SHARED_STREAMS = {
    "the module": lambda: (lambda model, x: model(x), Network()),
    "under remat": lambda: (nnx.remat(lambda model, x: model(x)), Network()),
    "its state": with_whole_state,
    "closed over": lambda: merging(copy=False),
    "closed over and copied": lambda: merging(copy=True),
    "a stream that is closed over": closing_over_a_stream,
}


@pytest.mark.parametrize("build", SHARED_STREAMS.values(), ids=SHARED_STREAMS)
def test_a_stream_that_all_examples_would_share_is_refused(build):
    loss, params = build()
    for call in clipped, lambda loss, *rest: jit(functools.partial(clipped, loss))(*rest):
        with pytest.raises(ValueError, match=r"pass key=.*rngs=nnx.Rngs\(key\)"):
            call(loss, params, X)


def reseeding(model, x, key):
    nnx.reseed(model, default=key, dropout=key)
    return model(x)


@pytest.mark.parametrize("cure", [reseeding, lambda model, x, key: model(x, nnx.Rngs(key))])
def test_each_cure_gives_each_example_its_own_mask(cure):
    model, same = Network(), np.ones((5, 4), np.float32)
    losses = jit(functools.partial(clipped, cure))(model, same, key=KEY).losses
    assert len(set(losses.tolist())) == 5
    assert model.dropout.rngs.count[...] == 0


def test_a_stream_that_is_not_drawn_from_is_no_reason_to_refuse():
    model = Network()
    model.eval()
    assert jax.eval_shape(lambda: clipped(lambda model, x: model(x), model, X)).norms.shape == (5,)


def normalised():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))


def test_batch_statistics_are_not_trained():
    model = normalised()
    model.eval()
    graph, params, statistics = nnx.split(model, nnx.Param, ...)

    def loss(*states, x):
        return jnp.exp(nnx.merge(graph, *states)(x)).sum()

    loop = Loop(lambda params, x: loss(params, statistics, x=x), params, X)
    whole = jit(lambda: clipped(lambda m, x: jnp.exp(m(x)).sum(), model, X))()
    state = jit(lambda: clipped(lambda state, x: loss(state, x=x), nnx.state(model), X))()
    for result in whole, state:
        assert len(jax.tree.leaves(result.grads)) == len(jax.tree.leaves(params))
        np.testing.assert_allclose(result.norms, loop.norms, rtol=1e-5)


def test_a_write_to_state_is_named_and_does_not_last():
    model = normalised()
    with pytest.warns(UserWarning, match=r"writes params.*\.mean, and the write is dropped"):
        jax.eval_shape(lambda: clipped(lambda model, x: model(x).sum(), model, X))
    with pytest.raises(ValueError, match=r"writes NNX state that it closes over.*call eval\(\)"):
        clipped(lambda gain, x: model(gain * x).sum(), 1.0, X)
    np.testing.assert_array_equal(model.layers[1].mean[...], 0)


class Adapted(nnx.Module):
    """Scanned LoRA layers between an embedding and a head that share one variable."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 16, rngs=rngs)
        self.head = nnx.Embed(11, 16, rngs=rngs)
        self.head.embedding = self.embed.embedding
        self.positions = jnp.linspace(0, 1, 16)

        @nnx.vmap
        def layer(key):
            ones = nnx.initializers.constant(0.1)
            return nnx.LoRALinear(16, 16, lora_rank=2, b_initializer=ones, rngs=nnx.Rngs(key))

        self.layers = layer(jax.random.split(rngs(), 2))

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def apply(x, layer):
            return jnp.tanh(layer(x))

        x = apply(self.embed(tokens) + self.positions, self.layers)
        return jax.nn.logsumexp(self.head.attend(x))


@pytest.mark.parametrize("wrt", [None, nnx.DiffState(0, nnx.LoRAParam)], ids=["all", "adapters"])
def test_an_nnx_model_is_trained_as_nnx_grad_trains_it(wrt):
    @nnx.jit
    def run():
        model, tokens = Adapted(nnx.Rngs(0)), integers(0, 11, 3, 2)
        differentiate = nnx.grad(Adapted.__call__, argnums=wrt or 0)
        expected = jax.vmap(lambda x: differentiate(nnx.clone(model), x))(tokens[:, None])
        grads = jaxattn.factored_grads(Adapted.__call__, model, tokens, wrt=wrt)
        first = grads.weighted_sum(np.float32([1, 0, 0]))
        found = nnx.state(first, wrt.filter if wrt else nnx.Param)
        return expected, found, grads.dot(take(expected, 0))

    expected, found, dots = run()
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    matrix = np.stack([flat(take(expected, i)) for i in range(3)])
    np.testing.assert_allclose(flat(found), matrix[0], atol=1e-6)
    np.testing.assert_allclose(dots, matrix @ matrix[0], atol=1e-5)


def test_a_filter_that_selects_nothing_is_refused():
    with pytest.raises(ValueError, match="wrt selects no floating-point array"):
        clipped(lambda *_: 0.0, Network(), X, wrt=nnx.LoRAParam)
