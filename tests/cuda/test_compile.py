"""The kernels compile for every supported GPU, and a real call lowers for CUDA, without a GPU."""

import functools
import itertools
import re

import disassembly
import jax
import numpy as np
import pytest
from cuda_counts import ARCHS

from jaxattn._backends.cuda import nvrtc
from jaxattn._backends.cuda.plan import Specialisation
from jaxattn._backends.cuda.specs import GpuSpec
from jaxattn._backends.cuda.split_k import BackwardWork, backward_splits
from jaxattn._testing import cases
from jaxattn._testing.cases import Case

# The most shared memory that a block may ask for, from the CUDA programming guide.
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
ALL_FEATURES = {
    "bias_dtype": "float32",
    "mask": True,
    "segments": True,
    "dropout": True,
    "softcap": True,
}
KERNELS = {
    "bfloat16_64": {"dtype": "bfloat16", "head_dim": 64, "value_dim": 64},
    "float32_256": {"dtype": "float32", "head_dim": 256, "value_dim": 256, "split_float32": True},
    "tf32_80": {"dtype": "float32", "head_dim": 80, "value_dim": 80},
    "float16_odd_all_features": {
        "dtype": "float16",
        "head_dim": 7,
        "value_dim": 129,
        "aligned": False,
        **ALL_FEATURES,
    },
}


@pytest.mark.parametrize(
    ("arch", "kernel"),
    [
        (arch, kernel)
        for arch, kernel in itertools.product(SHARED_KB, KERNELS)
        if kernel != "bfloat16_64" or arch not in ARCHS  # test_counts.py compiles those.
    ],
)
@pytest.mark.sampled(8)
def test_both_passes_compile_within_the_gpus_limits(arch, kernel):
    for backward in (False, True):
        specialisation, spec = Specialisation(backward, **KERNELS[kernel]), GpuSpec(arch)
        compiled = nvrtc.compile_source(specialisation.source(spec), arch)
        assert compiled.image.startswith(b"\x7fELF")
        assert f"for 'sm_{arch}" in compiled.log
        assert "warning" not in compiled.log
        assert "bytes smem" not in compiled.log  # None is static, so the plan's figure is all.
        assert specialisation.tiling(spec).shared_bytes <= SHARED_KB[arch] * 1024


@pytest.mark.parametrize(("arch", "kilobytes"), [(75, 64), *SHARED_KB.items()])
def test_every_pair_of_head_dims_has_a_tiling_that_fits(arch, kilobytes):
    dims = range(16, 257, 16)
    assert GpuSpec(arch).shared_per_block == kilobytes * 1024
    dtypes = ["float16"] if arch == 75 else ["float16", "float32"]
    for backward, dtype, d, e, bias in itertools.product(
        (False, True), dtypes, dims, dims, (None, "float32")
    ):
        tiling = Specialisation(backward, dtype, d, e, bias).tiling(GpuSpec(arch))
        assert tiling.shared_bytes <= kilobytes * 1024


@pytest.mark.parametrize("backward", [False, True])
def test_no_kernel_uses_atomics(backward):
    source = Specialisation(backward, "bfloat16", 32, 32, "bfloat16").source(GpuSpec(90))
    kernels = disassembly.disassemble(nvrtc.cached_image(source, 90))
    assert len(kernels) == (5 if backward else 1)
    names = {x.name for code in kernels.values() for x in code}
    assert "STG" in names
    assert not any(name.startswith(("ATOM", "RED")) for name in names)


@pytest.mark.parametrize(
    ("key_pairs", "group_size", "megabytes", "splits"),
    [
        (1320, 1, (100, 200), (1, 1, 1)),
        (12, 1, (3, 6), (11, 1, 1)),
        (8, 1, (134, 268), (3, 1, 11)),
        (1, 1, (537, 1074), (2, 1, 66)),
        (1320, 4, (100, 50), (1, 1, 1)),
        (8, 4, (134, 67), (4, 4, 1)),
        (1, 32, (537, 33), (1, 8, 33)),
        (8, 4, (134, 2000), (1, 1, 33)),
    ],
)
def test_splits_fill_the_gpu_within_a_bound_on_scratch(key_pairs, group_size, megabytes, splits):
    work = BackwardWork(key_pairs, group_size, 264, 264, *(n * 10**6 for n in megabytes))
    assert backward_splits(work, 132) == splits


@pytest.fixture
def lower(monkeypatch, fresh):
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm90")

    def lower(case, platforms=("cuda",)):
        arrays, options = cases.split(case.arguments())
        arrays["query"] = np.stack([arrays["query"]] * 3)
        axes = dict.fromkeys(arrays) | {"query": 0}
        function = jax.jit(jax.vmap(functools.partial(cases.results_of, **options), (axes,)))
        return function.trace(arrays).lower(lowering_platforms=platforms).as_text()

    return lower


def test_a_call_lowers_for_cuda_with_its_kernels_inside(lower):
    program = lower(Case(dtype="bfloat16", bias="hts"))
    assert cases.kernel_calls(program) == ["cuda", "cuda"]
    assert program.count('image = "\\7FELF') == 2
    assert (
        "attention_row_terms attention_backward attention_query_grad attention_bias_grad" in program
    )


def test_one_program_can_serve_both_platforms(lower):
    assert sorted(cases.kernel_calls(lower(Case(dtype="bfloat16"), ("cpu", "cuda")))) == [
        "cpu",
        "cpu",
        "cuda",
        "cuda",
    ]


def test_batch_sizes_and_lengths_share_their_kernels(lower):
    def digests(**changes):
        return re.findall(r'digest = "(\w+)"', lower(Case(dtype="bfloat16", **changes)))

    assert len(set(digests())) == 2
    assert (
        digests(batch=(5,), queries=300, keys=1, heads=3, lengths=True, options={"is_causal": True})
        == digests()
    )
    assert digests(dim=16) != digests()


def test_precision_decides_between_one_and_three_tf32_products(lower):
    def digests(precision):
        return re.findall(r'digest = "(\w+)"', lower(Case(options={"precision": precision})))

    fast, exact = digests(None), digests("highest")
    assert fast != exact
    assert digests("tensorfloat32") == digests(jax.lax.Precision.HIGH) == fast
    assert (
        digests(jax.lax.DotAlgorithmPreset.F32_F32_F32) == digests(("default", "float32")) == exact
    )
    with jax.default_matmul_precision("highest"):
        assert digests(None) == exact
