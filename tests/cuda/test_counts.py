"""Checks the main kernels' registers, instructions and traffic, as in docs/cuda-kernels.md."""

import dataclasses

import cuda_counts
import disassembly
import pytest
from cuda_counts import ARCHS, HOPPER_KERNELS, KERNELS, TURING_KERNELS
from disassembly import count

from jaxattn._backends.cuda.specs import GpuSpec

every_kernel = pytest.mark.parametrize("name", KERNELS)

# The most instructions that an inner tile may take for each matrix instruction, on any GPU.
BUDGETS = {
    "bfloat16 64 forward": 4.7,
    "bfloat16 128 forward": 3.7,
    "TF32 64 forward": 5.6,
    "float32 64 forward": 6.5,
    "bfloat16 64 backward": 3.6,
    "bfloat16 128 backward": 3.0,
    "TF32 64 backward": 4.9,
    "float32 64 backward": 7.4,
}


def assert_fits_the_registers(kernel, arch, compiled, warps=8):
    assert "warning" not in compiled.log
    assert "serialized" not in compiled.log
    assert "bytes smem" not in compiled.log  # None is static, so the plan's figure is all.
    resources = cuda_counts.resources(kernel, arch, compiled)
    assert resources.local_bytes == 0
    assert resources.resident_warps >= warps


@every_kernel
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.sampled(8)
def test_the_machine_code(arch, name):
    kernel = KERNELS[name]
    compiled = cuda_counts.compile_for(kernel, arch)
    assert_fits_the_registers(kernel, arch, compiled)
    inner, edge = cuda_counts.main_loop(kernel, compiled)

    products = {x.opcode for x in inner if x.name == "HMMA"}
    assert products == {"HMMA.1688.F32.TF32" if "32" in name else "HMMA.16816.F32.BF16"}
    assert len(inner) <= BUDGETS[name] * count(inner, "HMMA")
    assert all(".128" in x.opcode for x in edge if x.name in ("LDG", "LDGSTS", "STG"))
    assert min(disassembly.products_during_loads(inner)) >= 16

    tiling = kernel.tiling(GpuSpec(arch))
    scores = tiling.query_tile * tiling.key_tile // (32 * tiling.warps)
    assert count(inner, "MUFU") == scores  # One exponential each, and no rescaling.
    assert sum("-INF" in x.operands for x in inner) == 0
    assert sum("-INF" in x.operands for x in edge) >= scores


@pytest.mark.parametrize("name", [name for name in KERNELS if "bfloat16" in name])
def test_float16_fits_the_registers_too(name):
    kernel = dataclasses.replace(KERNELS[name], dtype="float16")
    assert_fits_the_registers(kernel, 90, cuda_counts.compile_for(kernel, 90))


WITH_FEATURES = {
    f"{name} with features": dataclasses.replace(x, dtype="float16", dropout=True, softcap=True)
    for name, x in HOPPER_KERNELS.items()
    if "backward" in name or "128" in name
}


@pytest.mark.parametrize("name", HOPPER_KERNELS | WITH_FEATURES)
@pytest.mark.sampled(8)
def test_hoppers_machine_code(name):
    kernel = (HOPPER_KERNELS | WITH_FEATURES)[name]
    compiled = cuda_counts.compile_for(kernel, 90)
    assert_fits_the_registers(kernel, 90, compiled)
    inner, edge = cuda_counts.main_loop(kernel, compiled)
    tiling = kernel.tiling(GpuSpec(90))
    scores = tiling.query_tile * tiling.key_tile // (32 * tiling.warps)
    assert count(edge, "HMMA", "ATOMG", "RED", "REDG") == 0
    products = disassembly.matrix_work(inner) * 64 / (scores * kernel.head_dim)
    assert products >= (5 if kernel.backward else 2)
    assert disassembly.exponentials_during_products(inner) == scores * (1 + kernel.softcap)


@pytest.mark.parametrize("name", TURING_KERNELS)
def test_turings_machine_code(name):
    kernel = TURING_KERNELS[name]
    compiled = cuda_counts.compile_for(kernel, 75)
    assert_fits_the_registers(kernel, 75, compiled, 4 if name == "float16 128 backward" else 8)
    _, edge = cuda_counts.main_loop(kernel, compiled)
    assert {x.opcode for x in edge if x.name == "HMMA"} == {"HMMA.1688.F32"}
    assert all(".128" in x.opcode for x in edge if x.name in ("LDG", "STG"))


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("bfloat16 64 forward", {"bias_dtype": "bfloat16", "mask": True, "segments": True}),
        ("bfloat16 128 backward", {"bias_dtype": "bfloat16", "mask": True}),
    ],
)
def test_a_bias_and_a_mask_arrive_by_vectors_without_spills(name, operands):
    kernel = dataclasses.replace(KERNELS[name], **operands)
    compiled = cuda_counts.compile_for(kernel, 80)
    assert_fits_the_registers(kernel, 80, compiled)
    aligned, _ = cuda_counts.main_loop(kernel, compiled)
    tiling = kernel.tiling(GpuSpec(80))
    rows = 2 * (tiling.query_tile if kernel.backward else tiling.key_tile)
    tile_bytes = rows * 2 * kernel.head_dim + 3 * tiling.query_tile * tiling.key_tile
    assert count(aligned, "LDGSTS") * 16 * 32 * tiling.warps >= tile_bytes
    assert all(".128" in x.opcode for x in aligned if x.name in ("LDG", "LDGSTS"))


@every_kernel
@pytest.mark.sampled(4)
def test_traffic_and_products_are_what_the_tiling_needs(name):
    for arch in ARCHS:
        for causal in (False, True):
            done = cuda_counts.emulated_work(KERNELS[name], arch, 256, causal)
            needed = cuda_counts.needed_work(KERNELS[name], arch, 256, causal)
            assert done.bank_conflicts == 0
            assert done.global_bytes == pytest.approx(needed.global_bytes, rel=0.1)
            assert 0.7 < done.matrix_instructions / needed.matrix_instructions <= 1


LISTING = """
        /*0000*/       MOV R0, RZ ;
.L_x_0:
        /*0010*/       DEPBAR.LE SB0, 0x0 ;
        /*0020*/       BAR.SYNC 0x0 ;
        /*0030*/       LDG.E.128 R4, [R2.64] ;
        /*0040*/   @P0 BRA `(.L_x_1) ;
        /*0050*/       LDGSTS.E.128 [R1], [R2.64] ;
        /*0060*/       HMMA.16816.F32 R8, R12, R16, R8 ;
.L_x_1:
        /*0070*/       BRA P1, `(.L_x_2) ;
        /*0080*/       FSEL R8, R8, -INF , P2 ;
.L_x_2:
        /*0090*/       FADD R8, R8, R6 ;
        /*00a0*/       HMMA.16816.F32 R8, R12, R16, R8 ;
        /*00b0*/  @!P3 BRA `(.L_x_0) ;
        /*00c0*/       EXIT ;
"""


def test_a_loop_is_read_along_its_branches():
    shortest, longest = disassembly.main_loop(disassembly.parse(LISTING))
    names = ["DEPBAR", "BAR", "LDG", "BRA", "LDGSTS", "HMMA", "BRA", "FADD", "HMMA", "BRA"]
    assert [x.name for x in shortest] == names
    assert [x.name for x in longest] == [*names[:7], "FSEL", *names[7:]]
    assert disassembly.products_during_loads(shortest) == [1, 2]
