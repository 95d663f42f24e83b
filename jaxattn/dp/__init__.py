"""DP-SGD for JAX, from Poisson sampling to epsilon."""

from jaxattn._mechanisms.band_mf import BandMF
from jaxattn.dp._engine import PrivacyEngine

__all__ = ["BandMF", "PrivacyEngine"]
