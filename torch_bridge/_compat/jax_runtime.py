"""Whether JAX has started its threads. Every public way to ask would start them."""

import sys

from torch_bridge._compat.probes import UnsupportedVersionError, unsupported


def has_started() -> bool | UnsupportedVersionError:
    """Returns the answer, or the error to raise where the answer matters.

    It runs just after a fork, so it can neither raise nor start a probe's thread.
    """
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    if not isinstance(backends, dict):
        return unsupported("jax", "where it keeps its back ends", "a forked child must know them")
    return bool(backends)
