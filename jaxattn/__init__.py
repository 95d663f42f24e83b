"""Fused attention whose per-sample gradients are right and fast."""

from jaxattn import flax
from jaxattn._api import dot_product_attention, explain

__all__ = ["dot_product_attention", "explain", "flax"]
