"""The Hopper kernels and Turing's: their results, and which calls get them."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn import __main__ as command_line
from jaxattn._backends.cuda import emulator, families, specs, split_k
from jaxattn._backends.cuda.plan import Specialisation
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.conftest import CUDA
from tests.support import assert_conforms, assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh")

SMALL = Case(queries=150, keys=135, heads=2, key_heads=1, dim=64, dtype="bfloat16")
FEATURES = {"dropout_rate": 0.2, "softcap": 4.0}


def but(**changes):
    return dataclasses.replace(SMALL, **changes)


HOPPER_CASES = {
    "causal": but(batch=(), queries=400, keys=400, options={"is_causal": True}),
    "one query": but(queries=1, keys=257, sinks=True),
    "window": but(
        batch=(),
        queries=390,
        keys=530,
        heads=1,
        options={"local_window_size": (100, 30), "query_offset": 150},
    ),
    "rows that see nothing": but(lengths=True, options={"is_causal": True, "query_offset": -140}),
    "large logits": but(batch=(), keys=400, options={"scale": 8.0}),
    "negative scale": but(batch=(), keys=256, options={"scale": -0.2}),
    "wide": but(batch=(), queries=200, keys=300, dim=128, lengths=True),
    "features": but(keys=260, dtype="float16", lengths=True, options=FEATURES),
    "wide features": but(batch=(), keys=260, dim=128, dtype="float16", options=FEATURES),
}


@pytest.fixture(params=["cuda_emulator", CUDA])
def hopper(request, monkeypatch):
    if request.param == "cuda" and specs.installed_spec().arch != families.HOPPER_ARCH:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("JAXATTN_CUDA_KERNELS", "hopper")
    with jax.default_device(cases.device_for(request.param)):
        yield request.param


def explain(case, implementation="cuda_emulator"):
    return jaxattn.explain(**cases.keywords(case.arguments()), implementation=implementation)


@pytest.mark.parametrize("case", HOPPER_CASES.values(), ids=HOPPER_CASES)
def test_hopper_kernels_conform(hopper, case):
    assert str(explain(case, hopper)) == f"{hopper} (hopper kernels)"
    emulator.take_counters()
    assert_conforms(case, hopper)
    assert emulator.take_counters().bank_conflicts == 0


@pytest.mark.parametrize("splits", [(1, 1), (2, 2), (1, 1, 2)])
def test_hopper_kernels_with_and_without_split_k(monkeypatch, hopper, splits):
    monkeypatch.setattr(split_k, "backward_splits", lambda *_: split_k.Splits(*splits))
    window = {"local_window_size": (9, 120)}
    assert_conforms(but(batch=(), keys=300, heads=4, options=window), hopper)


def test_hopper_kernels_are_deterministic_and_isolated(monkeypatch, hopper):
    arguments = but(heads=1, lengths=True).arguments()
    clean = jax.device_get(cases.run(arguments, hopper))
    for name in ("query", "key", "value"):
        arguments[name][1] = np.nan
    arguments["key"][0, arguments["key_value_seq_lengths"][0] :] = np.nan
    arguments["value"][0, arguments["key_value_seq_lengths"][0] :] = np.nan
    jax.clear_caches()
    monkeypatch.setattr(emulator, "run_plan", functools.partial(emulator.run_plan, seed=1))
    poisoned = jax.device_get(cases.run(arguments, hopper))
    assert_same_bits(*(jax.tree.map(lambda x: x[0], results) for results in (poisoned, clean)))


def test_torch_reaches_the_hopper_kernels_directly(monkeypatch, request, caplog):
    torch = pytest.importorskip("torch")
    from tests.bridge.attention import assert_matches_torch
    from torch_bridge._attention import passes

    monkeypatch.setenv("JAXATTN_CUDA_KERNELS", "hopper")
    passes.plan_for.cache_clear()
    request.addfinalizer(passes.plan_for.cache_clear)
    torch.manual_seed(0)
    tensors = torch.randn(2, 140, 3, 2, 64, dtype=torch.bfloat16).permute(2, 0, 3, 1, 4).unbind()
    with caplog.at_level("DEBUG", "torch_bridge"):
        assert_matches_torch(tensors, "cuda_emulator", is_causal=True)
    assert "route: direct, back end: cuda_emulator (hopper kernels)" in caplog.text


@pytest.mark.usefixtures("on_cpu")
class TestChoice:
    def test_the_portable_kernels_are_the_default_on_hopper_too(self, monkeypatch):
        monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm90")
        assert explain(SMALL).kernels == "portable"
        assert explain(SMALL, "cpu").kernels is None

    @pytest.mark.parametrize(
        "change",
        [
            {"dim": 80},
            {"value_dim": 128},
            {"dtype": "float32"},
            {"bias": "hts"},
            {"mask": "bs"},
            {"segments": True},
        ],
        ids=str,
    )
    def test_other_calls_keep_the_portable_kernels(self, monkeypatch, change):
        monkeypatch.setenv("JAXATTN_CUDA_KERNELS", "hopper")
        assert str(explain(but(**change))) == "cuda_emulator (portable kernels)"

    @pytest.mark.parametrize(
        ("kernels", "arch", "words"),
        [
            ("Hopper", "sm90", "must be 'portable' or 'hopper', got 'Hopper'"),
            ("hopper", "sm80", "needs a GPU of compute capability 9.0.*got 8.0"),
            ("hopper", "sm100", "needs a GPU of compute capability 9.0.*got 10.0"),
        ],
    )
    @pytest.mark.parametrize("implementation", ["cuda", "cuda_emulator"])
    def test_a_wrong_name_or_gpu_is_refused(
        self, monkeypatch, implementation, kernels, arch, words
    ):
        monkeypatch.setenv("JAXATTN_CUDA_KERNELS", kernels)
        monkeypatch.setenv("JAXATTN_CUDA_ARCH", arch)
        with pytest.raises(ValueError, match=f"JAXATTN_CUDA_KERNELS.*{words}"):
            explain(SMALL, implementation)

    @pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
    def test_turing_takes_only_float16(self, monkeypatch, dtype):
        monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm75")
        with pytest.raises(RuntimeError, match=f"for {dtype} need compute capability 8.0, got 7.5"):
            explain(but(dtype=dtype))

    def test_the_check_command_gives_turing_only_float16(self, monkeypatch):
        monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm75")
        checks = command_line._checks_for("cuda_emulator")
        assert len(checks) == len(command_line._checks_for("cpu"))
        assert {explain(case).kernels for case in checks.values()} == {"portable"}

    def test_the_check_command_runs_every_hopper_tiling(self, monkeypatch):
        """It is all that compute-sanitizer sees of these kernels."""
        monkeypatch.setenv("JAXATTN_CUDA_KERNELS", "hopper")

        def tiling(dim, dropout):
            kernel = Specialisation(True, "bfloat16", dim, dim, dropout=dropout, family="hopper")
            return kernel.tiling(emulator.spec())

        checked = {
            tiling(case.dim, "dropout_rate" in case.options)
            for case in command_line._checks_for("cuda_emulator").values()
            if case.dim in (64, 128) and case.dtype != "float32" and not (case.bias or case.mask)
        }
        assert checked == {tiling(dim, dropout) for dim in (64, 128) for dropout in (False, True)}


TURING_CASES = {
    "causal": but(batch=(), lengths=True, options={"is_causal": True}),
    "widest": but(batch=(), queries=70, heads=1, dim=256, bias="hts", mask="ts", options=FEATURES),
}


@pytest.mark.parametrize("case", TURING_CASES.values(), ids=TURING_CASES)
def test_turing_conforms(monkeypatch, on_cpu, case):
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm75")
    emulator.take_counters()
    assert_conforms(dataclasses.replace(case, dtype="float16"), "cuda_emulator")
    assert emulator.take_counters().bank_conflicts == 0
