"""One example by an ordinary backward pass. It runs whatever torch runs."""

import torch

from torch_bridge._per_sample.examples import Examples
from torch_bridge._per_sample.gradients import Gradients
from torch_bridge._per_sample.objective import Objective


def run(
    objective: Objective, examples: Examples, index: int
) -> tuple[torch.Tensor, dict[str, Gradients]]:
    found = {name: Gradients(p, 1) for name, p in objective.parameters.items()}
    before = [(p, p.grad) for p in objective.parameters.values()]
    with objective.borrowed():
        parts = examples.tensors(slice(index, index + 1))
        tensors = [x if isinstance(x, torch.Tensor) else x.as_given() for x in parts]
        try:
            for p, _ in before:
                p.grad = None
            loss = objective.loss(examples.as_batch(tensors))
            if loss.requires_grad:
                with objective.without_autocast():
                    loss.backward()  # autograd.grad cannot see into a reentrant checkpoint.
            for name, p in objective.parameters.items():
                if p.grad is not None:
                    found[name].add_dense(p.grad.to_dense()[None])
        finally:
            for p, grad in before:
                p.grad = grad
    return loss.detach()[None], found
