"""The emulator catches planted faults, and finds none and no bank conflict in the real kernels."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxattn._backends.cuda import emulator, split_k
from jaxattn._backends.cuda.plan import Launch, plan
from jaxattn._core.call import run_pass
from jaxattn._core.operands import Options, Pass
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.attention.support import EVERYTHING, LONG
from tests.cuda.support import INPUT, KERNEL_FAULT, run_small
from tests.native.support import BACKWARD, execute, recorded_call
from tests.support import assert_conforms, assert_same_bits

pytestmark = pytest.mark.usefixtures("on_cpu")

# Thread t passes element 4t to thread 63 - t.
COPY = "copy_async(16 * t, in + 16 * t, true);"
WAIT = "wait_for_copies();"
SYNC = "sync_block();\n"
READ = "store_global(out + 4 * t, load_shared<float>(16 * (63 - t)));"


def test_the_kernel_without_a_fault_runs():
    out = run_small(COPY + WAIT + SYNC + READ)
    np.testing.assert_array_equal(out[:64], INPUT[::4][::-1])
    assert np.isnan(out[64:]).all()  # Never written.
    counters = emulator.take_counters()
    assert (counters.bytes_read, counters.bytes_written) == (1024, 256)


FAULTS = {
    "no barrier before a read": (COPY + WAIT + READ, "missing barrier"),
    "no barrier before reuse": (COPY + WAIT + SYNC + READ + COPY + WAIT, "missing barrier"),
    "no barrier within a warp": (
        "store_shared(4 * t, t); load_shared<int>(4 * (t ^ 1));",
        "missing barrier",
    ),
    "no wait": (COPY + SYNC + READ + SYNC + WAIT, "missing wait"),
    "wait after the barrier": (COPY + SYNC + WAIT + READ, "missing (wait|barrier)"),
    "copy in flight at the end": (COPY, "missing wait"),
    "global read past the end": (
        "load_global<float>(in + 16 * t + 16);",
        "out-of-bounds read of global memory",
    ),
    "copy past the end": (
        "copy_async(16 * t, in + 16 * t + 16, true);" + WAIT,
        "out-of-bounds read of global memory",
    ),
    "global write before the start": (
        "store_global(out + 4 * t - 4, 0.0f);",
        "out-of-bounds write",
    ),
    "shared read past the end": (
        "load_shared<float>(16 * t + 16);",
        "out-of-bounds access to shared memory",
    ),
    "write to an input": ("store_global(in + 4 * t, 0.0f);", "write to the input"),
    "misaligned load": ("load_global<float>(in + 2);", "misaligned 4-byte access to global"),
    "misaligned matrix row": (
        "u32 m[4]; load_matrices(m, 8);",
        "misaligned 16-byte access to shared",
    ),
    "barrier in one warp": ("if (t < 32) sync_block();", "divergent barrier"),
    "different barriers": ("if (t < 32) sync_block();\n else sync_block();", "divergent barrier"),
    "vote in half a warp": ("if (t % 2) any_lane(true);", "divergent barrier or warp instruction"),
    "shuffle in half a warp": (
        "if (t % 2) shuffle_xor(0.0f, 1);",
        "divergent barrier or warp instruction",
    ),
}


@pytest.mark.parametrize(("body", "words"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(body, words):
    with pytest.raises(KERNEL_FAULT, match=f"small, block 0: {words}"):
        run_small(body)


def test_a_launch_over_the_gpus_limit_is_refused():
    with pytest.raises(
        KERNEL_FAULT,
        match="102400 bytes of shared memory, and the GPU has 101376",
    ):
        run_small(COPY + WAIT, shared_bytes=100 * 1024)


def test_shared_memory_starts_as_nan():
    assert np.isnan(run_small(READ)).all()


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (4, 0), (8, 1), (128, 31), (132, 0)])
def test_bank_conflicts_are_counted(stride, conflicts):
    run_small(f"load_shared<float>({stride} * t);", shared_bytes=132 * 64)
    assert emulator.take_counters().bank_conflicts == 2 * conflicts  # Two warps.


@pytest.mark.parametrize(
    ("start", "factor", "expected"),
    [
        ("0.0f", "1.0f + 0x1.ffp-11f", 8.0),  # TF32 has ten fraction bits, and does not round.
        ("0x1p26f", "0x1.cp-1f", 2.0**26),  # Rounding to nearest would add 8.
    ],
)
def test_tensor_cores_truncate(start, factor, expected):
    body = f"""
      const u32 x = bit_cast<u32>({factor}), one = bit_cast<u32>(1.0f), a[4] = {{x, x, x, x}};
      float c[4] = {{{start}}};
      mma<Dtype::kFloat32>(c, a, one, one);
      store_global(out + 4 * t, c[0]);"""
    assert (run_small(body)[:64] == expected).all()


def test_a_vote_reaches_its_own_warp():
    out = run_small("store_global(out + 4 * t, any_lane(t == 37) ? 1.0f : 0.0f);")
    np.testing.assert_array_equal(out[:64], np.arange(64) // 32)


def test_exp2_has_its_documented_error():
    out = run_small("store_global(out + 4 * t, jaxattn::ptx::exp2(-0.125f * t));")[:64]
    ulps = out.view(np.int32) - np.exp2(-0.125 * np.arange(64)).astype(np.float32).view(np.int32)
    assert np.abs(ulps).max() == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("dim", [40, 64, 128, 256])
@pytest.mark.parametrize("arch", ["sm80", "sm86", "sm90"])
@pytest.mark.sampled(4)
def test_each_gpus_tiling_is_right_and_free_of_bank_conflicts(monkeypatch, fresh, arch, dim, dtype):
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", arch)
    emulator.take_counters()
    case = Case(
        batch=(),
        queries=131,
        keys=135,
        heads=1,
        key_heads=1,
        dim=dim,
        dtype=dtype,
        options={"is_causal": True},
    )
    assert_conforms(case, "cuda_emulator")
    counters = emulator.take_counters()
    assert counters.matrix_instructions > 0
    assert counters.bank_conflicts == 0


def test_the_order_of_blocks_and_warps_changes_no_bit(monkeypatch, fresh):
    first = [
        jax.device_get(cases.run(case.arguments(), "cuda_emulator")) for case in (EVERYTHING, LONG)
    ]
    jax.clear_caches()
    monkeypatch.setattr(emulator, "run_plan", functools.partial(emulator.run_plan, seed=1))
    assert_same_bits(
        [cases.run(case.arguments(), "cuda_emulator") for case in (EVERYTHING, LONG)], first
    )


def test_hidden_tiles_are_skipped():
    def work(**options):
        emulator.take_counters()
        case = Case(
            batch=(),
            queries=1024,
            keys=1024,
            heads=1,
            key_heads=1,
            dtype="bfloat16",
            options=options,
        )
        jax.block_until_ready(cases.run(case.arguments(), "cuda_emulator"))
        return emulator.take_counters().matrix_instructions

    full = work()
    assert full == 7 * 1024 * 1024 * 32 // (16 * 8 * 16)  # Seven products, and nothing else.
    assert work(is_causal=True) < 0.6 * full
    assert work(local_window_size=(64, 0)) < 0.25 * full
    assert work(key_value_seq_lengths=np.array(256, np.int32)) == full // 4
    assert work(query_seq_lengths=np.array(256, np.int32)) == full // 4


EDGE_PROBE = """
namespace jaxattn {
JAXATTN_KERNEL(probe, 32) {
  const int row = ptx::block_index() * kWarpQueries, tile = ptx::thread_index();
  const Band band = band_of(p, {});
  const Logits<Scores, RowsAre::kQueries> forward(p, band, row);
  const Logits<Scores, RowsAre::kKeys> backward(p, band, row);
  ptx::store_global(p.out.matrix({}).at(ptx::block_index(), tile),
                    forward.is_edge(tile) + 2.0f * backward.is_edge(tile));
}
}
"""


@pytest.mark.parametrize("window", [(1000, 1000), (1000, 0), (159, 63), (158, 62), (-31, 95)])
@pytest.mark.parametrize(("queries", "keys"), [(256, 320), (255, 319)])
def test_only_tiles_with_a_hidden_score_take_the_masking_code(queries, keys, window):
    def kernel(call, buffers):
        planned = plan(call, emulator.spec())
        probe = {"source": planned.source + EDGE_PROBE, "launches": (Launch("probe", 10, 32),)}
        return emulator.run_plan(dataclasses.replace(planned, **probe), buffers)

    lengths = {"query": queries, "key": keys, "value": keys}
    buffers = {name: np.zeros((n, 1, 32), np.float32) for name, n in lengths.items()}
    step = Pass(Options(1.0, window, allow_tf32=True))
    answers = jax.jit(functools.partial(run_pass, kernel, step))(buffers)["out"][:10, 0, :5]

    i, j = np.ogrid[:320, :320]
    hidden = (i >= queries) | (j >= keys) | (j < i - window[0]) | (j > i + window[1])
    forward, backward = (x.reshape(10, 32, 5, 64).any(axis=(1, 3)) for x in (hidden, hidden.T))
    np.testing.assert_array_equal(answers, forward + 2 * backward)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("step", [0.02, 0.06, 1.0, -1.0])
def test_logits_that_drift_along_the_keys(dtype, step):
    """Within the running maximum's margin, past it, and too large for the multiply-add."""
    options = {"precision": None, "scale": 1.0}
    arguments = Case(
        batch=(), queries=64, keys=256, heads=1, key_heads=1, dtype=dtype, options=options
    ).arguments()
    arguments["key"] /= 8
    arguments["query"][..., 0] = 1
    arguments["key"][:, 0, 0] = step * np.arange(256) + 200 * min(step, 0)
    assert_conforms(arguments, "cuda_emulator")


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_inner_tiles_with_a_scale_that_is_not_positive(scale):
    case = Case(batch=(), queries=64, keys=128, heads=1, key_heads=1, dtype="bfloat16")
    assert_conforms(case.arguments() | {"scale": scale}, "cuda_emulator")


@pytest.mark.parametrize(
    ("splits", "window"), [((1, 1), (9, 20)), ((2, 2), (9, 20)), ((3, 4), (-9, 3)), ((1, 4), None)]
)
def test_every_division_into_blocks_is_right(monkeypatch, fresh, splits, window):
    monkeypatch.setattr(split_k, "backward_splits", lambda *_: split_k.Splits(*splits))
    case = Case(queries=150, keys=400, heads=8, key_heads=2, dim=16, dtype="bfloat16", lengths=True)
    options = {"local_window_size": window, "query_offset": np.array([-40, 200], np.int32)}
    assert_conforms(case.arguments() | options, "cuda_emulator")


@pytest.mark.parametrize(
    ("head_tiling", "words"),
    [
        ([0, 128, 16], "head_tiling must be three positive numbers"),
        ([3, 128, 16], "head_tiling must be three positive numbers that fit the call"),
        ([2, 128, 2**40], "key_grad_parts must be an aligned buffer"),
    ],
)
def test_head_splits_that_do_not_fit_the_call_are_refused(monkeypatch, head_tiling, words):
    monkeypatch.setattr(split_k, "backward_splits", lambda *_: split_k.Splits(1, 2))
    *call, attributes = recorded_call("cuda_emulator", BACKWARD)
    with pytest.raises(KERNEL_FAULT, match=words):
        execute(*call, attributes | {"head_tiling": np.array(head_tiling)})
