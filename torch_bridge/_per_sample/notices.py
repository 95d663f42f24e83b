"""Issues each warning only once per model, including the one about torch.compile."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from jaxattn._core.callables import variables_of_loss
from torch_bridge._compat import dynamo
from torch_bridge._per_sample.objective import Objective

USE_OUR_COMPILE = (
    "torch.compile has no effect on per-sample gradients or on a private step, which run eagerly; "
    "to compile them, use loss_fn = torch_bridge.compile(loss_fn)"
)

_warned = weakref.WeakKeyDictionary[torch.nn.Module, set[str]]()


def warn_once(model: torch.nn.Module, message: str, stacklevel: int) -> None:
    if message not in (seen := _warned.setdefault(model, set())):
        warnings.warn(message, stacklevel=stacklevel + 1)
        seen.add(message)


def uses_torch_compile(objective: Objective) -> bool:
    """Whether the loss, a function or module that it names, or a part of the model is compiled."""
    named = variables_of_loss(objective.loss_fn).values()
    parts = (objective.loss_fn, *named, *objective.modules.values())
    return any(map(dynamo.is_compiled, filter(callable, parts)))


@torch.compiler.disable
def outside_torch_compile(
    model: Any, function: Callable[..., Any], *args: Any, **named: Any
) -> Any:
    """Calls one of our functions, which torch.compile was about to trace."""
    result = function(*args, **named)
    warn_once(model, USE_OUR_COMPILE, stacklevel=4)
    return result
