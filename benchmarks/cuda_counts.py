"""Prints the CUDA kernels' registers, instruction counts and memory traffic. It needs no GPU.

Registers and instructions come from NVRTC and nvdisasm, and traffic from the emulator. The columns:

Tile        Queries by keys.
Local       Bytes of local memory for each thread, spills included.
Warps       Resident on an SM, as registers and shared memory allow.
Matrix to Other
            A warp's instructions for one tile with no hidden score: tensor-core products (a wgmma
            counts as the mma.sync that would do its work), accesses to shared and global memory,
            float32 arithmetic, and the rest.
Per matrix  All the instructions issued, divided by Matrix.
Overlap     Portable kernels: the fewest products between a global load and the wait for it.
            Hopper kernels: the exponentials that are issued while a product is in flight.
Conflicts   Bank conflicts in the whole pass.
Traffic, Products
            Global bytes and matrix instructions, divided by what one visit to each pair of tiles
            with a visible score needs. The first figure is for full attention, the second causal.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import disassembly
import jax
import jax.numpy as jnp
import numpy as np
from disassembly import Code, count

from jaxattn._backends.cuda import emulator, families, nvrtc
from jaxattn._backends.cuda.plan import Specialisation, plan
from jaxattn._backends.cuda.specs import TURING_ARCH, GpuSpec
from jaxattn._core.call import Call, run_pass
from jaxattn._core.operands import Arrays, Options, Pass, Sizes
from jaxattn._score_functions.blocks import VISIBLE
from jaxattn._score_functions.program import Builder, Functions, Node, Program, Term


def program_of(function: Callable[..., int], terms: Sequence[Term]) -> Program:
    """`function` takes a Builder, the score and the terms, and returns the result's node."""
    build = Builder()
    dtypes = ["float32" if term.dtype == "float32" else "int32" for term in terms]
    leaves = [Node("score", "float32"), *(Node("term", x, (n,)) for n, x in enumerate(dtypes))]
    return build.program([function(build, *map(build.add, leaves))])


def functions_of(
    terms: str, score: Callable[..., int] | None = None, mask: Callable[..., int] | None = None
) -> Functions:
    """`terms` is like "head:float32 key:int32". The functions are as `program_of` takes them."""
    kinds = tuple(Term(*word.split(":")) for word in terms.split())
    return Functions(kinds, *(program_of(x, kinds) if x else None for x in (score, mask)))


ARCHS = (80, 86, 90)
KERNELS = {
    f"{name} {dim} {'backward' if backward else 'forward'}": Specialisation(
        backward, dtype, dim, dim, split_float32=name == "float32"
    )
    for backward in (False, True)
    for name, dtype, dim in [
        ("bfloat16", "bfloat16", 64),
        ("bfloat16", "bfloat16", 128),
        ("TF32", "float32", 64),
        ("float32", "float32", 64),
    ]
}
_16_BIT = {name: kernel for name, kernel in KERNELS.items() if kernel.dtype == "bfloat16"}
HOPPER_KERNELS = {
    f"Hopper {name}": dataclasses.replace(kernel, family=families.HOPPER)
    for name, kernel in _16_BIT.items()
}
TURING_KERNELS = {
    name.removeprefix("b"): dataclasses.replace(kernel, dtype="float16")
    for name, kernel in _16_BIT.items()
}
_FUNCTIONS = {
    "table": functions_of("diagonal:float32", lambda op, score, table: op("add", score, table)),
    "gates": functions_of(
        "query:float32 key:float32", lambda op, score, q, k: op("mul", score, op("mul", q, k))
    ),
    "documents": functions_of("query:int32 key:int32", mask=lambda op, _, q, k: op("eq", q, k)),
}
FUNCTION_KERNELS = {
    f"{name}, {purpose}": dataclasses.replace(kernel, functions=functions)
    for purpose, functions in _FUNCTIONS.items()
    for name, kernel in _16_BIT.items()
}
MIX = {
    "Shared": ("LDSM", "LDS", "STS", "STSM"),
    "Global": ("LDGSTS", "LDG", "STG"),
    "Float": ("FADD", "FMUL", "FFMA", "FMNMX", "F2FP", "MUFU"),
}
_REGISTERS_PER_SM = 65536


class Resources(NamedTuple):
    registers: int
    local_bytes: int  # Of all the pass's kernels.
    resident_warps: int


class Work(NamedTuple):
    global_bytes: int
    matrix_instructions: int
    bank_conflicts: int = 0


def compile_for(kernel: Specialisation, arch: int) -> nvrtc.Compiled:
    return nvrtc.compile_source(kernel.source(GpuSpec(arch)), arch)


def resources(kernel: Specialisation, arch: int, compiled: nvrtc.Compiled) -> Resources:
    report = compiled.log.partition(f"Function properties for {_main_entry(kernel)}\n")[2]
    registers = int(re.findall(r"Used (\d+) registers", report)[0])
    tiling = kernel.tiling(GpuSpec(arch))
    block_registers = math.ceil(registers / 8) * 8 * 32 * tiling.warps
    blocks = min(
        GpuSpec(arch).resident_blocks(tiling.shared_bytes), _REGISTERS_PER_SM // block_registers
    )
    stacks = re.findall(r"(\d+) bytes stack frame", compiled.log)
    return Resources(registers, max(map(int, stacks)), blocks * tiling.warps)


def main_loop(kernel: Specialisation, compiled: nvrtc.Compiled) -> disassembly.Loop:
    return disassembly.main_loop(disassembly.disassemble(compiled.image)[_main_entry(kernel)])


def needed_work(kernel: Specialisation, arch: int, tokens: int, causal: bool) -> Work:
    """Returns one head's work, if each pair of tiles with a visible score is visited once."""
    tiling, dim = kernel.tiling(GpuSpec(arch)), kernel.head_dim
    visible = np.tri(tokens, k=0 if causal else tokens, dtype=bool)
    tiles = visible.reshape(-1, tiling.query_tile, tokens // tiling.key_tile, tiling.key_tile)
    visits = int(tiles.any(axis=(1, 3)).sum())
    width = jnp.dtype(kernel.dtype).itemsize
    row, stats, terms, sums = dim * width, 8, 16, 4 * dim
    if kernel.backward:
        # Once: out, its gradient, keys, values and three results. A visit reads queries and the
        # output's gradient, and writes the query gradient's sums, which are read back once.
        once = 7 * row + stats + terms
        visit = tiling.query_tile * (2 * row + terms + 2 * sums)
    else:
        once, visit = 2 * row + stats, tiling.key_tile * 2 * row
    products = (5 if kernel.backward else 2) * (3 if kernel.split_float32 else 1)
    depth_bytes = 16 if arch == TURING_ARCH else 32
    instructions = tiling.query_tile * tiling.key_tile * row // (16 * 8 * depth_bytes)
    return Work(tokens * once + visits * visit, visits * products * instructions)


def emulated_work(kernel: Specialisation, arch: int, tokens: int, causal: bool) -> Work:
    # GPUs with the same source share one run.
    alike = next(
        a for a in (*ARCHS, arch) if kernel.source(GpuSpec(a)) == kernel.source(GpuSpec(arch))
    )
    return _emulate(kernel, arch if kernel.family == families.HOPPER else alike, tokens, causal)


@functools.cache
def _emulate(kernel: Specialisation, arch: int, tokens: int, causal: bool) -> Work:
    def run(call: Call, buffers: Arrays) -> Arrays:
        return emulator.run_plan(plan(call, GpuSpec(arch, multiprocessors=1)), buffers)

    rows = np.zeros((tokens, 1, kernel.head_dim), jnp.dtype(kernel.dtype))
    buffers = dict.fromkeys(("query", "key", "value"), rows)
    if kernel.backward:
        buffers |= {"out": rows, "out_grad": rows, "stats": np.ones((1, tokens, 2), np.float32)}
    if functions := kernel.functions:
        sizes = Sizes.of(buffers)
        for name, term in zip(functions.names, functions.terms, strict=True):
            buffers[name] = np.zeros(sizes.shape(name), term.dtype)
        if functions.mask:
            buffers["blocks"] = np.full(sizes.shape("blocks"), VISIBLE, np.int32)
    window = (tokens, 0 if causal else tokens)
    step = Pass(Options(1.0, window, allow_tf32=not kernel.split_float32, functions=functions))
    emulator.take_counters()
    with (
        mock.patch.dict(
            os.environ, JAXATTN_CUDA_ARCH=f"sm{arch}", JAXATTN_CUDA_KERNELS=kernel.family
        ),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
    ):
        jax.block_until_ready(jax.jit(functools.partial(run_pass, run, step))(buffers))
    counted = emulator.take_counters()
    return Work(
        counted.bytes_read + counted.bytes_written,
        counted.matrix_instructions,
        counted.bank_conflicts,
    )


def instruction_mix(turn: Code) -> list[int]:
    known = [count(turn, *names) for names in MIX.values()]
    other = len(turn) - sum(known) - count(turn, *disassembly.PRODUCTS)
    return [disassembly.matrix_work(turn), *known, other]


def table_row(name: str, kernel: Specialisation, arch: int, tokens: int) -> list[object]:
    tiling, compiled = kernel.tiling(GpuSpec(arch)), compile_for(kernel, arch)
    loop = main_loop(kernel, compiled)
    runs = [
        (emulated_work(kernel, arch, tokens, causal), needed_work(kernel, arch, tokens, causal))
        for causal in (False, True)
    ]
    return [
        name,
        f"sm{arch}",
        f"{tiling.query_tile} x {tiling.key_tile}",
        *resources(kernel, arch, compiled),
        *instruction_mix(loop.shortest),
        f"{len(loop.shortest) / disassembly.matrix_work(loop.shortest):.2f}",
        disassembly.exponentials_during_products(loop.shortest)
        if kernel.family == families.HOPPER
        else min(disassembly.products_during_loads(loop.shortest)),
        sum(done.bank_conflicts for done, _ in runs),
        ", ".join(f"{done.global_bytes / need.global_bytes:.2f}" for done, need in runs),
        ", ".join(f"{a.matrix_instructions / b.matrix_instructions:.2f}" for a, b in runs),
    ]


def _main_entry(kernel: Specialisation) -> str:
    return "attention_backward" if kernel.backward else "attention_forward"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=256, help="a multiple of 128")
    tokens = parser.parse_args().tokens
    if tokens <= 0 or tokens % 128:
        parser.error(f"--tokens must be a positive multiple of 128, got {tokens}")
    header = ["Kernel", "GPU", "Tile", "Registers", "Local", "Warps", "Matrix", *MIX, "Other"]
    header += ["Per matrix", "Overlap", "Conflicts", "Traffic", "Products"]
    print(f"NVRTC {nvrtc.version()}, {tokens} tokens\n")
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    groups = [
        (KERNELS, ARCHS),
        (HOPPER_KERNELS, [families.HOPPER_ARCH]),
        (TURING_KERNELS, [TURING_ARCH]),
        (FUNCTION_KERNELS, [80]),
    ]
    for kernels, archs in groups:
        for (name, kernel), arch in itertools.product(kernels.items(), archs):
            print(f"| {' | '.join(map(str, table_row(name, kernel, arch, tokens)))} |", flush=True)


if __name__ == "__main__":
    main()
