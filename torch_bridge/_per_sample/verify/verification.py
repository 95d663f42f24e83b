"""Checks our gradients on the user's own model, against a plain loop on its original attention."""

import contextlib
import dataclasses
import itertools
import math
import traceback
from typing import Any, NamedTuple

import torch

from torch_bridge._compat.dynamo import is_compiling_the_caller
from torch_bridge._per_sample import fallback
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.batch_of_one import mixing
from torch_bridge._per_sample.batch_of_one.random_state import RandomState
from torch_bridge._per_sample.notices import outside_torch_compile
from torch_bridge._per_sample.objective import LossFn, Objective
from torch_bridge._per_sample.verify.comparison import (
    NOT_FINITE,
    RANDOM,
    RefusalError,
    Verdict,
    compare,
)
from torch_bridge._per_sample.verify.diagnosis import is_converted
from torch_bridge._per_sample.verify.measurements import DIRECTIONS
from torch_bridge._per_sample.verify.trial import Plan, Trial

MOST_ELEMENTS = 2**28  # The full check holds four copies of the trained parameters.
_FULL = Plan(examples=4, saves_memory=False, uses_original_attention=True)
_CHEAPER = Plan(examples=2, saves_memory=True, uses_original_attention=True)
_CHEAPEST = Plan(examples=2, saves_memory=True, uses_original_attention=False)

_IS_CHEAPER = (
    "to save memory, the check took two examples, and compared their norms and the derivatives "
    f"along {DIRECTIONS} random directions in each row or column of a matrix"
)
_KEEPS_ATTENTION = (
    "the fused attention was not checked, because the model's original attention ran out of "
    "memory; run torch_bridge.verify on shorter sequences"
)
_ALL_ZERO = "every example's gradient is zero, so the comparison shows little"
_CANNOT_TELL = (
    "no example has a gradient, and the loss could not be run on several together to tell why. "
    "If it compares the examples of a batch with each other, every private step is noise alone"
)


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` found.

    Attributes:
        error: The largest relative error of a parameter's clipped sum, or of an example's norm.
            None if the gradients could not be compared.
        tolerance: The error above which `verify` raises.
        why_not_comparable: None if they were compared.
        why_not_vectorised: None if all examples ran at once, and else why they ran in a loop.
        dense_parameters: The matrices that no layer rule recognised. Each costs the memory of one
            copy per example.
        slow_calls: The torch functions that ran once for each example, while the rest of the loss
            ran for all examples at once.
        notes: Other findings: that a cheaper check was used, that finite differences showed the
            loop to be wrong, that a term of the loss is zero on every single example, or why a
            loss from `compile` was not compiled.
        compiled: Whether the gradients came from the graph of a loss from `compile`.
    """

    error: float | None
    tolerance: float
    why_not_comparable: str | None
    why_not_vectorised: str | None
    dense_parameters: tuple[str, ...]
    slow_calls: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    compiled: bool = False

    @property
    def comparable(self) -> bool:
        return self.why_not_comparable is None

    @property
    def vectorised(self) -> bool:
        return self.why_not_vectorised is None

    def __str__(self) -> str:
        if self.comparable:
            verdict = f"error {self.error:.1e}, within the tolerance of {self.tolerance:.1e}"
        else:
            verdict = f"not comparable, because {self.why_not_comparable}"
        route = "compiled" if self.compiled else "vectorised"
        if not self.vectorised:
            route = f"one example at a time, because {self.why_not_vectorised}"
        return (
            f"gradients: {verdict}\nroute: {route}\n"
            f"dense parameters: {', '.join(self.dense_parameters) or 'none'}\n"
            f"slow calls: {', '.join(self.slow_calls) or 'none'}"
        ) + "".join(f"\nnote: {note}" for note in self.notes)


def verify(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
) -> Verification:
    """Compares `clipped_grad_sum` with a plain loop on the attention from before `convert`.

    It takes the first four examples of `batch`, with dropout off, and leaves the model and the
    random generators as it found them. A large model gets a cheaper check, which the result's
    `notes` name. The arguments are those of `clipped_grad_sum`.

    Raises:
        RuntimeError: If the gradients differ by more than rounding explains, and finite differences
            do not show that the loop is at fault; or if the loss has a gradient only on several
            examples together.
    """
    if is_compiling_the_caller():
        options = {"microbatch_size": microbatch_size, "has_aux": has_aux}
        return outside_torch_compile(model, verify, loss_fn, model, batch, **options)
    outcome = check_batch(loss_fn, model, batch, microbatch_size, has_aux)
    if outcome is None:
        raise ValueError("verify needs a batch of at least one example, got an empty one")
    return outcome.report


class Outcome(NamedTuple):
    """A check's report, and what the privacy engine needs to act on it."""

    report: Verification
    warnings: list[str]  # The findings that the engine must warn of.
    needs_another_batch: bool  # Whether this one had no gradient to compare.


def check_batch(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    microbatch_size: int | None,
    has_aux: bool,
) -> Outcome | None:
    """Runs the fullest check that fits in memory. Returns None for an empty batch."""
    objective, examples = Objective(loss_fn, model, has_aux), Examples(batch)
    if not examples.count:
        return None
    plans = [_CHEAPER, _CHEAPEST] if is_converted(model) else [_CHEAPER]
    if sum(p.numel() for p in objective.parameters.values()) <= MOST_ELEMENTS:
        plans.insert(0, _FULL)
    # cuDNN has its own dropout, and differentiates a recurrent layer only in training mode.
    recurrent = [x for x in model.modules() if isinstance(x, torch.nn.RNNBase)]
    with contextlib.ExitStack() as undo:
        undo.callback(RandomState(objective).rewind)
        set_until_exit(undo, recurrent, "dropout", 0.0)
        for plan in plans[:-1]:
            try:
                return _check(objective, examples, microbatch_size, plan)
            except Exception as error:
                if not fallback.is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold the activations.
        return _check(objective, examples, microbatch_size, plans[-1])


def _check(
    objective: Objective, examples: Examples, microbatch_size: int | None, plan: Plan
) -> Outcome:
    rows = list(range(min(examples.count, mixing.MOST_EXAMPLES)))
    groups = [rows[i : i + plan.examples] for i in rows[:: plan.examples]]
    first = Trial(objective, examples, groups[0], microbatch_size, plan)
    # The first examples may have no gradient to compare, as when all their labels are ignored.
    trials = itertools.chain([first], map(first.with_rows, groups[1:]))
    trial = next(filter(_has_a_gradient, trials), first)
    warnings = _check_for_mixing(trial)
    if trial is not first:
        compare(first)  # The loop must agree that the first examples have no gradient.
    verdict = compare(trial)
    if verdict.why_not_comparable == RANDOM:
        verdict = _compare_in_eval_mode(trial) or verdict
    warnings += [verdict.fault_of_loop] if verdict.fault_of_loop else []
    warnings += [] if plan.uses_original_attention else [_KEEPS_ATTENTION]
    notes = [*warnings, *trial.remarks, *([_IS_CHEAPER] if plan.saves_memory else [])]
    notes += [] if any(trial.first.norms) else [_ALL_ZERO]
    notes += [f"example {row} was left out, because {NOT_FINITE}" for row in verdict.left_out]
    if trial.why_not_compiled and not trial.reason_for_loop:
        notes.append(f"the loss is not compiled, because {trial.why_not_compiled}")
    route = trial.reason_for_loop, (*trial.dense,), (*trial.slow_calls,)
    why_not = verdict.why_not_comparable
    compiled = trial.has_replayed and not trial.why_not_compiled
    report = Verification(verdict.error, verdict.tolerance, why_not, *route, (*notes,), compiled)
    if why_not:
        warnings.append(f"the first batch's gradients could not be checked, because {why_not}")
    return Outcome(report, warnings, why_not == NOT_FINITE or not _has_a_gradient(trial))


def _has_a_gradient(trial: Trial) -> bool:
    return any(0 < x < math.inf for x in trial.first.norms)


def _check_for_mixing(trial: Trial) -> list[str]:
    """Refuses a loss that would train nothing, and returns the warnings for a doubtful one."""
    objective, examples = trial.objective, trial.examples
    line = mixing.vanishing_term(objective, examples)
    if line or mixing.are_negligible(trial.first.norms):
        is_mixing = mixing.has_gradient_only_together(objective, examples, trial.microbatch_size)
        if is_mixing:
            raise RefusalError(mixing.NO_GRADIENT)
        if is_mixing is None and not line and not _has_a_gradient(trial):
            return [_CANNOT_TELL]
    return [mixing.describe_term(line)] if line else []


def _compare_in_eval_mode(trial: Trial) -> Verdict | None:
    """Compares again in eval mode, which stops stochastic depth. Returns None if it cannot."""
    modules = trial.objective.modules.values()
    training = [x for x in modules if x.training and not isinstance(x, torch.nn.RNNBase)]
    if not training:
        return None
    with contextlib.ExitStack() as undo:
        # Set the flag directly, because a module's own `eval` may do more, such as merge weights.
        set_until_exit(undo, training, "training", False)
        try:
            return compare(trial.with_rows(trial.rows))
        except Exception as error:
            if isinstance(error, RefusalError) or fallback.is_fatal(error):
                raise
            return None


def set_until_exit(undo: contextlib.ExitStack, modules: list[Any], name: str, value: Any) -> None:
    """Sets an attribute on each module, until `undo` exits."""
    for module in modules:
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)
