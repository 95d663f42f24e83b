"""The kernels and the emulator could share a mistake about fragment layouts. CuTe does not."""

from tests.support import ROOT, compile_native, package_file, run


def test_the_emulators_layouts_are_cutes(tmp_path):
    program = compile_native(
        tmp_path / "layouts",
        *("-isystem", package_file("cutlass_library", "source/include")),
        *("-isystem", package_file("nvidia", "cu13/include/cccl")),
        "-I",
        ROOT,
        ROOT / "tests/cuda/cute_layouts.cc",
        ROOT / "cuda_ffi/emulator/tensor_core.cc",
    )
    mismatches = {
        name: int(count) for name, count in map(str.split, run(program).stdout.splitlines())
    }
    assert mismatches.pop("wrong_on_purpose") > 0
    assert mismatches == dict.fromkeys(["f16", "bf16", "tf32", "ldmatrix", "ldmatrix.trans"], 0)
