"""Warns if a model has been trained privately before, on budget that this engine does not count."""

import warnings
import weakref

import torch

from jaxattn._accounting.ledger import Ledger

Runs = dict[str, int]  # How many steps each run has taken.

_runs_on: weakref.WeakKeyDictionary[torch.nn.Module, Runs] = weakref.WeakKeyDictionary()

_OTHER_ENGINE = (
    "another engine has trained this model, and its budget is not counted here. If both stages use "
    "the same people's data, call make_private on the first engine again, or give this one the "
    "first's budget with engine.load_state_dict(first.state_dict()), before its first step. "
    "Also, a second stage with the same seed repeats the first one's noise."
)
_USED_OPTIMIZER = (
    "the optimizer has taken steps or loaded a checkpoint, but the engine has no budget for "
    "them, so epsilon counts from zero. Unless those steps used only public data, load the "
    "checkpoint after make_private, into the private optimizer: torch.distributed.checkpoint drops "
    "the budget when it loads into a plain one."
)


class EarlierStages:
    """Warns at the first step or epsilon, since a budget may be loaded after `make_private`."""

    def __init__(self, module: torch.nn.Module, optimizer_was_used: bool) -> None:
        # It tracks the layers, because a wrapper such as PEFT's may be replaced between stages.
        layers = [
            x for x in module.modules() if any(p.requires_grad for p in x.parameters(recurse=False))
        ]
        earlier = [_runs_on.get(x, {}) for x in module.modules()]  # They may be frozen by now.
        self._expected = {name: steps for runs in earlier for name, steps in runs.items()}
        self._optimizer_was_used = optimizer_was_used
        self._runs = dict(self._expected)
        _runs_on.update(dict.fromkeys(layers, self._runs))

    def warn_if_uncounted(self, ledger: Ledger, stacklevel: int) -> None:
        expected, optimizer_was_used = self._expected, self._optimizer_was_used
        self._expected, self._optimizer_was_used = {}, False
        if expected and not ledger.includes_steps(expected):
            warnings.warn(_OTHER_ENGINE, stacklevel=stacklevel + 1)
        elif optimizer_was_used and not ledger.accountant.history:
            warnings.warn(_USED_OPTIMIZER, stacklevel=stacklevel + 1)

    def record(self, ledger: Ledger) -> None:
        """Call this after each step, for a later engine on the same model."""
        self._runs.update(ledger.runs())


def was_used(optimizer: torch.optim.Optimizer, is_prepared: bool) -> bool:
    """Whether the optimizer has taken steps, or loaded a checkpoint.

    Plain SGD keeps no state, so the order of a group's keys is used too: a loaded group has
    "params" after its settings, and a new one before them. That test is skipped once Accelerate has
    prepared the optimizer, because preparing reloads it.
    """
    if any(state and state.get("step", 1) for state in optimizer.state.values()):
        return True
    keys = list(optimizer.param_groups[0])
    return not is_prepared and {"lr", *optimizer.defaults} <= set(keys[: keys.index("params")])
