"""Where the elements of a `[groups, left, right]` product lie after transposes and reshapes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

GROUP, LEFT, RIGHT = range(3)


class Digit(NamedTuple):
    """One digit of a flat index. It stands for `(i // stride) % size` of the index i on `side`."""

    side: int
    stride: int
    size: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """The digits of an array's row-major index, which a reshape leaves as they are."""

    digits: tuple[Digit, ...]

    @classmethod
    def of(cls, sides: Sequence[int], shape: Sequence[int]) -> "Layout":
        """Of an array whose axes belong to these sides, each side's in their order."""
        strides, digits = [1, 1, 1], []
        for side, size in reversed(list(zip(sides, shape, strict=True))):
            digits.append(Digit(side, strides[side], size))
            strides[side] *= size
        return cls._merged(reversed(digits))

    @classmethod
    def _merged(cls, digits: Iterable[Digit]) -> "Layout":
        """With the fewest digits, so that equal layouts compare equal."""
        merged: list[Digit] = []
        for side, stride, size in digits:
            if merged and merged[-1][:2] == (side, stride * size):
                size *= merged.pop().size
            if size > 1:
                merged.append(Digit(side, stride, size))
        return cls(tuple(merged))

    def size(self, side: int) -> int:
        return math.prod(digit.size for digit in self.digits if digit.side == side)

    def swapped(self) -> "Layout":
        """The same array, as a product of the right factor with the left."""
        other = {GROUP: GROUP, LEFT: RIGHT, RIGHT: LEFT}
        return Layout(tuple(digit._replace(side=other[digit.side]) for digit in self.digits))

    def transposed(self, shape: Sequence[int], permutation: Sequence[int]) -> "Layout | None":
        """None where an axis of `shape` is not a whole number of digits."""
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
        return self._merged(digit for axis in permutation for digit in axes[axis])

    def arrange(self, product: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = sorted(self.digits, key=lambda digit: (digit.side, -digit.stride))
        split = product.reshape([digit.size for digit in order])
        return split.transpose([order.index(digit) for digit in self.digits]).reshape(shape)
