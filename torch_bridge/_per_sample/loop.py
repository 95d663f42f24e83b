"""The fallback route: an ordinary backward pass for each example, which works for any loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import CheckpointError

from torch_bridge._cleanup import with_cleanup
from torch_bridge._compat import graph, modes
from torch_bridge._compat.modes import enter_mode
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample.batch.auxiliary import Aux, stack_aux
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.guards.loss_mode import LossMode, Reads
from torch_bridge._per_sample.objective import Objective

_Grads = Sequence[torch.Tensor | None]


def run(
    objective: Objective, examples: Examples, row: int, reads: Reads
) -> tuple[torch.Tensor, dict[str, Gradients], Aux]:
    """Returns the loss, gradients and aux of the example at `row`, as a microbatch of one."""

    def passes(keeps_reentrant: bool) -> tuple[torch.Tensor, dict[str, torch.Tensor | None], Aux]:
        parts = examples.tensors(slice(row, row + 1))
        tensors = [x if isinstance(x, torch.Tensor) else x.as_given() for x in parts]
        reads.of_example |= bool(examples.host_data)  # No mode sees a list being read.
        reads.expect(tensors)
        batch = examples.one_example(tensors, row)
        objective.guard.on_operands = reads.note  # Only the guard sees into TorchScript.
        # Hooks and TorchScript may write here too, so the guard stays on in both passes.
        enter_mode(objective.guard)
        enter_mode(LossMode(objective.guard, reads, objective.remarks, keeps_reentrant))
        loss, aux = objective.loss(batch)
        aux = stack_aux(aux, 1, lambda x: x[None])
        objective.thread.disable_autocast()
        trained = {name: p for name, p in objective.parameters.items() if p.requires_grad}
        if not loss.requires_grad or not trained:
            return loss, {}, aux
        grads = _differentiate(loss, list(trained.values()), objective.model)
        return loss, dict(zip(trained, grads, strict=True)), aux

    try:
        loss, grads, aux = objective.run_and_restore(lambda: passes(keeps_reentrant=False))
    except CheckpointError:  # Only the reentrant kind lets a recomputation run other operations.
        loss, grads, aux = objective.run_and_restore(lambda: passes(keeps_reentrant=True))
    gradients = {name: Gradients(p, 1) for name, p in objective.parameters.items()}
    for name, grad in grads.items():
        if grad is not None:
            gradients[name].add_dense(grad.to_dense().reshape(1, grad.numel()))
    return loss.detach()[None], gradients, aux


def _differentiate(
    loss: torch.Tensor, parameters: Sequence[torch.Tensor], model: torch.nn.Module
) -> _Grads:
    """Returns the gradients. It leaves every `.grad` as it was, because they have no noise yet."""
    # If autograd got tensors, it would dispatch to our modes, which would then be off during the
    # backward pass. Gradient edges avoid that.
    with modes.no_function_handlers():
        output, *inputs = map(get_gradient_edge, (loss, *parameters))
        ones = [torch.ones_like(loss)]
    nodes = graph.nodes_up_to(output.node)
    if not any(map(_may_hide_a_graph, nodes)):
        return torch.autograd.grad([output], inputs, ones, allow_unused=True)
    # The hidden graph can reach any of the model's parameters, also those that were not asked for.
    leaves = [*parameters, *model.parameters()]
    leaves += [node.variable for node in nodes if hasattr(node, "variable")]
    before = [(x, x.grad) for x in leaves]

    def backward() -> _Grads:
        for x in leaves:
            x.grad = None
        torch.autograd.backward([output], ones)
        return [p.grad for p in parameters]

    def restore() -> None:
        for x, grad in before:
            x.grad = grad

    return with_cleanup(backward, restore)


def _may_hide_a_graph(node: Any) -> bool:
    """An autograd.Function can run a backward pass of its own, as a reentrant checkpoint does."""
    function = graph.function_of(node)
    return function is not None and not function.__module__.startswith("torch_bridge.")
