"""Score and mask functions as researchers write them, each with the terms that it should need."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._testing.cases import Case

# Partial blocks along both lengths, and grouped heads.
BASE = Case(batch=(2,), queries=150, keys=275, heads=6, key_heads=3, dim=16)
DOCUMENTS = np.int32([np.repeat([0, 1, 2], n) for n in ([40, 100, 135], [130, 10, 135])])


def floats(x):
    return x.astype(jnp.float32)


def case(functions, kinds, **captured):
    return dataclasses.replace(BASE, functions=functions, captured=captured), sorted(kinds.split())


def score(function, kinds, **captured):
    """`function` takes the usual arguments, and then the captured arrays."""
    return case(lambda **x: {"score_mod": lambda *a: function(*a, **x)}, kinds, **captured)


def mask(function, kinds, **captured):
    return case(lambda **x: {"mask_mod": lambda *a: function(*a, **x)}, kinds, **captured)


def alibi(s, b, h, q, k):
    return s - jnp.exp2(-floats(h + 2)) * floats(jnp.abs(q - k))


def t5(s, b, h, q, k, table):
    distance = jnp.abs(k - q)
    far = 4 + (jnp.log(floats(jnp.maximum(distance, 1)) / 4) * 1.13).astype(jnp.int32)
    bucket = jnp.where(distance < 4, distance, jnp.minimum(far, 7))
    return s + table[jnp.where(k > q, bucket + 8, bucket), h]


def neighbourhood(b, h, q, k):
    return (jnp.abs(q // 12 - k // 12) <= 2) & (jnp.abs(q % 12 - k % 12) <= 3)


def piecewise(s, b, h, q, k):
    choices = jax.nn.elu(s), jnp.sign(s) * (s * s + 1) ** 0.5 - jnp.sign(s), jnp.expm1(s / 2)
    return lax.select_n((q - k) % 3, *choices) + lax.clamp(-1.0, s, 1.0)


def every_kind(gate, rows, columns, table, ids):
    def score_mod(s, b, h, q, k):
        return s * gate[h] + rows[b, q] * columns[h, k] + jnp.tanh(s) * table[h, q - k]

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: ids[b, q] <= ids[b, k]}


@jax.custom_jvp
def straight_through(x):
    return jnp.where(x > 0, 1.0, -1.0).astype(x.dtype)


straight_through.defjvps(lambda tangent, out, x: tangent * (1 - jnp.tanh(x) ** 2))

T5_TABLE = np.random.default_rng(0).standard_normal((16, 6), np.float32)
EVERY_KIND = {"gate": "h", "rows": "bt", "columns": "hs", "table": "hr", "ids": DOCUMENTS}
CASES = {
    "alibi": score(alibi, "diagonal"),
    "learned_alibi": score(
        lambda s, b, h, q, k, m: s + m[h] * floats(k - q) / 64, "diagonal", m="h"
    ),
    "t5": score(t5, "diagonal", table=T5_TABLE),
    "bfloat16_table": score(
        lambda s, b, h, q, k, table: s + floats(table[jnp.clip(q - k, -8, 7) + 8, h]),
        "diagonal",
        table=T5_TABLE.astype(jnp.bfloat16),
    ),
    "offset_per_example": score(
        lambda s, b, h, q, k, table, offset: s + table[jnp.where(q + offset[b] - k >= 0, q - k, 0)],
        "diagonal",
        table="r",
        offset=np.array([3, -20], np.int32),
    ),
    "softcap": score(lambda s, *_: 2 * jnp.tanh(s / 2), ""),
    "temperature": score(lambda s, *_, t: s / (1 + t * t), "head", t=""),
    "forgetting_gate": score(
        lambda s, b, h, q, k, c: s + (c[b, h, q] - c[b, h, k]), "query key", c="bhs"
    ),
    "no_score": score(lambda s, b, h, q, k, x: x[h, k], "key", x="hs"),
    "hides_by_infinity": score(
        lambda s, b, h, q, k: jnp.where(q - 5 >= k, s, -jnp.inf), "diagonal"
    ),
    "activations": score(
        lambda s, *_: jax.nn.softplus(s) + jax.nn.relu(s) * jax.nn.sigmoid(s) - jnp.clip(s, -1, 1),
        "",
    ),
    "powers": score(
        lambda s, *_: (
            jnp.log(1 + s**2) * lax.rsqrt(2 + s**4.0) + 2 ** -jnp.abs(s) + jnp.exp2(-s * s)
        ),
        "",
    ),
    "custom_derivatives": score(
        lambda s, b, h, q, k, x: (
            s * lax.stop_gradient(s) / 4 + straight_through(x[q] - x[k] + 0 * s) + s
        ),
        "query key",
        x="s",
    ),
    "piecewise": score(piecewise, "diagonal diagonal"),
    "one_gate_written_often": score(
        lambda s, b, h, q, k, x: sum(jnp.tanh(s * x[h] + n) for n in range(7)), "head", x="h"
    ),
    "lookup_by_a_pair": score(
        lambda s, b, h, q, k, table: s * 2 + table[h, (q * k) % 50], "dense", table="hs"
    ),
    "causal": mask(lambda b, h, q, k: q >= k, "diagonal"),
    "prefix_lm": mask(
        lambda b, h, q, k, prefix: (k < prefix[b]) | (k <= q),
        "key diagonal",
        prefix=np.array([140, 7], np.int32),
    ),
    "documents": mask(lambda b, h, q, k, ids: ids[b, q] == ids[b, k], "query key", ids=DOCUMENTS),
    "dilated_by_head": mask(
        lambda b, h, q, k: (jnp.abs(q - k) <= 20 * h) & ((q - k) % (h + 1) == 0), "diagonal"
    ),
    "neighbourhood": mask(neighbourhood, "query key query key"),
    "hashes_that_wrap": mask(lambda b, h, q, k: q * 1103515245 < k * 1103515245, "query key"),
    "offsets_that_wrap": mask(
        lambda b, h, q, k, x: k <= q + x[b], "query key", x=np.int32([100, 2**31 - 50])
    ),
    "checkerboard": mask(lambda b, h, q, k: ~((q - 3 * k) // 7 % 3 == 1), "query key"),
    "by_float_distance": mask(
        lambda b, h, q, k, x: (x[b, q] - x[b, k]) ** 2 < 0.5, "query key", x="bs"
    ),
    "dense_mask": mask(lambda b, h, q, k, x: x[q, k], "dense", x=np.tri(150, 275, 3, bool)),
    "hides_everything": mask(lambda *_: False, "head"),
    "every_kind": case(every_kind, "head query key diagonal query key", **EVERY_KIND),
}
