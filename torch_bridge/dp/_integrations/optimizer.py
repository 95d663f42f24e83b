"""The optimizer that `make_private` returns, which any of the frameworks may be given later."""

from torch_bridge.dp._integrations.accelerate import AccelerateAdapter
from torch_bridge.dp._integrations.lightning import LightningAdapter


class PrivateOptimizer(AccelerateAdapter, LightningAdapter):
    """Joins the adapters. It keeps the base class's name, which Lightning puts in its logs."""
