"""jaxattn's fused attention for PyTorch."""

import importlib
from typing import Any

from jaxattn._core.version import __version__ as __version__
from torch_bridge._attention.api import memory_efficient_attention, scaled_dot_product_attention
from torch_bridge._attention.flex.api import flex_attention
from torch_bridge._convert.api import convert, register_with_transformers
from torch_bridge._factors.factored_grads import FactoredGrads
from torch_bridge._per_sample.api import (
    ClippedSum,
    clipped_grad_sum,
    factored_grads,
    per_sample_grads,
)
from torch_bridge._per_sample.compiled_loss import compile
from torch_bridge._per_sample.verify.verification import Verification, verify

__all__ = [
    "ClippedSum",
    "FactoredGrads",
    "Verification",
    "clipped_grad_sum",
    "compile",
    "convert",
    "factored_grads",
    "flex_attention",
    "memory_efficient_attention",
    "per_sample_grads",
    "register_with_transformers",
    "scaled_dot_product_attention",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name != "dp":  # It imports Opacus, which is optional.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("torch_bridge.dp")
