"""Each kernel variant is checked before its first use. The emulator stands in for a GPU."""

import functools
import re

import jax
import numpy as np
import pytest

from jaxattn._backends import selection
from jaxattn._backends.cuda import cache, emulator, plan, programs, self_check
from jaxattn._core.operands import Variant
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.support import assert_within_tolerance, kernel_calls

pytestmark = pytest.mark.usefixtures("fresh", "on_cpu")

CASE = Case(queries=9, keys=11, heads=2, key_heads=2, dim=16, dtype="bfloat16")
VARIANT = Variant("bfloat16", 16, 16)


def forget():
    self_check.find_fault.cache_clear()
    programs._compiled.cache_clear()


@pytest.fixture(autouse=True)
def unchecked_emulator(monkeypatch, tmp_path):
    """Leaves the self-check on, with its own cache, and makes the emulator the default."""
    monkeypatch.setitem(selection.DEFAULTS, "cpu", "cuda_emulator")
    load_or_build = cache.load_or_build

    def with_own_verdicts(name, build):
        with monkeypatch.context() as patch:
            if name.endswith(".verdict"):
                patch.setenv("JAXATTN_CACHE_DIR", str(tmp_path))
            return load_or_build(name, build)

    monkeypatch.setattr(cache, "load_or_build", with_own_verdicts)
    forget()
    yield
    forget()


RIGHT = [
    VARIANT,
    Variant("float32", 32, 32),
    Variant("float32", 32, 32, split_float32=True),
    Variant("float16", 7, 21, "float32", mask=True),
    Variant("bfloat16", 32, 32, "bfloat16", True, True, True, True),
]


@pytest.mark.parametrize("variant", RIGHT, ids=str)
@pytest.mark.sampled(2)
def test_a_right_kernel_passes_with_room_to_spare(variant):
    device = emulator.EmulatedGpu(emulator.spec())
    for case in self_check._CASES:
        errors = self_check.errors_of(variant, device, case)
        assert errors.keys() >= {"out", "log_sum_exp", "query", "key", "value"}
        assert max(errors.values()) < 0.3, errors


def test_the_cases_reach_every_entry_with_and_without_splitting():
    kernel = plan.Specialisation.of_variant(VARIANT._replace(bias_dtype="float32"), backward=True)
    split, whole, in_rounds = (
        plan.schedule(
            kernel,
            case.sizes(VARIANT),
            case.bias_shape,
            emulator.spec()._replace(multiprocessors=case.multiprocessors),
            splits=case.splits,
        )
        for case in self_check._CASES
    )
    assert len({launch.entry for launch in split.launches}) == 5
    assert (split.tiling[0] > 1, whole.tiling[0], whole.head_tiling) == (True, 1, None)
    assert [launch.entry for launch in in_rounds.launches].count("attention_backward") == 2


def plant(monkeypatch, change):
    """Changes only the backward kernel, which must make the forward pass fall back too."""
    source = plan.Specialisation.source
    monkeypatch.setattr(
        plan.Specialisation,
        "source",
        lambda kernel, spec: (
            change(source(kernel, spec)) if kernel.backward else source(kernel, spec)
        ),
    )


WRONG_SCALE = """
#define attention_query_grad right_query_grad
{}
#undef attention_query_grad
extern "C" void attention_query_grad(const jaxattn::Params& p) {{
  jaxattn::Params wrong = p;
  wrong.scale *= 1.25f;
  jaxattn::right_query_grad(wrong);
}}
"""


def plant_failed_load(monkeypatch):
    def load(device, program):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(emulator.EmulatedGpu, "load", load)


FAULTS = {
    r"disagree with plain attention \(the query gradient is off": functools.partial(
        plant, change=WRONG_SCALE.format
    ),
    "(?s)failed to compile.*planted": functools.partial(plant, change=lambda _: "#error planted"),
    r"failed to load \(no kernel image": plant_failed_load,
}
each_fault = pytest.mark.parametrize("words", FAULTS, ids=["wrong", "compile", "load"])


@each_fault
def test_jax_falls_back_in_both_passes_or_raises(monkeypatch, words):
    FAULTS[words](monkeypatch)
    arguments = CASE.arguments()
    arrays, options = cases.split(arguments)
    function = functools.partial(cases.results_of, **options)
    with pytest.warns(UserWarning, match=words) as caught:
        assert kernel_calls(function, arrays) == []
    assert len(caught) == 1
    assert_within_tolerance(jax.jit(function)(arrays), arguments, "xla")
    with pytest.raises(RuntimeError, match=words):
        cases.run(arguments, "cuda_emulator")


@each_fault
@pytest.mark.parametrize("route", ["direct", "jax"])
def test_torch_falls_back_in_both_passes_or_raises(monkeypatch, request, route, words):
    torch = pytest.importorskip("torch")
    from tests.bridge.attention import assert_matches_torch
    from torch_bridge._attention import passes

    monkeypatch.setenv("JAXATTN_BRIDGE", route)
    passes.plan_for.cache_clear()
    request.addfinalizer(passes.plan_for.cache_clear)
    FAULTS[words](monkeypatch)
    torch.manual_seed(0)
    tensors = [torch.randn(2, 2, 9, 16, dtype=torch.bfloat16) for _ in range(3)]
    generator = torch.get_rng_state()
    with pytest.raises(RuntimeError, match=words):
        assert_matches_torch(tensors, "cuda_emulator")
    emulator.take_counters()
    with pytest.warns(UserWarning, match=words) as caught:
        assert_matches_torch(tensors)
    assert len(caught) == 1
    assert emulator.take_counters().matrix_instructions == 0
    assert torch.equal(torch.get_rng_state(), generator)


def test_each_family_has_a_verdict_of_its_own(monkeypatch):
    """The Hopper kernels lose their proxy fences here, and the portable ones are not affected."""
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm90")
    no_fences = "#include <ptx.cuh>\n#define fence_async_proxy thread_index\n"
    plant(monkeypatch, lambda source: no_fences * ("hopper/" in source) + source)
    choose = functools.partial(selection.choose, None, Variant("bfloat16", 64, 64), "cpu")
    assert choose().kernels == "portable"
    monkeypatch.setenv("JAXATTN_CUDA_KERNELS", "hopper")
    assert re.search("its hopper sm90 kernels .* missing proxy fence", choose().reason)


def test_a_verdict_is_reached_once_and_kept_on_disk(tmp_path):
    arrays, options = cases.split(CASE.arguments())
    function, state = functools.partial(cases.results_of, **options), np.random.get_state()
    for is_first in (True, False):
        emulator.take_counters()
        assert kernel_calls(function, arrays) == ["cuda_emulator"] * 2
        assert (emulator.take_counters().matrix_instructions > 0) == is_first
        assert len(list(tmp_path.glob("*.verdict"))) == 1
        forget()
        jax.clear_caches()
    np.testing.assert_equal(np.random.get_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", RIGHT, ids=str)
def test_this_gpu_passes(variant):
    assert selection.choose("cuda", variant, "cuda").implementation == "cuda"
