"""The kernels and the emulator could share a mistake about layouts, so CuTe is the reference."""

import pytest

from tests.cuda.support import cute_include_folders
from tests.support import ROOT, compile_native, run


def mismatches_with_cute(folder, program, *emulator_sources):
    built = compile_native(
        folder / "program",
        *(f"-isystem{path}" for path in cute_include_folders()),
        f"-iquote{ROOT}",
        ROOT / "tests/cuda" / program,
        *(ROOT / "cuda_ffi/emulator" / name for name in emulator_sources),
    )
    counts = {name: int(count) for name, count in map(str.split, run(built).stdout.splitlines())}
    assert counts.pop("wrong_on_purpose") > 0
    return counts


def test_the_emulators_fragment_layouts_are_cutes(tmp_path):
    names = ["f16", "bf16", "tf32", "turing", "ldmatrix", "ldmatrix.trans", "stmatrix"]
    found = mismatches_with_cute(tmp_path, "cute_layouts.cc", "tensor_core.cc")
    assert found == dict.fromkeys(names, 0)


@pytest.mark.slow
def test_swizzles_descriptors_and_wgmma_are_cutes(tmp_path):
    found = mismatches_with_cute(tmp_path, "cute_wgmma.cc", "tensor_core.cc", "wgmma_product.cc")
    # Tiles of 64 or 128 rows and columns, in both majors, whole and in halves; and three products.
    assert len(found) == 12 + 3
    assert found == dict.fromkeys(found, 0)
