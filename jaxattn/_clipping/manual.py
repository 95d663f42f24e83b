"""Inside `shard_map`: keeps each device's examples apart from those of the others."""

from __future__ import annotations

import math

import jax
from jax import lax

from jaxattn._core import unstable
from jaxattn._core.varying import varying_axes

# These name a mesh axis and move no data.
_LOCAL = {"axis_index", "pvary"}


def example_keys(key: jax.Array, size: int, batch_axes: frozenset[str]) -> jax.Array:
    """A replicated key is split over the examples of all devices, as it is without shard_map."""
    mesh, shared = jax.sharding.get_abstract_mesh(), batch_axes - varying_axes(key)
    axes = tuple(axis for axis in mesh.axis_names if axis in shared)
    if not axes:
        return jax.random.split(key, size)
    keys = jax.random.split(key, (math.prod(mesh.shape[axis] for axis in axes), size))
    return keys[lax.axis_index(axes)]


def refuse_collectives(jaxpr: unstable.Jaxpr) -> None:
    manual = set(jax.sharding.get_abstract_mesh().manual_axes)
    for eqn in jaxpr.eqns if manual else ():
        named = jax.tree.leaves([eqn.params.get("axes"), eqn.params.get("axis_name")])
        if eqn.primitive.name not in _LOCAL and (axes := manual.intersection(named)):
            raise ValueError(
                f"the gradient of loss_fn communicates over the shard_map axes {sorted(axes)} "
                f"({eqn.primitive.name}), so a device would clip a mix of examples or part of a "
                "gradient. Gather sharded parameters before clipped_grad_sum, pass all data in "
                "batch, and psum the result; or shard with jit in place of shard_map"
            )
        for inner in unstable.jaxprs_in_params(eqn.params):
            refuse_collectives(inner)
