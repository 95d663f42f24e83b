"""jaxattn's fused attention for PyTorch."""

from torch_bridge._attention import scaled_dot_product_attention
from torch_bridge._convert import convert
from torch_bridge._per_sample import per_sample_grads

__all__ = ["convert", "per_sample_grads", "scaled_dot_product_attention"]
