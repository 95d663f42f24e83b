"""Finds why our gradients differ from the loop's, by turning off one feature at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._convert import intercept, transformers_models
from torch_bridge._per_sample.batch_of_one import ordinary
from torch_bridge._per_sample.batch_of_one.probes import NoDropout
from torch_bridge._per_sample.batch_of_one.random_state import REPEATS
from torch_bridge._per_sample.guards.loss_mode import METADATA_CALLS, operands_of
from torch_bridge._per_sample.verify.finite_differences import FiniteDifferences, Side
from torch_bridge._per_sample.verify.measurements import Measurement
from torch_bridge._per_sample.verify.trial import Trial

_REPORT = "report this to jaxattn"


def is_converted(model: torch.nn.Module) -> bool:
    parts = transformers_models.config_groups(model)
    return any(x.is_converted for x in parts) or any(map(intercept.is_converted, model.modules()))


class Diagnosis:
    """Explains why our clipped sums differ from the loop's by more than `tolerance`.

    Attributes:
        error: If finite differences show that the loop is at fault, how far ours are from them.
            Otherwise it is None, and `advice` says more.
    """

    def __init__(
        self,
        trial: Trial,
        ours: Measurement,
        loop: Measurement,
        tolerance: float,
        is_repeatable: bool,
    ) -> None:
        """`is_repeatable` says that our result is finite, and the same in every run."""
        self._trial, self._ours, self._loop, self._tolerance = trial, ours, loop, tolerance
        self._repeats = 1 if is_repeatable else REPEATS
        self._formed = trial.formed(trial.microbatch_size)
        self.error: float | None = None
        self._note_on_differences = ""
        if is_repeatable and ours.gap_to(self._formed).size <= tolerance:
            self._ask_finite_differences()

    def advice(self) -> str:
        """Names the cause, which is compilation, clipping, attention or vmap, and a workaround."""
        trial, size = self._trial, self._trial.microbatch_size
        if self._agrees(lambda: trial.formed(size)):
            if trial.has_replayed and not self._agrees(lambda: trial.formed(size, True)):
                return (
                    "The cause is the compilation, since they agree without it. Pass "
                    f'backend="eager" to torch_bridge.compile, or the plain loss, and {_REPORT}'
                )
            return (
                "The cause is the clipping, since each example's gradient is right when it is "
                f"formed{self._place_in_clipping()}. Clip the result of per_sample_grads "
                f"yourself, and {_REPORT}"
            )
        details = f"{self.describe_parameters()}. {self._note_on_differences}"
        may_be_attention = trial.plan.uses_original_attention and is_converted(
            trial.objective.model
        )
        with trial.reference_attention():
            if may_be_attention and self._agrees(lambda: trial.formed(size)):
                return (
                    f"{details}The cause is the fused attention, since they agree without it. "
                    f"Leave the model unconverted (convert=False in make_private), and {_REPORT}"
                )
        details += "The cause is the vectorisation, since they also differ without the clipping"
        details += " and the fused attention" if may_be_attention else ""
        if size != 1 and self._agrees(lambda: trial.formed(1)):
            return f"{details}. They agree with microbatch_size=1, so use that, and {_REPORT}"
        return f"{details}. Write that layer, or what follows it, in another way, and {_REPORT}"

    def describe_parameters(self) -> str:
        """Names the wrong parameter that the forward pass reaches last.

        Errors spread towards the input in the backward pass, so the fault lies just after that one.
        """
        errors = self._formed.errors_by_parameter(self._loop)
        names = [name for name, x in errors.items() if x > self._tolerance]
        if len(names) <= 1:
            return f"The gradient of {max(errors, key=errors.__getitem__)} differs"
        objective, uses = self._trial.objective, _FirstUses(self._trial.objective.names_by_id)
        with ordinary.attempt():
            ordinary.value(objective, self._trial.examples, self._trial.rows[:1], uses)
        last = max(names, key=lambda name: uses.order.get(name, -1))
        layer = type(objective.modules.get(last.rpartition(".")[0], objective.model)).__name__
        return (
            f"The gradients of {len(names)} of {len(errors)} parameters differ, of which the "
            f"forward pass reaches {last} last, in a layer of type {layer}"
        )

    def _ask_finite_differences(self) -> None:
        differences = FiniteDifferences(self._trial)
        side = differences.side(self._formed, self._loop, self._tolerance)
        if side is Side.LOOP:
            self._note_on_differences = "Finite differences agree with the loop. "
        elif side is Side.NEITHER:
            self._note_on_differences = (
                "Finite differences confirm neither side, as happens at a kink or with a custom "
                "backward pass. "
            )
        elif differences.custom_functions and self._loop_matches_a_larger_batch():
            self._note_on_differences = (
                "Finite differences agree with ours, but torch's own gradient on a larger batch "
                f"agrees with the loop, and {', '.join(sorted(differences.custom_functions))} may "
                "change the gradient on purpose. "
            )
        else:
            self.error = differences.error

    def _loop_matches_a_larger_batch(self) -> bool:
        """Whether torch's gradient on two copies of each example matches the loop's.

        Two copies have the example's gradient under a mean, and twice that under a sum.
        """
        with ordinary.attempt():
            runs = (self._trial.loop(copies=2, scale=scale) for scale in (1, 0.5))
            return any(x.gap_to(self._loop).size <= self._tolerance for x in runs)
        return True

    def _place_in_clipping(self) -> str:
        """Returns a clause that names the parameter for which the clipping is furthest off."""
        errors = self._ours.errors_by_parameter(self._formed)
        if self._ours._replace(sums={}).gap_to(self._formed).size > self._tolerance:
            errors = {
                n: math.inf if math.isnan(x) else x for n, x in self._trial.norm_errors().items()
            }
            if max(errors.values()) <= self._tolerance * max(self._formed.norms):
                return ""
        return f"; it is furthest off for {max(errors, key=errors.__getitem__)}"

    def _agrees(self, run: Callable[[], Measurement]) -> bool:
        return all(run().gap_to(self._loop).size <= self._tolerance for _ in range(self._repeats))


class _FirstUses(NoDropout):
    """Numbers the parameters in the order in which the forward pass first reads them."""

    def __init__(self, names_by_id: dict[int, str]) -> None:
        super().__init__()
        self._names, self.order = names_by_id, dict[str, int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in () if func in METADATA_CALLS else operands_of(args, kwargs):
            if id(x) in self._names:
                self.order.setdefault(self._names[id(x)], len(self.order))
        return super().__torch_function__(func, types, args, kwargs)
