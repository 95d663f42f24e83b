"""Every instruction set that this processor runs, and the threading."""

import concurrent.futures
import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._backends import cpu
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.attention.function_cases import CASES
from tests.attention.support import EVERYTHING, LONG
from tests.support import assert_conforms, assert_same_bits

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request, monkeypatch, fresh):
    monkeypatch.setenv("JAXATTN_CPU_ISA", request.param)
    x = jnp.zeros((1, 1, 1))
    assert f'"{request.param}"' in jax.jit(jaxattn.dot_product_attention).lower(x, x, x).as_text()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_instruction_set_conforms(dtype):
    for case in (EVERYTHING, LONG, Case(dim=7, value_dim=83)):
        assert_conforms(dataclasses.replace(case, dtype=dtype), "cpu")


def decoding(queries, group, **changes):
    sizes = {"queries": queries, "keys": 300, "heads": 2 * group, "key_heads": 2, "dim": 48}
    return Case(**sizes | changes)


WINDOW = {"local_window_size": (150, 0), "query_offset": 290}
PATHS = {
    # Up to eight query rows for each key head are multiplied along the head dim.
    "one_row": decoding(1, 1, dim=144, value_dim=240, lengths=True),
    "two_rows_in_a_window": decoding(2, 1, value_dim=112, options=WINDOW),
    "seven_rows_with_padding": decoding(1, 7, mask="bs", bias="bhs"),
    "seven_rows_of_float16": decoding(1, 7, dtype="float16"),
    "seven_rows_of_bfloat16": decoding(7, 1, dtype="bfloat16", options=WINDOW),
    "eight_rows_of_an_odd_dim": decoding(2, 4, dim=21),
    "few_rows_with_everything": dataclasses.replace(EVERYTHING, queries=3),
    "short_and_read_in_place": Case(queries=17, keys=19, key_heads=6, dim=64, value_dim=80),
    "the_widest_heads": Case(batch=(), queries=60, keys=140, heads=2, key_heads=1, dim=512),
    "wide_heads_in_decoding": decoding(1, 2, dim=512, value_dim=300, dtype="bfloat16"),
    # Both a chunk and a block of rows end between two heads of one query.
    "several_chunks": Case(
        batch=(),
        queries=165,
        keys=140,
        heads=5,
        key_heads=1,
        dim=16,
        bias="hts",
        lengths=True,
        options={"local_window_size": (50, 30), "dropout_rate": 0.2},
    ),
}


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
def test_each_path_through_the_kernels_conforms(case):
    assert_conforms(case, "cpu")


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("queries", [3, 20])
def test_the_backward_pass_rounds_as_the_forward_pass_does(queries):
    """Each row's weight is all on one key, so the logits' gradient is zero unless sums differ."""
    arguments = Case(queries=queries, keys=150, dim=80).arguments()
    for name in ("query", "key"):
        arguments[name] *= 1e5
    results = cases.run(arguments, "cpu")
    assert np.isfinite(results["value"]).all()
    assert not results["query"].any()
    assert not results["key"].any()


@pytest.mark.parametrize("hidden", [slice(0, 21), slice(140, 150), slice(283, 300)])
def test_decoding_reads_no_nan_under_a_padding_mask(hidden):
    clean = decoding(1, 2).arguments() | {"mask": np.ones(300, bool)}
    clean["mask"][hidden] = False
    visible = clean["mask"][:, None, None]
    dirty = {name: np.where(visible, clean[name], np.float32("nan")) for name in ("key", "value")}
    assert_same_bits(cases.run(clean | dirty, "cpu"), cases.run(clean, "cpu"))


@pytest.mark.parametrize(("queries", "heads"), [(1, 6), (1, 12), (500, 1)])
def test_an_output_does_not_depend_on_how_threads_share_the_rows(queries, heads):
    """One example alone is cut into smaller chunks than in a batch."""
    case = Case(batch=(9,), queries=queries, keys=4000, heads=heads, key_heads=1, dim=64)
    operands = operator.itemgetter("query", "key", "value")(case.arguments())
    attend = functools.partial(
        jaxattn.dot_product_attention, local_window_size=(3500, 0), query_offset=3700
    )
    assert_same_bits(attend(*(x[0] for x in operands)), attend(*operands)[0])


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_conversions_round_to_nearest_even(dtype):
    """Equal weights on two keys give the mean of adjacent values, which covers every tie."""
    bits = np.arange(2**16, dtype=np.uint16)
    pairs = np.stack([bits, bits + np.uint16(1), bits, bits]).view(dtype).reshape(2, 2, 256, 256)
    zeros = jnp.zeros((2, 2, 256, 1), dtype)
    out = np.asarray(jaxattn.dot_product_attention(zeros[:, :1], zeros, pairs), np.float32)[:, 0]
    with np.errstate(all="ignore"):
        wide = pairs.astype(np.float32)
        expected = (wide.sum(axis=1) / 2).astype(dtype).astype(np.float32)
    flushed = np.abs(wide).min(axis=1) < np.finfo(np.float32).tiny  # XLA flushes denormals.
    np.testing.assert_array_equal(out[~flushed], expected[~flushed])


def test_an_unknown_instruction_set_is_refused(monkeypatch, fresh):
    monkeypatch.setenv("JAXATTN_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"JAXATTN_CPU_ISA must be one of .* got 'mmx'"):
        cases.run(Case().arguments(), "cpu")


@pytest.mark.parametrize("bias", [None, "ts", "s"])
def test_one_long_head_is_split_along_the_keys(bias):
    case = Case(
        batch=(),
        queries=600,
        keys=1100,
        heads=1,
        key_heads=1,
        dim=20,
        bias=bias,
        sinks=True,
        lengths=True,
    )
    assert_conforms(
        dataclasses.replace(case, options={"is_causal": True, "query_offset": 300}), "cpu"
    )


POSITIONS = np.arange(400)
PACKED = (POSITIONS >= 70).astype(np.int32) + (POSITIONS >= 290)
# Each hides the keys from 384 on, which fill the last tile, from every query.
HIDING = {
    "padding": {"mask": (POSITIONS >= 101) & (POSITIONS < 333)},
    "holes": {"mask": (POSITIONS % 192 >= 96) & (POSITIONS != 100)},
    "triangle": {"mask": POSITIONS[:280, None] >= POSITIONS},
    "blocks": {"mask": PACKED[:280, None] == PACKED},
    "segments": {"query_segment_ids": PACKED[:280], "key_segment_ids": PACKED},
}


@pytest.mark.parametrize("hiding", HIDING)
def test_tiles_that_a_mask_hides_are_skipped(hiding):
    case = Case(batch=(), queries=280, keys=400, heads=2, key_heads=1, dim=20, bias="ts")
    arguments = case.arguments() | HIDING[hiding]
    expected = assert_conforms(arguments, "cpu")
    poisoned = np.where(POSITIONS[:, None, None] >= 384, np.nan, arguments["value"]).astype("f")
    assert_same_bits(cases.run(arguments | {"value": poisoned}, "cpu"), expected)


def test_calls_from_many_threads_at_once():
    arrays, options = cases.split(LONG.arguments())
    function = jax.jit(functools.partial(cases.results_of, **options, implementation="cpu"))
    arrays = jax.device_put(arrays, cases.device_for("cpu"))
    expected = jax.device_get(function(arrays))
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        for results in pool.map(lambda _: jax.device_get(function(arrays)), range(48)):
            assert_same_bits(results, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["every_kind", "lookup_by_a_pair", "dense_mask"])
def test_each_instruction_set_runs_functions(name):
    assert_conforms(CASES[name][0], "cpu")
