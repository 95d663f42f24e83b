"""Calls that are valid for jax.nn.dot_product_attention give its result."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn

pytestmark = pytest.mark.usefixtures("lenient_promotion")

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


BATCHED = {"query": normal(2, 9, 6, 32), "key": normal(2, 11, 3, 32), "value": normal(2, 11, 3, 32)}
UNBATCHED = {name: x[0] for name, x in BATCHED.items()}
LENGTHS = np.array([7, 4], np.int32)
CALLS = {
    "plain": BATCHED,
    "unbatched": UNBATCHED,
    "unbatched_with_4d_bias_and_lengths": UNBATCHED
    | {"bias": normal(1, 6, 9, 11), "key_value_seq_lengths": LENGTHS[:1]},
    "only_the_key_batched": UNBATCHED | {"key": BATCHED["key"][:1]},
    "2d_bias": BATCHED | {"bias": normal(9, 11)},
    "scalar_bias": BATCHED | {"bias": 2.0},
    "integer_bias": BATCHED | {"bias": random.integers(0, 3, (6, 9, 11))},
    "boolean_bias": BATCHED | {"bias": normal(6, 9, 11) > 0},
    "mask": BATCHED | {"mask": normal(2, 1, 9, 11) > -1},
    "causal": BATCHED | {"is_causal": True},
    "array_scale": BATCHED | {"scale": np.array(0.4, np.float32)},
    "zero_scale": BATCHED | {"scale": 0},
    "lengths": BATCHED | {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": [3, 11]},
    "window": BATCHED | {"local_window_size": (3, 1), "is_causal": True},
    "int_window": BATCHED | {"local_window_size": 2},
    "residual": BATCHED | {"return_residual": True, "is_causal": True},
    "unbatched_residual": UNBATCHED | {"return_residual": True},
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.sampled(6)
def test_same_result_and_gradients(implementation, call):
    def results(function, **options):
        def loss(inputs):
            outputs = function(**call | inputs, **options)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(outputs)), outputs

        return jax.jit(jax.grad(loss, has_aux=True))({name: call[name] for name in BATCHED})

    with jax.default_matmul_precision("highest"):
        expected = results(jax.nn.dot_product_attention)
        actual = results(jaxattn.dot_product_attention, implementation=implementation)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, strict=True), actual, expected
    )


def test_the_signature_extends_jax_nns():
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = described(jax.nn.dot_product_attention)
    assert described(jaxattn.dot_product_attention)[: len(theirs)] == theirs
