"""One recurrent layer in one direction. Its tensors are `[steps, sequences, width]`."""

from typing import Any, NamedTuple

import torch

from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._per_sample.layers.recurrent import scans
from torch_bridge._per_sample.layers.recurrent.weights import CellWeights
from torch_bridge._per_sample.layers.weight import ABSENT

Results = tuple[torch.Tensor, list[torch.Tensor]]  # The output, and the final states.


class Lengths(NamedTuple):
    """The true lengths of all examples' padded sequences."""

    each: torch.Tensor  # On the sequences' device.
    longest: int

    def padding(self, steps: int) -> torch.Tensor:
        """Returns a mask `[steps, sequences, 1]`."""
        return (torch.arange(steps, device=self.each.device)[:, None] >= self.each)[..., None]


class Pass(NamedTuple):
    """The weights and settings of one layer in one direction, for all examples."""

    scan: scans.Scan
    weights: CellWeights
    dtype: torch.dtype  # Of the matrix products. Under autocast it has 16 bits.
    examples: int
    lengths: Lengths | None

    def values(self) -> list[Any]:
        """Returns the weights, with None for an absent one."""
        return [None if w is ABSENT else w.value.to(self.dtype) for w in self.weights]

    def computed_weights(self) -> list[torch.Tensor]:
        """Returns the weights whose backward pass must wait until the factors are recorded."""
        return [w.result for w in self.weights if w.result is not None]

    def reversed(self, x: torch.Tensor) -> torch.Tensor:
        """Reverses each sequence. Its padding stays at the end."""
        if self.lengths is None:
            return x.flip(0)
        steps, lengths = torch.arange(len(x), device=x.device)[:, None], self.lengths.each
        sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
        return x[sources, torch.arange(x.shape[1], device=x.device)]

    def last(self, states: torch.Tensor) -> torch.Tensor:
        """Returns each sequence's final state. `states` begins with the initial one."""
        if self.lengths is None:
            return states[-1]
        return states[self.lengths.each, torch.arange(states.shape[1], device=states.device)]

    def record(self, grads: scans.Grads, x: torch.Tensor, hidden: torch.Tensor) -> None:
        """Records the factors of all weights. `hidden` begins with the initial state."""

        def rows(x: torch.Tensor) -> torch.Tensor:
            return x.unflatten(1, (self.examples, -1)).transpose(0, 1).flatten(1, 2)

        weights, of_input = self.weights, rows(grads.of_input_product)
        is_shared = grads.of_state_product is grads.of_input_product
        of_state = of_input if is_shared else rows(grads.of_state_product)
        weights.input.add_product(of_input, rows(x))
        weights.state.add_product(of_state, rows(hidden[:-1]))
        if grads.of_projection:
            weights.projection.add_product(*map(rows, grads.of_projection))
        sums = None
        for bias, grad in ((weights.input_bias, of_input), (weights.state_bias, of_state)):
            if bias.gradients:
                if sums is None or not is_shared:
                    sums = grad.sum(1, dtype=acc_dtype(grad.dtype))
                bias.gradients.add_dense(sums)
