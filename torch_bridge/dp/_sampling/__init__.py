"""Poisson sampling: the plan, the sampler, the data loader and its collator."""

from jaxattn._mechanisms.sampling import Groups, Sampling

__all__ = ["Groups", "Sampling"]  # Pickled engines name them here.
