"""Per-example gradients: right, isolated, and in one call."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.support import assert_close, assert_same_bits, assert_within_tolerance, kernel_calls

SMALL = Case(queries=5, keys=7, heads=4, key_heads=2, dim=8, bias="hts", mask="bts")
OPERANDS = ("query", "key", "value", "bias", "mask")
SUBSETS = [s for n in range(1, 6) for s in itertools.combinations(OPERANDS, n)]


def examples_of(case, mapped, count=3):
    """Each example's arguments. They differ only in `mapped`."""
    variants = [dataclasses.replace(case, seed=seed).arguments() for seed in range(count)]
    return [variants[0] | {name: variant[name] for name in mapped} for variant in variants]


def batched(examples, mapped, implementation, axis=0):
    """A vmapped function, and its argument."""
    arrays, options = cases.split(examples[0])
    arrays |= {name: jnp.stack([example[name] for example in examples], axis) for name in mapped}
    axes = {name: axis if name in mapped else None for name in arrays}
    one = functools.partial(cases.results_of, **options, implementation=implementation)
    return jax.vmap(one, (axes,)), arrays


def assert_equals_the_loop(case, mapped, implementation, axis=0, count=3):
    examples = examples_of(case, mapped, count)
    function, arrays = batched(examples, mapped, implementation, axis)
    program = jax.jit(function).lower(arrays).compile()
    assert cases.kernel_calls(program.as_text()) == [implementation] * 2 * (implementation != "xla")
    results = jax.device_get(program(arrays))
    for i, example in enumerate(examples):
        assert_within_tolerance(
            {name: x[i] for name, x in results.items()}, example, implementation
        )


@pytest.mark.parametrize("mapped", SUBSETS, ids="-".join)
@pytest.mark.sampled(6)
def test_every_mapped_subset(implementation, mapped):
    assert_equals_the_loop(SMALL, mapped, implementation)


@pytest.mark.parametrize(
    "name",
    [
        "query_seq_lengths",
        "key_value_seq_lengths",
        "query_segment_ids",
        "key_segment_ids",
        "sinks",
        "dropout_key",
        "loss_weights",
    ],
)
@pytest.mark.sampled(6)
def test_mapping_any_other_operand_alone(implementation, name):
    case = dataclasses.replace(
        SMALL, lengths=True, segments=True, sinks=True, options={"dropout_rate": 0.3}
    )
    assert_equals_the_loop(case, [name], implementation)


def test_mapped_offset(implementation):
    examples = [
        SMALL.arguments() | {"is_causal": True, "query_offset": np.array(i, np.int32)}
        for i in (2, 0, -1)
    ]
    function, arrays = batched(examples, ["query_offset"], implementation)
    results = function(arrays)
    for i, example in enumerate(examples):
        assert_within_tolerance(
            {name: x[i] for name, x in results.items()}, example, implementation
        )


def test_in_axes_1(implementation):
    assert_equals_the_loop(SMALL, ["query", "value", "bias"], implementation, axis=1)


def test_vmap_size_equals_every_other_size(implementation):
    case = Case(batch=(4,), queries=4, keys=4, heads=4, key_heads=4, dim=4, bias="hts")
    assert_equals_the_loop(case, ["key"], implementation, count=4)


@pytest.mark.parametrize("axes", ["ts", "s"])
def test_mapped_masks_with_grouped_heads(implementation, axes):
    assert_equals_the_loop(dataclasses.replace(SMALL, mask=axes), ["mask"], implementation)


def test_a_shared_float32_bias_beside_bfloat16_gets_a_gradient_per_example(implementation):
    case = Case(batch=(1,), dtype="bfloat16", bias="hts", bias_dtype="float32")
    assert_equals_the_loop(case, ["query", "key", "value"], implementation)


def test_nested_vmap_over_different_operands(implementation):
    levels = [("query", 2), ("key", 3), ("bias", 2)]
    variants = [dataclasses.replace(SMALL, seed=seed).arguments() for seed in range(3)]
    arrays, options = cases.split(variants[0])
    function = functools.partial(cases.results_of, **options, implementation=implementation)
    for mapped, size in reversed(levels):
        function = jax.vmap(function, ({name: 0 if name == mapped else None for name in arrays},))
        arrays[mapped] = np.stack([variant[mapped] for variant in variants[:size]])
    assert kernel_calls(function, arrays) == [implementation] * 2 * (implementation != "xla")
    results = jax.device_get(function(arrays))
    for index in np.ndindex(2, 3, 2):
        example = variants[0] | {
            name: variants[i][name] for (name, _), i in zip(levels, index, strict=True)
        }
        assert_within_tolerance(
            {name: x[index] for name, x in results.items()}, example, implementation
        )


@pytest.mark.parametrize("count", [1, 40])
def test_one_forward_and_one_backward_call_with_no_copy_of_shared_operands(fused, count):
    query = jnp.ones((count, 5, 4, 8))
    key = value = jnp.ones((301, 2, 8))

    def loss(query, key, value):
        return jnp.sin(jaxattn.dot_product_attention(query, key, value, implementation=fused)).sum()

    function = jax.vmap(jax.grad(loss), (0, None, None))
    assert kernel_calls(function, query, key, value) == [fused, fused]
    calls = [
        line
        for line in jax.jit(function).lower(query, key, value).as_text().splitlines()
        if "@jaxattn" in line
    ]
    for operands in (line.rsplit(" : (", 1)[1].split(") ->")[0] for line in calls):
        assert operands.count("tensor<1x301x2x8xf32>") == 2


def test_grad_of_vmap_sums_over_a_shared_operand(implementation):
    examples = examples_of(SMALL, ["query"])
    function, arrays = batched(examples, ["query"], implementation)
    per_example = function(arrays)

    def total(inputs):
        def attend(query):
            shared = {name: inputs[name] for name in ("key", "value", "bias")}
            return jaxattn.dot_product_attention(
                query,
                **shared,
                mask=arrays["mask"],
                precision="highest",
                implementation=implementation,
            )

        return jnp.sum(arrays["loss_weights"][None] * jnp.sin(jax.vmap(attend)(inputs["query"])))

    grads = jax.grad(total)({name: arrays[name] for name in OPERANDS[:4]})
    assert_close(
        grads, {n: per_example[n] if n == "query" else per_example[n].sum(0) for n in grads}
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_one_example_cannot_change_another(implementation, poison):
    case = Case(batch=(1,), bias="hts", sinks=True, options={"dropout_rate": 0.2})
    mapped = ["query", "key", "value", "loss_weights", "dropout_key"]
    function, arrays = batched(examples_of(case, mapped), mapped, implementation)
    function = jax.jit(function)
    clean = jax.device_get(function(arrays))
    dirty = jax.device_get(
        function(arrays | {name: arrays[name].at[1].set(poison) for name in mapped[:4]})
    )
    assert not np.array_equal(dirty["out"][1], clean["out"][1])
    assert_same_bits(*({name: x[::2] for name, x in results.items()} for results in (dirty, clean)))


def test_vmap_over_nothing(implementation):
    function, arrays = batched(examples_of(SMALL, ["query"]), ["query"], implementation)
    results = function(arrays | {"query": arrays["query"][:0]})
    assert results["key"].shape == (0, *arrays["key"].shape)
    assert results["bias"].shape == (0, *arrays["bias"].shape)
