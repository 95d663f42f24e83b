"""Automatic and per-layer clipping equal the loop, and keep their bounds on the exact path too."""

import jax
import numpy as np
import pytest

import jaxattn
from tests.clipping.support import Loop, jit, norm, normal

SIZE = 6
PARAMS = {
    "layers": [{"w": np.zeros((16, 12), "f4"), "b": np.zeros(12, "f4")} for _ in range(2)],
    "unused": np.zeros(2, "f4"),
}
NAMES = ["layers.0.b", "layers.0.w", "layers.1.b", "layers.1.w", "unused"]


def loss(params, batch):
    outputs = [batch["x"] @ layer["w"] + layer["b"][None, None] for layer in params["layers"]]
    return ((outputs[0] + 2 * outputs[1]) * batch["y"]).sum()


def hard_batch():
    x, y = normal(0, SIZE, 2, 16), np.sign(normal(1, SIZE, 2, 12))
    y[0] *= 1e-3
    x[1, 0] *= 1e4  # These rows cancel.
    x[1, 1], y[1, 1] = x[1, 1] - x[1, 0], y[1, 0]
    x[2] *= 1e30  # The squares overflow in the weights, and not in the biases.
    x[3, 0, 0] = np.nan  # Likewise.
    y[4] = 0
    return {"x": x, "y": y}


def expected_part(gradient, rule, bounds):
    """One example's clipped gradient. `bounds` maps a prefix of names to a bound."""
    leaves = dict(zip(NAMES, jax.tree.leaves(gradient), strict=True))
    for prefix, bound in bounds.items():
        names = [name for name in NAMES if name.startswith(prefix)]
        length = norm([leaves[name] for name in names])
        weight = bound / (length + 0.01) if rule == "automatic" else bound / max(length, bound)
        leaves |= {name: leaves[name] * weight for name in names}
    return [x if np.isfinite(norm(gradient)) else np.zeros_like(x) for x in leaves.values()]


@pytest.mark.parametrize(
    ("rule", "given", "bounds", "microbatch_size"),
    [
        ("automatic", 0.5, {"": 0.5}, 1),
        ("per_layer", 0.5, dict.fromkeys(NAMES, 0.5 / 5**0.5), None),
        (
            "per_layer",
            {"layers": [0.3, {"w": 0.1, "b": 20.0}], "unused": 1.0},
            {"layers.0": 0.3, "layers.1.w": 0.1, "layers.1.b": 20, "unused": 1},
            4,
        ),
    ],
    ids=["automatic", "shared out", "subtrees"],
)
def test_each_example_adds_what_its_rule_says(rule, given, bounds, microbatch_size):
    @jit
    def clipped(given, is_padding):
        options = {"clipping": rule, "is_padding": is_padding, "microbatch_size": microbatch_size}
        return jaxattn.clipped_grad_sum(loss, PARAMS, batch, max_grad_norm=given, **options)

    batch = hard_batch()
    loop = Loop(loss, PARAMS, batch)
    parts = [expected_part(gradient, rule, bounds) for gradient in loop.grads]
    for kept in [*np.eye(SIZE, dtype=bool), np.ones(SIZE, bool)]:
        grads, norms, _ = jax.device_get(clipped(given, ~kept))
        np.testing.assert_allclose(norms[kept], loop.norms[kept], rtol=1e-4)
        leaves = jax.tree.leaves(grads)
        for found, *each in zip(leaves, *parts, strict=True):
            expected = np.array(each)[kept].sum(0)
            assert norm(found - expected) <= 1e-4 * norm(expected)
        for prefix, bound in bounds.items():
            added = [x for x, name in zip(leaves, NAMES, strict=True) if name.startswith(prefix)]
            assert norm(added) <= kept.sum() * bound * (1 + 1e-6)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([1, 2, 3], [1, 2, 3]),
        (np.float32([1, 2, 3]), [1, 2, 3]),
        ([5, 1], [3, 4, 1]),
        ({"0/a": 1, (0, "b"): 2, 1: 3}, [1, 2, 3]),
        ({"": 5, "1": 2}, [3, 4, 2]),
        ([{"a": 1, "b": 2, "count": 9}, 3], [1, 2, 3]),
    ],
)
def test_ways_to_give_bounds(given, expected):
    def loss(params, x):
        return x[0] * (3 * params[0]["a"] + 4 * params[0]["b"] + params[1])

    params, x = [{"a": 0.0, "b": 0.0, "count": 1}, 0.0], np.float32([100])
    result = jaxattn.clipped_grad_sum(loss, params, x, max_grad_norm=given, clipping="per_layer")
    np.testing.assert_allclose(jax.tree.leaves(result.grads), expected, rtol=1e-5)
