"""Writes an export with functions: `python -m tests.stored.write_format_2 FOLDER`."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxattn


def per_example_grads(x, table, implementation=None):
    def loss(x, table):
        out = jaxattn.dot_product_attention(
            *[x] * 3,
            score_mod=lambda s, b, h, q, k: jnp.tanh(s) * table[h, q] + table[h, q - k],
            mask_mod=lambda b, h, q, k: (q >= k) | (q // 4 == k // 4),
            implementation=implementation,
        )
        return jnp.sin(out).sum()

    return jax.vmap(jax.grad(loss, (0, 1)), (0, None))(x, table)


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxattn_cpu")]
    export = jax.export.export(jax.jit(per_example_grads), disabled_checks=allowed)
    types = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(3, 9, 2, 16), (2, 17)]]
    Path(sys.argv[1], "cpu.jax").write_bytes(export(*types).serialize())
