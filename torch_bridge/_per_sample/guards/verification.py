"""Checks our gradients on the user's own model, against a plain loop on its original attention."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import torch

from torch_bridge._convert.api import original_attention
from torch_bridge._factors.arithmetic import wide
from torch_bridge._factors.clipping import Total
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample import fallback, loop
from torch_bridge._per_sample.batch.auxiliary import Aux
from torch_bridge._per_sample.batch.examples import Examples, Rows, indices_of
from torch_bridge._per_sample.guards.probes import NoDropout, RandomState, RoundingNoise
from torch_bridge._per_sample.guards.watch import Reads
from torch_bridge._per_sample.objective import LossFn, Objective
from torch_bridge._per_sample.routes import Routes

_EXAMPLES = 4
_MOST_ELEMENTS = 2**28  # The check holds four copies of the trained parameters.
# The tolerance, by the narrowest dtype that the loss computes in. TF32 counts as float16.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 0.1}
# A gradient that is zero in exact arithmetic, as a key's bias has, holds only rounding errors. So
# a relative error's denominator includes this fraction of the whole gradient's norm.
_NORM_FLOOR = 1e-2
_RANDOM = "the loss is random in other ways than dropout"


class _MismatchError(RuntimeError):
    pass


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
    """

    error: float | None
    tolerance: float
    why_not_comparable: str | None
    why_not_vectorised: str | None
    dense_parameters: tuple[str, ...]
    slow_calls: tuple[str, ...] = ()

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
        route = f"one example at a time, because {self.why_not_vectorised}"
        return (
            f"gradients: {verdict}\nroute: {'vectorised' if self.vectorised else route}\n"
            f"dense parameters: {', '.join(self.dense_parameters) or 'none'}\n"
            f"slow calls: {', '.join(self.slow_calls) or 'none'}"
        )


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
    random generators as it found them. The arguments are those of `clipped_grad_sum`.

    Raises:
        RuntimeError: If the gradients differ by more than rounding explains.
    """
    check = _Check(loss_fn, model, batch, microbatch_size, has_aux)
    if not check.examples.count:
        raise ValueError("verify needs a batch of at least one example, got an empty one")
    return check.run()


def verify_if_affordable(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    microbatch_size: int | None = None,
    has_aux: bool = False,
) -> bool:
    """Runs `verify`, unless the model is too large for it. Returns False for an empty batch."""
    check = _Check(loss_fn, model, batch, microbatch_size, has_aux)
    if not check.examples.count:
        return False
    if sum(p.numel() for p in model.parameters() if p.requires_grad) <= _MOST_ELEMENTS:
        try:
            check.run()
        except Exception as error:
            if not fallback.is_out_of_memory(error):
                raise
    return True


class _Sum(NamedTuple):
    grads: dict[str, torch.Tensor]
    norms: list[float]


class _Check:
    def __init__(
        self,
        loss_fn: LossFn,
        model: torch.nn.Module,
        batch: Any,
        microbatch_size: int | None,
        has_aux: bool,
    ) -> None:
        self._loss_fn, self._model, self._microbatch_size = loss_fn, model, microbatch_size
        self._objective = Objective(loss_fn, model, has_aux)
        self.examples = Examples(batch)
        self.examples.count = min(self.examples.count, _EXAMPLES)
        self._reason_for_loop: str | None = None
        self._dense: dict[str, None] = {}
        self._slow: dict[str, None] = {}

    def run(self) -> Verification:
        random_state, modules = RandomState(self._objective), list(self._model.modules())
        # cuDNN has its own dropout, and differentiates a recurrent layer only in training mode.
        recurrent = [x for x in modules if isinstance(x, torch.nn.RNNBase)]
        training = [x for x in modules if x.training and x not in recurrent]
        with contextlib.ExitStack() as undo:
            undo.callback(random_state.rewind)
            _set_until_exit(undo, recurrent, "dropout", 0.0)
            found = self._compare()
            if found.why_not_comparable != _RANDOM or not training:
                return found
            # This stops stochastic depth too. A module's own `eval` may do more, as merge weights.
            _set_until_exit(undo, training, "training", False)
            try:
                again = self._compare()
            except Exception as error:
                if isinstance(error, _MismatchError) or fallback.is_fatal(error):
                    raise
                return found  # The loss is written for training mode only.
            return dataclasses.replace(
                again,
                why_not_vectorised=found.why_not_vectorised,
                dense_parameters=found.dense_parameters,
                slow_calls=found.slow_calls,
            )

    def _compare(self) -> Verification:
        random_state, no_dropout = RandomState(self._objective), NoDropout()
        norms = sorted(x for x in self._ours(no_dropout, math.inf).norms if 0 < x < math.inf)
        bound = norms[(len(norms) - 1) // 2] if norms else 1.0  # It clips some, and not others.
        ours = self._ours(no_dropout, bound)
        dtype = no_dropout.narrowest_dtype()

        def report(error: float | None, tolerance: float, why_not: str | None) -> Verification:
            route = self._reason_for_loop, (*self._dense,), (*self._slow,)
            return Verification(error, tolerance, why_not, *route)

        tolerance = _TOLERANCES[dtype]
        try:
            expected = self._plain_loop(no_dropout, bound)
        except Exception as error:
            if fallback.is_fatal(error):
                raise
            return report(None, tolerance, f"the plain loop raises {error!r:.200}")
        if not all(map(math.isfinite, expected.norms)):
            return report(None, tolerance, "the loop's own gradient is not finite")
        gap, place = _largest_error(ours, expected)
        if gap <= tolerance:
            return report(gap, tolerance, None)

        is_random = random_state.was_used()
        is_random = is_random or not _agree(self._ours(no_dropout, bound), ours, tolerance)
        del ours
        if is_random or not _agree(self._plain_loop(no_dropout, bound), expected, tolerance):
            return report(None, tolerance, _RANDOM)
        # Terms that cancel, a ReLU's kink or a router's choice can magnify a rounding error.
        disturbed = self._plain_loop(RoundingNoise(dtype), bound)
        tolerance = max(tolerance, 3 * _largest_error(disturbed, expected)[0])
        if not tolerance < 1:
            return report(None, tolerance, "rounding alone changes the loop's gradient entirely")
        if gap <= tolerance:
            return report(gap, tolerance, None)
        raise _MismatchError(
            f"the per-sample gradients differ from those of a plain loop on the model's original "
            f"attention: {place} is off by {gap:.1e}, and rounding explains {tolerance:.1e}. "
            "Try the model unconverted (convert=False in make_private), and report this to jaxattn"
        )

    def _ours(self, mode: NoDropout, bound: float) -> _Sum:
        objective = Objective(self._loss_fn, self._model, self._objective.has_aux, mode)
        total, norms = Total(objective.parameters, bound), dict[int, float]()

        def add(rows: Rows, losses: torch.Tensor, found: dict[str, Gradients], _: Aux) -> None:
            for name, x in found.items():
                if x.has_unrecognised_use and x.parameter.numel() > max(x.parameter.shape or [1]):
                    self._dense[name] = None
            norms.update(zip(indices_of(rows), total.add(found, len(losses)).tolist(), strict=True))

        routes = Routes(objective, self.examples, self._microbatch_size, in_pieces=True)
        routes.visit(add)
        self._reason_for_loop = routes.reason_for_loop
        self._slow |= objective.slow_calls
        return _Sum(total.result(), [norms[i] for i in sorted(norms)])

    def _plain_loop(self, mode: NoDropout, bound: float) -> _Sum:
        with original_attention(self._model):
            objective, norms = (
                Objective(self._loss_fn, self._model, self._objective.has_aux, mode),
                [],
            )
            parameters = objective.parameters
            sums = {n: torch.zeros_like(p, dtype=wide(p.dtype)) for n, p in parameters.items()}
            for i in range(self.examples.count):
                _, found, _ = loop.run(objective, self.examples, i, Reads([]))
                grads = {name: x.formed()[0] for name, x in found.items()}
                norms.append(math.hypot(*map(_norm, grads.values())))
                for name, x in grads.items():
                    sums[name] += x * (bound / max(norms[-1], bound))
        return _Sum(sums, norms)


def _largest_error(found: _Sum, expected: _Sum) -> tuple[float, str]:
    """Returns the largest relative error, and where it is."""
    sizes = {name: _norm(x) for name, x in expected.grads.items()}
    floor = _NORM_FLOOR * math.hypot(*sizes.values())
    gaps = {
        f"the sum for {name}": (_norm(found.grads[name] - x), sizes[name] + floor)
        for name, x in expected.grads.items()
    }
    floor = _NORM_FLOOR * max(expected.norms)
    for i, (a, b) in enumerate(zip(found.norms, expected.norms, strict=True)):
        gaps[f"the norm of example {i}"] = (abs(a - b), b + floor)
    return max(
        (gap / max(size, 1e-300) if math.isfinite(gap) else math.inf, place)
        for place, (gap, size) in gaps.items()
    )


def _agree(first: _Sum, second: _Sum, tolerance: float) -> bool:
    """Two runs that are both not finite show a fault, and no randomness."""
    if not any(all(map(math.isfinite, run.norms)) for run in (first, second)):
        return True
    return _largest_error(first, second)[0] <= tolerance


def _norm(x: torch.Tensor) -> float:
    return torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float64)).item()


def _set_until_exit(undo: contextlib.ExitStack, modules: list[Any], name: str, value: Any) -> None:
    for module in modules:
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)
