"""Runs a pass in torch's fused kernel, such as cuDNN's, and still gets the gates' gradients.

We apply the input weight beforehand, and give the kernel an identity matrix in its place. The
gradient of the kernel's input is then that of the gates. The identity costs arithmetic, but saves
launching several operations for each step.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers import taps
from torch_bridge._per_sample.layers.recurrent import scans
from torch_bridge._per_sample.layers.recurrent.passes import Pass, Results
from torch_bridge._per_sample.layers.recurrent.weights import LAYERS
from torch_bridge._per_sample.layers.weight import ABSENT

_FUNCTIONS: dict[scans.Scan, Any] = {scan: func for func, scan in LAYERS.items()}
# On a CPU, the kernel is faster if the identity costs at most this many multiplications a step.
_MOST_MULTIPLICATIONS = 1 << 18


def is_faster(layer: Pass, x: torch.Tensor) -> bool:
    """Whether to use the fused kernel. It cannot return the factors of an LSTM's projection."""
    if layer.weights.projection is not ABSENT:
        return False
    if hardware_of(x).is_gpu:
        return True
    has_kernel = layer.scan is scans.LSTM and layer.dtype == torch.float32  # oneDNN's.
    return has_kernel and x.shape[1] * len(layer.weights.input.value) ** 2 <= _MOST_MULTIPLICATIONS


@runs_users_code
def run(
    layer: Pass, tapped: taps.Taps, x: torch.Tensor, initial: Sequence[torch.Tensor]
) -> Results:
    matrix, weight, bias, state_bias, _ = layer.values()
    x, *initial = (y.to(layer.dtype).contiguous() for y in (x, *initial))
    is_trained = any(w.gradients for w in layer.weights) and torch.is_grad_enabled()
    packed, kept = taps.pack(x) if is_trained else None, list[taps.Unpack]()

    @runs_users_code
    def record(x: torch.Tensor, of_gates: torch.Tensor) -> None:
        hidden = kept.pop()()
        layer.record(
            scans.Grads(of_gates, _of_state_product(layer, of_gates, x, hidden)), x, hidden
        )

    gates = F.linear(x, matrix, bias)
    if is_trained:
        gates = tapped.tap(gates, x, record, False, packed, layer.computed_weights())
    padding = layer.lengths.padding(len(x)) if layer.lengths else None
    if padding is not None:
        gates = torch.where(padding, _closed_gates(layer, gates), gates)
    given = [y[None] for y in initial] if layer.scan.states > 1 else initial[0][None]
    # It has biases, one layer and no dropout. cuDNN has a backward pass only in training mode.
    arguments = gates, given, _with_identity(weight, state_bias), True, 1, 0.0, True, False, False
    out, _, *cell = functorch.outside_vmap(_FUNCTIONS[layer.scan], *arguments)
    out = out if padding is None else out.masked_fill(padding, 0)
    hidden = torch.cat([initial[0][None], out])
    if is_trained:
        values = hidden.detach()
        kept.append(taps.pack(values) or (lambda: values))
    return out, [layer.last(hidden), *(y[0] for y in cell)]


def _closed_gates(layer: Pass, like: torch.Tensor) -> torch.Tensor:
    """Returns gate inputs for padding steps: an LSTM keeps its cell, and no state can grow."""
    gates = like.new_full((layer.scan.gates, like.shape[2] // layer.scan.gates), -1.0)
    gates[1:2] = 1  # The forget gate.
    return gates.flatten() * (torch.finfo(like.dtype).max / 4)


def _with_identity(weight: torch.Tensor, bias: torch.Tensor | None) -> list[torch.Tensor]:
    """Returns the kernel's weights as views of one flat buffer, which cuDNN expects."""
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    zeros = weight.new_zeros(len(weight))
    parts = identity, weight, zeros, zeros if bias is None else bias
    memory = torch.cat([x.flatten() for x in parts]).split([x.numel() for x in parts])
    return [part.view(x.shape) for part, x in zip(memory, parts, strict=True)]


def _of_state_product(
    layer: Pass, of_gates: torch.Tensor, x: torch.Tensor, hidden: torch.Tensor
) -> torch.Tensor:
    """Returns the gradient of `hidden @ weight.T`. For a GRU, this recomputes the reset gate."""
    if layer.scan is not scans.GRU:
        return of_gates
    width = hidden.shape[2]
    first_thirds: list[Any] = [None if w is None else w[:width] for w in layer.values()]
    matrix, weight, bias, state_bias, _ = first_thirds
    reset = (F.linear(x, matrix, bias) + F.linear(hidden[:-1], weight, state_bias)).sigmoid_()
    return torch.cat([of_gates[..., :-width], reset.mul_(of_gates[..., -width:])], 2)
