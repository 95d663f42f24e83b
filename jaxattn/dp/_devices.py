"""Decides where a step runs, from where the parameters lie, and moves its arrays there."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxattn._clipping.inputs.placement import mesh_axes


@dataclasses.dataclass(frozen=True)
class Devices:
    """Each kind of argument always gets the same sharding, because another would compile again."""

    shared: Sharding | None  # Of an array that every example reads. None leaves it to JAX.
    batch_axes: tuple[str, ...] = ()
    is_own_mesh: bool = False  # Whether the caller knows of no mesh, and wants local arrays back.

    @classmethod
    def of(cls, leaves: Sequence[Any], batch_axes: tuple[str, ...] | None) -> "Devices":
        """`leaves` are those of the parameters."""
        shardings = [x.sharding for x in leaves if isinstance(x, jax.Array) and x.committed]
        named = [x for x in shardings if isinstance(x, NamedSharding)]
        mesh = next((x.mesh for x in named), None) or jax.sharding.get_mesh()
        assert isinstance(mesh, Mesh)
        if jax.process_count() > 1 and (mesh.empty or mesh.size == 1):
            # Noise that each process added to a sum of its own would cancel between them.
            everywhere = Mesh(np.array(jax.devices()), ("examples",))
            _require_axes(batch_axes or (), mesh)
            return cls(NamedSharding(everywhere, P()), ("examples",), is_own_mesh=True)
        if batch_axes is None:
            used = {axis for x in named for entry in x.spec for axis in mesh_axes(entry)}
            divisible = [axis for axis in mesh.axis_names if mesh.shape[axis] > 1]
            batch_axes = tuple([axis for axis in divisible if axis not in used] or divisible[:1])
        _require_axes(batch_axes, mesh)
        if mesh.empty:
            return cls(next(iter(shardings), None))
        if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
            raise ValueError(
                "the parameters' mesh leaves out some processes, and all of them take each step "
                "together: make the mesh from jax.devices()"
            )
        return cls(NamedSharding(mesh, P()), batch_axes)

    @property
    def shards(self) -> int:
        """Into how many parts a microbatch is divided."""
        shape = self.shared.mesh.shape if isinstance(self.shared, NamedSharding) else {}
        return math.prod(shape[axis] for axis in self.batch_axes)

    def by_example(self, x: np.ndarray) -> Any:
        """Each process sends its own rows to its own devices."""
        if not isinstance(self.shared, NamedSharding):
            return x  # `jit` sends it to the parameters' device, and faster than `device_put`.
        sharding = self.shared.update(spec=P(self.batch_axes or None))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    def share(self, x: Any) -> jax.Array:
        """Replicates an array, unless it lies on these devices already."""
        shared = self.shared
        if isinstance(x, jax.Array) and x.committed:
            if shared is None or x.sharding.device_set == shared.device_set:
                return _with_sharding(x, _plainest(x.sharding))
            if len(x.sharding.device_set) > 1:
                raise ValueError(
                    f"loss_fn uses an array on {x.sharding}, which is not where the parameters "
                    f"are, {shared}: put both on one mesh"
                )
        if shared is None or shared.is_fully_addressable:
            return jax.device_put(x, shared)
        # `device_put` would gather it from all processes, to compare them.
        in_order = shared.addressable_devices_indices_map(np.shape(x))
        copies = [jax.device_put(x, device) for device in in_order]
        return jax.make_array_from_single_device_arrays(np.shape(x), shared, copies)

    def like(self, parameter: jax.Array, grad: jax.Array) -> jax.Array:
        """Gives a gradient the very sharding in which its parameter came."""
        if self.is_own_mesh and parameter.is_fully_addressable:
            return grad.addressable_data(0)
        is_equal = parameter.committed and _plainest(parameter.sharding) == grad.sharding
        return _with_sharding(grad, parameter.sharding) if is_equal else grad


def check_batch_axes(axes: Any) -> tuple[str, ...] | None:
    if axes is None or isinstance(axes, str):
        return None if axes is None else (axes,)
    if not (isinstance(axes, tuple | list) and all(isinstance(x, str) for x in axes)):
        raise TypeError(f"batch_axes must be None or names of mesh axes, got {axes!r}")
    return tuple(axes)


def _plainest(sharding: Sharding) -> Sharding:
    """A jitted update may turn `P("x", None)` into `P("x")`, and drop axes of size 1."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    mesh = sharding.mesh
    idle = [axis for axis in mesh.auto_axes if mesh.shape[axis] == 1]
    entries = [tuple(a for a in mesh_axes(x) if a not in idle) or None for x in sharding.spec]
    while entries and entries[-1] is None:
        entries.pop()
    return sharding.update(spec=P(*entries))


def _with_sharding(x: jax.Array, equivalent: Sharding) -> jax.Array:
    if x.sharding == equivalent:
        return x
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, equivalent, shards)


def _require_axes(axes: tuple[str, ...], mesh: Mesh) -> None:
    if not set(axes) <= set(mesh.axis_names):
        found = "lie on no mesh" if mesh.empty else f"lie on a mesh with axes {mesh.axis_names}"
        raise ValueError(f"batch_axes is {axes}, and the parameters {found}")
