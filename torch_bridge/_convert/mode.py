"""The torch function mode that replaces torch's attention with ours, including in recomputation.

A checkpoint reruns part of the forward pass during the backward pass, when our mode is off. Any
implementation of checkpointing either turns gradients off, as an `autograd.Function` does, or
installs saved-tensor hooks. If attention runs in such a state, every autograd node that the forward
pass created gets a hook, which turns the mode back on while that node runs.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torch_bridge._attention.api import scaled_dot_product_attention
from torch_bridge._attention.flex.api import flex_attention
from torch_bridge._compat import flex_hook, graph, pytree
from torch_bridge._compat.modes import FUNCTION_MODES, function_modes, no_function_handlers
from torch_bridge._compat.probes import first_failure
from torch_bridge._convert.multihead import multi_head_attention_forward

_SDPA, _MULTIHEAD = F.scaled_dot_product_attention, F.multi_head_attention_forward
_BACKWARD = (torch.autograd.backward, torch.autograd.grad, torch.Tensor.backward)


def obstacle() -> str | None:
    """Returns why attention cannot be redirected on this torch, or None."""
    needed = FUNCTION_MODES, graph.HOOKS, graph.NODE_NUMBERS, graph.FORWARD_MODE, pytree.TREES
    return first_failure(*needed)


def run_fused(implementation: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns `forward(*args, **kwargs)`, with its calls to torch's attention redirected."""
    if torch.compiler.is_compiling():
        with _CompiledMode(implementation):
            return forward(*args, **kwargs)
    outer = _eager_modes()
    if outer and outer[-1].implementation == implementation and outer[-1].is_on:
        return forward(*args, **kwargs)  # A second mode would slow every operation.
    mode = _EagerMode(implementation)
    if (hooks := graph.saved_tensor_hooks()) is not None:
        forward = _within_outer_checkpoint(hooks, forward, mode)
    with mode:
        result = forward(*args, **kwargs)
    mode.resume_in_backward(result)
    return result


class _EagerMode(TorchFunctionMode):
    """Redirects torch's attention. Any mode also turns off nn.Transformer's inference fast path."""

    def __init__(self, implementation: Any) -> None:
        super().__init__()
        self.implementation, self.is_on = implementation, True
        self.state = _autograd_state()
        self._first_node = graph.next_node_number()
        # After an attention call that may be recomputed, we track every tensor that is computed.
        # The module's return value is not enough: it may pass tensors on in attributes or objects.
        self._results: list[weakref.ref[torch.Tensor]] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is _SDPA or func is _MULTIHEAD) and self.is_on:
            self.note_attention()
            result = _fused(self.implementation, func, args, kwargs or {})
        elif self._results is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        else:
            if func in _BACKWARD:  # A reentrant checkpoint's backward, perhaps with nested ones.
                self.resume_in_backward(args)
            result = func(*args, **(kwargs or {}))
        if self._results is not None:
            self._results += map(weakref.ref, _tensors_in(result))
        return result

    def redirects(self) -> bool:
        return self.is_on

    def note_attention(self) -> None:
        """Starts tracking results if this attention call may be inside a checkpoint."""
        if self._results is None and _autograd_state() != self.state:
            self._results = []

    def resume_in_backward(self, outputs: Any) -> None:
        """Hooks the nodes that were created under this mode, if any may recompute attention."""
        if self._results is None:
            return
        tensors = [*_tensors_in(outputs), *(x for ref in self._results if (x := ref()) is not None)]
        with no_function_handlers():  # An outer mode would take this for the model's code.
            pending = [node for x in tensors for node in _nodes_of(x)]
        created, seen = range(self._first_node, graph.next_node_number()), set()
        hook = functools.partial(_resume, self.implementation)
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and graph.node_number(node) in created:
                seen.add(node)
                node.register_prehook(hook)
                pending += (earlier for earlier, _ in node.next_functions)


class _CompiledMode(TorchFunctionMode):
    """Redirects attention under torch.compile, which recomputes a checkpoint from its trace.

    After a graph break a checkpoint runs untraced, and nothing turns the mode on for its
    recomputation. It then uses torch's attention in both passes.
    """

    def __init__(self, implementation: Any) -> None:
        super().__init__()
        self.implementation, self._grad_enabled = implementation, torch.is_grad_enabled()

    def redirects(self) -> bool:
        return torch.compiler.is_compiling() and torch.is_grad_enabled() == self._grad_enabled

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA or func is _MULTIHEAD:
            if self.redirects():
                return _fused(self.implementation, func, args, kwargs)
        elif func is torch.Tensor.unflatten:
            func = torch.unflatten  # Within a mode, dynamo cannot trace the method's super().
        return func(*args, **kwargs)


def _fused(implementation: Any, func: Any, args: Any, kwargs: Any) -> Any:
    if func is _MULTIHEAD:
        return multi_head_attention_forward(implementation, args, kwargs)
    return scaled_dot_product_attention(*args, **kwargs, implementation=implementation)


def redirect_flex_attention() -> None:
    """Patches torch's flex_attention to call ours under these modes, and nowhere else."""
    FUNCTION_MODES.require()
    flex_hook.install(_flex_attention)


def _flex_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        for mode in reversed(function_modes()):
            if isinstance(mode, (_CompiledMode, _EagerMode)) and mode.redirects():
                return flex_attention(*args, **kwargs, implementation=mode.implementation)
    elif (result := _flex_attention_if_on(args, kwargs)) is not None:
        return result
    return original(*args, **kwargs)


@torch.compiler.disable  # Ours needs no compiling, and Dynamo need not trace the mode.
def _flex_attention_if_on(args: Any, kwargs: Any) -> Any:
    for mode in reversed(_eager_modes()):
        if mode.is_on:
            mode.note_attention()
            flex_hook.excuse_from_compiling()
            return flex_attention(*args, **kwargs, implementation=mode.implementation)
    return None


def _resume(implementation: Any, gradients: Any) -> None:
    """Turns the mode on for one node. Autograd itself restores the thread's modes afterwards."""
    _EagerMode(implementation).__enter__()


def _within_outer_checkpoint(
    hooks: Any, forward: Callable[..., Any], mode: _EagerMode
) -> Callable[..., Any]:
    """Wraps a forward pass that runs within an outer checkpoint's saved-tensor hooks.

    Unpacking a saved tensor makes that checkpoint recompute code that first ran without our mode,
    so the wrapper turns the mode off while a tensor is unpacked.
    """
    pack, unpack = hooks

    def unpack_without_mode(packed: Any) -> Any:
        modes = [mode for mode in _eager_modes() if mode.is_on]
        try:
            for mode in modes:
                mode.is_on = False
            return unpack(packed)
        finally:
            for mode in modes:
                mode.is_on = True

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack_without_mode):
            mode.state = _autograd_state()
            return forward(*args, **kwargs)

    return wrapped


def _eager_modes() -> list[_EagerMode]:
    return [mode for mode in function_modes() if type(mode) is _EagerMode]


def _autograd_state() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), graph.is_forward_grad_enabled(), graph.saved_tensor_hooks()


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _nodes_of(x: torch.Tensor) -> list[Any]:
    """Returns the `grad_fn` of a tensor, and of each that it wraps under vmap and grad."""
    inner = torch.func.debug_unwrap(x, recurse=False)
    return [x.grad_fn] if inner is x else [x.grad_fn, *_nodes_of(inner)]
