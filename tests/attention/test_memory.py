"""XLA's temporaries are linear in the length."""

import jax
import jax.numpy as jnp
import pytest

import jaxattn

pytestmark = pytest.mark.usefixtures("on_cpu")


def temporary_megabytes(implementation, length, with_key_bias=False):
    def loss(query, key, value, bias):
        mask = None if bias is None else bias > -1
        out = jaxattn.dot_product_attention(
            query, key, value, bias, mask, is_causal=True, implementation=implementation
        )
        return jnp.sin(out).sum()

    x = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.float32)
    bias = jax.ShapeDtypeStruct((1, 1, 1, length), jnp.float32) if with_key_bias else None
    program = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2, 3)))).lower(x, x, x, bias).compile()
    return program.memory_analysis().temp_size_in_bytes / 1e6


def test_4096_tokens_need_at_most_64_mb():
    assert temporary_megabytes("cpu", 4096) <= 64


@pytest.mark.parametrize("with_key_bias", [False, True])
@pytest.mark.parametrize("name", ["cpu", "xla"])
def test_ten_times_the_length_takes_at_most_twelve_times_the_memory(name, with_key_bias):
    assert temporary_megabytes(name, 40960, with_key_bias) <= 12 * temporary_megabytes(
        name, 4096, with_key_bias
    )


def test_forward_mode_on_xla_takes_memory_linear_in_the_length():
    def tangent(x):
        attend = lambda x: jaxattn.dot_product_attention(x, x, x, implementation="xla")  # noqa: E731
        return jax.jvp(attend, (x,), (x,))[1]

    short, long = (
        jax.jit(tangent).lower(jax.ShapeDtypeStruct((n, 8, 64), jnp.float32)).compile()
        for n in (4096, 40960)
    )
    sizes = [program.memory_analysis().temp_size_in_bytes for program in (short, long)]
    assert sizes[1] <= 12 * sizes[0]


def test_a_position_table_and_a_document_mask_take_a_few_megabytes_more():
    def loss(table, x, ids):
        return jaxattn.dot_product_attention(
            *[x] * 3,
            score_mod=lambda s, b, h, q, k: s + table[h, jnp.clip(k - q, -256, 255) + 256],
            mask_mod=lambda b, h, q, k: (ids[q] == ids[k]) & (q >= k),
        ).sum()

    def plain(table, x, ids):
        return jaxattn.dot_product_attention(x, x, x).sum()

    shapes = {(8, 512): jnp.float32, (4, 4096, 8, 64): jnp.float32, (4, 4096): jnp.int32}
    types = [jax.ShapeDtypeStruct(*item) for item in shapes.items()]
    programs = [
        jax.jit(jax.vmap(jax.grad(f, (0, 1)), (None, 0, 0))).lower(*types) for f in (loss, plain)
    ]
    with_functions, without = (x.compile().memory_analysis().temp_size_in_bytes for x in programs)
    assert with_functions <= without + 5e6
