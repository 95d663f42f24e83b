"""The numbers that `verify` takes from each way of computing gradients, and their errors."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from torch_bridge._factors.precision import in_full_precision
from torch_bridge._per_sample.batch_of_one.ordinary import norm

# A gradient that is zero in exact arithmetic, as a key's bias has, holds only rounding errors. So
# a relative error's denominator includes this fraction of the whole gradient's norm.
_NORM_FLOOR = 1e-2
DIRECTIONS = 32  # With this many, a sketch preserves an error's norm to a factor of about 1.5.


class Gap(NamedTuple):
    """A relative error, and where it occurs. It is infinite if the result is not finite."""

    size: float
    place: str


class Measurement(NamedTuple):
    """The examples' losses and gradient norms, and each parameter's weighted sum or its sketch."""

    rows: list[int]
    losses: list[float]
    norms: list[float]
    sums: dict[str, torch.Tensor]

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.norms))

    def sizes(self) -> dict[str, float]:
        """Returns the denominator of each parameter's relative error."""
        sizes = {name: norm(x) for name, x in self.sums.items()}
        floor = _NORM_FLOOR * math.hypot(*sizes.values())
        return {name: max(size + floor, 1e-300) for name, size in sizes.items()}

    def errors_by_parameter(self, expected: "Measurement") -> dict[str, float]:
        sizes = expected.sizes()
        return {n: _relative(norm(x - expected.sums[n]), sizes[n]) for n, x in self.sums.items()}

    def gap_to(self, expected: "Measurement") -> Gap:
        """Returns the largest error."""
        gaps = [Gap(x, f"the sum for {n}") for n, x in self.errors_by_parameter(expected).items()]
        floor = _NORM_FLOOR * max(expected.norms)
        for i, a, b in zip(self.rows, self.norms, expected.norms, strict=True):
            gaps.append(Gap(_relative(abs(a - b), b + floor), f"the norm of example {i}"))
        for i, a, b in zip(self.rows, self.losses, expected.losses, strict=True):
            if math.isfinite(b) and not math.isfinite(a):
                gaps.append(Gap(math.inf, f"the loss of example {i}"))
        return max(gaps)


def _relative(gap: float, size: float) -> float:
    error = gap / max(size, 1e-300)
    return math.inf if math.isnan(error) else error


class Sketch:
    """Compresses a matrix's gradient to its products with a few fixed random vectors.

    The products are linear in the gradient, so they add up over examples as the gradients do.
    """

    def __init__(self, parameters: Mapping[str, torch.Tensor], is_on: bool) -> None:
        self._shapes = {name: p.shape for name, p in parameters.items()}
        self._is_on, self._vectors = is_on, functools.cache(_random_signs)

    def of(self, name: str, grad: torch.Tensor) -> torch.Tensor:
        grad = grad.reshape(self._shapes[name])
        if (axis := self._shortened_axis(name)) is None:
            return grad
        matrix = grad.flatten(1).movedim(axis, 1)
        return self._product(matrix, self._vectors(matrix.shape[1]))

    def direction(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """Returns the `d` for which `dot(grad, d)` is `dot(self.of(name, grad), x)`."""
        if (axis := self._shortened_axis(name)) is None:
            return x
        shape = self._shapes[name]
        vectors = self._vectors(shape[1:].numel() if axis else shape[0])
        return self._product(x, vectors.T).movedim(1, axis).reshape(shape)

    def _shortened_axis(self, name: str) -> int | None:
        shape = self._shapes[name]
        if not self._is_on or len(shape) < 2:
            return None
        sides = [shape[0], shape[1:].numel()]
        return sides.index(max(sides)) if max(sides) > DIRECTIONS else None

    @staticmethod
    def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        with torch.autocast(a.device.type, enabled=False):
            return in_full_precision(lambda: a @ b.to(a))


def _random_signs(length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(length)
    bits = torch.randint(2, (length, DIRECTIONS), generator=generator, device="cpu")
    return (2 * bits - 1).float() / math.sqrt(DIRECTIONS)
