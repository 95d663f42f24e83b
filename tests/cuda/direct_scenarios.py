"""The direct route and the self-check against the fake CUDA driver, with CPU tensors that are
labelled as a GPU's. test_launcher.py runs this file alone."""

import concurrent.futures
import ctypes
import os
import types

import jax
import numpy as np
import pytest
import torch
from jax._src import xla_bridge

import jaxattn
from jaxattn._backends import selection
from jaxattn._backends.cuda import cache, gpu, self_check, specs
from jaxattn._backends.cuda.plan import Specialisation, schedule
from jaxattn._core.operands import Options, Sizes, Variant
from tests.bridge.attention import ours, results
from torch_bridge._attention import direct, passes
from torch_bridge._attention.direct import _describe as describe

SPEC, VARIANT = specs.GpuSpec(86, 82), Variant("bfloat16", 64, 64)
X = torch.ones(2, 3, 150, 64, dtype=torch.bfloat16)

driver = ctypes.CDLL(os.environ["FAKE_DRIVER"])
driver.fake_take_events.restype = ctypes.c_char_p
driver.fake_prepare_direct.restype = ctypes.c_void_p
driver.fake_is_left_as_found.restype = ctypes.c_bool


@pytest.fixture
def fake_gpu(monkeypatch):
    """Returns a function that puts all tensors on a GPU, and sets the state of its driver."""
    monkeypatch.setitem(selection.DEFAULTS, "cpu", "cuda")
    monkeypatch.setattr(gpu, "PLATFORM", "cpu")
    monkeypatch.delenv("JAXATTN_BRIDGE", raising=False)
    # The fake computes nothing, so its failed self-check must stay out of the shared cache.
    load_or_build = cache.load_or_build
    monkeypatch.setattr(
        cache,
        "load_or_build",
        lambda n, build: build() if "verdict" in n else load_or_build(n, build),
    )
    passes.plan_for.cache_clear()
    self_check.find_fault.cache_clear()
    for index in (0, 1):
        driver.fake_replace_context(index)

    def fake_gpu(ordinal=0, side_stream=False, capturing=False, failing=""):
        def relabelled(tensors):
            described = describe(tensors)
            for tensor in described:
                tensor.device_type, tensor.device_id = 2, ordinal
            return described

        stream = driver.fake_prepare_direct(
            ordinal if side_stream else -1, capturing, failing.encode()
        )
        monkeypatch.setattr(direct, "_describe", relabelled)
        monkeypatch.setattr(direct, "_current_stream", lambda query: stream or 0)
        monkeypatch.setattr(passes, "_gpu_of", lambda device: gpu.Gpu(SPEC, ordinal))

    yield fake_gpu
    assert driver.fake_is_left_as_found()
    driver.fake_take_events()


@pytest.fixture
def no_self_check(monkeypatch):
    monkeypatch.setattr(self_check, "_first_mismatch", lambda variant, device: "")


def events(kind):
    lines = [line.split() for line in driver.fake_take_events().decode().splitlines()]
    return [words for first, *words in lines if first == kind]


@pytest.mark.usefixtures("no_self_check")
@pytest.mark.parametrize(("ordinal", "side_stream"), [(0, False), (1, False), (1, True)])
def test_the_planned_launches_go_to_torchs_stream_and_memory(fake_gpu, ordinal, side_stream):
    fake_gpu(ordinal, side_stream)
    results(ours, [X] * 3)
    sizes = Sizes((2,), 150, 150, 3, 3, 64, 64)
    planned = [
        launch
        for backward in (False, True)
        for launch in schedule(Specialisation.of_variant(VARIANT, backward), sizes, None, SPEC)[0]
    ]
    launches = events("launch")
    assert [words[1:] for words in launches] == [
        [*map(str, (*launch, 150, X.data_ptr()))] for launch in planned
    ]
    assert {(int(words[0]) - 1) % 2 for words in launches} == {ordinal}
    assert not xla_bridge._backends


@pytest.mark.usefixtures("no_self_check")
def test_the_first_forward_pass_loads_all_that_a_capture_needs(fake_gpu):
    fake_gpu()
    ours(X, X, X)
    assert len(events("load")) == 2
    fake_gpu(side_stream=True, capturing=True)
    query = torch.ones(1, 4, 900, 64, dtype=torch.bfloat16)
    results(ours, [query, X[:1, :1], X[:1, :1]])
    assert "attention_key_grads" in [words[1] for words in events("launch")]


@pytest.mark.usefixtures("no_self_check")
def test_a_thread_without_a_context_runs_the_backward_pass(fake_gpu):
    fake_gpu()
    out = ours(X.detach().requires_grad_(), X, X)
    events("launch")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(out.backward, X).result()
    assert len(events("launch")) == 3


@pytest.mark.usefixtures("no_self_check")
def test_a_failed_launch_raises_and_is_not_remembered(fake_gpu):
    fake_gpu(failing="cuLaunchKernel")
    with pytest.raises(torch.OutOfMemoryError, match="cuLaunchKernel failed"):
        ours(X, X, X)
    fake_gpu()
    ours(X, X, X)
    assert len(events("launch")) == 1


@pytest.mark.usefixtures("no_self_check")
def test_host_memory_is_refused(fake_gpu, monkeypatch):
    fake_gpu()
    monkeypatch.setattr(direct, "_describe", describe)
    with pytest.raises(ValueError, match="query is on the wrong device"):
        ours(X, X, X)


@pytest.mark.parametrize("capturing", [False, True])
def test_the_self_check_finds_that_the_fake_computes_nothing(fake_gpu, capturing):
    fake_gpu(capturing=capturing)
    with pytest.raises(RuntimeError, match=r"disagree with plain attention \(out is off by inf"):
        ours(X, X, X, implementation="cuda")
    assert not xla_bridge._backends


def test_the_self_checks_arrays_reach_the_gpu_and_come_back(fake_gpu):
    fake_gpu(1)
    device, case = gpu.Gpu(SPEC, 1), self_check._CASES[0]
    _, operands, _ = self_check._problem(VARIANT, case)
    written = {"out": np.zeros_like(operands["query"]), "stats": np.zeros((2, 4, 150, 2), "f4")}
    forward, _ = self_check._programs(VARIANT, device, case)
    self_check._run(device, forward, Options(1.0), operands, written)
    assert written["out"].flat[0] == operands["query"].flat[0] != 0


@pytest.mark.parametrize("function", ["cuMemAlloc_v2", "cuStreamSynchronize"])
def test_running_out_of_memory_is_not_cached_as_a_failed_self_check(fake_gpu, function):
    fake_gpu(failing=function)
    with pytest.raises(torch.OutOfMemoryError, match=function):
        ours(X, X, X)
    assert self_check.find_fault.cache_info().currsize == 0


def test_an_image_that_the_driver_refuses_is_a_failed_load(fake_gpu, monkeypatch):
    fake_gpu()
    monkeypatch.setattr(gpu.nvrtc, "cached_image", lambda source, arch: b"\177ELF" + bytes(60))
    x = X[..., :32]
    with pytest.raises(RuntimeError, match=r"failed to load \(.*cuModuleGetFunction failed"):
        ours(x, x, x, implementation="cuda")


def test_jax_checks_its_own_gpu_when_it_lowers_and_skips_an_absent_one(fake_gpu, monkeypatch):
    """This starts JAX's client, so it comes last."""
    fake_gpu(1)
    monkeypatch.setattr(gpu, "PLATFORM", "cuda")
    x = jax.ShapeDtypeStruct((2, 150, 3, 64), "bfloat16")

    def lowered():
        function = jax.jit(lambda x: jaxattn.dot_product_attention(x, x, x))
        jax.clear_caches()
        return function.trace(x).lower(lowering_platforms=("cuda",)).as_text()

    assert "@jaxattn_cuda" in lowered()
    assert not events("launch")
    described = types.SimpleNamespace(compute_capability="8.6", core_count=82, local_hardware_id=1)
    local_devices = jax.local_devices
    monkeypatch.setattr(
        jax,
        "local_devices",
        lambda backend=None: [described] if backend == "cuda" else local_devices(backend=backend),
    )
    with pytest.warns(UserWarning, match="disagree with plain attention"):
        assert "@jaxattn_cuda" not in lowered()
    assert {(int(words[0]) - 1) % 2 for words in events("launch")} == {1}
