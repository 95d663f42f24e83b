import collections
import os
import zlib
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxattn._backends import selection
from jaxattn._backends.cuda import emulator
from jaxattn._testing import cases

os.environ.setdefault("JAXATTN_CACHE_DIR", str(Path(__file__).parents[1] / "build/kernel-cache"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share the GPU.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # And the cores, on which idle threads would spin.
# Compiling is most of these tests' time. The flag does not touch our own kernels.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also slow and unsampled cases")
    parser.addoption("--seed", type=int, default=0, help="for the random cases of tests/proofs")


def pytest_collection_modifyitems(config, items):
    """Most of the whole suite's time goes to compiling one more variant of the same test."""
    if config.getoption("--exhaustive"):
        return
    left_out, cases_by_test = set(), collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu"):
            continue
        if item.get_closest_marker("slow"):
            left_out.add(item)
        elif marker := item.get_closest_marker("sampled"):
            cases_by_test[item.function, marker.args[0]].append(item)
    for (_, step), found in cases_by_test.items():
        found.sort(key=lambda item: zlib.crc32(item.name.encode()))  # To mix the parameters.
        left_out.update(set(found) - set(found[::step]))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    # Only the lack of a GPU skips. With one, a broken cuda back end is a failure.
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", "cuda_emulator", "xla", CUDA])
def implementation(request):
    with jax.default_device(cases.device_for(request.param)):
        yield request.param


@pytest.fixture(params=["cpu", "cuda_emulator", CUDA])
def fused(request):
    with jax.default_device(cases.device_for(request.param)):
        yield request.param


@pytest.fixture
def on_cpu():
    with jax.default_device(cases.device_for("cpu")):
        yield


@pytest.fixture
def fresh():
    """Forgets the traces and warnings that other tests, or this one's patches, leave behind."""
    jax.clear_caches()
    selection.warn_once_of_fallback.cache_clear()
    yield
    jax.clear_caches()


@pytest.fixture
def lenient_promotion():
    """For code that is not ours."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(autouse=True)
def unchecked_emulator(monkeypatch):
    """These tests check the emulated kernels themselves. test_self_check.py overrides this."""
    monkeypatch.setattr(emulator, "run_self_check", lambda variant, gpu: None)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    yield
    jax.clear_caches()  # Thousands of live programs exhaust a process's memory maps.
