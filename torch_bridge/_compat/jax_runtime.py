"""Whether JAX has started its threads. Every public way to ask would start them."""

import sys

from torch_bridge._compat.probes import UnsupportedVersionError, unsupported


def has_started() -> bool | UnsupportedVersionError:
    """Returns whether JAX has started, or else an error to raise if JAX is needed later.

    This runs just after a fork, so it can neither raise nor start a probe's thread.
    """
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    if not isinstance(backends, dict):
        detail = "a forked child cannot tell whether JAX has started"
        return unsupported("jax", "where it keeps its back ends", detail)
    return bool(backends)
