"""DP-SGD with Opacus' accountants, on gradients from `clipped_grad_sum`."""

import importlib.util

if not importlib.util.find_spec("opacus"):
    raise ImportError('torch_bridge.dp needs Opacus: pip install ".[opacus]" in the jaxattn clone')

from torch_bridge.dp._engine import PrivacyEngine

__all__ = ["PrivacyEngine"]
