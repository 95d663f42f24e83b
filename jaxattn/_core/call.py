"""One custom call to a fused kernel, in the format that common_ffi/call.cc reads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core.operands import AXES, Arrays, Options, Pass, Shape, Sizes, Typed, result_types
from jaxattn._score_functions.encoding import encode

_MAX_BATCH_RANK = 6


class Layout(NamedTuple):
    """Where an operand's elements lie in its buffer. Strides and offset count elements."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape
    offset: int = 0

    @classmethod
    def row_major(cls, x: Typed) -> "Layout":
        strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
        return cls(tuple(x.shape), np.dtype(x.dtype), strides)

    def effective_strides(self) -> Shape:
        return tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))

    def buffer_type(self) -> jax.ShapeDtypeStruct:
        """The buffer for a result, which must be dense. It is flat unless it is row-major."""
        if self == Layout.row_major(self):
            return jax.ShapeDtypeStruct(self.shape, self.dtype)
        return jax.ShapeDtypeStruct((math.prod(self.shape),), self.dtype)


@dataclasses.dataclass(frozen=True)
class Call:
    """One pass of a fused kernel: its options, and the layouts of its inputs and outputs."""

    options: Options
    inputs: Mapping[str, Layout]
    outputs: Mapping[str, Layout]

    @functools.cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.inputs)

    def attributes(self, scratch: tuple[str, ...] = ()) -> dict[str, Any]:
        layouts = {**self.inputs, **self.outputs}
        rank = len(self.sizes.batch)
        strides = {name: layout.effective_strides() for name, layout in layouts.items()}
        batch, axes = _merge_batch_axes(self.sizes.batch, list(strides.values()))
        table = []
        for name, layout in layouts.items():
            own = dict(zip(AXES[name], strides[name][rank:], strict=True))
            head = own.pop("h", own.pop("k", 0))
            row = own.pop(next((axis for axis in "tm" if axis in own), "s"), 0)
            column = next(iter(own.values()), 0)
            table += [layout.offset, *(strides[name][axis] for axis in axes), head, row, column]
        table += [0] * (len(batch) + 4) * len(scratch)
        return {
            **self._format(),
            "operands": " ".join((*layouts, *scratch)),
            "batch": np.array(batch, np.int64),
            "sizes": np.array(self.sizes[1:], np.int64),
            "layouts": np.array(table, np.int64),
            "window": np.array(self.options.window, np.int64),
            "scale": np.float32(self.options.scale),
            "softcap": np.float32(self.options.softcap),
            "dropout_rate": np.float64(self.options.dropout_rate),
        }

    def _format(self) -> dict[str, Any]:
        """A call has the oldest format that can hold it, so that older releases still run it."""
        functions = self.options.functions
        if not functions and "lse_grad" not in self.inputs:
            return {"version": np.int64(1)}
        names = functions.names if functions else []
        grads = tuple(name for name in names if f"{name}_grad" in self.outputs)
        words = encode(functions, grads if "out_grad" in self.inputs else None)
        return {"version": np.int64(2), "program": np.array(words, np.int64)}

    def emit(
        self, target: str, buffers: Arrays, scratch: Mapping[str, int] | None = None, **extra: Any
    ) -> Arrays:
        """Adds the custom call to the program being traced. `scratch` counts float32 elements."""
        scratch = scratch or {}
        types = [layout.buffer_type() for layout in self.outputs.values()]
        types += [jax.ShapeDtypeStruct((size,), np.float32) for size in scratch.values()]
        results = jax.ffi.ffi_call(target, types)(
            *(buffers[name] for name in self.inputs), **self.attributes(tuple(scratch)) | extra
        )
        return dict(zip(self.outputs, results, strict=False))


Kernel = Callable[[Call, Arrays], Arrays]


def run_pass(
    kernel: Kernel,
    step: Pass,
    buffers: Arrays,
    layouts: Mapping[str, Layout] | None = None,
) -> Arrays:
    """Runs a pass on a fused kernel. An operand or result not in `layouts` is row-major."""
    layouts = layouts or {}
    inputs = {name: layouts.get(name) or Layout.row_major(x) for name, x in buffers.items()}
    sizes, types = Sizes.of(inputs), result_types(step, inputs)
    written = dict(types)
    if written.pop("sinks_grad", None) is not None:
        written["sink_grad"] = jax.ShapeDtypeStruct(sizes.shape("sink_grad"), np.float32)
    same_for_all_keys = step.bias_grad and inputs["bias"].shape[-1] != sizes.keys
    if same_for_all_keys:
        if "lse_grad" in inputs:
            raise ValueError("with lse_grad, a bias that gets a gradient must have every key")
        del written["bias_grad"]

    outputs = {name: layouts.get(name) or Layout.row_major(x) for name, x in written.items()}
    results = kernel(Call(step.options, inputs, outputs), buffers)

    per_query = results.pop("sink_grad", None)
    if per_query is not None:
        results["sinks_grad"] = per_query.sum(axis=-1)
    if same_for_all_keys:
        # Raising all of a row's logits is the same as lowering its sink, or else changes nothing.
        shape = types["bias_grad"].shape
        results["bias_grad"] = (
            jnp.zeros(shape, np.float32)
            if per_query is None
            else sum_to(-per_query[..., None], shape)
        )
    return results


def sum_to(x: jax.Array, shape: Shape) -> jax.Array:
    """Undoes broadcasting from `shape`."""
    return x.sum([axis for axis, n in enumerate(shape) if n != x.shape[axis]], keepdims=True)


def _merge_batch_axes(batch: Shape, strides: list[Shape]) -> tuple[list[int], list[int]]:
    """Merges adjacent batch axes wherever every operand's strides allow it.

    Returns the merged extents and, for each, the original axis whose strides it takes.
    """
    extents: list[int] = []
    axes: list[int] = []
    for axis, extent in enumerate(batch):
        if extent == 1:
            continue
        if axes and all(s[axes[-1]] == s[axis] * extent for s in strides):
            extent *= extents.pop()
            axes.pop()
        extents.append(extent)
        axes.append(axis)
    if len(axes) > _MAX_BATCH_RANK:
        raise ValueError(
            f"the fused kernels take at most {_MAX_BATCH_RANK} batch axes that are broadcast "
            f"differently, got {len(axes)} in the batch shape {batch}; use implementation='xla'"
        )
    return (extents, axes) if axes or not batch else ([1], [0])
