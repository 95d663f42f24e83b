"""Runs a pass on each device's own examples and heads, on automatic and on explicit meshes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxattn._attention import lowering
from jaxattn._core import unstable
from jaxattn._core.operands import AXES, Arrays, Pass, Sizes, Typed, result_types

MeshAxes = tuple[str, ...]


def run(step: Pass, operands: Arrays) -> Arrays:
    """Runs a fused pass per shard. The compiler cannot partition a custom call by itself."""
    return with_automatic_axes(_run_partitioned, step, operands)


def with_automatic_axes(
    run_pass: Callable[..., Arrays], step: Pass, operands: Arrays, *others: Any
) -> Arrays:
    """Runs a pass with explicit mesh axes made automatic, and declares its results' shardings.

    `others` are further arrays for `run_pass`, which may not close over any.
    """
    shardings = {name: jax.typeof(x).sharding for name, x in operands.items()}
    mesh = next((s.mesh for s in shardings.values() if any(s.spec)), None)
    if mesh is None:
        return run_pass(step, operands, *others)
    split = _Split(step, operands, shardings, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            functools.partial(run_pass, step),
            axes=mesh.explicit_axes,
            out_sharding=split.shardings(split.results),
        )(jax.reshard(operands, split.shardings(operands)), *others)


def shard_like(grad: jax.Array, x: jax.Array) -> jax.Array:
    """Shards `grad` as `x` is. An `x` that is not on the gradient's mesh counts as replicated."""
    current, spec = jax.typeof(grad).sharding, jax.typeof(x).sharding.spec
    return grad if current.spec == spec else jax.reshard(grad, NamedSharding(current.mesh, spec))


def vary_alike(operands: Arrays) -> Arrays:
    """Under shard_map, makes all operands vary over the union of their varying mesh axes."""
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in operands.items()}
    every = frozenset().union(*varying.values())
    return {
        name: lax.pcast(x, tuple(missing), to="varying")
        if (missing := every - varying[name])
        else x
        for name, x in operands.items()
    }


class _Split:
    """Decides which mesh axes shard each batch axis and the heads, and runs one shard's pass.

    Sequence lengths and head dims are never sharded.
    """

    def __init__(
        self, step: Pass, operands: Mapping[str, Typed], shardings: Mapping[str, Any], mesh: Any
    ) -> None:
        self.step, self.mesh, self.sizes = step, mesh, Sizes.of(operands)
        self.results = result_types(step, operands)
        self.axes: dict[str, MeshAxes] = {}
        # The query's sharding decides first, then that of any operand not broadcast along the axis.
        for name in sorted(operands, key=list(AXES).index):
            spec = getattr(shardings[name], "spec", ())
            for label, entry in zip(_labels(name, operands[name], self.sizes), spec, strict=False):
                self._consider("h" if label == "k" else label, entry)
        # With more shards than key heads, every shard holds all of them and picks its own.
        self.picks_key_head = self.sizes.key_heads % self._count(self.axes.get("h", ())) != 0
        if "h" in self.axes and not self.picks_key_head:
            self.axes["k"] = self.axes["h"]

    def _count(self, axes: MeshAxes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _consider(self, label: str | None, entry: str | MeshAxes | None) -> None:
        """Shards the axis `label` over the mesh axes in `entry`, if they are free and divide it."""
        axes = (entry,) if isinstance(entry, str) else entry or ()
        taken = {axis for used in self.axes.values() for axis in used}
        if label is None or not axes or label in self.axes or taken.intersection(axes):
            return
        count, key_heads = self._count(axes), self.sizes.key_heads
        if label == "h":
            fits = self.sizes.heads % count == 0 and 0 in (key_heads % count, count % key_heads)
        else:
            fits = label.startswith("b") and self.sizes.batch[int(label[1:])] % count == 0
        if fits:
            self.axes[label] = axes

    def _spec(self, name: str, x: Typed) -> list[MeshAxes | None]:
        return [self.axes.get(label or "") for label in _labels(name, x, self.sizes)]

    def shardings(self, arrays: Mapping[str, Typed]) -> dict[str, NamedSharding]:
        return {
            name: NamedSharding(self.mesh, PartitionSpec(*self._spec(name, x)))
            for name, x in arrays.items()
        }

    def run_shard(self, operands: Arrays) -> Arrays:
        # This is traced while XLA partitions, under whatever mesh the caller has set. An explicit
        # one would put sharding constraints into code that is already one shard's.
        manual = dict.fromkeys(self.mesh.axis_names, AxisType.Manual)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh.update_axis_types(manual)):
            return self._run_shard(operands)

    def _run_shard(self, operands: Arrays) -> Arrays:
        if not self.picks_key_head:
            results = lowering.run(self.step, operands)
        else:
            axes, axis = self.axes["h"], len(self.sizes.batch) + 1
            head = lax.axis_index(axes) // (self._count(axes) // self.sizes.key_heads)
            own = {n: lax.dynamic_index_in_dim(operands[n], head, axis) for n in ("key", "value")}
            results = lowering.run(self.step, operands | own)
            is_own = lax.expand_dims(jnp.arange(self.sizes.key_heads) == head, [*range(axis), -1])
            for name in {"key_grad", "value_grad"} & results.keys():
                results[name] = jnp.where(is_own, results[name], 0)

        # The gradient of an operand that the shards share is the sum of the shards' gradients.
        divided = [axis for label, axes in self.axes.items() if label != "k" for axis in axes]
        for name, x in self.results.items():
            kept = {axis for axes in self._spec(name, x) for axis in axes or ()}
            if summed := tuple(axis for axis in divided if axis not in kept):
                results[name] = lax.psum(results[name], summed)
        return results


def _labels(name: str, x: Typed, sizes: Sizes) -> list[str | None]:
    """Labels the batch axes "b0", "b1", ..., the others as in `AXES`, and broadcast ones None."""
    labels = [*(f"b{axis}" for axis in range(len(sizes.batch))), *AXES[name]]
    extents = zip(labels, x.shape, sizes.shape(name), strict=True)
    return [label if n == full else None for label, n, full in extents]


def _run_partitioned(step: Pass, operands: Arrays) -> Arrays:
    # Under shard_map the call is already one shard's. custom_partitioning is not told of a mesh
    # that is only partly manual, so there the other axes are gathered.
    if jax.sharding.get_abstract_mesh().manual_axes or not unstable.custom_partitioning:
        return lowering.run(step, operands)
    return _partitioned()(step, tuple(sorted(operands)), operands)


@functools.cache
def _partitioned() -> Callable[..., Arrays]:
    def run_whole(step: Pass, names: tuple[str, ...], operands: Arrays) -> Arrays:
        return lowering.run(step, operands)

    partitioned = unstable.custom_partitioning(run_whole, static_argnums=(0, 1))
    partitioned.def_partition(_partition, sharding_rule=_sharding_rule)
    return partitioned


def _partition(step: Pass, names: tuple[str, ...], mesh: Any, arguments: Any, results: Any) -> Any:
    (operands,) = arguments
    shardings = {name: x.sharding for name, x in operands.items()}
    split = _Split(step, operands, shardings, mesh)
    return mesh, split.run_shard, split.shardings(results), (split.shardings(operands),)


def _sharding_rule(
    step: Pass, names: tuple[str, ...], mesh: Any, types: Sequence[Any], _: Any
) -> tuple[str, dict[str, tuple[str, ...]]]:
    operands = {
        name: jax.ShapeDtypeStruct(tuple(x.shape), jnp.float32)
        for name, x in zip(names, types, strict=True)
    }
    sizes = Sizes.of(operands)
    whole: dict[str, None] = {}

    def factors(name: str, x: Typed) -> str:
        words = []
        for axis, label in enumerate(_labels(name, x, sizes)):
            if label == "k" and sizes.key_heads == sizes.heads:
                label = "h"
            if label is None or label[0] not in "bhk":
                label = f"{name}_{axis}"
                whole[label] = None
            words.append(label)
        return " ".join(words)

    results = sorted(result_types(step, operands).items())
    sides = (", ".join(factors(*item) for item in side) for side in (operands.items(), results))
    return " -> ".join(sides), {"need_replication_factors": tuple(whole)}
