import importlib.util

import pytest

from tests.support import ROOT, compile_native, run_python


@pytest.mark.parametrize(("scenarios", "count"), [("launcher", 19), ("direct", 14)])
def test_the_launcher_against_a_fake_driver(tmp_path, scenarios, count):
    if scenarios == "direct" and not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    folder = ROOT / "tests/cuda"
    library = compile_native(
        tmp_path / "libcuda.so.1",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        folder / "fake_driver.cc",
    )
    result = run_python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", folder / f"{scenarios}_scenarios.py"),
        FAKE_DRIVER=str(library),
        JAXATTN_CUDA_ARCH="sm86",
        JAX_PLATFORMS="cpu",
    )
    assert f"{count} passed" in result.stdout
