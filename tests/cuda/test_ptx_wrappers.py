"""The emulator cannot see a mistake in a PTX string. So each wrapper is compiled beside NVIDIA's
own, in kernels that are otherwise the same, and their machine code must be equal.
"""

import functools
import itertools
import re

import disassembly
import pytest

from jaxattn._backends.cuda import nvrtc
from tests.cuda.support import cute_include_folders
from tests.support import ROOT

HEADER = """
#include <ptx.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cute/arch/util.hpp>
#include <cute/numeric/numeric_types.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#ifndef JAXATTN_TURING
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#endif
#include <cutlass/functional.h>
using namespace jaxattn;
using Bytes = cute::uint128_t;
template <class T> void set(T& x, u32 bits) { x = bit_cast<T>(bits); }
"""
KERNEL = """
extern "C" __global__ void {name}(volatile u32* memory, const char* from, u32 at, u32 left,
                                  u32 right, bool flag) {{
  float c[{blocks}][4];
  u32 a[1][4], b[2];
  const auto for_each_register = [&](auto visit) {{
    volatile u32* word = memory + 128 * threadIdx.x;
    _Pragma("unroll") for (int i = 0; i < 4 * {blocks}; ++i) visit(c[i / 4][i % 4], *word++);
    _Pragma("unroll") for (u32& x : a[0]) visit(x, *word++);
    _Pragma("unroll") for (u32& x : b) visit(x, *word++);
  }};
  for_each_register([](auto& x, volatile u32& word) {{ set(x, word); }});
  Bytes& shared = *static_cast<Bytes*>(__cvta_shared_to_generic(ptx::shared_address(at)));
  {body};
  for_each_register([](auto x, volatile u32& word) {{ word = bit_cast<u32>(x); }});
}}
"""


def listed(name, count):
    return ", ".join(f"{name}[{i // 4}][{i % 4}]" for i in range(count))


A, C = listed("a", 4), listed("c", 4)
TYPES = {"Float16": "F16F16", "Bfloat16": "BF16BF16"}


def mma(dtype, theirs):
    return (
        f"ptx::mma<Dtype::k{dtype}>(c[0], a[0], b[0], b[1])",
        f"cute::{theirs}_TN::fma({C}, {A}, b[0], b[1], {C})",
    )


def wgmma(dtype, n, a_major, b_major):
    """An `a_major` of None puts the left operand in registers."""
    left, right = (
        f"Descriptor<Major::k{a_major}>{{left}}",
        f"Descriptor<Major::k{b_major}>{{right}}",
    )
    majors = ", ".join(f"cute::SM90::GMMA::Major::{x or 'K'}" for x in (a_major, b_major))
    theirs = f"MMA_64x{n}x16_F32{TYPES[dtype]}_{'SS' if a_major else 'RS'}<{majors}>"
    pin = "for (auto& block : c) for (float& x : block) cute::warpgroup_fence_operand(x);"
    return (
        f"""ptx::wgmma_fence(c);
        ptx::wgmma<Dtype::k{dtype}>(c, {left if a_major else "a[0]"}, {right}, flag);
        ptx::wgmma_commit(); ptx::wgmma_wait<1>(); ptx::wgmma_wait<0>(c)""",
        f"""{pin} cute::warpgroup_arrive();
        cute::SM90::GMMA::{theirs}::fma({f"{left}.bits()" if a_major else A}, {right}.bits(),
            {listed("c", n // 2)}, cute::SM90::GMMA::ScaleOut(flag));
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>(); cute::warpgroup_wait<0>(); {pin}""",
    )


def pack(dtype, theirs):
    return (
        f"b[0] = ptx::pack_pair<Dtype::k{dtype}>(c[0][0], c[0][1])",
        f"b[0] = bit_cast<u32>({theirs}(c[0][0], c[0][1]))",
    )


# By the instruction that both must compile to: our call, and NVIDIA's.
EVERY_GPU = {
    "LDSM.16.M88.4": (
        "ptx::load_matrices(a[0], at)",
        f"cute::SM75_U32x4_LDSM_N::copy(shared, {A})",
    ),
    "LDSM.16.MT88.4": (
        "ptx::load_matrices_transposed(a[0], at)",
        f"cute::SM75_U16x8_LDSM_T::copy(shared, {A})",
    ),
    "HADD2.F32": (
        "c[0][0] = ptx::float16_to_float(b[0])",
        "c[0][0] = __half2float(__ushort_as_half(b[0]))",
    ),
    "MUFU.RCP": (
        "c[0][0] = ptx::reciprocal(c[0][1])",
        "c[0][0] = cutlass::reciprocal_approximate_ftz<float>()(c[0][1])",
    ),
    "MUFU.EX2": ("c[0][0] = ptx::exp2(c[0][1])", "c[0][0] = exp2f(c[0][1])"),
}
TURING = {
    "HMMA.1688.F32": (
        "ptx::mma<Dtype::kFloat16>(c[0], a[0], b[0], b[1])",
        f"""cute::SM75_16x8x8_F32F16F16F32_TN::fma({C}, a[0][0], a[0][1], b[0], {C});
        cute::SM75_16x8x8_F32F16F16F32_TN::fma({C}, a[0][2], a[0][3], b[1], {C})""",
    ),
    "F2F.F16.F32": pack("Float16", "__floats2half2_rn"),
    "LDG.E.U.128.CONSTANT": (
        "ptx::load_global_if(true, a[0], from)",
        """const uint4 x = __ldg(reinterpret_cast<const uint4*>(from));
        a[0][0] = x.x, a[0][1] = x.y, a[0][2] = x.z, a[0][3] = x.w""",
    ),
}
HOPPER = {
    "HMMA.16816.F32": mma("Float16", "SM80_16x8x16_F32F16F16F32"),
    "HMMA.16816.F32.BF16": mma("Bfloat16", "SM80_16x8x16_F32BF16BF16F32"),
    "HMMA.1688.F32.TF32": mma("Float32", "SM80_16x8x8_F32TF32TF32F32"),
    "F2FP.F16.F32.PACK_AB": pack("Float16", "__floats2half2_rn"),
    "F2FP.BF16.F32.PACK_AB": pack("Bfloat16", "__floats2bfloat162_rn"),
    "LDGSTS.E.BYPASS.LTC128B.128": (
        "ptx::copy_async(at, from, flag); ptx::wait_for_copies()",
        """cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Bytes>::copy(*reinterpret_cast<const Bytes*>(
            __cvta_generic_to_global(from)), shared, flag); cute::cp_async_wait<0>()""",
    ),
    "LDGSTS.E.LTC128B": (
        "ptx::copy_word_async(at, from); ptx::wait_for_copies()",
        """cute::SM80_CP_ASYNC_CACHEALWAYS<u32>::copy(*reinterpret_cast<const u32*>(
            __cvta_generic_to_global(from)), reinterpret_cast<u32&>(shared));
        cute::cp_async_wait<0>()""",
    ),
    "STSM.16.M88.4": (
        "ptx::store_matrices(at, a[0])",
        f"cute::SM90_U32x4_STSM_N::copy({A}, shared)",
    ),
    "FENCE.VIEW.ASYNC.S": ("ptx::fence_async_proxy()", "cute::tma_store_fence()"),
} | {
    f"HGMMA.64x{n}x16.F32{'.BF16' * (dtype == 'Bfloat16')} {a} {b}": wgmma(dtype, n, a, b)
    for dtype, n, (a, b) in itertools.product(
        TYPES, (64, 128), [("K", "K"), ("MN", "MN"), (None, "MN")]
    )
}
# These differ in the order of two operands, and show that the comparison would see it.
SWAPPED = {
    "F2FP.F16.F32.PACK_AB swapped": (
        "b[0] = ptx::pack_pair<Dtype::kFloat16>(c[0][1], c[0][0])",
        HOPPER["F2FP.F16.F32.PACK_AB"][1],
    ),
    "HGMMA.64x64x16.F32 swapped": (
        wgmma("Float16", 64, "K", "MN")[0],
        wgmma("Float16", 64, "MN", "K")[1],
    ),
}
PAIRS = {75: EVERY_GPU | TURING, 90: EVERY_GPU | HOPPER | SWAPPED}


@functools.cache
def cute_compiles():
    """The CuTe that the tests pin is too old for the CCCL that comes with the newest torch."""
    try:
        flags = (f"-I{path}" for path in cute_include_folders())
        nvrtc.compile_source("#include <cute/container/array.hpp>", 90, *flags)
    except RuntimeError as error:
        if "cute/container/array.hpp(" not in str(error):
            raise
        return False
    return True


@functools.cache
def machine_code(arch):
    source = "#define JAXATTN_TURING\n" * (arch == 75) + HEADER
    for number, (name, bodies) in enumerate(PAIRS[arch].items()):
        for side, body in enumerate(bodies):
            blocks = 16 if "64x128" in name else 8 if "64x64" in name else 1
            source += KERNEL.format(name=f"kernel_{number}_{side}", body=body, blocks=blocks)
    # Our exp2 flushes subnormal results, which CUDA's does only with this flag.
    flags = ["--ftz=true", *(f"-I{path}" for path in cute_include_folders())]
    kernels = disassembly.disassemble(nvrtc.compile_source(source, arch, *flags).image)
    return {
        name: [
            [(x.opcode, x.operands) for x in kernels[f"kernel_{number}_{side}"] if x.name != "BRA"]
            for side in (0, 1)
        ]
        for number, name in enumerate(PAIRS[arch])
    }


@pytest.mark.parametrize(("arch", "name"), [(arch, x) for arch in PAIRS for x in PAIRS[arch]])
def test_a_wrapper_compiles_as_nvidias_does(arch, name):
    if not cute_compiles():
        pytest.skip("CuTe's own headers do not compile with this CCCL")
    ours, theirs = machine_code(arch)[name]
    assert any(opcode.startswith(name.split()[0]) for opcode, _ in ours)
    assert (ours == theirs) == (name not in SWAPPED)


def test_every_instruction_in_the_ptx_headers_is_compared():
    text = "".join(path.read_text() for path in (ROOT / "cuda_ffi/ptx").iterdir())
    functions = re.split(r"\nJAXATTN_INLINE [\w*]+ ", text)[1:]
    wrappers = {code.partition("(")[0] for code in functions if re.search(r'\basm\b[^;]*"\w', code)}
    compared = set(re.findall(r"ptx::(\w+)", str(PAIRS)))
    reached_through_others = {"mma_m16n8k8", "float_to_float16", "pin"}
    steer_the_compiler = {"opaque", "opaque_true", "prevent_hoisting"}
    assert len(wrappers) > 12
    assert wrappers <= compared | reached_through_others | steer_the_compiler
