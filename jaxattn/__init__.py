"""Fused attention whose per-sample gradients are right and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxattn import flax
from jaxattn._attention.api import dot_product_attention, explain
from jaxattn._clipping.api import ClippedGradSum, clipped_grad_sum, factored_grads
from jaxattn._clipping.factored import FactoredGrads
from jaxattn._core.version import __version__ as __version__
from jaxattn._head.api import linear_cross_entropy

if TYPE_CHECKING:
    from jaxattn import dp

__all__ = [
    "ClippedGradSum",
    "FactoredGrads",
    "clipped_grad_sum",
    "dot_product_attention",
    "dp",
    "explain",
    "factored_grads",
    "flax",
    "linear_cross_entropy",
]


def __getattr__(name: str) -> Any:
    if name != "dp":  # It imports SciPy's optimisers, which attention's users need not wait for.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("jaxattn.dp")
