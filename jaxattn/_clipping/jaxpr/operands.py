"""An array of the backward pass, and how to read it as one factor of a gradient.

Nothing is rearranged until `matrix` is called, so a factor that goes unused costs nothing.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._clipping.factors.layout import GROUP, Cut
from jaxattn._clipping.factors.stacking import STATIC


class Windows(NamedTuple):
    """The patches that a convolution reads along one axis (im2col)."""

    axis: int
    padding: tuple[int, int, int]  # Before, after and between the elements.
    number: int
    stride: int
    size: int
    dilation: int

    def extract(self, x: jax.Array, leading: int) -> jax.Array:
        """Replaces the axis by two, of `number` and `size`. It comes after `leading` others."""
        axis = leading + self.axis
        padding = [self.padding if i == axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, jnp.zeros((), x.dtype), padding)
        indices = np.arange(self.number)[:, None] * self.stride
        return jnp.take(x, indices + np.arange(self.size) * self.dilation, axis, mode="clip")


class View(NamedTuple):
    """Says which axes of an array are a factor's groups, rows and columns.

    They are axes of `shape`, to which the array is reshaped after its `windows` are extracted.
    """

    shape: tuple[int, ...]
    groups: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    windows: tuple[Windows, ...] = ()  # The last axis first.

    @classmethod
    def of(cls, shape: Sequence[int], groups: Sequence[int], rows: Sequence[int]) -> "View":
        """All other axes are columns."""
        columns = (axis for axis in range(len(shape)) if axis not in (*groups, *rows))
        return cls(tuple(shape), tuple(groups), tuple(rows), tuple(columns))


class Loop(NamedTuple):
    """A `scan` that the value came out of, with one slice for each step."""

    length: int
    is_stacked: bool  # Each step has its own weight, and is a group. Otherwise it adds rows.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """One factor of a gradient, as an array of the backward pass and the way to rearrange it."""

    value: jax.Array
    view: View = dataclasses.field(metadata=STATIC)
    loops: tuple[Loop, ...] = dataclasses.field(default=(), metadata=STATIC)  # Outermost first.
    cuts: tuple[Cut, ...] = dataclasses.field(default=(), metadata=STATIC)

    @property
    def rows(self) -> int:
        steps = math.prod(loop.length for loop in self.loops if not loop.is_stacked)
        return steps * math.prod(self.view.shape[axis] for axis in self.view.rows)

    @property
    def example_axis(self) -> int:
        """Under `vmap`, a scan's results have the steps first. Swapping them would be a copy."""
        return 1 if self.loops else 0

    def cut(self, cut: Cut, side: int) -> "Operand":
        """Applies a cut of the product to this factor, which is on `side`, if it affects it."""
        if cut.digit.side not in (GROUP, side):
            return self
        return dataclasses.replace(self, cuts=(*self.cuts, cut))

    def matrix(self) -> jax.Array:
        """`[groups, examples, rows, columns]`, once `value` has its example axis."""
        x, view, leading = self.value, self.view, len(self.loops) + 1
        for windows in view.windows:
            x = windows.extract(x, leading)
        x = x.reshape(*x.shape[:leading], *view.shape)
        groups, rows, columns = (
            [leading + axis for axis in axes] for axes in (view.groups, view.rows, view.columns)
        )
        step_axes = [axis for axis in range(leading) if axis != self.example_axis]
        for axis, loop in reversed(list(zip(step_axes, self.loops, strict=True))):
            (groups if loop.is_stacked else rows).insert(0, axis)
        parts = groups, [self.example_axis], rows, columns
        shape = [math.prod(x.shape[axis] for axis in axes) for axes in parts]
        x = x.transpose([axis for axes in parts for axis in axes]).reshape(shape)
        for cut in self.cuts:
            x = cut.apply(x, 0 if cut.digit.side == GROUP else 3)
        return x
