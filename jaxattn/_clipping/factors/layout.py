"""Where the elements of a `[groups, left, right]` product lie in a parameter's gradient.

The gradient may be that product after any transposes, reshapes, slices and flips. Its row-major
index is described as a mixed-radix number, each digit of which comes from one of the product's
three axes, called sides.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

GROUP, LEFT, RIGHT = range(3)


class Digit(NamedTuple):
    """One digit of a flat index. It stands for `(i // stride) % size` of the index i on `side`."""

    side: int
    stride: int
    size: int


class Cut(NamedTuple):
    """A slice or a flip of the gradient. It keeps these values of one digit, in this order."""

    digit: Digit
    kept: range

    def apply(self, x: jax.Array, axis: int) -> jax.Array:
        """Cuts a factor, whose `axis` is the digit's side."""
        before, after, kept = x.shape[:axis], x.shape[axis + 1 :], self.kept
        _, stride, size = self.digit
        higher = x.shape[axis] // (size * stride)
        x = x.reshape(*before, higher, size, stride, *after)
        x = jax.lax.slice_in_dim(x, min(kept), max(kept) + 1, abs(kept.step), axis + 1)
        x = jnp.flip(x, axis + 1) if kept.step < 0 else x
        return x.reshape(*before, higher * len(kept) * stride, *after)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The digits of a gradient's row-major index, most significant first. A reshape keeps them."""

    digits: tuple[Digit, ...]

    @classmethod
    def of(cls, sides: Sequence[int], shape: Sequence[int]) -> "Layout":
        """The layout of an array whose axes belong to these sides, each side's in their order."""
        strides, digits = [1, 1, 1], []
        for side, size in reversed(list(zip(sides, shape, strict=True))):
            digits.append(Digit(side, strides[side], size))
            strides[side] *= size
        return cls._merged(reversed(digits))

    @classmethod
    def _merged(cls, digits: Iterable[Digit]) -> "Layout":
        """Uses the fewest digits, so that equal layouts compare equal."""
        merged: list[Digit] = []
        for side, stride, size in digits:
            if merged and merged[-1][:2] == (side, stride * size):
                size *= merged.pop().size
            if size > 1:
                merged.append(Digit(side, stride, size))
        return cls(tuple(merged))

    def size(self, side: int) -> int:
        return math.prod(digit.size for digit in self.digits if digit.side == side)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The product's shape."""
        return self.size(GROUP), self.size(LEFT), self.size(RIGHT)

    def swapped(self) -> "Layout":
        """The same array, as a product of the right factor with the left."""
        other = {GROUP: GROUP, LEFT: RIGHT, RIGHT: LEFT}
        return Layout(tuple(digit._replace(side=other[digit.side]) for digit in self.digits))

    def stacked(self, count: int) -> "Layout":
        """The layout of `count` such arrays along a new first axis, which adds groups."""
        return self._merged([Digit(GROUP, self.size(GROUP), count), *self.digits])

    def transposed(self, shape: Sequence[int], permutation: Sequence[int]) -> "Layout | None":
        """The layout after a transpose, or None if an axis is not a whole number of digits."""
        if (axes := self._by_axis(shape)) is None:
            return None
        return self._merged(digit for axis in permutation for digit in axes[axis])

    def sliced(self, shape: Sequence[int], axis: int, kept: range) -> "tuple[Layout, Cut] | None":
        """The layout after a slice, and the factors' cut. None unless the axis is one digit."""
        axes = self._by_axis(shape)
        if axes is None or len(axes[axis]) != 1 or not kept:
            return None
        (cut,) = axes[axis]

        def shrunk(digit: Digit) -> Digit:
            if digit.side == cut.side and digit.stride > cut.stride:
                return digit._replace(stride=digit.stride // cut.size * len(kept))
            return digit._replace(size=len(kept)) if digit == cut else digit

        return self._merged(shrunk(digit) for digits in axes for digit in digits), Cut(cut, kept)

    def _by_axis(self, shape: Sequence[int]) -> list[list[Digit]] | None:
        """The digits of each axis, split where they span two axes."""
        pending, axes = list(reversed(self.digits)), []
        for extent in shape:
            axis = []
            while extent > 1:
                side, stride, size = pending.pop()
                taken = min(size, extent)
                if max(size, extent) % taken:
                    return None
                axis.append(Digit(side, stride * size // taken, taken))
                if taken < size:
                    pending.append(Digit(side, stride, size // taken))
                extent //= taken
            axes.append(axis)
        return axes

    def arrange(self, product: jax.Array, shape: Sequence[int]) -> jax.Array:
        """From `[groups, left, right]` to the parameter's shape."""
        order = self._in_product_order()
        split = product.reshape([digit.size for digit in order])
        return split.transpose([order.index(digit) for digit in self.digits]).reshape(shape)

    def as_product(self, x: jax.Array) -> jax.Array:
        """The inverse of `arrange`."""
        split = x.reshape([digit.size for digit in self.digits])
        permutation = [self.digits.index(digit) for digit in self._in_product_order()]
        return split.transpose(permutation).reshape(self.shape)

    def flat_index(self, group: Any, left: Any, right: Any) -> Any:
        """Where `arrange` puts these elements of the product, in row-major order."""
        flat = 0 * (group + left + right)
        for side, stride, size in self.digits:
            flat = flat * size + (group, left, right)[side] // stride % size
        return flat

    def _in_product_order(self) -> list[Digit]:
        return sorted(self.digits, key=lambda digit: (digit.side, -digit.stride))
