"""jaxattn's fused attention for PyTorch."""

from torch_bridge._api import memory_efficient_attention, scaled_dot_product_attention
from torch_bridge._convert import convert, register_with_transformers
from torch_bridge._per_sample import per_sample_grads

__all__ = [
    "convert",
    "memory_efficient_attention",
    "per_sample_grads",
    "register_with_transformers",
    "scaled_dot_product_attention",
]
