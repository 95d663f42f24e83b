"""`linear_cross_entropy` equals a plain head under JAX's transforms, without its logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import linear_cross_entropy
from tests.clipping import heads
from tests.clipping.heads import ALL_OPTIONS, VOCABULARY, plain
from tests.clipping.support import jit, norm, normal, widen

ARRAYS = normal(0, 3, 5, 7), normal(1, VOCABULARY, 7), normal(2, VOCABULARY)
LABELS = heads.labels(3, 3, 5)


def loss_of(cross_entropy, **options):
    def loss(arrays, labels):
        hidden, weight, bias = arrays
        return jnp.sin(cross_entropy(hidden, weight, labels, bias=bias, **options) / 9).sum()

    return loss


def assert_as_exact_as_plain(transform, arrays=ARRAYS, labels=LABELS, **options):
    """Each result is within twice the error of the plain head in the same dtype, and a floor."""

    def run(cross_entropy, arrays):
        found = jit(transform(loss_of(cross_entropy, **options)))(arrays, labels)
        return jax.tree.leaves(jax.device_get(found))

    with jax.enable_x64(True):
        exact = run(plain, widen(arrays))
    results = zip(run(linear_cross_entropy, arrays), run(plain, arrays), exact, strict=True)
    for found, ordinary, true in results:
        assert (found.dtype, found.shape) == (ordinary.dtype, ordinary.shape)
        floor = (float(jnp.finfo(found.dtype).eps) + 4 * 2**-23) * norm(true)
        assert norm(widen(found) - true) <= 2 * norm(widen(ordinary) - true) + floor


@pytest.mark.sampled(8)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "options", [{}, *({k: x} for k, x in ALL_OPTIONS.items()), ALL_OPTIONS], ids="+".join
)
def test_the_loss_and_its_gradients(dtype, options):
    arrays = [jnp.asarray(x, dtype) for x in ARRAYS]
    assert_as_exact_as_plain(jax.value_and_grad, arrays, **options)


def over_rows(loss, head_axis=None):
    return jax.vmap(loss, ((0, head_axis, head_axis), 0))


def with_own_heads(loss):
    def total(arrays, labels):
        hidden, *head = arrays
        head = (jnp.stack([x, 2 * x, -x]) for x in head)
        return over_rows(loss, 0)((hidden, *head), labels).prod()

    return total


def direction(arrays):
    return jax.tree.map(jnp.cos, arrays)


def only(place):
    def transform(loss):
        def of_one(x, arrays, labels):
            return loss((*arrays[:place], x, *arrays[place + 1 :]), labels)

        return lambda arrays, labels: jax.grad(of_one)(arrays[place], arrays, labels)

    return transform


TRANSFORMS = {
    "vmap of grad": lambda f: over_rows(jax.value_and_grad(f)),
    "grad of vmap": lambda f: jax.grad(lambda *x: over_rows(over_rows(f))(*x).sum()),
    "grad of vmap over labels": lambda f: jax.grad(
        lambda x, y: jax.vmap(f, (None, 1))(x, jnp.stack([y, y[::-1]], 1)).prod()
    ),
    "grad of vmap over heads": lambda f: jax.grad(with_own_heads(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(lambda x, y: jax.lax.map(lambda y: f(x, y), y[None]).sum()),
    "jvp": lambda f: lambda x, y: jax.jvp(lambda x: f(x, y), (x,), (direction(x),)),
    "jacfwd": lambda f: (
        lambda x, y: jax.jacfwd(lambda s: f((x[0] * s[0], x[1] * s[1], x[2] * s[2]), y))(
            jnp.ones(3, x[0].dtype)
        )
    ),
    "jvp of grad": lambda f: (
        lambda x, y: jax.jvp(lambda x: jax.grad(f)(x, y), (x,), (direction(x),))
    ),
    "grad of grad": lambda f: jax.grad(lambda x, y: jnp.square(jax.grad(f)(x, y)[1]).sum()),
    "only the hidden states": only(0),
    "only the weight": only(1),
    "only the bias": only(2),
}


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name):
    with jax.enable_x64(True):
        found, expected = (
            jit(TRANSFORMS[name](loss_of(x, **ALL_OPTIONS)))(widen(ARRAYS), LABELS)
            for x in (linear_cross_entropy, plain)
        )
        for x, true in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            assert norm(x - true) <= 1e-12 * norm(true) > 0


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", [1, 2, 1024, 1025, 2048])
def test_a_vocabulary(vocabulary):
    arrays = ARRAYS[0], ARRAYS[1][:vocabulary], ARRAYS[2][:vocabulary]
    assert_as_exact_as_plain(jax.value_and_grad, arrays, np.minimum(LABELS, vocabulary - 1))


def test_hard_tokens():
    """In order: fitted almost perfectly, huge logits, padding, and two labels out of range."""
    weight, bias = np.eye(1100, 4, dtype=np.float32), np.zeros(1100, np.float32)
    bias[2:] = -np.inf  # So the last tile has no finite logit.
    hidden = np.float32([[30, 0, 0, 0], [1e4, 1e4 + 1, 0, 0], [np.nan] * 4, [0] * 4, [0] * 4])

    def run(hidden, labels):
        def losses(*arrays):
            return linear_cross_entropy(*arrays, labels, bias=bias, ignore_index=7)

        values, backward = jax.vjp(losses, hidden, weight)
        return values, *backward(jnp.ones(()))

    losses, of_hidden, of_weight = jit(jax.vmap(run))(hidden, np.int16([0, 0, 7, -1, 1100]))
    miss = np.array([np.exp(-30), 1 / (1 + np.exp(-1)), 0])
    np.testing.assert_allclose(losses[:3], [np.exp(-30), np.log1p(np.e), 0], 1e-6)
    np.testing.assert_allclose(of_hidden[:3], np.outer(miss, [-1, 1, 0, 0]), 1e-6)
    np.testing.assert_allclose(of_weight[:3, 1, 0], miss * [30, 1e4, 0], 1e-6)
    assert np.isfinite(of_weight[:3]).all()
    assert np.isnan(losses[3:]).all()
    assert np.isnan(of_hidden[3:]).any(1).all()


def test_no_tokens_and_two_dtypes():
    hidden, weight = jnp.zeros((0, 7), jnp.bfloat16), ARRAYS[1]
    losses, backward = jax.vjp(lambda *x: linear_cross_entropy(*x, LABELS[:0, 0]), hidden, weight)
    assert (losses.shape, losses.dtype) == ((0,), jnp.float32)
    assert not backward(losses)[1].any()


SAVING_PRODUCTS = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: f, id="the loss"),
        pytest.param(jax.grad, id="grad"),
        pytest.param(lambda f: jax.value_and_grad(SAVING_PRODUCTS(f)), id="a checkpoint policy"),
        *(
            pytest.param(TRANSFORMS[x], id=x)
            for x in ("vmap of grad", "grad of vmap", "checkpoint")
        ),
        pytest.param(TRANSFORMS["grad of vmap over heads"], id="several heads"),
    ],
)
def test_the_logits_never_exist(transform):
    shapes = (3, 2048, 16), (100_000, 16), (100_000,)
    arrays = tuple(jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes)
    step = jit(transform(loss_of(linear_cross_entropy, **ALL_OPTIONS)))
    program = step.lower(arrays, jax.ShapeDtypeStruct((3, 2048), jnp.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.1 * 4 * 3 * 2048 * 100_000


def test_every_pass_has_the_precision_of_the_call():
    def loss(arrays, labels):
        with jax.default_matmul_precision("highest"):
            return loss_of(linear_cross_entropy)(arrays, labels)

    text = jax.jit(jax.grad(loss)).lower(ARRAYS, LABELS).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 4  # The logits twice, and one product for each of the two gradients.
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"weight": ARRAYS[1].T}, ValueError, r"\[vocabulary, 7\].*pass its transpose"),
        ({"weight": ARRAYS[1][:0]}, ValueError, "not empty"),
        ({"weight": np.ones((9, 7), np.int8)}, TypeError, "weight must be a float"),
        ({"labels": LABELS[:, 1:]}, ValueError, r"got \(3, 5, 7\) and \(3, 4\)"),
        ({"labels": ARRAYS[0][..., 0]}, TypeError, "labels must be integers"),
        ({"bias": ARRAYS[2][None]}, ValueError, r"bias must have the shape \(2100,\)"),
        ({"softcap": 0}, ValueError, "softcap must be above 0"),
        ({"logit_scale": np.inf}, ValueError, "logit_scale must be finite"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be at most 1"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be a static integer or None"),
    ],
)
def test_a_mistake(changes, error, words):
    with pytest.raises(error, match=words):
        linear_cross_entropy(
            **{"hidden": ARRAYS[0], "weight": ARRAYS[1], "labels": LABELS} | changes
        )


def test_a_learned_scale_is_refused_with_its_cure():
    with pytest.raises(TypeError, match=r"logit_scale must be known.*multiply hidden"):
        jax.grad(lambda x: linear_cross_entropy(*ARRAYS[:2], LABELS, logit_scale=x).sum())(1.0)
