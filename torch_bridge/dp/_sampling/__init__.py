"""Poisson sampling: the plan, the sampler, the data loader and its collator."""

from torch_bridge.dp._sampling.plan import Groups, Sampling

__all__ = ["Groups", "Sampling"]  # Pickled engines name them here.
