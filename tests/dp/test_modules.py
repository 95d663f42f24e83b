"""NNX and Equinox models train through optax, with no conversion in between."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.clipping.support import flat, normal
from tests.clipping.test_calls import compilations
from tests.dp.support import assert_sum, clipped_sum, make_engine

optax = pytest.importorskip("optax")
pytestmark = pytest.mark.usefixtures("lenient_promotion")

X = normal(0, 3, 4)


def expected_sum(grad_of):
    return clipped_sum(np.stack([flat(grad_of(x[None])) for x in X]), 0.1)


def test_nnx_adapters_with_a_setting_that_changes():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self):
            self.base, self.adapter = nnx.Param(normal(1, 4, 2)), nnx.LoRAParam(normal(2, 4, 2))
            self.is_negated = False

    def loss(model, x):
        value = jnp.sin(x @ model.base[...] + x @ model.adapter[...]).sum()
        return -value if model.is_negated else value

    model, engine = Model(), make_engine(X, batch_size=3, max_grad_norm=0.1)
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.LoRAParam)
    for model.is_negated in (False, True):
        grad = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))
        grads = engine.noisy_grads(loss, model, wrt=nnx.LoRAParam)
        assert jax.tree.structure(grads) == jax.tree.structure(grad(model, X[:1]))
        assert_sum(grads, expected_sum(lambda x, grad=grad: grad(model, x)), 0.1, batch_size=3)
        before = model.adapter[...]
        optimizer.update(model, grads)
        np.testing.assert_array_equal(model.adapter[...], before - grads["adapter"][...])
    with compilations() as later:
        engine.noisy_grads(loss, model, wrt=nnx.LoRAParam)
    assert later == []


def test_an_equinox_model_with_a_frozen_part():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        base: jax.Array
        adapter: jax.Array
        activation: object

    def loss(model, x):
        return model.activation(x @ model.base + x @ model.adapter).sum()

    model, wrt = Model(normal(1, 4, 2), normal(2, 4, 2), jnp.sin), Model(False, True, False)
    grads = make_engine(X, batch_size=3, max_grad_norm=0.1).noisy_grads(loss, model, wrt=wrt)
    grad = jax.jit(jax.grad(lambda w, x: loss(Model(model.base, w, jnp.sin), x)))
    assert_sum(grads, expected_sum(lambda x: grad(model.adapter, x)), 0.1, batch_size=3)
    optimizer = optax.sgd(1.0)
    updates, _ = optimizer.update(grads, optimizer.init(eqx.filter(model, wrt)))
    updated = eqx.apply_updates(model, updates)
    assert updated.base is model.base
    np.testing.assert_array_equal(updated.adapter, model.adapter - grads.adapter)
