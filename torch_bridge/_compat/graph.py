"""The private state of autograd's graph."""

from collections.abc import Callable
from typing import Any

import torch

# Rises by one with each node that this thread adds to the graph.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr


def saved_tensor_hooks() -> Any:
    """Returns the pack and unpack hooks, which a checkpoint installs, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def function_of(node: Any) -> type | None:
    """Returns the autograd.Function that made a node, or None for one of torch's own."""
    return getattr(node, "_forward_cls", None)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its support for torch.func, which is slower than a small layer."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
