"""Equinox modules as `params`, and filter specs as `wrt`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from tests.clipping.support import jit, normal

eqx = pytest.importorskip("equinox")

pytestmark = pytest.mark.usefixtures("lenient_promotion")

KEY, X = jax.random.key(0), normal(0, 5, 4)
clipped = functools.partial(jaxattn.clipped_grad_sum, max_grad_norm=np.inf)


def test_an_equinox_modules_floats_are_settings_and_a_dicts_are_trained():

    class Model(eqx.Module):
        linear: eqx.nn.Linear
        dropout: eqx.nn.Dropout
        settings: dict

    model = Model(eqx.nn.Linear(4, 6, key=KEY), eqx.nn.Dropout(0.1), {"scale": 2.0})

    def loss(params, x, key):
        model = params["model"]
        out = model.dropout(model.linear(x[0]), key=key) * model.settings["scale"]
        return jnp.sin(out).sum() * params["gain"]

    def total(params):
        return jax.vmap(loss, (None, 0, 0))(params, X[:, None], jax.random.split(KEY, 5)).sum()

    grads = jit(lambda: clipped(loss, {"model": model, "gain": 1.5}, X, key=KEY).grads)()
    expected = jit(lambda: eqx.filter_grad(total)({"model": model, "gain": jnp.float32(1.5)}))()
    assert (grads["model"].dropout.p, grads["model"].settings) == (None, {"scale": None})
    assert eqx.tree_equal(grads, expected, rtol=1e-5, atol=1e-6)


def test_an_equinox_filter_spec_trains_what_partition_would():
    model = eqx.nn.MLP(4, "scalar", 6, 1, key=KEY)
    spec = jax.tree.map(lambda _: False, model)
    spec = eqx.tree_at(lambda m: m.layers[1], spec, eqx.is_array)
    trained, frozen = eqx.partition(model, spec)
    found = clipped(lambda model, x: model(x[0]) ** 2, model, X, wrt=spec)
    expected = clipped(lambda part, x: eqx.combine(part, frozen)(x[0]) ** 2, trained, X)
    assert len(jax.tree.leaves(found.grads)) == 2
    assert eqx.tree_equal(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("wrt", "error", "words"),
    [
        ({"v": True}, ValueError, "wrt must be a tree like params"),
        ("w", TypeError, "must be a bool or a function, got 'w'"),
    ],
)
def test_a_filter_that_does_not_fit_is_refused(wrt, error, words):
    with pytest.raises(error, match=words):
        clipped(lambda *_: 0.0, {"w": X}, X, wrt=wrt)
