"""Warns of a loss that has no gradient on single examples, using norms that are computed anyway."""

import dataclasses
import functools
import inspect
import weakref
from typing import Any

import torch

from torch_bridge._cleanup import with_cleanup
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.batch_of_one import mixing
from torch_bridge._per_sample.batch_of_one.random_state import RandomState
from torch_bridge._per_sample.objective import Objective

_MOST_TESTS = 3  # A loss whose gradients really are zero should not be tested in every call.


@dataclasses.dataclass
class _History:
    """How often one loss on one model may still be tested, and its norms from the last call."""

    tests_left: int = _MOST_TESTS
    last_norms: torch.Tensor | None = None  # Copied from the GPU asynchronously.


# Keyed by the model and then by the loss's code, because a lambda is a new object in every call.
_histories = weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, _History]]()


def check_for_mixing(
    objective: Objective,
    examples: Examples,
    microbatch_size: int | None,
    norms: torch.Tensor,
    may_wait: bool = False,
) -> None:
    """Queues a warning on `objective` if the norms vanish because the loss compares examples.

    Unless `may_wait`, a GPU's norms are examined one call later, to avoid synchronising.
    """
    code = _code_of(objective.loss_fn)
    history = _histories.setdefault(objective.model, {}).setdefault(code, _History())
    if not history.tests_left or not examples.count:
        return
    if hardware_of(norms).is_gpu and not may_wait:
        # The last call's copy has arrived, because this call's clipping has waited for the GPU.
        arrived, history.last_norms = history.last_norms, norms.to("cpu", non_blocking=True)
        if arrived is None:
            return
        norms = arrived
    if not mixing.are_negligible(norms.tolist()):
        history.tests_left = 0
        return
    test = functools.partial(mixing.has_gradient_only_together, objective, examples)
    if with_cleanup(lambda: test(microbatch_size), RandomState(objective).rewind):
        objective.remarks[mixing.NO_GRADIENT] = None
    history.tests_left -= 1


def _code_of(loss_fn: Any) -> Any:
    loss_fn = inspect.unwrap(loss_fn)
    if isinstance(loss_fn, functools.partial):
        return _code_of(loss_fn.func)
    return getattr(loss_fn, "__code__", type(loss_fn))
