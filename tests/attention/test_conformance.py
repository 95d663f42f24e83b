"""One suite for every back end, against the float64 loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.attention.support import EVERYTHING, LONG
from tests.support import assert_conforms, assert_same_bits, assert_within_tolerance

CAUSAL = {"is_causal": True}


def vary(case, **changes):
    return dataclasses.replace(case, **changes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "case",
    [Case(), vary(LONG, options=CAUSAL), EVERYTHING],
    ids=["plain", "long_causal", "everything"],
)
@pytest.mark.sampled(8)
def test_dtypes(implementation, case, dtype):
    assert_conforms(vary(case, dtype=dtype), implementation)


FEATURES = {
    "default_precision": Case(options={"precision": None}),
    "no_batch": Case(batch=()),
    "three_batch_axes": Case(batch=(2, 3, 4), queries=5, keys=7),
    "batch_equals_lengths_and_heads": Case(
        batch=(5,), queries=5, keys=5, heads=5, key_heads=5, bias="bhts"
    ),
    "one_key": Case(keys=1),
    "one_query": Case(queries=1, keys=200),
    "multi_query": Case(key_heads=1),
    "scale": Case(options={"scale": 0.7}),
    "negative_scale": Case(options={"scale": -0.3}),
    "lengths": vary(LONG, batch=(3,), lengths=True),
    "window": vary(LONG, options={"local_window_size": (70, 9)}),
    "symmetric_window": Case(options={"local_window_size": 3}),
    "window_past_the_query": Case(options={"local_window_size": (-2, 6)}),
    "offset_per_example": Case(options={"query_offset": np.array([8, -30], np.int32), **CAUSAL}),
    "extreme_offsets": Case(
        options={"query_offset": np.array([2**31 - 1, -(2**31)], np.int32), **CAUSAL}
    ),
    "huge_window": Case(options={"local_window_size": (2**31 - 1, 2**50), "query_offset": -5}),
    "segments": Case(segments=True),
    "dropout": vary(LONG, options={"dropout_rate": 0.5}),
    "softcap": Case(options={"softcap": 1.5, "scale": 1.0}),
    "wide_softcap": Case(options={"softcap": 500.0}),
    "sinks": Case(sinks=True, lengths=True),
    "value_dim": Case(dim=48, value_dim=16),
    "float32_bias_beside_bfloat16": Case(dtype="bfloat16", bias="hts", bias_dtype="float32"),
    "bfloat16_bias_beside_float32": Case(bias="hts", bias_dtype="bfloat16"),
}


@pytest.mark.parametrize("case", FEATURES.values(), ids=FEATURES)
@pytest.mark.sampled(4)
def test_features(implementation, case):
    assert_conforms(case, implementation)


@pytest.mark.parametrize("axes", ["bhts", "hts", "bts", "bhs", "ts", "s", "bht", ""])
@pytest.mark.sampled(4)
def test_bias_and_mask_broadcast_on_any_axis(implementation, axes):
    case = Case(queries=70, keys=135, heads=4, key_heads=2, bias=axes, mask=axes, sinks=True)
    assert_conforms(case, implementation)


def test_a_bias_that_is_the_same_for_all_keys_has_no_gradient(implementation):
    assert_conforms(Case(bias="ht"), implementation)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dim", [1, 7, 40, 64, 80, 96, 128, 160, 256])
@pytest.mark.sampled(4)
def test_head_dims(implementation, dim, dtype):
    """The emulator has the 99 KB of shared memory of an RTX 3090."""
    assert_conforms(
        Case(batch=(), queries=35, keys=70, heads=2, key_heads=1, dim=dim, dtype=dtype),
        implementation,
    )


@pytest.mark.parametrize("window", [None, (3, 1)])
@pytest.mark.parametrize("bottom_right", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (1, 130)])
@pytest.mark.sampled(4)
def test_causal_with_unequal_lengths(implementation, queries, keys, bottom_right, window):
    options = {
        "query_offset": bottom_right * (keys - queries),
        "local_window_size": window,
        **CAUSAL,
    }
    assert_conforms(Case(queries=queries, keys=keys, options=options), implementation)


@pytest.mark.parametrize(("offset", "seen"), [(0, [1, 2]), (3, [4, 5]), (-1, [0, 1])])
def test_causal_alignment_by_hand(implementation, offset, seen):
    zeros, one_hot = jnp.zeros((5, 1, 32)), jnp.eye(5, 32)[:, None]
    out = jaxattn.dot_product_attention(
        zeros[:2],
        zeros,
        one_hot,
        query_offset=offset,
        **CAUSAL,
        precision="highest",
        implementation=implementation,
    )
    expected = [[1 / n if j < n else 0 for j in range(32)] for n in seen]
    np.testing.assert_allclose(out[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_empty_rows_give_zeros(implementation, hidden_by):
    arguments = Case(batch=(3,), keys=200).arguments()
    visible = np.ones((3, 1, 37, 200), bool)
    visible[0, :, 5] = False
    visible[1, ..., :128] = False
    arguments[hidden_by] = (
        visible if hidden_by == "mask" else np.where(visible, 0, -np.inf).astype("f4")
    )
    arguments["key_value_seq_lengths"] = np.array([200, 200, 0], np.int32)
    results = assert_conforms(arguments, implementation)
    for name in ("out", "query"):
        assert not results[name][0, 5].any()
        assert not results[name][2].any()
    for name in ("key", "value"):
        assert not results[name][1, :128].any()
        assert not results[name][2].any()
    assert (results["log_sum_exp"][2] == -np.inf).all()


def test_a_large_finite_bias_is_arithmetic_and_not_a_mask(implementation):
    arguments = Case(bias="bts").arguments()
    arguments["bias"][0, :, 3] = np.finfo(np.float32).min
    arguments["bias"][1, ..., :20] = np.finfo(np.float32).min
    results = assert_conforms(arguments, implementation)
    mean_value = arguments["value"][0].mean(axis=0).repeat(2, axis=0)
    np.testing.assert_allclose(results["out"][0, 3], mean_value, atol=1e-6)


def test_huge_logits_stay_finite(implementation):
    arguments = Case().arguments()
    arguments["query"] *= 1e5
    arguments["key"] *= 1e5
    arrays, options = cases.split(arguments)
    # Optimised, because it is a fused multiply-subtract that would overflow the exponential.
    results = jax.jit(
        lambda x: cases.results_of(x, **options, implementation=implementation),
        compiler_options={"xla_backend_optimization_level": 3},
    )(arrays)
    assert all(np.isfinite(x).all() for x in results.values())
    assert_within_tolerance(
        {name: results[name] for name in ("out", "value")}, arguments, implementation
    )


@pytest.mark.parametrize("case", [Case(lengths=True), EVERYTHING], ids=["plain", "everything"])
def test_nan_in_padding_affects_nothing(implementation, case):
    clean = vary(case, bias=case.bias and "bhts").arguments()
    dirty = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in clean.items()}
    for i, (t, s) in enumerate(
        zip(clean["query_seq_lengths"], clean["key_value_seq_lengths"], strict=True)
    ):
        dirty["query"][i, t:] = dirty["loss_weights"][i, t:] = np.nan
        dirty["key"][i, s:] = dirty["value"][i, s:] = np.nan
        if case.bias:
            dirty["bias"][i, :, t:] = dirty["bias"][i, :, :, s:] = np.nan
    assert np.isnan(dirty["query"]).any()
    assert np.isnan(dirty["key"]).any()
    actual, expected = cases.run(dirty, implementation), cases.run(clean, implementation)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


@pytest.mark.parametrize(
    "case",
    [
        Case(keys=150, mask="bs"),
        Case(keys=150, key_heads=6, mask="bhs"),
        vary(EVERYTHING, mask="bs"),
    ],
    ids=["shared", "per_head", "everything"],
)
def test_nan_under_a_padding_mask_affects_nothing(implementation, case):
    clean = case.arguments()
    clean["mask"][0, ..., -9:] = clean["mask"][1, ..., :9] = False
    visible = np.moveaxis(clean["mask"], -1, -3)
    dirty = clean | {
        name: np.where(visible, clean[name], clean[name].dtype.type(poison))
        for name, poison in (("key", np.nan), ("value", np.inf))
    }
    expected = assert_conforms(clean, implementation)
    for name, x in cases.run(dirty, implementation).items():
        np.testing.assert_array_equal(x, expected[name], err_msg=name)


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_a_visible_nan_is_not_swallowed(implementation, name):
    arguments = Case().arguments()
    arguments[name][1, 4, 0, 2] = np.nan
    results = cases.run(arguments, implementation)
    for x in (results["out"], results["query"], results["key"]):
        assert np.isnan(np.asarray(x)[1]).any()
        assert np.isfinite(np.asarray(x)[0]).all()


def test_lengths_outside_the_sequence_are_clamped(implementation):
    lengths = np.array([-3, 1000], np.int32)
    options = {"query_seq_lengths": lengths[::-1], "key_value_seq_lengths": np.abs(lengths)}
    assert_conforms(Case(options=options), implementation)
    assert_conforms(Case(options={"key_value_seq_lengths": lengths}), implementation)


@pytest.mark.parametrize(
    "case", [vary(LONG, options=CAUSAL), EVERYTHING], ids=["long_causal", "everything"]
)
def test_the_same_call_gives_the_same_bits(implementation, case):
    assert_same_bits(*(cases.run(case.arguments(), implementation) for _ in range(2)))


@pytest.mark.parametrize(
    "empty",
    [
        {"batch": (0,)},
        {"queries": 0},
        {"keys": 0},
        {"heads": 0},
        {"heads": 0, "key_heads": 0},
        {"dim": 0},
    ],
    ids=str,
)
def test_zero_sized_inputs(implementation, empty):
    arrays, options = cases.split(Case(bias="hts", sinks=True, **empty).arguments())
    results = cases.results_of(arrays, **options, implementation=implementation)
    assert results["out"].shape == arrays["loss_weights"].shape
    assert not results["out"].any()
    for name in ("query", "key", "value", "bias", "sinks"):
        assert results[name].shape == arrays[name].shape
        assert not results[name].any()


@pytest.mark.slow
def test_more_than_65535_pairs(implementation):
    arguments = Case(batch=(1030,), queries=2, keys=3, heads=64, key_heads=64, dim=8).arguments()
    last = {name: x[-1:] if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    if implementation != "cuda_emulator":
        results = cases.run(arguments, implementation)
    else:  # It has time for that many blocks only in one pass, and if most find nothing to do.
        del arguments["loss_weights"]
        lengths = np.where(np.arange(1030) == 1029, 2, 0)
        results = {
            "out": jaxattn.dot_product_attention(
                **arguments, query_seq_lengths=lengths, implementation=implementation
            )
        }
    assert_within_tolerance({name: x[-1:] for name, x in results.items()}, last, implementation)
