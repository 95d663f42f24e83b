"""Uses finite differences to decide whether our gradients or the loop's are right."""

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

_MOST_GROUPS = 8  # Parameters are perturbed in groups, at eight or more forward passes each.
# Step lengths, relative to the parameters. A long step meets curvature or a kink, and a short one
# is lost to rounding. So they are tried in order, until two in a row give the same derivative.
_STEPS_IN_FLOAT64 = (1e-5, 1e-6, 1e-7, 1e-8)
_STEPS_IN_LOWER_PRECISION = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
# We trust these packages' `autograd.Function`s to compute true derivatives.
_LIBRARIES = ("torch", "torch_bridge", "bitsandbytes", "torchao")


class Side(enum.Enum):
    """Whose gradients the finite differences agree with."""

    OURS = enum.auto()
    LOOP = enum.auto()
    NEITHER = enum.auto()


class FiniteDifferences:
    """Differentiates the examples' weighted losses numerically, on the loop's attention.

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
        """Returns `Side.OURS` only if we are right for each parameter on which the two differ."""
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
            measured = self._derivative(apart, min(allowed, margin))
            if not abs(measured - our_slope) <= min(allowed, margin):
                return Side.LOOP if abs(measured - loop_slope) <= margin else Side.NEITHER
            # A large error of the loop's must not hide a small one of ours.
            along = {n: _of_length(ours.sums[n], 1 / sizes[n]) for n in group}
            error = abs(self._derivative(along, allowed) - _slope(ours, along))
            if not error <= allowed:
                return Side.NEITHER
            self.error = max(
                self.error, max(error, abs(measured - our_slope)) / math.sqrt(len(group))
            )
        return Side.OURS

    def _derivative(self, direction: dict[str, torch.Tensor], accuracy: float) -> float:
        """Returns the derivative along `direction`, or NaN if no two steps agree to `accuracy`.

        The direction is given in the coordinates of the trial's sketch.
        """
        parameters, lift = self._trial.objective.parameters, self._trial.sketch.direction
        # Each parameter moves by at most `step * max(its norm, 1)`.
        speed = max(norm(lift(n, x)) / max(norm(parameters[n]), 1) for n, x in direction.items())
        if not speed:
            return 0.0
        steps = (
            _STEPS_IN_FLOAT64 if all(x.is_exact for x in self._bases) else _STEPS_IN_LOWER_PRECISION
        )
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
                trial.objective, trial.examples, rows, mode, self._note_custom_functions
            )
        return math.nan

    def _note_custom_functions(self, loss: torch.Tensor) -> None:
        for function in filter(None, map(graph.function_of, graph.nodes_up_to(loss.grad_fn))):
            if function.__module__.partition(".")[0] not in _LIBRARIES:
                self.custom_functions.add(function.__name__)


def _of_length(x: torch.Tensor, length: float) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64)) * (length / (norm(x) or 1))


def _slope(side: Measurement, direction: dict[str, torch.Tensor]) -> float:
    """The derivative along `direction` that this side's gradients predict."""
    return sum((side.sums[name].conj() * x).real.sum().item() for name, x in direction.items())
