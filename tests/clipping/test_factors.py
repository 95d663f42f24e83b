"""Each way to use a weight equals the loop, and takes the route that it should."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxattn._clipping.factors.layout import GROUP, LEFT, RIGHT, Layout
from tests.clipping.support import (
    assert_equals_loop,
    compile_sum,
    held_whole,
    integers,
    normal,
    tied_model,
)

SIZE = 7
BATCH = {"x": normal(0, SIZE, 3, 24), "tokens": integers(1, 5, SIZE, 3)}  # Tokens repeat.


def twice(w, x, _):
    return jnp.tanh(x @ w) @ w


def tied(w, _, tokens):
    return jnp.tanh(w[tokens]) @ w.T


@jax.custom_vjp
def doubled_gradient(w):
    return w


doubled_gradient.defvjp(lambda w: (w, None), lambda _, grad: (2 * grad,))

# Every weight has another number of elements, by which `held_whole` tells them apart.
MATMULS = {
    "transposed": ((26, 24), lambda w, x, _: x @ w.T),
    "heads": ((4, 24, 5), lambda w, x, _: jnp.einsum("btd,hdk->bkth", x, w)),
    "experts": ((12, 2, 17), lambda w, x, _: jnp.einsum("ted,dek->tek", x.reshape(3, 2, 12), w)),
    "reshaped": ((6, 76), lambda w, x, _: x @ w.reshape(6, 19, 4).swapaxes(1, 2).reshape(24, 19)),
    "as wide as a vocabulary": ((24, 8300), lambda w, x, _: x @ w),
    "twice": ((24, 24), twice),
    "from both sides": ((24, 25), lambda w, x, _: jnp.tanh(x @ w) @ w.T),
    "in jit and checkpoint": ((24, 22), jax.jit(jax.checkpoint(lambda w, x, _: jnp.sin(x @ w)))),
}
LOOKUPS = {
    "rows": ((29, 8), lambda w, _, t: w[t]),
    "columns": ((9, 31), lambda w, _, t: w[:, t]),
    "two indices": ((5, 6, 11), lambda w, _, t: w[t, t[:, ::-1]]),
    "dropped": ((13, 8), lambda w, _, t: jnp.take(w, 9 * t - 18, 0, mode="fill", fill_value=1)),
    "clamped": ((17, 8), lambda w, _, t: jnp.take(w, 9 * t - 18, 0, mode="clip")),
    "two lookups": ((37, 10), lambda w, _, t: w[t] * w[4 - t]),
    "tied": ((41, 16), tied),
    "tied by columns": ((16, 43), lambda w, x, t: jax.checkpoint(tied)(w.T, x, t)),
}


def layers(body, x, weights=None, **options):
    return lax.scan(lambda h, w: (body(h, w), None), x, weights, **options)[0]


def block(h, w):
    return h + jnp.tanh(h @ w) @ w.T / 4


def recomputed(w, x, _):
    def stage(h, w):
        return layers(jax.checkpoint(block), h, w, reverse=True)

    return layers(jax.checkpoint(stage), x, w.reshape(2, 3, 24, -1))


def carried(w, x, _):
    return lax.fori_loop(0, 2, lambda _, s: (s[0], block(s[1], s[0])), (w, x))[1]


def stacked_tables(w, _, tokens):
    return layers(lambda h, w: jnp.sin(h + w[tokens]), jnp.zeros((1, 3, w.shape[2]), w.dtype), w)


SCANS = {
    "stacked": ((3, 24, 19), lambda w, x, _: layers(block, x, w, unroll=2)),
    "stacked last": ((24, 20, 2), lambda w, x, _: layers(block, x, jnp.moveaxis(w, 2, 0)[::-1])),
    "nested and recomputed": ((6, 24, 17), recomputed),
    "shared": ((24, 53), lambda w, x, _: layers(lambda h, _: block(h, w), x, length=2)),
    "shared, and outside": ((24, 97), lambda w, x, _: block(carried(w, x, _), w)),
    "stacked around shared": (
        (2, 24, 59),
        lambda w, x, _: layers(lambda h, w: carried(w, h, _), x, w),
    ),
    "shared around stacked": (
        (2, 24, 61),
        lambda w, x, _: layers(lambda h, _: layers(block, h, w), x, length=2),
    ),
    "mapped": ((24, 23), lambda w, x, _: lax.map(lambda row: jnp.sin(row @ w), x[0])),
    "shared table": ((67, 9), lambda w, _, t: lax.map(lambda i: jnp.sin(w[i]), t[0])),
    "stacked tables": ((2, 71, 5), stacked_tables),
    "stacked and tied": ((2, 73, 16), lambda w, x, t: lax.map(lambda w: tied(w, x, t), w)),
}


def convolution(shape, numbers, strides=(1, 1), padding="SAME", **options):
    """Of a 72-element image of this shape."""
    return lambda w, x, _: lax.conv_general_dilated(
        x.reshape(shape), w, strides, padding, dimension_numbers=numbers, **options
    )


FIRST, LAST = ("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")
CONVOLUTIONS = {
    "strided": ((3, 2, 6, 29), convolution((1, 4, 3, 6), LAST, (2, 2))),
    "dilated": (
        (31, 6, 2, 3),
        convolution((1, 6, 4, 3), FIRST, (1, 2), [(-1, 1), (2, 1)], rhs_dilation=(2, 1)),
    ),
    "grouped": (
        (2, 2, 6, 74),
        convolution((1, 3, 2, 12), LAST, padding="VALID", feature_group_count=2),
    ),
    "by batch": (
        (82, 6, 2, 2),
        convolution((2, 6, 3, 2), FIRST, padding="VALID", batch_group_count=2),
    ),
    "any order": (
        (2, 43, 3, 6),
        convolution((2, 6, 2, 3), ("WCNH", "WOHI", "HCWN"), (2, 1), "VALID"),
    ),
    "one axis": ((2, 24, 47), convolution((1, 3, 24), ("NWC", "WIO", "NWC"), (1,))),
    "transposed": (
        (2, 53, 24),
        lambda w, x, _: lax.conv_transpose(x, w, (2,), "SAME", transpose_kernel=True),
    ),
    "in scan": (
        (2, 3, 24, 24),
        lambda w, x, _: layers(lambda h, w: jnp.tanh(lax.conv_transpose(h, w, (1,), "SAME")), x, w),
    ),
}
OTHERS = {
    "scaled in scan": ((2, 24, 21), lambda w, x, _: layers(lambda h, w: block(h, w * w), x, w)),
    "changed in scan": (
        (24, 53),
        lambda w, x, _: lax.fori_loop(0, 2, lambda _, s: (s[0] / 2, block(s[1], s[0])), (w, x))[1],
    ),
    "with weight decay": ((24, 19), lambda w, x, _: x @ w + (w**2).mean()),
    "by rows and by columns": ((23, 23), lambda w, _, t: w[t[0]] * w[:, t[0]].T),
    "split two ways": ((24, 26), lambda w, x, _: jnp.tanh(x @ w) @ w.reshape(26, 24)),
    "split across digits": ((17, 24), lambda w, x, _: x @ w.T.reshape(17, 24).T),
    "part of each row": ((29, 10), lambda w, _, t: w[t, 2:]),
    "custom rule": ((24, 25), lambda w, x, _: x @ doubled_gradient(w)),
    "smaller than its factors": ((24, 2), lambda w, x, _: x @ w),
}


@pytest.mark.parametrize(
    ("uses", "whole"),
    [
        (MATMULS, set()),
        (LOOKUPS, set()),
        (SCANS, set()),
        (CONVOLUTIONS, set()),
        (OTHERS, set(OTHERS)),
    ],
    ids=["matmuls", "lookups", "scans", "convolutions", "others"],
)
@pytest.mark.sampled(2)
def test_uses_of_a_weight(uses, whole):
    def loss(params, batch):
        outputs = [
            use(params[name], batch["x"], batch["tokens"]) for name, (_, use) in uses.items()
        ]
        return sum(jnp.cos(out).sum() ** 2 / out.size for out in outputs)

    params = {name: normal(2, *shape, scale=0.3) for name, (shape, _) in uses.items()}
    program, _ = assert_equals_loop(loss, params, BATCH)
    assert held_whole(program, params, SIZE) == whole


def test_weights_that_the_loss_stacks_or_joins():
    def loss(params, x):
        x = layers(block, x, jnp.stack([params["a"], params["b"], params["c"]]))
        return jnp.sin(x @ jnp.concatenate([params["d"], params["e"]], 1)).sum()

    widths = {"a": 19, "b": 19, "c": 19, "d": 17, "e": 23}
    params = {name: normal(i, 24, n, scale=0.3) for i, (name, n) in enumerate(widths.items())}
    program, _ = assert_equals_loop(loss, params, BATCH["x"])
    assert held_whole(program, params, SIZE) == set()


def test_a_layout_follows_transposes_and_reshapes():
    rng, followed = np.random.default_rng(0), 0
    product = np.arange(2 * 6 * 12).reshape(2, 6, 12)
    for _ in range(200):
        x, layout = product, Layout.of([GROUP, LEFT, RIGHT], product.shape)
        for _ in range(2):
            primes = np.split(rng.permutation([2, 2, 2, 2, 3, 3]), sorted(rng.integers(7, size=2)))
            shape, permutation = [int(part.prod()) for part in primes], rng.permutation(3)
            x = x.reshape(shape).transpose(permutation)
            layout = layout and layout.transposed(shape, permutation)
        if layout:
            followed += 1
            np.testing.assert_array_equal(layout.arrange(product, x.shape), x)
            np.testing.assert_array_equal(layout.swapped().arrange(product.mT, x.shape), x)
            np.testing.assert_array_equal(layout.as_product(x), product)
            flat = layout.flat_index(*np.indices(product.shape))
            np.testing.assert_array_equal(x.ravel()[flat], product)
    assert 20 < followed < 200


def test_sparse_rows_into_a_wide_layer_are_never_made_dense():
    def loss(w, batch):
        return jnp.tanh(batch["values"][0] @ w[batch["indices"][0]]).sum()

    table = jax.ShapeDtypeStruct((2_000_000, 16), jnp.float32)
    batch = {"indices": integers(0, 2_000_000, 256, 100), "values": normal(1, 256, 100)}
    temporaries = compile_sum(loss, table, batch).memory_analysis().temp_size_in_bytes
    assert temporaries < 4 * table.size * 4  # A dense batch is 16 tables, and its gradients 256.


def test_microbatches_keep_temporaries_from_growing():
    def temporaries(size):
        loss, params, batch = tied_model(size)
        program = compile_sum(loss, params, batch, microbatch_size=4)
        return program.memory_analysis().temp_size_in_bytes

    # One example's activations alone are 3 * 20 * 4 bytes a layer; its inputs and results are 24.
    assert temporaries(1024) - temporaries(16) <= 24 * 1024
