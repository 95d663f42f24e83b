"""The private state of autograd: its graph, its saved-tensor hooks and forward mode."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from torch_bridge._compat.probes import expect, probe, sample


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, within: Callable[[], Any] = lambda: None) -> Any:
        within()
        return 2 * x


@probe("how it keeps saved-tensor hooks")
def HOOKS() -> None:
    hooks = (lambda x: x), (lambda x: x)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        expect(saved_tensor_hooks() == hooks, "they cannot be read")
    expect(saved_tensor_hooks() is None, "they remain after their context")


_autograd = HOOKS.names("torch._C._autograd")


def saved_tensor_hooks() -> Any:
    """Returns the pack and unpack hooks, which a checkpoint installs, or None."""
    return _autograd._top_saved_tensors_default_hooks(True)


@probe("how it numbers the nodes of autograd's graph")
def NODE_NUMBERS() -> None:
    x, first = sample(2).requires_grad_(), next_node_number()
    numbers = [node_number(y.grad_fn) for y in (x.neg(), x.neg())]
    expect([*numbers, next_node_number()] == [first, first + 1, first + 2], "they do not count up")


# Rises by one with each node that this thread adds to the graph.
next_node_number: Callable[[], int] = NODE_NUMBERS.function("torch.autograd._get_sequence_nr")
node_number: Callable[[Any], int] = NODE_NUMBERS.function(operator.methodcaller("_sequence_nr"))


@probe("the internals of autograd.Function")
def _functions() -> None:
    x = sample(2).requires_grad_()
    y = bare_apply(_Double)(x)
    expect(y.equal(2 * x) and function_of(y.grad_fn) is _Double, "its node does not name it")
    expect(function_of(x.neg().grad_fn) is None, "one of torch's own nodes names one")


# The autograd.Function that made a node, or None for one of torch's own. If the probe fails, every
# node counts as made by a Function that is not ours.
function_of: Callable[[Any], type | None] = _functions.function(
    lambda node: getattr(node, "_forward_cls", None), type
)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without its torch.func support, which is slow."""
    bare = getattr(super(torch.autograd.Function, function), "apply", function.apply)
    return _functions.function(bare, function.apply)


@probe("how it records that forward mode is on")
def FORWARD_MODE() -> None:
    x, enabled = sample(2), [is_forward_grad_enabled()]
    _Double.apply(x, lambda: enabled.append(is_forward_grad_enabled()))
    expect(enabled == [True, False], "an autograd.Function does not turn it off")
    # All threads share the level, and levels do not nest, so the caller may be holding one open.
    is_open = forward_ad.unpack_dual(x).primal is not x
    expect(in_dual_level() == is_open, "its level cannot be read")
    with contextlib.nullcontext() if is_open else forward_ad.dual_level():
        expect(in_dual_level(), "its level cannot be read")


in_dual_level: Callable[[], bool] = FORWARD_MODE.function(lambda: forward_ad._current_level >= 0)
is_forward_grad_enabled: Callable[[], bool] = FORWARD_MODE.function("torch._C._is_fwd_grad_enabled")


def nodes_up_to(last: Any) -> set[Any]:
    """Returns a node of autograd's graph and all its ancestors. For None, the set is empty."""
    nodes, pending = set(), [last]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return nodes
