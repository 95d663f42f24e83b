from tests.support import ROOT, compile_native, run_python


def test_the_launcher_against_a_double_of_the_driver(tmp_path):
    folder = ROOT / "tests/cuda"
    library = compile_native(
        tmp_path / "libcuda.so.1",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        folder / "fake_driver.cc",
    )
    result = run_python(
        *("-m", "pytest", "-q", "-p", "no:cacheprovider", folder / "launcher_scenarios.py"),
        FAKE_DRIVER=str(library),
        JAXATTN_CUDA_ARCH="sm86",
        JAX_PLATFORMS="cpu",
    )
    assert "16 passed" in result.stdout
