"""Computes a few examples' gradients in each of the ways that `verify` compares."""

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from torch_bridge._convert.api import original_attention
from torch_bridge._factors.blocks import Sums
from torch_bridge._factors.clipping import ClippingAccumulator
from torch_bridge._factors.factored import Parameters
from torch_bridge._factors.factored_grads import FactoredGrads
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample import loop
from torch_bridge._per_sample.batch.auxiliary import Aux
from torch_bridge._per_sample.batch.examples import Examples, Rows, Selection, indices_of
from torch_bridge._per_sample.batch_of_one.ordinary import norm
from torch_bridge._per_sample.batch_of_one.probes import NoDropout
from torch_bridge._per_sample.driver import BatchDriver, Take
from torch_bridge._per_sample.guards.loss_mode import Reads
from torch_bridge._per_sample.objective import Objective
from torch_bridge._per_sample.verify.measurements import Measurement, Sketch

PARTS = 8  # To save memory, a large model's parameters are checked in this many groups.


class Plan(NamedTuple):
    """How thorough a check is, and so how much memory it takes."""

    examples: int
    # Whether to keep sketches of the sums, and to hold only a part of a gradient at a time.
    saves_memory: bool
    # Whether the loop runs the attention from before `convert`, whose memory may be quadratic.
    uses_original_attention: bool


class Trial:
    """Measures the same few examples by our clipped sum, by full gradients, and by the loop.

    All three use the same clipping weights, so an error shows only in the parameter that has it.

    Attributes:
        first: Our first run, whose norms decide the weights. It has no sums.
        weights: The clipping weights, for a bound that clips some examples and not others.
    """

    def __init__(
        self,
        objective: Objective,
        examples: Examples,
        rows: list[int],
        microbatch_size: int | None,
        plan: Plan,
        scale: float = 1.0,
    ) -> None:
        self.objective, self.examples, self.rows, self.plan = objective, examples, rows, plan
        self.microbatch_size, self.scale, self.mode = microbatch_size, scale, NoDropout()
        self.sketch = Sketch(objective.parameters, plan.saves_memory)
        self._parts = split(objective.parameters, PARTS if plan.saves_memory else 1)
        self.reason_for_loop: str | None = None
        self.why_not_compiled: str | None = None
        self.has_replayed = False
        self.dense: dict[str, None] = {}
        self.slow_calls: dict[str, None] = {}
        self.remarks: dict[str, None] = {}

        self._bound = math.inf
        self.first = self.clipped()._replace(sums={})
        norms = sorted(x for x in self.first.norms if 0 < x < math.inf)
        self._bound = norms[(len(norms) - 1) // 2] if norms else 1.0
        self.weights = [
            self._bound / x if self._bound < x < math.inf else 1.0 for x in self.first.norms
        ]

    def with_rows(self, rows: list[int], scale: float = 1.0) -> "Trial":
        return Trial(self.objective, self.examples, rows, self.microbatch_size, self.plan, scale)

    def reference_attention(self) -> contextlib.AbstractContextManager[None]:
        if self.plan.uses_original_attention:
            return original_attention(self.objective.model)
        return contextlib.nullcontext()

    def clipped(self) -> Measurement:
        """Runs what `clipped_grad_sum` runs."""
        sums, parameters = _SketchedSums(self.sketch, self._parts), self.objective.parameters
        total = ClippingAccumulator(
            parameters, self._bound, sums if self.plan.saves_memory else None
        )
        result = self._empty()

        def add(rows: Rows, losses: torch.Tensor, grads: dict[str, Gradients], _: Aux) -> None:
            for name, x in grads.items():
                if x.has_unrecognised_use and x.parameter.numel() > max(x.parameter.shape or [1]):
                    self.dense[name] = None
            norms = total.add(grads, len(losses))
            for i, loss, size in zip(indices_of(rows), losses, norms, strict=True):
                result.losses[i], result.norms[i] = loss.item(), size.item()

        objective = self._objective(self.mode)
        driver = self._visit(objective, add, self.microbatch_size, True)
        self.reason_for_loop = driver.reason_for_loop
        self.has_replayed, self.why_not_compiled = driver.has_replayed, driver.why_not_compiled
        self.slow_calls |= objective.slow_calls
        self.remarks |= objective.remarks
        return result._replace(sums=total.result() or sums.result(parameters))

    def formed(self, microbatch_size: int | None, may_compile: bool = False) -> Measurement:
        """Runs our route but materialises each example's gradient, bypassing the clipping code."""
        result, sums = self._empty(), _SketchedSums(self.sketch, self._parts)

        def add(rows: Rows, losses: torch.Tensor, grads: dict[str, Gradients], _: Aux) -> None:
            self._add_formed(result, sums, indices_of(rows), losses, grads)

        self._visit(self._objective(self.mode), add, microbatch_size, may_compile)
        return result._replace(sums=sums.result(self.objective.parameters))

    def loop(self, mode: NoDropout | None = None, copies: int = 1, scale: float = 1) -> Measurement:
        """Runs an ordinary backward pass for each example, on a batch of `copies` copies of it."""
        result, sums = self._empty(), _SketchedSums(self.sketch, self._parts)
        examples = Selection(self.examples, [[row] * copies for row in self.rows])
        with self.reference_attention():
            for part in self._parts:
                objective = self._objective(mode or self.mode, scale)
                objective.parameters = {name: objective.parameters[name] for name in part}
                for i in range(examples.count):
                    losses, grads, _ = loop.run(objective, examples, i, Reads([]))
                    self._add_formed(result, sums, [i], losses, grads)
        return result._replace(sums=sums.result(self.objective.parameters))

    def norm_errors(self) -> dict[str, float]:
        """Returns, by parameter, how far its ghost norms are from the norms of its gradients."""
        errors = dict.fromkeys(self.objective.parameters, 0.0)

        def add(rows: Rows, losses: torch.Tensor, grads: dict[str, Gradients], _: Aux) -> None:
            parts = [(list(range(len(losses))), grads)]
            factored = FactoredGrads(parts, Parameters.of(self.objective.parameters), losses, None)
            ghost_norms = factored.norms(per_parameter=True)
            for i, weights in enumerate(torch.eye(len(losses)).tolist()):
                for name, x in factored.weighted_sum(weights).items():
                    errors[name] += abs(ghost_norms[name][i].item() - norm(x))

        self._visit(self._objective(self.mode), add, self.microbatch_size)
        return errors

    def _objective(self, mode: NoDropout, scale: float = 1.0) -> Objective:
        own = self.objective
        return Objective(own.loss_fn, own.model, own.has_aux, mode, self.scale * scale)

    def _visit(
        self, objective: Objective, take: Take, size: int | None, may_compile: bool = False
    ) -> BatchDriver:
        """Runs our routes. A compiled loss is padded to the microbatch size that training uses."""
        examples = Selection(self.examples, [[row] for row in self.rows])
        compiled_size = self.examples.count if may_compile else None
        driver = BatchDriver(objective, examples, size, True, compiled_size)
        driver.visit(take)
        return driver

    def _empty(self) -> Measurement:
        return Measurement(self.rows, [0.0] * len(self.rows), [0.0] * len(self.rows), {})

    def _add_formed(
        self,
        result: Measurement,
        sums: "_SketchedSums",
        positions: list[int],
        losses: torch.Tensor,
        grads: dict[str, Gradients],
    ) -> None:
        for i, loss in zip(positions, losses, strict=True):
            result.losses[i] = loss.item()
        for name in list(grads):
            for i, grad in zip(positions, grads.pop(name).formed(), strict=True):
                result.norms[i] = math.hypot(result.norms[i], norm(grad))
                sums.add_weighted(name, grad, self.weights[i])


class _SketchedSums:
    """Accumulates sketches of the sums. As a `Sink`, it never needs all the full sums at once."""

    def __init__(self, sketch: Sketch, parts: list[list[str]]) -> None:
        self._sketch, self.parts, self._sums = sketch, parts, Sums()

    def add(self, part: int, sums: Sums) -> None:
        for name, x in sums.items():
            self.add_weighted(name, x, 1.0)

    def add_weighted(self, name: str, grad: torch.Tensor, weight: float) -> None:
        term = self._sketch.of(name, grad) * weight
        self._sums[name] = term.add_(self._sums[name]) if name in self._sums else term

    def result(self, parameters: Mapping[str, torch.Tensor]) -> Sums:
        for name in parameters.keys() - self._sums.keys():
            (zeros,) = Parameters.of({name: parameters[name]}).shaped({}).values()
            self.add_weighted(name, zeros, 1.0)
        return {name: self._sums[name] for name in parameters}


def split(parameters: Mapping[str, torch.Tensor], count: int) -> list[list[str]]:
    """Splits the names into at most `count` consecutive groups with similar numbers of elements."""
    parts: dict[int, list[str]] = {}
    total, before = 1 + sum(p.numel() for p in parameters.values()), 0
    for name, p in parameters.items():
        parts.setdefault(before * count // total, []).append(name)
        before += p.numel()
    return list(parts.values())
