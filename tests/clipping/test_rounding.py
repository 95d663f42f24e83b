"""The bound and the loop's result under a CPU's rounding, a model of a GPU's, and a real GPU's."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._clipping.factors import clip, products
from jaxattn._clipping.factors.gradients import Factored, Product
from jaxattn._clipping.factors.layout import LEFT, RIGHT, Layout
from tests.clipping import gpu_models
from tests.clipping.support import Loop, compile_sum, integers, jit, norm, normal

DTYPES = ["float32", "bfloat16", "float16"]
MACHINES = [
    ("cpu", "float32"),
    *(("modelled gpu", dtype) for dtype in DTYPES),
    *(pytest.param(("gpu", dtype), marks=pytest.mark.gpu) for dtype in DTYPES),
]


@pytest.fixture(params=MACHINES, ids=" ".join)
def dtype(request):
    """The factors' dtype. The test runs on the machine that goes with it."""
    machine, name = request.param
    with contextlib.ExitStack() as stack:
        if machine == "modelled gpu":
            stack.enter_context(gpu_models.gpu_branch())
            stack.enter_context(gpu_models.gpu_rounding())
        yield jnp.dtype(name)


def shortfall(dtype):
    """How much less than the clip norm an example may add."""
    return 1e-4 if dtype == jnp.float32 else 1e-3


def hard_factors(rows, p, q, seed):
    """Yields a name, and the two factors of one example's gradient."""
    rng = np.random.default_rng(seed)
    equal_x, equal_y = (np.full((rows, width), rng.uniform(1, 2)) for width in (p, q))
    x, y = rng.standard_normal((rows, p)), rng.standard_normal((rows, q))
    is_early, picks = np.arange(rows)[:, None] < rows // 2, rng.integers(8, size=rows)
    yield "independent rows", x, y
    yield "weakly aligned rows", np.maximum(x, 0), y + 0.2
    yield "an outlier feature", np.where(np.arange(p) == 0, 100, x), y
    yield "eight rows, repeated", x[picks], y[picks]
    yield "equal numbers", equal_x, equal_y
    yield "equal numbers but one", *(np.c_[x[:, 0], z[:, 1:]] for z in (equal_x, equal_y))
    yield "two values", np.sign(x + 0.3) * equal_x, np.sign(y + 0.3) * equal_y
    for share in (0.3, 0.5, 0.9):
        signs = np.where(is_early, 1, -share)
        yield f"equal numbers that cancel by {share}", equal_x, equal_y * signs
        yield f"one factor of them, by {share}", equal_x * signs, y + 0.3
        yield f"aligned rows that cancel by {share}", x + 1, (y + 1) * signs
    yield "gradients that add up to zero", x + 2, y - y.mean(0)


@pytest.mark.parametrize(("rows", "p", "q"), [(24, 1100, 130), (512, 16, 8)], ids=["wide", "long"])
@pytest.mark.sampled(2)
def test_hard_factors_add_at_most_the_clip_norm(rows, p, q, dtype):
    assert_hard_factors_are_bounded(rows, p, q, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DTYPES)
def test_hard_factors_of_a_real_layers_size(name):
    assert_hard_factors_are_bounded(512, 3075, 768, jnp.dtype(name))


def assert_hard_factors_are_bounded(rows, p, q, dtype):
    # Not through a loss, for which rows this long would need layers too wide to test quickly.
    @jit
    def clipped(left, right, max_norm):
        product = Product(left[None, None], right[None, None])
        gradient = Factored(product, None, Layout.of([LEFT, RIGHT], (p, q)), (p, q))
        return clip.clip_and_sum([gradient], jnp.ones(1, bool), max_norm)

    for seed in range(3 if dtype == jnp.float32 else 1):
        for name, *factors in hard_factors(rows, p, q, seed):
            left, right = (x.astype(dtype) for x in factors)
            expected = left.astype(np.float64).T @ right.astype(np.float64)
            (found,), norms = jax.device_get(clipped(left, right, np.float32(0.7)))
            assert 1 - shortfall(dtype) <= norm(found) / 0.7 <= 1 + 1e-6, name
            assert norm(found - expected * 0.7 / norm(expected)) <= 0.7 * shortfall(dtype), name
            assert norms[0] == pytest.approx(norm(expected), rel=shortfall(dtype)), name


def test_a_model_equals_the_loop_and_bounds_each_example(dtype):
    """Its factors are the batch's own numbers, so no rounding in the loss hides one in clipping."""

    def loss(params, batch):
        outputs = [batch["x"] @ params[name] for name in "qkv"]
        outputs += [params[name][batch["tokens"]] for name in ("table", "tied")]
        outputs += [batch["x"] @ params["tied"].T, params["bias"][None, None]]
        grads = jnp.unstack(batch["y"], axis=1)
        pairs = zip(outputs, grads, strict=True)
        return sum((x * y[:, : x.shape[1]]).sum(dtype=jnp.result_type(float)) for x, y in pairs)

    params = {name: np.zeros((24, 24), dtype) for name in ("q", "k", "v", "table", "tied")}
    params["bias"] = np.zeros(24, dtype)
    # The largest gets a weight of 1e-9, by which float16 parts would be zero.
    sizes = np.float32([1e-3, 2e-3, 1, 5e3, 1, 1])[:, None, None]
    x, y = sizes * normal(0, 6, 3, 24), sizes[..., None] * normal(1, 6, 7, 3, 24)
    x[4, 1, 2] = np.nan
    x[5, 1], y[5, :, 1] = -x[5, 0], y[5, :, 0]  # These rows cancel, and then dwarf the rest.
    x[5, :2] *= 256
    x[5, 2], y[5, :, 2] = np.round(8 * x[5, 2]) / 8, np.round(8 * y[5, :, 2]) / 8
    y[5, 5, :2] = 0
    batch = {"x": x.astype(dtype), "y": y.astype(dtype), "tokens": integers(2, 3, 6, 3)}

    @jit
    def clipped(is_padding):
        return jaxattn.clipped_grad_sum(
            loss, params, batch, max_grad_norm=0.05, is_padding=is_padding
        )

    Loop(loss, params, batch).check(clipped(np.zeros(6, bool)), 0.05, share=shortfall(dtype))
    for i in (2, 3, 5):
        added = norm(clipped(np.arange(6) != i).grads) / 0.05
        assert 1 - shortfall(dtype) <= added <= 1 + 1e-6


def test_factors_of_different_dtypes():
    def loss(w, batch):
        wide = jnp.result_type(float)
        rows = w[batch["tokens"]] * batch["x"]
        x, narrow = batch["narrow"], w.astype(batch["narrow"].dtype)
        return rows.sum() + (jnp.dot(x, narrow.T, preferred_element_type=wide) * batch["x"]).sum()

    batch = {"x": normal(0, 5, 3, 24), "tokens": integers(1, 24, 5, 3)}
    batch["narrow"], w = normal(2, 5, 3, 24).astype(jnp.bfloat16), np.zeros((24, 24), np.float32)
    with gpu_models.gpu_branch():
        result = compile_sum(loss, w, batch)(w, batch, 2.0)
    Loop(loss, w, batch).check(result, 2.0, share=1e-3)


def test_the_model_of_tensor_cores_truncates():
    x = np.float32([[1] + [2**-12 * 0.99] * 511]).astype(jnp.bfloat16)
    assert gpu_models.multiply(x, x, 1, ()) == 1  # Each later term is just under half an eps.
    x = np.float32([[1] + [2**-12] * 511]).astype(jnp.bfloat16)
    assert gpu_models.multiply(x, x, 1, ()) == 1 + 255 * 2**-23


@pytest.mark.parametrize("gram", [products.gram_on_cpu, products.gram_on_gpu])
@pytest.mark.parametrize("width", [100, 1024, 1025, 9000])
def test_every_chunk_of_a_gram_matrix_counts_once(gram, width):
    x = np.random.default_rng(0).integers(-9, 9, (2, 1, 3, width))
    with gpu_models.patched(products, "_GPU_SLICE_BYTES", 0):
        np.testing.assert_array_equal(gram(x.astype(np.float32)), x @ x.mT)
