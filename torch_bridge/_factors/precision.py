"""Turns TF32 off while gradients are measured and summed."""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._cleanup import Result, SharedOverride, with_cleanup

_LIBRARIES: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
_MATMULS = [library.matmul for library in _LIBRARIES]


def _write_precisions(precisions: list[str]) -> None:
    for backend, precision in zip(_MATMULS, precisions, strict=True):
        # "none" inherits torch's global setting, so it is preferred where it has the same effect.
        for setting in ("none", precision):
            if backend.fp32_precision != precision:
                backend.fp32_precision = setting


# The rounding bounds allow no TF32 or bfloat16 inside float32 products.
_FULL_PRECISION = SharedOverride(
    lambda: [backend.fp32_precision for backend in _MATMULS],
    _write_precisions,
    lambda precisions: [x if x == "none" else "ieee" for x in precisions],
)


def in_full_precision(compute: Callable[[], Result]) -> Result:
    """Returns `compute()`, with TF32 off: the error bounds assume float32 products."""
    user = object()

    def body() -> Result:
        _FULL_PRECISION.acquire(user)
        return compute()

    return with_cleanup(body, lambda: _FULL_PRECISION.release(user))
