"""Chooses a step's devices from the parameters' shardings, and moves its arrays there."""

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
    """Shards each kind of argument in the same way at every step, so that nothing recompiles."""

    shared: Sharding | None  # For arrays that every example reads. None leaves the choice to JAX.
    batch_axes: tuple[str, ...] = ()
    is_own_mesh: bool = False  # Whether we made the mesh. The caller then gets local arrays back.

    @classmethod
    def of(cls, leaves: Sequence[Any], batch_axes: tuple[str, ...] | None) -> "Devices":
        """Chooses the devices for parameters with these leaves."""
        shardings = [x.sharding for x in leaves if isinstance(x, jax.Array) and x.committed]
        named = [x for x in shardings if isinstance(x, NamedSharding)]
        mesh = next((x.mesh for x in named), None) or jax.sharding.get_mesh()
        assert isinstance(mesh, Mesh)
        if jax.process_count() > 1 and (mesh.empty or mesh.size == 1):
            # If each process added the same noise to a different sum, subtracting two of their
            # results would cancel the noise. So all of them compute one sum.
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

    def shard_examples(self, x: np.ndarray) -> Any:
        """Shards `x` along its example axis. Each process sends only its own devices' rows."""
        if not isinstance(self.shared, NamedSharding):
            return x  # `jit` sends it to the parameters' device, and faster than `device_put`.
        sharding = self.shared.update(spec=P(self.batch_axes or None))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    def replicate(self, x: Any) -> jax.Array:
        """Replicates an array, unless it lies on these devices already."""
        shared = self.shared
        if isinstance(x, jax.Array) and x.committed:
            if shared is None or x.sharding.device_set == shared.device_set:
                return _with_sharding(x, _normalised(x.sharding))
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

    def sharded_like(self, parameter: jax.Array, grad: jax.Array) -> jax.Array:
        """Returns `grad` with a sharding that compares equal to the parameter's own."""
        if self.is_own_mesh and parameter.is_fully_addressable:
            return grad.addressable_data(0)
        is_equal = parameter.committed and _normalised(parameter.sharding) == grad.sharding
        return _with_sharding(grad, parameter.sharding) if is_equal else grad


def check_batch_axes(axes: Any) -> tuple[str, ...] | None:
    if axes is None or isinstance(axes, str):
        return None if axes is None else (axes,)
    if not (isinstance(axes, tuple | list) and all(isinstance(x, str) for x in axes)):
        raise TypeError(f"batch_axes must be None or names of mesh axes, got {axes!r}")
    return tuple(axes)


def _normalised(sharding: Sharding) -> Sharding:
    """Gives equivalent shardings one spelling. `jit` may turn `P("x", None)` into `P("x")`."""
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
        actual = "lie on no mesh" if mesh.empty else f"lie on a mesh with axes {mesh.axis_names}"
        raise ValueError(f"batch_axes is {axes}, and the parameters {actual}")
