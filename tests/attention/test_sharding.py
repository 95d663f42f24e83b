"""Examples and heads sharded over CPU devices equal one device's result, with no gather."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

CASE = Case(
    batch=(4,),
    queries=9,
    keys=11,
    heads=8,
    key_heads=4,
    dim=16,
    bias="hts",
    mask="bts",
    lengths=True,
    sinks=True,
    options={"dropout_rate": 0.2, "is_causal": True},
)
PER_EXAMPLE = (
    "query",
    "key",
    "value",
    "loss_weights",
    "mask",
    "query_seq_lengths",
    "key_value_seq_lengths",
)

back_ends = pytest.mark.parametrize("name", ["cpu", "cuda_emulator", "xla"])
mesh_kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
splits = pytest.mark.parametrize(("examples", "heads"), [("x", None), (None, "y"), ("x", "y")])


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def specs_of(arrays, examples, heads, key_heads):
    specs = {
        "query": P(examples, None, heads),
        "loss_weights": P(examples, None, heads),
        "key": P(examples, None, key_heads),
        "value": P(examples, None, key_heads),
        "bias": P(None, heads if arrays["bias"].shape[1] > 1 else None),
        "sinks": P(heads),
        "dropout_key": P(),
    }
    return {name: specs.get(name, P(examples)) for name in arrays}


def per_example(function):
    def apply(arrays):
        axes = {name: 0 if name in PER_EXAMPLE else None for name in arrays}
        return jax.vmap(function, (axes,))(arrays)

    return apply


def place(arrays, mesh, specs):
    return jax.device_put(arrays, {n: NamedSharding(mesh, spec) for n, spec in specs.items()})


def assert_same_results(*both):
    both = jax.device_get(both)
    for x in both:
        x["log_sum_exp"] = np.maximum(x["log_sum_exp"], -10)  # Padded queries have -inf.
    assert_close(*both)


def assert_equals_one_device(
    function, sharded_function, arrays, mesh, specs, name, gathered=frozenset()
):
    expected = jax.device_get(jax.jit(function)(arrays))
    with jax.set_mesh(mesh):
        placed = place(arrays, mesh, specs)
        program = jax.jit(sharded_function).lower(placed).compile()
        results = program(placed)
    text = program.as_text()
    assert set(re.findall(r"\[([\d,]*)\]\S* all-gather", text)) == gathered
    assert "all-to-all" not in text
    assert cases.kernel_calls(text) == [name] * 2 * (name != "xla")
    for result in ("out", "query"):
        assert results[result].sharding.is_equivalent_to(placed["query"].sharding, 4)
    assert_same_results(results, expected)


def problem(name, case=CASE):
    arrays, options = cases.split(case.arguments())
    return functools.partial(cases.results_of, **options, implementation=name), arrays


@back_ends
@mesh_kinds
@splits
@pytest.mark.parametrize("wrap", [lambda f: f, per_example], ids=["grad", "vmap_grad"])
@pytest.mark.sampled(16)
def test_under_jit(name, kind, examples, heads, wrap):
    function, arrays = problem(name)
    specs = specs_of(arrays, examples, heads, heads)
    assert_equals_one_device(wrap(function), wrap(function), arrays, mesh_of(kind), specs, name)


@back_ends
@mesh_kinds
@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.sampled(8)
def test_more_shards_than_key_heads(name, kind, key_heads):
    # Left to itself, XLA sums the replicated keys' gradients in two steps, one of them a gather.
    gathered = {"2,11,2,16"} if (name, key_heads) == ("xla", 2) else set()
    function, arrays = problem(name, dataclasses.replace(CASE, key_heads=key_heads, bias="ts"))
    specs = specs_of(arrays, "x", "y", None)
    assert_equals_one_device(function, function, arrays, mesh_of(kind), specs, name, gathered)


@back_ends
def test_a_mesh_with_both_kinds_of_axis(name):
    function, arrays = problem(name)
    mesh = jax.make_mesh(
        (2, 4), ("x", "y"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu")
    )
    assert_equals_one_device(
        function, function, arrays, mesh, specs_of(arrays, "x", "y", "y"), name
    )


@back_ends
@mesh_kinds
@pytest.mark.sampled(6)
def test_shard_map_over_examples_with_heads_left_to_the_compiler(name, kind):
    function, arrays = problem(
        name, dataclasses.replace(CASE, sinks=False, bias="bhts", options={})
    )
    mesh, specs = mesh_of(kind), specs_of(arrays, "x", "y", "y") | {"bias": P("x", "y")}
    sharded = jax.shard_map(
        function, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}
    )
    expected = jax.jit(function)(arrays)
    with jax.set_mesh(mesh):
        results = jax.jit(sharded)(place(arrays, mesh, specs))
    assert_same_results(results, expected)


@mesh_kinds
def test_a_mesh_that_only_the_arrays_know(kind):
    function, arrays = problem("cpu")
    mesh = mesh_of(kind)
    specs = specs_of(arrays, "x", "y", "y")
    placed = place(arrays, mesh, specs)
    assert "all-gather" not in jax.jit(function).lower(placed).compile().as_text()
    assert_close(jax.jit(function)(placed)["bias"], function(arrays)["bias"])


@mesh_kinds
@pytest.mark.parametrize("name", ["cpu", "xla"])
@pytest.mark.parametrize("wrap", [lambda f: f, per_example], ids=["grad", "vmap_grad"])
@pytest.mark.sampled(8)
def test_parameters_that_were_never_placed_on_the_mesh(name, kind, wrap):
    function, arrays = problem(name)
    mesh, examples = mesh_of(kind), {n: arrays[n] for n in PER_EXAMPLE}
    placed = arrays | place(examples, mesh, dict.fromkeys(examples, P("x")))
    expected = jax.jit(wrap(function))(arrays)
    with jax.set_mesh(mesh):
        results = jax.jit(wrap(function))(placed)
    assert_same_results(results, expected)


@back_ends
@mesh_kinds
def test_a_sharded_length_is_gathered_and_right(name, kind):
    mesh, x = mesh_of(kind), Case(queries=8).arguments()["query"]
    attend = functools.partial(jaxattn.dot_product_attention, is_causal=True, implementation=name)
    function = jax.jit(jax.grad(lambda x: jnp.sin(attend(x, x, x)).sum()))
    expected = jax.device_get(function(x))
    with jax.set_mesh(mesh):
        assert_close(
            jax.device_get(function(jax.device_put(x, NamedSharding(mesh, P("x", "y"))))), expected
        )


@back_ends
@splits
@pytest.mark.sampled(6)
def test_under_shard_map(name, examples, heads):
    function, arrays = problem(name, dataclasses.replace(CASE, options={"is_causal": True}))
    mesh, specs = mesh_of(AxisType.Explicit), specs_of(arrays, examples, heads, heads)

    def per_shard(arrays):
        if examples:  # Or JAX itself sums a replicated operand's gradient over the shards.
            arrays |= {
                n: jax.lax.pcast(arrays[n], examples, to="varying") for n in ("bias", "sinks")
            }
        return per_example(function)(arrays)

    rows = P(examples, None, heads)
    out_specs = dict.fromkeys(("out", "log_sum_exp", "query", "key", "value"), rows)
    out_specs |= {"bias": rows, "sinks": P(examples, heads)}
    sharded = jax.shard_map(per_shard, mesh=mesh, in_specs=(specs,), out_specs=out_specs)
    assert_equals_one_device(per_example(function), sharded, arrays, mesh, specs, name)


@back_ends
def test_grad_through_shard_map_with_replicated_keys(name):
    arguments = Case(batch=(), queries=8).arguments()
    inputs = [arguments[n] for n in ("query", "key", "value")]
    attend = functools.partial(jaxattn.dot_product_attention, implementation=name)
    mesh = mesh_of(AxisType.Auto)
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=(P("y"), P(), P()), out_specs=P("y"))
    actual, expected = (
        jax.jit(jax.grad(lambda x, f=f: jnp.sin(f(*x)).sum()))(inputs) for f in (sharded, attend)
    )
    assert_close(actual, expected)


def loss_with_functions(table, x, ids, name, change):
    return jaxattn.dot_product_attention(
        *[x] * 3,
        score_mod=lambda s, b, h, q, k: change(s) + table[h, q - k],
        mask_mod=lambda b, h, q, k: ids[q] == ids[k],
        implementation=name,
    ).var()


@pytest.mark.sampled(18)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
@pytest.mark.parametrize(
    ("name", "change"),
    [("cpu", jnp.tanh), ("xla", jnp.tanh), ("xla", jnp.sin)],
    ids=["cpu", "xla", "unfused"],
)
def test_functions_and_what_they_capture_follow_the_shards(kind, name, change):
    x = CASE.arguments()["query"]
    arrays = x[0, 0], x, np.int32(x[:, :, 0, 0] > 0)
    loss = functools.partial(loss_with_functions, name=name, change=change)
    grads = jax.vmap(jax.grad(loss), (None, 0, 0))
    expected = jax.device_get(jax.jit(grads)(*arrays))
    mesh, specs = mesh_of(AxisType.Auto if kind == "shard_map" else kind), (P(), P("x"), P("x"))

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P("x"))
    def on_each_shard(table, *others):
        return grads(jax.lax.pcast(table, "x", to="varying"), *others)

    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
        program = jax.jit(on_each_shard if kind == "shard_map" else grads).lower(*placed).compile()
        assert_close(jax.device_get(program(*placed)), expected)
    assert "all-gather" not in program.as_text()
