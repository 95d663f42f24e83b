"""How Lightning wraps an optimizer, and what its Trainer keeps private."""

import sys
import traceback
from typing import Any

from torch_bridge._compat.hooks import library_of, member
from torch_bridge._compat.probes import unsupported

STRATEGY = "_strategy"  # Lightning sets this on its wrapper, once it has made the wrapper.

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def uses_distributed_sampler(trainer: Any) -> bool:
    library = library_of(trainer, *_PACKAGES) or "lightning"
    connector = member(library, trainer, "_accelerator_connector")
    return member(library, connector, "use_distributed_sampler")


def trains_in_child_processes(strategy: Any) -> bool:
    """Whether `fit` returns in a parent process, which gets back nothing but the weights."""
    library = library_of(strategy, *_PACKAGES) or "lightning"
    return member(library, strategy, "_start_method") != "popen"


def refuse_if_run_by_trainer(optimizer: Any) -> None:
    """Raises if a Lightning Trainer that holds `optimizer` is on the call stack.

    Call this when Lightning has not set `STRATEGY` on a wrapper of the optimizer. The stack is then
    the only sign that Lightning is running it, with settings that we have not checked.
    """
    for library, package in _PACKAGES.items():
        if kind := getattr(sys.modules.get(package), "Trainer", None):
            for frame, _ in traceback.walk_stack(sys._getframe()):
                is_theirs = frame.f_globals.get("__name__") == kind.__module__
                trainer = frame.f_locals.get("self") if is_theirs else None
                if any(x is optimizer for x in getattr(trainer, "optimizers", ())):
                    detail = f"it set no {STRATEGY}, so the Trainer's settings were not checked"
                    raise unsupported(library, "its wrapper of optimizers", detail)
