"""One small model, whose `aux` tells which examples a step took, and the loop that checks it."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import dp
from jaxattn.dp import _microbatch, _noise
from tests.clipping.support import Loop, flat, jit, normal

SIZE, BATCH_SIZE = 40, 10
PARAMS = {"b": normal(0, 1, 1, 24), "w": normal(1, 16, 24, scale=0.3)}
DATA = {"id": np.arange(SIZE), "x": normal(2, SIZE, 3, 16) * normal(3, SIZE, 1, 1)}
DATA["x"][7, 1, 2] = np.nan
BOUND = 16.0  # It clips some examples and not others.
ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "min_clipbound": 1e-3,
    "max_clipbound": 1e3,
    "unclipped_num_std": 2.0,
}
BANDED = dp.BandMF(3, coefficients=[1, 1 / 2, 3 / 8])


def compile_quickly(patch):
    """Gives the engine's programs the options with which the clipping tests compile theirs."""
    for module in (_microbatch, _noise):
        patch.setattr(module, "jax", types.SimpleNamespace(**vars(jax) | {"jit": jit}))


def loss(params, batch):
    return jnp.square(jnp.tanh(batch["x"] @ params["w"] + params["b"])).sum(), batch["id"][0]


def with_dropout(params, batch, key):
    value, ids = loss(params, batch)
    return value * jax.random.bits(key, dtype=np.uint8).astype(np.float32) / 128, ids


def make_engine(data=DATA, **options):
    defaults = {"batch_size": BATCH_SIZE, "max_grad_norm": BOUND, "microbatch_size": 4, "seed": 0}
    return dp.PrivacyEngine(data, **defaults | {"noise_multiplier": 0.0} | options)


def step(engine, params=PARAMS):
    return engine.noisy_grads(loss, params, has_aux=True)


def run(engine, steps):
    return [step(engine) for _ in range(steps)]


@functools.cache
def example_grads():
    """`[examples, parameters]`, in float64."""
    return np.stack([flat(g) for g in Loop(lambda *x: loss(*x)[0], PARAMS, DATA).grads])


def clipped_sum(grads, bound=BOUND, weight=None):
    """`weight(norm)` is flat clipping's by default. A gradient that is not finite adds nothing."""
    weight = weight or (lambda norm: min(1, bound / norm))
    finite = [g for g in grads if np.isfinite(g).all() and g.any()]
    return sum((g * weight(np.linalg.norm(g)) for g in finite), np.zeros(grads.shape[1]))


def assert_sum(grads, expected, bound=BOUND, batch_size=BATCH_SIZE):
    """The same tolerance as that of `clipped_grad_sum`'s tests: 1e-4 of the clip norm."""
    assert np.linalg.norm(flat(grads) * batch_size - expected) <= 1e-4 * bound


def noise_in(result, bound=BOUND):
    """What a step added to its clipped sum, in units of the bound."""
    grads, ids = result
    return (flat(grads) * BATCH_SIZE - clipped_sum(example_grads()[ids], bound)) / bound
