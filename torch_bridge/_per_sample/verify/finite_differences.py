"""Decides between our gradients and the loop's, by differences of the loss itself."""

import enum
import functools
import itertools
import math

import torch

from torch_bridge._compat import graph
from torch_bridge._per_sample.batch_of_one import ordinary
from torch_bridge._per_sample.batch_of_one.ordinary import norm
from torch_bridge._per_sample.verify.displacement import Displaced
from torch_bridge._per_sample.verify.measurements import Measurement
from torch_bridge._per_sample.verify.trial import Trial

_MOST_GROUPS = 8  # Of parameters that move together. Each costs at least eight forward passes.
# Relative to the parameters. A step too long meets curvature or a kink, and one too short is lost
# to rounding. So they are tried from the longest, until two in a row give the same derivative.
_STEPS_IN_FLOAT64 = (1e-5, 1e-6, 1e-7, 1e-8)
_STEPS_IN_LESS = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
# The backward passes of these packages' functions are meant to be their derivatives.
_LIBRARIES = ("torch", "torch_bridge", "bitsandbytes", "torchao")


class Side(enum.Enum):
    OURS = enum.auto()
    LOOP = enum.auto()
    NEITHER = enum.auto()


class FiniteDifferences:
    """Derivatives of the examples' weighted losses, on the attention that the loop runs.

    Attributes:
        custom_functions: The names of the user's own `autograd.Function`s in the loss. Their
            backward passes need not be derivatives.
        error: The largest relative error of ours that `side` has accepted.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self.custom_functions = trial, set[str]()
        self.error = 0.0
        self._bases = [Displaced({}) for _ in trial.rows]
        self._losses = [self._loss(i, mode) for i, mode in enumerate(self._bases)]

    def side(self, ours: Measurement, loop: Measurement, tolerance: float) -> Side:
        """Ours must be right for every parameter on which the two disagree."""
        names = [name for name, x in ours.errors_by_parameter(loop).items() if x > tolerance]
        # In float64 a loss can be another function, as when it reinterprets bits.
        pairs = zip(self._losses, loop.losses, strict=True)
        is_same = all(math.isclose(a, b, rel_tol=0.1, abs_tol=0.1) for a, b in pairs)
        if not names or not is_same:
            return Side.NEITHER
        sizes = ours.sizes()
        for group in (names[i::_MOST_GROUPS] for i in range(min(len(names), _MOST_GROUPS))):
            allowed = tolerance * math.sqrt(len(group))
            # Along the difference, the two predictions are as far apart as they can be.
            apart = {n: _of_length(ours.sums[n] - loop.sums[n], 1 / sizes[n]) for n in group}
            our_slope, loop_slope = _slope(ours, apart), _slope(loop, apart)
            margin = abs(our_slope - loop_slope) / 4
            found = self._derivative(apart, min(allowed, margin))
            if not abs(found - our_slope) <= min(allowed, margin):
                return Side.LOOP if abs(found - loop_slope) <= margin else Side.NEITHER
            # A large error of the loop's must not hide a small one of ours.
            along = {n: _of_length(ours.sums[n], 1 / sizes[n]) for n in group}
            error = abs(self._derivative(along, allowed) - _slope(ours, along))
            if not error <= allowed:
                return Side.NEITHER
            self.error = max(self.error, max(error, abs(found - our_slope)) / math.sqrt(len(group)))
        return Side.OURS

    def _derivative(self, direction: dict[str, torch.Tensor], accuracy: float) -> float:
        """Returns the derivative along sketches, or NaN if no two steps agree to `accuracy`."""
        parameters, lift = self._trial.objective.parameters, self._trial.sketch.direction
        # No parameter moves by more than a step's share of its norm, or of 1 if that is larger.
        speed = max(norm(lift(n, x)) / max(norm(parameters[n]), 1) for n, x in direction.items())
        if not speed:
            return 0.0
        steps = _STEPS_IN_FLOAT64 if all(x.is_exact for x in self._bases) else _STEPS_IN_LESS
        estimates = (self._central_difference(direction, step / speed) for step in steps)
        return next(
            (b for a, b in itertools.pairwise(estimates) if abs(a - b) <= accuracy), math.nan
        )

    def _central_difference(self, direction: dict[str, torch.Tensor], step: float) -> float:
        trial, total, moved = self._trial, 0.0, set[int]()

        def step_of(name: str, length: float) -> torch.Tensor:
            return trial.sketch.direction(name, direction[name]) * length

        for length in (step, -step):
            steps = {
                id(trial.objective.parameters[n]): functools.partial(step_of, n, length)
                for n in direction
            }
            for i, base in enumerate(self._bases):
                mode = Displaced(steps, base.constants)
                total += trial.weights[i] * self._loss(i, mode) / (2 * length)
                moved |= mode.moved
        return total if len(moved) == len(direction) else math.nan

    def _loss(self, i: int, mode: Displaced) -> float:
        trial = self._trial
        with ordinary.attempt(), trial.reference_attention():
            rows = [trial.rows[i]]
            return trial.scale * ordinary.value(
                trial.objective, trial.examples, rows, mode, self._note
            )
        return math.nan

    def _note(self, loss: torch.Tensor) -> None:
        for function in filter(None, map(graph.function_of, graph.nodes_up_to(loss.grad_fn))):
            if function.__module__.partition(".")[0] not in _LIBRARIES:
                self.custom_functions.add(function.__name__)


def _of_length(x: torch.Tensor, length: float) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64)) * (length / (norm(x) or 1))


def _slope(side: Measurement, direction: dict[str, torch.Tensor]) -> float:
    """The derivative along `direction` that this side's gradients predict."""
    return sum((side.sums[name].conj() * x).real.sum().item() for name, x in direction.items())
