"""Randomly composed models equal the loop, and no example in them exceeds the clip norm."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxattn
from tests.clipping.support import Loop, integers, jit, norm, normal

WIDTH = 24

# Layers draw on two weights, so most models tie or reuse one.
LAYERS = {
    "dense": lambda w, x, _: x @ w,
    "transposed": lambda w, x, _: x @ w.T,
    "lookup": lambda w, x, tokens: x + w[tokens],
    "column lookup": lambda w, x, tokens: x * w.T[tokens],
    "heads": lambda w, x, _: jnp.einsum("btd,dhk->btkh", x, w.reshape(-1, 4, 6)).reshape(x.shape),
    "gate": lambda w, x, _: x * w[None, :1],
    "residual": lambda w, x, _: x + jnp.tanh(x @ w),
}
WRAPPERS = {"plain": lambda f: f, "jit": jax.jit, "checkpoint": jax.checkpoint}
layer = st.tuples(*map(st.sampled_from, (sorted(LAYERS), "uv", sorted(WRAPPERS))))


@hypothesis.settings(max_examples=10, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    layers=st.lists(layer, min_size=3, max_size=5),
    size=st.integers(2, 5),
    length=st.integers(1, 3),
    microbatch_size=st.none() | st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def test_random_models(layers, size, length, microbatch_size, seed):
    def loss(params, batch):
        x = batch["x"]
        for kind, name, wrapper in layers:
            x = jnp.sin(WRAPPERS[wrapper](LAYERS[kind])(params[name], x, batch["tokens"]))
        return (batch["weight"][0] * jnp.exp(x)).sum()

    params = {name: normal([seed, i], WIDTH, WIDTH, scale=0.2) for i, name in enumerate("uv")}
    batch = {
        "x": normal([seed, 2], size, length, WIDTH),
        "tokens": integers([seed, 3], 4, size, length),
        "weight": np.exp(normal([seed, 4], size, scale=2)),
    }
    clip = functools.partial(jaxattn.clipped_grad_sum, loss, microbatch_size=microbatch_size)
    clip, loop = jit(clip), Loop(loss, params, batch)
    loop.check(clip(params, batch, max_grad_norm=loop.median, is_padding=np.zeros(size, bool)))
    for i in range(size):
        alone = clip(params, batch, max_grad_norm=loop.median, is_padding=np.arange(size) != i)
        assert norm(alone.grads) <= (1 + 1e-6) * loop.median
