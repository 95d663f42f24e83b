"""How the parameters and the batch are sharded over a mesh.

On an explicit mesh the loss runs with explicit axes, and the clipping with automatic ones.
"""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh of a call, and the axes over which its batch is sharded."""

    mesh: AbstractMesh
    batch_axes: tuple[str, ...]  # The explicit mesh axes that divide the examples.

    @classmethod
    def of(cls, params: Any, batch: Any) -> "Placement":
        def shardings(tree: Any) -> list[Any]:
            return [jax.typeof(x).sharding for x in jax.tree.leaves(tree)]

        meshes = [jax.sharding.get_abstract_mesh(), *(s.mesh for s in shardings([batch, params]))]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        return cls(mesh, next(filter(None, (mesh_axes(s.spec[0]) for s in shardings(batch))), ()))

    def shards(self, size: int) -> int:
        """How many shards the batch may have.

        An array's type does not say which automatic axes shard it, so all of them are counted.
        """
        axes = (*self.batch_axes, *self.mesh.auto_axes)
        return math.gcd(size, math.prod(self.mesh.shape[axis] for axis in axes))

    def context(self) -> AbstractContextManager[Any]:
        if not self.mesh.explicit_axes:
            return nullcontext()
        return jax.sharding.use_abstract_mesh(self.mesh)

    def shared_spec(self, x: Any) -> P:
        """The sharding of an array that all examples read, without the batch's mesh axes."""
        entries = (mesh_axes(entry) for entry in jax.typeof(x).sharding.spec)
        return P(*(tuple(a for a in axes if a not in self.batch_axes) or None for axes in entries))

    def batch_spec(self, x: Any = None) -> P:
        rest = () if x is None else tuple(self.shared_spec(x))[1:]
        return P(self.batch_axes or None, *rest)

    def loss_type(self, x: Any, shape: tuple[int, ...], spec: P) -> jax.ShapeDtypeStruct:
        actual = jax.typeof(x)
        return jax.ShapeDtypeStruct(
            shape,
            actual.dtype,
            sharding=None if self.mesh.empty else NamedSharding(self.mesh, spec),
            manual_axis_type=actual.manual_axis_type,
        )

    def automatic(self, function: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
        if not (axes := self.mesh.explicit_axes):
            return function
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=out_specs)

    def explicit(self, function: Callable[..., Any], in_specs: Any) -> Callable[..., Any]:
        if not (axes := self.mesh.explicit_axes):
            return function
        return jax.sharding.explicit_axes(function, axes=axes, in_sharding=in_specs)


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else entry or ()
