"""The optimizer that `make_private` returns, which any of the frameworks may be given later."""

from torch_bridge.dp._integrations.accelerate import AccelerateAdapter
from torch_bridge.dp._integrations.lightning import LightningAdapter


class PrivateOptimizer(AccelerateAdapter, LightningAdapter):
    """It keeps its base class's name, under which Lightning logs the learning rate."""
