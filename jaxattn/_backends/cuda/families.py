"""The two families of CUDA kernels, and which one a call gets."""

import os

from jaxattn._backends.cuda.specs import GpuSpec
from jaxattn._backends.cuda.tiling import WIDEST_UNSPLIT_DIM
from jaxattn._core.operands import Variant

PORTABLE = "portable"  # Built on mma.sync, for every supported GPU.
HOPPER = "hopper"  # Built on wgmma, for compute capability 9.0 only.
HOPPER_ARCH = 90


def requested_family() -> str:
    name = os.environ.get("JAXATTN_CUDA_KERNELS") or PORTABLE
    if name not in (PORTABLE, HOPPER):
        raise ValueError(f"JAXATTN_CUDA_KERNELS must be {PORTABLE!r} or {HOPPER!r}, got {name!r}")
    return name


def check_gpu(spec: GpuSpec) -> None:
    """Raises ValueError if the requested family cannot run on this GPU."""
    if requested_family() == HOPPER and spec.arch != HOPPER_ARCH:
        raise ValueError(
            f"JAXATTN_CUDA_KERNELS={HOPPER} is not supported on this GPU: it needs a GPU of "
            f"compute capability 9.0, such as an H100, got {spec.arch / 10}. Unset it."
        )


def refusal(variant: Variant, gpu: object = None) -> str | None:
    """Says why neither family has kernels for this variant, or returns None if one has."""
    widest = max(variant.head_dim, variant.value_dim)
    if widest <= WIDEST_UNSPLIT_DIM or variant.dtype != "float32":
        return None
    return (
        f"the CUDA kernels take head dims above {WIDEST_UNSPLIT_DIM} only in bfloat16 and float16, "
        f"got {widest} in float32"
    )


def family_for(variant: Variant, aligned: bool = True) -> str:
    """Returns the requested family if it has kernels for this variant, or else the portable one."""
    hopper_has_it = (
        aligned
        and variant.dtype in ("bfloat16", "float16")
        and (variant.head_dim, variant.value_dim) in ((64, 64), (128, 128))
        and not (variant.bias_dtype or variant.mask or variant.segments or variant.functions)
    )
    return HOPPER if requested_family() == HOPPER and hopper_has_it else PORTABLE
