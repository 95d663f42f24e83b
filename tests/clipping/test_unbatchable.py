"""Operations that `vmap` cannot batch, such as `lax.ragged_dot`, against the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType

import jaxattn
from tests.clipping.support import (
    Loop,
    assert_equals_loop,
    flat,
    held_whole,
    integers,
    jit,
    normal,
)

pytestmark = pytest.mark.usefixtures("lenient_promotion")

SIZE, TOKENS, EXPERTS, WIDTH = 12, 5, 3, 16
PARAMS = {
    "in": normal(0, 23, WIDTH, scale=0.3),
    "experts": normal(1, 2, EXPERTS, WIDTH, WIDTH, scale=0.3),
}
BATCH = {"x": normal(2, SIZE, TOKENS, 23), "expert": integers(3, EXPERTS, SIZE, TOKENS)}


def general(x, weights, sizes):
    """`ragged_dot` with the tokens last and the experts in the middle."""
    numbers = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [1], [1])
    return lax.ragged_dot_general(x.T, weights.swapaxes(0, 1), sizes, numbers)


def mixture(product, how="plain"):
    def layer(x, weights, sizes):
        return jnp.tanh(product(x, weights, sizes))

    def loss(params, batch):
        x, sizes = batch["x"][0] @ params["in"], jnp.bincount(batch["expert"][0], length=EXPERTS)
        sizes = jnp.array([2, 0, 3]) if how == "shared sizes" else sizes
        if how == "scan":
            step = jax.checkpoint(lambda x, weights: (layer(x, weights, sizes), None))
            return jnp.sin(lax.scan(step, x, params["experts"])[0]).sum()
        wrapped = {
            "jit": jax.jit(layer),
            "remat": jax.checkpoint(layer),
            "cond": lambda *xs: lax.cond(sizes[0] > 1, layer, lambda x, *_: x, *xs),
        }.get(how, layer)
        for weights in params["experts"]:
            x = wrapped(x, weights, sizes)
        return jnp.sin(x).sum()

    return loss


@pytest.mark.parametrize("how", ["plain", "shared sizes", "jit", "remat", "scan", "cond"])
@pytest.mark.sampled(2)
def test_ragged_dot(how):
    program, _ = assert_equals_loop(mixture(lax.ragged_dot, how), PARAMS, BATCH)
    assert held_whole(program, {"in": PARAMS["in"]}, SIZE) == set()  # It keeps its factors.


def test_ragged_dot_general_in_microbatches():
    assert_equals_loop(mixture(general), PARAMS, BATCH, microbatch_size=5)


def test_factored_grads():
    loss = mixture(lax.ragged_dot, "scan")
    rows = np.stack([flat(x) for x in Loop(loss, PARAMS, BATCH).grads])
    gram = jit(lambda params: jaxattn.factored_grads(loss, params, BATCH).gram())(PARAMS)
    np.testing.assert_allclose(gram, rows @ rows.T, atol=1e-5 * np.square(rows).sum(1).max())


def rounded(call):
    """A loss whose weights come from the host, by a call that has no batching rule."""

    def loss(params, batch, *key):
        x = jnp.tanh(batch["x"] @ params["in"])
        data = batch["x"][..., :WIDTH]
        weights = call(np.sign, jax.ShapeDtypeStruct(data.shape, data.dtype), data)
        if key:
            heads = x.reshape(1, TOKENS, 2, -1)
            x = jaxattn.dot_product_attention(heads, heads, heads).reshape(x.shape)
            x *= jax.random.bits(*key, x.shape, jnp.uint8) > 50
        return (x * weights).sum() + params["experts"].sum()

    return loss


@pytest.mark.parametrize(
    "call", [jax.pure_callback, lambda *x: io_callback(*x, ordered=True)], ids=["pure", "ordered"]
)
def test_a_callback(call):
    expected = Loop(rounded(lambda _, __, x: jnp.sign(x)), PARAMS, BATCH)
    found = jaxattn.clipped_grad_sum(rounded(call), PARAMS, BATCH, max_grad_norm=expected.median)
    expected.check(found)


@pytest.mark.filterwarnings("ignore:jaxattn falls back.*got float64")  # Only the oracle may.
def test_beside_attention_and_random_numbers():
    key = jax.random.key(0)
    expected = Loop(rounded(lambda _, __, x: jnp.sign(x)), PARAMS, BATCH, key)
    loss = rounded(jax.pure_callback)
    expected.check(jaxattn.clipped_grad_sum(loss, PARAMS, BATCH, max_grad_norm=1, key=key), 1)


def repeating(params, batch):
    """On an explicit mesh, `vmap` cannot batch a loop whose length depends on the example."""
    x = lax.fori_loop(0, batch["expert"][0, 0], lambda _, x: jnp.sin(x), batch["x"])
    return jnp.tanh(x @ params["in"]).sum()


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch(kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    # On an explicit mesh, jax 0.10 cannot even differentiate ragged_dot.
    loss = repeating if kind == "explicit" else mixture(lax.ragged_dot)
    expected = Loop(loss, PARAMS, BATCH)

    def run(params, batch):
        found = jaxattn.clipped_grad_sum(loss, params, batch, max_grad_norm=expected.median)
        return (lax.psum(found.grads, "x") if kind == "shard_map" else found.grads), *found[1:]

    whole, divided = jax.P(), jax.P("x")
    if kind == "shard_map":
        run = jax.shard_map(run, in_specs=(whole, divided), out_specs=(whole, divided, divided))
    with jax.set_mesh(mesh):
        found = jit(run)(jax.device_put(PARAMS, whole), jax.device_put(BATCH, divided))
    expected.check(found)
