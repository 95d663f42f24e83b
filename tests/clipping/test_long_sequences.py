"""Ordinary long sequences do not take the exact path, which clips one example at a time."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn._clipping.factors import clip
from tests.clipping import gpu_models
from tests.clipping.support import Loop, compile_sum, integers, normal


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    """The exact path gives a norm of -1. bfloat16 runs the GPU's branch, with its error bound."""
    branch = gpu_models.gpu_branch if request.param == "bfloat16" else contextlib.nullcontext
    exact = gpu_models.patched(clip, "_clip_exactly", lambda formed, *_: (formed.stacks, -1.0))
    with branch(), exact:
        yield jnp.dtype(request.param)


def product_loss(w, batch):
    return ((batch["x"] @ w) * batch["y"]).sum(dtype=jnp.float32)


def test_anisotropic_padded_and_repeated_rows_of_a_wide_layer(dtype):
    rows, width = 750, 1536
    spectrum = np.arange(1, width + 1, dtype=np.float32) ** -0.3
    x, y = normal(0, 1, rows, width) + 2 * normal(1, width), normal(2, 1, rows, width) * spectrum
    w, position = np.zeros((width, width), dtype), np.arange(rows)
    examples = {
        "anisotropic": (x, y),
        "masked padding": (x, y * (position < 500)[:, None]),
        "labelled padding": (x[:, position.clip(0, 100)], y[:, position.clip(0, 100)]),
        "a repeated phrase": (x[:, position % 9], y),
        "mean pooling": (x, y[:, 0 * position]),
        "rows that cancel": (
            x[:, position // 2],
            y[:, position // 2] * (position % 2 - 0.501)[:, None],
        ),
    }
    batches = {k: {"x": x.astype(dtype), "y": y.astype(dtype)} for k, (x, y) in examples.items()}
    program = compile_sum(product_loss, w, batches["anisotropic"])
    exact = [name for name, batch in batches.items() if program(w, batch, 1.0).norms[0] < 0]
    assert exact == ["rows that cancel"]


def test_a_tied_embedding_with_repeated_tokens(dtype):
    def loss(table, tokens):
        logits = (jnp.tanh(table[tokens[:, :-1]] + 0.1) @ table.T).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], 2).mean()

    table = normal(0, 4096, 1024, scale=0.03).astype(dtype)
    tokens = np.random.default_rng(1).zipf(1.2, (2, 513)) % 4096
    tokens[1, 100:] = 0
    assert (compile_sum(loss, table, tokens)(table, tokens, 1.0).norms > 0).all()


def test_8192_tokens_that_are_mostly_padding(dtype):
    def loss(table, batch):
        return (table[batch["tokens"]] * batch["y"]).sum(dtype=jnp.result_type(float))

    batch = {"tokens": integers(0, 9000, 2, 8192), "y": normal(1, 2, 1, 8).astype(dtype)}
    batch["tokens"][1, 50:] = 0
    table = np.zeros((9000, 8), dtype)
    result = compile_sum(loss, table, batch)(table, batch, 1.0)
    Loop(loss, table, batch).check(result, 1.0)
