"""The benchmarks compare like with like. No time is asserted."""

import collections
import contextlib
import itertools
import json
import re
import warnings
from unittest import mock

import attention
import benchmark_cases
import private_step
import pytest
import report
import shapes
import steps
import torch
from benchmark_cases import BenchmarkCase
from measure import Ratio
from shapes import Shape

TINY = Shape("tiny", 3, 24, 4, 16, keys=40, key_heads=2, causal=True, padded=True)
DRAWN = {"name": "tiny", "keys": 30, "random": True}


@pytest.fixture(autouse=True)
def tiny(monkeypatch, lenient_promotion):
    monkeypatch.setattr(benchmark_cases, "SHAPES", [TINY.but(causal=False)])
    monkeypatch.setattr(shapes, "DECODING", [shapes.DECODING[0].but(keys=50)])
    monkeypatch.setattr(shapes, "draw_decoding", lambda _: shapes.DECODING[0].but(**DRAWN))
    monkeypatch.setattr(attention, "_PAUSE", 0)
    monkeypatch.setattr(attention, "_TURN_SECONDS", 0)


@pytest.mark.slow
def test_it_writes_a_table_a_record_and_a_plot(tmp_path, capsys):
    flags = ["--only=^(plain|vmap|jax.nn|bias) tiny|^decoding", "--random=1", "--rounds=2"]
    assert attention.main(["--device=cpu", *flags, f"--output={tmp_path}"]) == 0
    record = json.loads((tmp_path / "attention.json").read_text())
    assert list(record["geometric_means"]) == ["plain", "vmap", "jax.nn", "bias", "decoding"]
    assert record["failures"] == []
    assert [row["random"] for row in record["rows"]] == [False] * 5 + [True]
    assert all(row["share"]["fraction"] > 0 for row in record["rows"])
    assert re.search(r"^decoding( +\d+\.\d\d){3} +1\.0 ", capsys.readouterr().out, re.M)
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


def test_a_seed_draws_its_own_shapes_of_every_required_kind():
    def drawn(seed):
        return [(x.kind, x.shape) for x in benchmark_cases.on_cpu(seed, 3) if x.shape.random]

    assert drawn(1) == drawn(1) != drawn(2)
    kinds = collections.Counter(kind for kind, _ in drawn(1))
    assert kinds == dict.fromkeys(benchmark_cases.REQUIRED, 3)


@pytest.mark.parametrize(("ratios", "short"), [((2, 1.3), False), ((2, 1.2), True)])
def test_named_shapes_cannot_hide_a_miss_on_random_ones(
    ratios, short, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(report, "_plot", lambda *_: None)
    rows = [
        report.Row("plain", str(x), bool(i), "peer", 3, 1, 1, None, Ratio(x, x, x), None, None)
        for i, x in enumerate(ratios)
    ]
    report.summarise(rows, "", tmp_path)
    assert (" short " in capsys.readouterr().out) == short


def test_a_function_is_compared_with_the_same_attention(monkeypatch):
    sizes = {"batch": 3, "queries": 24, "heads": 2, "dim": 16}
    monkeypatch.setattr(shapes, "FUNCTIONS", [x.but(**sizes) for x in shapes.FUNCTIONS])
    listed, faults = [x for x in benchmark_cases.on_cpu(0, 0) if x.shape.function], {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch's vmap loops.
        for case in listed:
            assert len(attention.agreeing_steps(case, faults, lambda _, step: step())) == 2, faults
    compared = [(x.kind, x.shape.function) for x in listed if x.same_results]
    assert [kind for kind, _ in compared] == ["dense bias"] * 2 + ["mask_mod"] * 2


@pytest.mark.parametrize(("megabytes", "verdict"), [(140, "within"), (160, "over")])
def test_a_score_functions_memory_is_judged(megabytes, verdict, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(report, "_plot", lambda *_: None)
    row = report.Row("score_mod", "x", False, "", 3, 1, 1, None, Ratio(1, 1, 1), megabytes, 100)
    report.summarise([row], "", tmp_path)
    assert f"takes +{megabytes - 100} MB on x: {verdict} the 50" in capsys.readouterr().out


def test_torchs_own_choice_is_its_fused_kernel():
    listed = [x for x in benchmark_cases.on_cpu(0, 0) if x.kind in ("plain", "decoding")]
    with torch.profiler.profile(acc_events=True) as profile:
        for case in listed:
            case.peers["torch fused"]()()
    names = [event.name for event in profile.events()]
    assert names.count("aten::_scaled_dot_product_flash_attention_for_cpu") == len(listed) == 2


def test_the_gpus_goals_time_replays_of_long_kernels(monkeypatch):
    events, cuda = [], mock.MagicMock()
    cuda.CUDAGraph().replay = lambda: events.append("replay")

    @contextlib.contextmanager
    def capture(graph, stream):
        events.append("capture")
        yield
        events.append("end")

    cuda.graph = capture
    monkeypatch.setattr(steps.torch, "cuda", cuda)
    monkeypatch.setattr(steps, "in_torch", lambda *_: lambda: events.append("step") or ["result"])
    goals = [x for x in benchmark_cases.on_gpu() if x.kind.startswith("replayed")]
    assert {x.kind for x in goals} == {"replayed", "replayed vmap"}
    for case in goals:
        assert case.shape.flops / 1e15 > 1e-3  # Seconds at an H100's peak.
        assert list(case.peers) == ["torch flash", "torch cuDNN"]
        for make in (case.ours, *case.peers.values()):
            events.clear()
            assert make()() == ["result"]
            assert events == ["step", "capture", "step", "end", "replay"]


def in_torch(shape):
    return lambda: steps.in_torch(shape, "cpu")


def fails_at_call(number):
    def make():
        calls, step = itertools.count(1), steps.in_torch(TINY, "cpu")

        def failing():
            assert next(calls) < number, "no kernel"
            return step()

        return failing

    return make


@pytest.fixture
def benchmark_of(monkeypatch, tmp_path):
    """Runs these benchmark cases, and returns the exit status, the timed peers and the faults."""

    def run(*listed):
        monkeypatch.setattr(
            benchmark_cases, "on_cpu", lambda *_: [BenchmarkCase(*x) for x in listed]
        )
        status = attention.main(["--device=cpu", "--rounds=2", f"--output={tmp_path}"])
        record = json.loads((tmp_path / "attention.json").read_text())
        faults = {x["contender"]: x["fault"] for x in record["failures"]}
        return status, [row["peer"] for row in record["rows"]], faults

    return run


@pytest.mark.parametrize(
    ("shape", "peer", "words"),
    [
        (TINY, in_torch(TINY.but(causal=False)), "disagrees with jaxattn by"),
        (TINY.but(dropout=0.1, batch=20), in_torch(TINY.but(batch=20)), "disagrees with jaxattn"),
        (TINY, fails_at_call(1), "raises AssertionError: no kernel"),
        (TINY, fails_at_call(3), "raises AssertionError: no kernel"),
    ],
)
@pytest.mark.sampled(3)
def test_a_faulty_peer_gets_a_row_that_says_so(benchmark_of, capsys, shape, peer, words):
    peers = {"faulty": peer, "sound": in_torch(shape)}
    status, timed, faults = benchmark_of(("test", shape, in_torch(shape), peers))
    assert (status, timed, list(faults)) == (0, ["sound"], ["faulty"])
    assert f"faulty {words}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (in_torch(TINY.but(causal=False)), "agrees with no peer"),
        (fails_at_call(1), "raises AssertionError: no kernel"),
        (fails_at_call(3), "raises AssertionError: no kernel"),
    ],
)
@pytest.mark.sampled(3)
def test_a_fault_of_ours_fails_it_but_the_rest_is_timed(benchmark_of, ours, words):
    status, timed, faults = benchmark_of(
        ("first", TINY, ours, {"first's": in_torch(TINY)}),
        ("second", TINY, in_torch(TINY), {"second's": in_torch(TINY)}),
    )
    assert (status, timed, faults["jaxattn"]) == (1, ["second's"], words)


def test_a_wrong_private_step_is_not_timed(monkeypatch, tmp_path):
    def doubled(clipped_sum):
        return lambda *x: {name: 2 * total for name, total in clipped_sum(*x).items()}

    flags = ["--device=cpu", "--rehearse", "--rounds=2", f"--output={tmp_path}"]
    monkeypatch.setattr(private_step, "by_vmap", doubled(private_step.by_vmap))
    private_step.main(flags)
    record = json.loads((tmp_path / "private_step.json").read_text())
    assert list(record) == ["3 x 8", "2 x 8, large vocabulary"]
    results = record["3 x 8"]
    assert [name for name in results if "ratio" in results[name]] == [
        "ordinary",
        "clipped_grad_sum",
        "compiled",
    ]
    assert "differs from a loop's by 1.0e+00" in results["vmap(grad)"]["fault"]

    monkeypatch.setattr(private_step, "by_factors", doubled(private_step.by_factors))
    with pytest.raises(ValueError, match="differs from a loop's"):
        private_step.main(flags)
