"""Gives a clear error when a tensor that a loss has stored somewhere is used later.

Under vmap, one tensor stands for all the examples of a microbatch. Outside vmap it is meaningless,
and in the next microbatch it would be mistaken for the values of other examples.
"""

import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from torch_bridge._compat import functorch, modes
from torch_bridge._per_sample.fallback import ESCAPED
from torch_bridge._per_sample.guards.loss_mode import METADATA_CALLS


class Escaped(torch.Tensor):
    """A mapped tensor that has outlived its microbatch. Using its values raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__repr__:
            return "<a tensor from within a per-sample loss; return it with has_aux=True>"
        if func not in METADATA_CALLS:
            raise RuntimeError(ESCAPED)
        with modes.no_subclass_handlers():
            return func(*args, **kwargs or {})


def mark_survivors(references: Iterable[weakref.ref[torch.Tensor]]) -> None:
    """Call this after both passes, with the tensors that the loss was given or has computed."""
    for x in map(operator.call, references):
        if x is not None and type(x) is torch.Tensor and functorch.is_mapped(x):
            x.__class__ = Escaped
