"""Runs a loss on a whole batch, as ordinary training would, for comparison with single examples."""

import contextlib
import inspect
import math
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._compat.modes import enter_mode, leave_mode
from torch_bridge._per_sample import fallback, loop
from torch_bridge._per_sample.batch.examples import Examples, Selection
from torch_bridge._per_sample.guards.loss_mode import Reads
from torch_bridge._per_sample.objective import Objective

_MOST_IN_FLOAT64 = 2**24  # Elements of one tensor that are widened at a time.


def value(
    objective: Objective,
    examples: Examples,
    rows: list[int],
    mode: TorchFunctionMode,
    examine: Callable[[torch.Tensor], None] = lambda loss: None,
) -> float:
    """Returns the loss of `rows` under `mode`, and passes it to `examine` with its graph."""

    def forward(model: torch.nn.Module, batch: Any) -> torch.Tensor:
        with saving:
            enter_mode(mode)
            loss = _total(objective, model, batch)
            leave_mode(mode)
        examine(loss)
        return loss.detach()

    # The first attempt saves no activations, since no backward pass follows.
    saving: Any = torch.autograd.graph.saved_tensors_hooks(lambda x: None, _never_saved)
    with contextlib.suppress(_NotSavedError):
        return _run(Objective(forward, objective.model), examples, rows)[0].item()
    saving = contextlib.nullcontext()
    return _run(Objective(forward, objective.model), examples, rows)[0].item()


class _NotSavedError(Exception):
    """The loss needs saved tensors for its own backward pass, as a gradient penalty does."""


def _never_saved(_: None) -> torch.Tensor:
    raise _NotSavedError


def gradient_norm(
    objective: Objective,
    examples: Examples,
    rows: list[int],
    mode: TorchFunctionMode,
    scale: float = 1.0,
) -> float:
    """Returns the norm of the gradient of `rows` together. The backward pass runs at `scale`."""
    summed = Objective(lambda *x: _total(objective, *x), objective.model, False, mode, scale)
    grads = _run(summed, examples, rows)[1]
    return math.hypot(*(norm(grads.pop(name).formed()) for name in list(grads))) / scale


def norm(x: torch.Tensor) -> float:
    """Returns the L2 norm, computed in float64."""
    dtype = torch.promote_types(x.dtype, torch.float64)
    pieces = x.detach().flatten().split(_MOST_IN_FLOAT64)
    return math.hypot(*(torch.linalg.vector_norm(p, dtype=dtype).item() for p in pieces))


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """Suppresses errors in a diagnostic run, which the loss may not support or have memory for."""
    try:
        yield
    except Exception as error:
        if fallback.is_fatal(error) and not fallback.is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the activations.


def users_frames() -> list[FrameType]:
    """Returns this thread's frames of the user's or a model library's code, from the innermost."""
    packages = ("torch", "torch_bridge", "contextlib")
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [x for x in frames if x.f_globals.get("__name__", "").split(".")[0] not in packages]


def line_of(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _total(objective: Objective, model: torch.nn.Module, batch: Any) -> torch.Tensor:
    """Sums the loss, because one without a reduction is a scalar only for a single example."""
    result = objective.loss_fn(model, batch)
    return (result[0] if objective.has_aux else result).sum()


def _run(objective: Objective, examples: Examples, rows: list[int]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The user has not asked for this run.
        return loop.run(objective, Selection(examples, [rows]), 0, Reads([]))
