"""Clipping through `linear_cross_entropy` equals the loop on a plain head, in far less memory."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn import linear_cross_entropy
from tests.clipping import gpu_models, heads
from tests.clipping.heads import ALL_OPTIONS, VOCABULARY, plain
from tests.clipping.support import Loop, compile_sum, flat, held_whole, jit, norm, normal, widen
from tests.clipping.test_factored import ask, assert_answers_equal_loop
from tests.clipping.test_sharding import mesh_of, on_each_device, put

SIZE, WIDTH = 5, 12
# With fewer tokens than the width, norms come from Gram matrices, and otherwise from formed tiles.
LENGTHS = pytest.mark.parametrize("tokens", [4, 13], ids=["Gram matrices", "formed tiles"])


@functools.cache
def case(kind, tokens, size=SIZE):
    params, batch = heads.inputs(kind, size, tokens, WIDTH)
    loop = Loop(heads.model(kind, plain, **ALL_OPTIONS), params, batch)
    return heads.model(kind, linear_cross_entropy, **ALL_OPTIONS), params, batch, loop


def assert_each_parameter_equals_loop(loop, result, share=1e-4):
    loop.check(result, share=share)
    for name, expected in loop.clipped_sum(loop.median).items():
        assert norm(widen(result.grads[name]) - expected) <= share * norm(expected)


@pytest.mark.slow
@LENGTHS
@pytest.mark.parametrize(
    ("kind", "microbatch_size"), [("frozen", None), ("trained", 2), ("tied", None), ("tied", 1)]
)
def test_a_clipped_sum(kind, microbatch_size, tokens):
    loss, params, batch, loop = case(kind, tokens)
    program = compile_sum(loss, params, batch, microbatch_size=microbatch_size)
    assert_each_parameter_equals_loop(loop, program(params, batch, loop.median))


@pytest.mark.slow
@LENGTHS
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("machine", [contextlib.nullcontext, gpu_models.gpu_branch])
def test_16_bits_are_as_exact_as_with_a_plain_head(machine, dtype, tokens):
    _, params, batch, loop = case("tied", tokens)

    def error(cross_entropy):
        loss = heads.model("tied", cross_entropy, dtype, **ALL_OPTIONS)
        found = compile_sum(loss, params, batch)(params, batch, loop.median).grads
        return norm(widen(found["table"]) - loop.clipped_sum(loop.median)["table"])

    with machine():
        assert error(linear_cross_entropy) <= 2 * error(plain)


def twice(f, params, hidden, labels):
    table = params["table"]
    return f(hidden, table, labels) * f(jnp.sin(hidden[:, 1:]), table, labels[:, :-1]).sum()


def in_a_scan(f, params, hidden, labels):
    return lax.map(lambda x: f(x[0], params["table"], x[1]), (hidden[0], labels[0]))


def with_more_rows(f, params, hidden, labels):
    return f(hidden, jnp.concatenate([normal(0, 9, WIDTH), params["table"]]), labels)


def with_more_columns(f, params, hidden, labels):
    weight = jnp.concatenate([normal(0, VOCABULARY, 2), params["table"]], 1)
    return f(jnp.concatenate([hidden[..., :2], hidden], -1), weight, labels)


# Each use, and whether it holds every example's gradient of the table.
USES = {
    "twice": (twice, False),
    "beside a product": (
        lambda f, p, h, y: f(h, p["table"], y) + jnp.sin(h[:, 0] @ p["table"].T).mean(),
        False,
    ),
    "under vmap": (lambda f, p, h, y: jax.vmap(f, (1, None, 1))(h, p["table"], y), False),
    "in a checkpoint": (lambda f, p, h, y: jax.checkpoint(f)(h, p["table"], y), False),
    "with more columns": (with_more_columns, False),
    "with more rows": (with_more_rows, True),
    "in a scan": (in_a_scan, True),
    "with the example's own weight": (lambda f, p, h, y: f(h, p["table"] + h.mean(), y), True),
    "with the example's own bias": (
        lambda f, p, h, y: f(h, p["table"], y, bias=h.mean() * normal(0, VOCABULARY)),
        True,
    ),
}


@pytest.mark.slow
@pytest.mark.usefixtures("lenient_promotion")
@pytest.mark.parametrize("tokens", [3, 13])
@pytest.mark.parametrize("name", USES)
def test_a_use_of_the_head(name, tokens):
    use, is_held_whole = USES[name]

    def loss(cross_entropy, params, batch):
        hidden = jnp.tanh(params["table"][batch["tokens"]] @ params["w"])
        return jnp.log(use(cross_entropy, params, hidden, batch["labels"]).sum())

    params, batch = heads.inputs("tied", SIZE, tokens, WIDTH)
    loop = Loop(functools.partial(loss, plain), params, batch)
    program = compile_sum(functools.partial(loss, linear_cross_entropy), params, batch)
    assert_each_parameter_equals_loop(loop, program(params, batch, loop.median))
    assert is_held_whole or "table" not in held_whole(program, params, SIZE)


@pytest.mark.slow
@LENGTHS
def test_factored_gradients(tokens):
    loss, params, batch, loop = case("tied", tokens)
    direction, weights = jax.tree.map(np.cos, params), normal(8, SIZE)
    grads = pickle.loads(
        pickle.dumps(jit(functools.partial(jaxattn.factored_grads, loss))(params, batch))
    )
    assert sum(x.size for x in jax.tree.leaves(grads)) < 1.2 * params["table"].size
    found, projected = jit(lambda x: (ask(x, direction, weights), x.project(9)))(grads)
    assert_answers_equal_loop(found, loop, direction, weights)

    def linear(params, gradient):
        return sum((params[name] * x[0]).sum() for name, x in gradient.items())

    whole = jax.tree.map(lambda *x: np.float32(x), *loop.grads)
    expected = jit(lambda: jaxattn.factored_grads(linear, params, whole).project(9))()
    np.testing.assert_allclose(projected, expected, atol=1e-4 * loop.norms.max())


@pytest.mark.sampled(6)
@LENGTHS
@pytest.mark.parametrize("machine", ["cpu float32", "gpu float32", "gpu bfloat16"])
def test_no_example_adds_more_than_the_clip_norm(machine, tokens):
    """Two halves of each example cancel, more and more. The last examples are not finite."""
    machine, dtype = machine.split()

    def loss(weight, batch):
        hidden = batch["hidden"] + weight[batch["labels"]] / 9
        arrays = hidden.astype(dtype), weight.astype(dtype), batch["labels"]
        return (linear_cross_entropy(*arrays, **ALL_OPTIONS) * batch["signs"]).sum()

    gaps = np.float32([1, 0.5, 0.3, 0.2, 0.1, 1e-2, 1e-4, 1, 1, 1])[:, None]
    size, half = len(gaps), (tokens + 1) // 2
    hidden, labels = normal(0, size, half, WIDTH), np.abs(heads.labels(1, size, half))
    batch = {"hidden": np.tile(hidden, (1, 2, 1)), "labels": np.tile(labels, 2)}
    batch["signs"] = np.repeat(np.c_[np.ones_like(gaps), gaps - 1], half, 1)
    batch["hidden"][:7, half:] += 0.1 * gaps[:7, None] * normal(2, 7, half, WIDTH)
    batch["signs"][7] *= 1e25
    batch["hidden"][8, 0, 0], batch["labels"][9, 0] = np.nan, VOCABULARY
    weight, bound = normal(3, VOCABULARY, WIDTH), 1e-6

    with contextlib.ExitStack() as stack:
        for model in (gpu_models.gpu_branch, gpu_models.gpu_rounding) if machine == "gpu" else ():
            stack.enter_context(model())
        # Whether two passes round alike depends on the compiler, so it optimises as for users.
        clip = jax.jit(
            functools.partial(jaxattn.clipped_grad_sum, loss, max_grad_norm=bound),
            compiler_options={"xla_backend_optimization_level": 3 * (machine == "cpu")},
        )
        added = [
            norm(clip(weight, batch, is_padding=np.arange(size) != i).grads) for i in range(size)
        ]
        everyone = clip(weight, batch, is_padding=np.zeros(size, bool))
        finite = clip(weight, batch, is_padding=np.arange(size) > 7)
    assert all(0.998 * bound < x < (1 + 1e-6) * bound for x in added[:8]), added
    assert added[8:] == [0, 0]
    np.testing.assert_array_equal(np.isfinite(everyone.norms), np.arange(size) < 8)
    np.testing.assert_array_equal(everyone.grads, finite.grads)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("kind", ["frozen", "trained", "tied"])
@pytest.mark.parametrize(("size", "tokens"), [(32, 1024), (512, 48)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_neither_the_logits_nor_the_examples_gradients_exist(kind, size, tokens, wrap):
    vocabulary, width = 128_000, 64

    def loss(params, tokens):
        hidden = jnp.tanh(params["table"][tokens] @ params["w"])
        head = params["table"] if kind == "tied" else params["kernel"].T
        bias = {"bias": params["bias"]} if kind != "tied" and size < 100 else {}
        return linear_cross_entropy(hidden, head, tokens, **bias, **ALL_OPTIONS).mean()

    shapes = {"table": (vocabulary, width), "kernel": (width, vocabulary), "bias": (vocabulary,)}
    params = {k: jax.ShapeDtypeStruct(x, jnp.float32) for k, x in shapes.items()}
    params["w"] = jax.ShapeDtypeStruct((width, width), jnp.float32)
    wrt = {name: kind != "frozen" or name == "w" for name in params}
    batch = jax.ShapeDtypeStruct((size, tokens), jnp.int32)
    memory = compile_sum(wrap(loss), params, batch, wrt=wrt).memory_analysis().temp_size_in_bytes
    logits, gradients = 4 * size * tokens * vocabulary, 4 * size * vocabulary * width
    assert memory < min(0.06 * logits, 0.9 * gradients)


@pytest.mark.slow
@LENGTHS
@pytest.mark.parametrize("kind", ["auto", "explicit", "explicit vocabulary", "shard_map"])
def test_on_a_mesh(kind, tokens):
    loss, params, batch, loop = case("trained", tokens, 4)
    mesh = mesh_of(AxisType.Auto if kind == "auto" else AxisType.Explicit, (2, 2))

    def step(params, batch):
        grads, *rest = jaxattn.clipped_grad_sum(loss, params, batch, max_grad_norm=loop.median)
        return lax.psum(grads, "x") if kind == "shard_map" else grads, *rest

    params, batch = put(params, mesh), put(batch, mesh, "x")
    if "vocabulary" in kind:
        params |= {"kernel": put(params["kernel"], mesh, None, "y")}
    run = on_each_device(step, mesh, P()) if kind == "shard_map" else jit(step)
    loop.check(run(params, batch))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_an_ordinary_gradient_on_a_mesh(kind):
    def gradient(cross_entropy):
        return jit(jax.grad(lambda *x: jnp.sin(cross_entropy(*x)).sum(), (0, 1)))

    mesh, arrays = mesh_of(kind, (2, 2)), (normal(0, 4, 3, 6), normal(1, VOCABULARY, 6))
    labels = heads.labels(2, 4, 3)
    found = gradient(linear_cross_entropy)(
        put(arrays[0], mesh, "x"), put(arrays[1], mesh, "y"), put(labels, mesh, "x")
    )
    np.testing.assert_allclose(flat(found), flat(gradient(plain)(*arrays, labels)), atol=1e-4)
    assert kind == AxisType.Auto or found[1].sharding.spec == P("y", None)


def test_the_engine():
    loss, params, batch, loop = case("tied", 13)
    options = {"batch_size": SIZE, "noise_multiplier": 0.0, "microbatch_size": 3}
    engine = jaxattn.dp.PrivacyEngine(batch, max_grad_norm=loop.median, **options)
    found = flat(engine.noisy_grads(loss, params)) * SIZE
    assert norm(found - flat(loop.clipped_sum(loop.median))) <= 1e-4 * loop.median
