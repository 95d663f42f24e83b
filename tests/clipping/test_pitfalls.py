"""Losses that ignore their example, or give all examples one random draw."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn
from tests.clipping.support import normal

W, KEY = normal(0, 4), jax.random.key(0)
BATCH = {"x": normal(1, 5, 4), "y": normal(2, 5)}
RNG = np.random.default_rng(0)


def loss(w, batch):
    return ((batch["x"] @ w - batch["y"]) ** 2).sum()


def trace(loss_fn, params=W, batch=BATCH, **options):
    clipped = functools.partial(jaxattn.clipped_grad_sum, loss_fn, max_grad_norm=1.0, **options)
    jax.eval_shape(clipped, params, batch)


@pytest.mark.parametrize(
    "slip",
    [
        lambda w, b: loss(w, BATCH),
        lambda w, b: loss(w, BATCH) / len(b["x"]),
        lambda w, b: jax.jit(lambda w, b: loss(w, BATCH))(w, b),
        lambda w, b: (loss(w, b), loss(w, BATCH))[1],
    ],
)
def test_a_loss_that_ignores_its_example(slip):
    with pytest.warns(
        UserWarning, match="ignores its example.*the batch that it is given"
    ) as found:
        trace(lambda w, b, key: slip(w, b) * jax.random.uniform(key), key=KEY)
    assert len(found) == 1


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_loss_that_also_reads_the_whole_batch(convert):
    batch = jax.tree.map(convert, BATCH)
    for _ in range(2):  # The second call finds the program compiled.
        with pytest.warns(UserWarning, match="closes over the whole batch") as found:
            jaxattn.clipped_grad_sum(
                lambda w, b: loss(w, {"x": b["x"], "y": batch["y"]}), W, batch, max_grad_norm=1.0
            )
        assert found[0].filename == __file__


@pytest.mark.parametrize(
    ("noisy", "name"),
    [
        (lambda w, b: loss(w, b) * np.random.choice(1000), "NumPy's global generator"),
        (lambda w, b: loss(w, b) * random.random(), "Python's global generator"),
        (lambda w, b: loss(w, b) * RNG.random(), "the generator `RNG`"),
        (lambda w, b: sum(loss(w, b) * RNG.random() for _ in range(2)), "the generator `RNG`"),
        (jax.jit(lambda w, b: loss(w, b) * RNG.random()), "the generator `RNG`"),
        (jax.checkpoint(lambda w, b: loss(w, b) * RNG.random()), "the generator `RNG`"),
        ((lambda r: lambda w, b: loss(w, b) * r.random())(random.Random(0)), "the generator `r`"),
    ],
)
def test_a_generator_of_the_host(noisy, name):
    with pytest.warns(UserWarning, match=f"{name} was drawn from.*pass key="):
        trace(noisy)


def in_scan(key):
    return lax.scan(lambda _, k: (None, jax.random.normal(k)), None, jax.random.split(key))[1].sum()


def in_attention(key):
    x = jnp.ones((1, 2, 1, 4))
    return jaxattn.dot_product_attention(x, x, x, dropout_rate=0.5, dropout_key=key).sum()


@pytest.mark.parametrize(
    "draw", [jax.random.normal, lambda key: jax.random.gamma(key, 2.0), in_scan, in_attention]
)
def test_a_key_that_all_examples_share(draw):
    with pytest.warns(UserWarning, match="a key that all examples share.*pass key="):
        trace(lambda w, b: loss(w, b) * draw(KEY))
    trace(lambda w, b, key: loss(w, b) * draw(key), key=KEY)
    trace(lambda w, b: loss(w, b) * draw(jax.random.fold_in(KEY, b["y"][0].astype(int))))


def test_constant_and_unused_draws_get_no_warning():
    trace(lambda w, b: loss(w, b) * jax.random.normal(jax.random.key(1)))
    trace(lambda w, b: loss(w, b) * np.random.default_rng(0).random())
    trace(lambda w, b: (jax.random.normal(KEY), loss(w, b))[1])


def test_a_shared_key_that_passes_a_jit_beside_the_example():
    def noisy(w, batch):
        batch, key = jax.jit(lambda x, key: (x, jax.random.split(key)[0]))(batch, KEY)
        return loss(w, batch) * jax.random.normal(key)

    with pytest.warns(UserWarning, match="a key that all examples share"):
        trace(noisy)


def test_a_custom_rule_sees_the_value_that_its_variable_had_in_the_loss():
    def scaled_twice(w, x):
        total = 0.0
        for scale in (1.0, 3.0):
            identity = jax.custom_jvp(lambda h: h)
            identity.defjvp(lambda primals, tangents: (primals[0], tangents[0] * scale))  # noqa: B023
            total += identity(x * w).sum()
        return total

    found = jaxattn.clipped_grad_sum(scaled_twice, 1.0, np.ones(1, np.float32), max_grad_norm=9)
    assert found.grads == 4
