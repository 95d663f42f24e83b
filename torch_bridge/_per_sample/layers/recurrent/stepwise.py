"""Runs a pass step by step, with a backward pass of our own that records the factors."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._compat import functorch, graph, modes
from torch_bridge._factors.arithmetic import wide
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers.recurrent import scans
from torch_bridge._per_sample.layers.recurrent.passes import Pass, Results
from torch_bridge._per_sample.layers.taps import Taps


@runs_users_code
def run(own: Pass, taps: Taps, x: torch.Tensor, initial: Sequence[torch.Tensor]) -> Results:
    """The gates and the states are in float32 or better."""
    operands = [y.to(wide(own.dtype)) for y in (x, *initial)] + own.computed_weights()
    if any(w.gradients for w in own.weights):
        operands.append(taps.anchor)
    states = functorch.outside_vmap(_apply_steps, own, *operands)
    return states[0][1:], list(map(own.last, states))


def _steps(own: Pass, x: torch.Tensor) -> int:
    return own.lengths.longest if own.lengths else len(x)


def _clear_padding(own: Pass, states: torch.Tensor) -> None:
    if own.lengths:
        states[1:].masked_fill_(own.lengths.padding(len(states) - 1), 0)


class _Steps(torch.autograd.Function):
    """Maps the input and the initial states to all states.

    The further operands get no gradient. They only make autograd run this, and run it before them.
    """

    @staticmethod
    @runs_users_code  # Saving may end a recomputation.
    def forward(ctx: Any, own: Pass, x: torch.Tensor, *operands: torch.Tensor) -> Any:
        matrix, weight, bias, state_bias, projection = own.values()
        gates = x.new_empty(*x.shape[:2], len(matrix))
        if state_bias is not None and own.scan is not scans.GRU:
            bias = bias.to(x.dtype) + state_bias
        gates[:] = 0 if bias is None else bias
        scans.add_product(gates.flatten(0, 1), x.flatten(0, 1), matrix.T)
        states, steps = [], _steps(own, x)
        for first in operands[: own.scan.states]:
            states.append(state := x.new_empty(len(x) + 1, *first.shape))
            state[0], state[steps + 1 :] = first, 0
        recurrence = scans.Recurrence(weight, state_bias, projection, steps)
        saved = own.scan.forward(recurrence, gates, *states)
        _clear_padding(own, states[0])
        ctx.own = own
        ctx.save_for_backward(x, gates, *states, *saved)
        return tuple(states)

    @staticmethod
    @runs_users_code  # Unpacking may start a recomputation.
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        own, (x, gates, hidden, *saved) = ctx.own, ctx.saved_tensors
        with modes.no_function_handlers():
            x, hidden = x.detach(), hidden.detach()
            matrix, weight, _, _, projection = own.values()
            of_states = [grad.clone(memory_format=torch.contiguous_format) for grad in given]
            _clear_padding(own, of_states[0])
            recurrence = scans.Recurrence(weight, None, projection, _steps(own, x))
            grads = own.scan.backward(recurrence, of_states, gates, hidden, *saved)
            own.record(grads, x, hidden)
            of_x = None
            if ctx.needs_input_grad[1]:
                of_x = (grads.of_input_product.to(own.dtype) @ matrix).to(x.dtype)
            found = None, of_x, *(grad[0] for grad in of_states)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_apply_steps = graph.bare_apply(_Steps)
