"""Runs a pass step by step, with a backward pass of our own that records the factors."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._compat import functorch, graph, modes
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers.recurrent import scans
from torch_bridge._per_sample.layers.recurrent.passes import Pass, Results
from torch_bridge._per_sample.layers.taps import Taps


@runs_users_code
def run(layer: Pass, taps: Taps, x: torch.Tensor, initial: Sequence[torch.Tensor]) -> Results:
    """Returns the output and the final states, which are computed in at least float32."""
    operands = [y.to(acc_dtype(layer.dtype)) for y in (x, *initial)] + layer.computed_weights()
    if any(w.gradients for w in layer.weights):
        operands.append(taps.anchor)
    states = functorch.outside_vmap(_apply_steps, layer, *operands)
    return states[0][1:], list(map(layer.last, states))


def _steps(layer: Pass, x: torch.Tensor) -> int:
    return layer.lengths.longest if layer.lengths else len(x)


def _clear_padding(layer: Pass, states: torch.Tensor) -> None:
    if layer.lengths:
        states[1:].masked_fill_(layer.lengths.padding(len(states) - 1), 0)


class _Steps(torch.autograd.Function):
    """Maps the input and the initial states to the states of all steps.

    Any later operands get no gradient. They only force autograd to run this backward pass, and to
    run it before theirs.
    """

    @staticmethod
    @runs_users_code  # Saving may end a recomputation.
    def forward(ctx: Any, layer: Pass, x: torch.Tensor, *operands: torch.Tensor) -> Any:
        matrix, weight, bias, state_bias, projection = layer.values()
        gates = x.new_empty(*x.shape[:2], len(matrix))
        if state_bias is not None and layer.scan is not scans.GRU:
            bias = bias.to(x.dtype) + state_bias
        gates[:] = 0 if bias is None else bias
        scans.add_product(gates.flatten(0, 1), x.flatten(0, 1), matrix.T)
        states, steps = [], _steps(layer, x)
        for first in operands[: layer.scan.states]:
            states.append(state := x.new_empty(len(x) + 1, *first.shape))
            state[0], state[steps + 1 :] = first, 0
        recurrence = scans.Recurrence(weight, state_bias, projection, steps)
        saved = layer.scan.forward(recurrence, gates, *states)
        _clear_padding(layer, states[0])
        ctx.layer = layer
        ctx.save_for_backward(x, gates, *states, *saved)
        return tuple(states)

    @staticmethod
    @runs_users_code  # Unpacking may start a recomputation.
    def backward(ctx: Any, *given: torch.Tensor) -> Any:
        layer, (x, gates, hidden, *saved) = ctx.layer, ctx.saved_tensors
        with modes.no_function_handlers():
            x, hidden = x.detach(), hidden.detach()
            matrix, weight, _, _, projection = layer.values()
            of_states = [grad.clone(memory_format=torch.contiguous_format) for grad in given]
            _clear_padding(layer, of_states[0])
            recurrence = scans.Recurrence(weight, None, projection, _steps(layer, x))
            grads = layer.scan.backward(recurrence, of_states, gates, hidden, *saved)
            layer.record(grads, x, hidden)
            of_x = None
            if ctx.needs_input_grad[1]:
                of_x = (grads.of_input_product.to(layer.dtype) @ matrix).to(x.dtype)
            results = None, of_x, *(grad[0] for grad in of_states)
        return *results, *[None] * (len(ctx.needs_input_grad) - len(results))


_apply_steps = graph.bare_apply(_Steps)
