"""Inside `shard_map`: the mesh axes over which arrays vary."""

from typing import Any

import jax
from jax import lax


def varying_axes(tree: Any) -> frozenset[str]:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(t.manual_axis_type.varying for t in types))


def vary(tree: Any, axes: frozenset[str]) -> Any:
    """Marks arrays as varying over `axes`, or JAX would sum their gradients over the devices."""

    def cast(x: jax.Array) -> jax.Array:
        missing = axes - varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(cast, tree)
