"""The backward pass of a long sequence, which runs in rounds, and head dims above 256."""

import dataclasses
import functools
import itertools

import cuda_counts
import jax
import numpy as np
import pytest

from jaxattn._backends.cuda import emulator, split_k
from jaxattn._backends.cuda.plan import Specialisation, schedule
from jaxattn._backends.cuda.specs import GpuSpec
from jaxattn._core.operands import Sizes
from jaxattn._score_functions.program import MAX_TERMS
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.cuda.support import KERNEL_FAULT
from tests.native.support import BACKWARD, execute, recorded_call
from tests.support import assert_conforms, assert_same_bits

H100 = GpuSpec(90, 132)
LONG = Case(queries=300, keys=520, heads=4, key_heads=2, dim=16, dtype="bfloat16", lengths=True)


@pytest.fixture
def split(monkeypatch, fresh):
    def split(*splits):
        monkeypatch.setattr(split_k, "backward_splits", lambda *_: split_k.Splits(*splits))

    return split


@pytest.mark.parametrize("family", ["portable", "hopper"])
@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads"),
    [(32768, 32, 8), (131072, 32, 8), (32768, 32, 1), (131072, 4, 1), (2**20, 1, 1)],
)
def test_one_long_sequence_fills_the_gpu_within_the_bound_on_scratch(
    tokens, heads, key_heads, family
):
    kernel = Specialisation(True, "bfloat16", 128, 128, family=family)
    planned = schedule(kernel, Sizes((), tokens, tokens, heads, key_heads, 128, 128), None, H100)
    (blocks,) = {x.blocks for x in planned.launches if x.entry == "attention_backward"}
    assert blocks / (132 * -(-blocks // 132)) > 0.9
    query_grad = 4 * tokens * heads * 128
    sums = planned.scratch["query_grad_parts"] + planned.scratch["key_grad_parts"]
    assert 4 * sums <= max(2**30, 4 * query_grad)


def test_calls_that_split_k_can_serve_take_one_launch():
    """Their gradients then keep the order of their sums."""
    kernel = Specialisation(True, "bfloat16", 128, 128)
    for batch, tokens, key_heads in itertools.product((1, 3, 16), (77, 1024, 8192), (8, 32)):
        planned = schedule(
            kernel, Sizes((batch,), tokens, tokens, 32, key_heads, 128, 128), None, H100
        )
        assert [x.entry for x in planned.launches].count("attention_backward") == 1


@pytest.mark.parametrize(
    ("splits", "options"),
    [
        ((1, 1, 3), {"is_causal": True}),
        ((2, 2, 2), {"local_window_size": (9, 20), "query_offset": np.int32([-40, 200])}),
        ((1, 1, 11), {}),  # Some blocks get no queries, and some no keys.
        ((1, 2, 2), {"mask": np.arange(300)[:, None] // 128 == np.arange(520) // 128}),
    ],
    ids=["causal", "window", "idle blocks", "mask"],
)
def test_rounds_are_right(split, cuda, splits, options):
    split(*splits)
    assert_conforms(LONG.arguments() | options, cuda)


def test_no_block_of_a_round_depends_on_another(monkeypatch, split, on_cpu):
    """Two blocks that added to one sum would round it by their order, or lose the other's share."""
    split(1, 1, 3)
    arguments = dataclasses.replace(LONG, batch=()).arguments()
    first = jax.device_get(cases.run(arguments, "cuda_emulator"))
    jax.clear_caches()
    monkeypatch.setattr(emulator, "run_plan", functools.partial(emulator.run_plan, seed=1))
    assert_same_bits(cases.run(arguments, "cuda_emulator"), first)


def test_rounds_repeat_no_product(split, on_cpu):
    split(1, 1, 4)
    emulator.take_counters()
    case = Case(batch=(), queries=512, keys=512, heads=1, key_heads=1, dim=16, dtype="bfloat16")
    jax.block_until_ready(cases.run(case.arguments(), "cuda_emulator"))
    assert emulator.take_counters().matrix_instructions == 7 * 512 * 512 * 16 // (16 * 8 * 16)


def test_rounds_without_their_scratch_are_refused(split, on_cpu):
    split(1, 1)
    *call, attributes = recorded_call("cuda_emulator", BACKWARD)
    twice = {
        "entries": attributes["entries"].replace("_query_grad", "_backward"),
        "launches": attributes["launches"].reshape(3, 3)[[0, 1, 1]].ravel(),
    }
    with pytest.raises(KERNEL_FAULT, match="a pass in rounds needs key_grad_parts"):
        execute(*call, attributes | twice)


WIDE = Case(batch=(), queries=70, keys=83, heads=2, key_heads=1, dim=512, dtype="bfloat16")
FEATURES = {
    "bias": "hts",
    "mask": "ts",
    "segments": True,
    "sinks": True,
    "dtype": "float16",
    "options": {"dropout_rate": 0.2, "softcap": 4.0},
}
WIDE_CASES = {
    "sm86, causal": {"options": {"is_causal": True}},
    "sm80, lengths": {"lengths": True, "batch": (2,)},
    "sm90, large logits": {"options": {"scale": 1e5}},
    "sm86, features": FEATURES,
    "sm90, features": FEATURES,
    "sm80, padded dims": {"dim": 272, "value_dim": 72},
    "sm80, wide values": {"dim": 24, "value_dim": 448},
    "sm90, unaligned": {"dim": 301, "value_dim": 511},
    "sm75, keys and values that fit": {"dim": 384, "dtype": "float16"},
    "sm75, padding": {"dtype": "float16", "batch": (2,), "lengths": True, "mask": "bs"},
    "sm75, features": FEATURES,
}


@pytest.mark.parametrize("name", WIDE_CASES)
@pytest.mark.sampled(6)
def test_wide_heads_are_right_and_free_of_bank_conflicts(monkeypatch, fresh, on_cpu, name):
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", name[:4])
    emulator.take_counters()
    assert_conforms(dataclasses.replace(WIDE, **WIDE_CASES[name]), "cuda_emulator")
    assert emulator.take_counters().bank_conflicts == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", WIDE_CASES)
def test_wide_heads_are_right_on_this_gpu(name):
    assert_conforms(dataclasses.replace(WIDE, **WIDE_CASES[name]), "cuda")


def test_wide_heads_repeat_no_product(on_cpu):
    emulator.take_counters()
    case = dataclasses.replace(WIDE, queries=64, keys=64, heads=1)
    jax.block_until_ready(cases.run(case.arguments(), "cuda_emulator"))
    assert emulator.take_counters().matrix_instructions == 7 * 64 * 64 * 512 // (16 * 8 * 16)


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
@pytest.mark.sampled(6)
def test_the_widest_kernels_compile_without_spills(arch):
    for backward in (False, True):
        kernel = Specialisation(backward, "bfloat16", 512, 512)
        compiled = cuda_counts.compile_for(kernel, arch)
        assert "warning" not in compiled.log
        assert cuda_counts.resources(kernel, arch, compiled).local_bytes == 0


@pytest.mark.parametrize("arch", [75, 80, 86, 90])
def test_the_largest_variants_have_a_tiling_that_fits(arch):
    most_terms = cuda_counts.functions_of(
        "diagonal:float32 " * MAX_TERMS, lambda op, score, *terms: op("add", score, terms[0])
    )
    dims = [("float16", *pair) for pair in itertools.product((1, 256, 257, 512), repeat=2)]
    for backward, (dtype, *pair) in itertools.product(
        (False, True), dims + [("float32", 256, 256)] * (arch != 75)
    ):
        kernel = Specialisation(backward, dtype, *pair, "float32", True, True, functions=most_terms)
        assert kernel.tiling(GpuSpec(arch)).shared_bytes <= GpuSpec(arch).shared_per_block


def test_wide_heads_in_float32_are_refused(on_cpu):
    with pytest.raises(ValueError, match="above 256 only in bfloat16 and float16, got 512 in"):
        cases.run(dataclasses.replace(WIDE, dtype="float32").arguments(), "cuda_emulator")
