"""Switches the attention of existing models to jaxattn."""

from torch_bridge._convert.api import _FlexRedirection, _Registration

__all__ = ["_FlexRedirection", "_Registration"]  # Pickled models name them here.
