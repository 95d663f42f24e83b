"""The vectorised route: vmap over the forward pass only, then one ordinary backward pass.

Every use of a parameter gets a stride-0 copy per example, so its gradient is per example by
construction. The rules in `layers` only replace some uses by ones that store factors instead.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torch_bridge._cleanup import with_cleanup
from torch_bridge._compat import functorch, pytree
from torch_bridge._compat.modes import enter_mode, leave_mode
from torch_bridge._compat.modules import backward_hooks
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample.batch import nests, sparse
from torch_bridge._per_sample.batch.auxiliary import Aux, stack_aux
from torch_bridge._per_sample.batch.examples import Examples, Rows, indices_of
from torch_bridge._per_sample.fallback import (
    SHARED_WRITE,
    NeedsLoopError,
    Refusals,
    is_fatal,
    runs_users_code,
)
from torch_bridge._per_sample.guards import escapes
from torch_bridge._per_sample.guards.loss_mode import Reads
from torch_bridge._per_sample.layers import experts
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.objective import Objective
from torch_bridge._per_sample.vmap.branch_vote import BranchVote
from torch_bridge._per_sample.vmap.mode import MappedMode
from torch_bridge._per_sample.vmap.randomness import RandomnessTracker
from torch_bridge._per_sample.vmap.scratch import ScratchTensors


def run(
    objective: Objective, examples: Examples, rows: Rows, reads: Reads, in_pieces: bool
) -> tuple[torch.Tensor, dict[str, Gradients], Aux]:
    """Returns the losses, gradients and aux of one microbatch, or raises if vmap cannot run it."""
    parts: list[tuple[str, Any]] = [*objective.parameters.items(), *objective.modules.items()]
    for name, part in parts:
        if backward_hooks(part):
            raise NeedsLoopError(f"{name or 'the model'} has a gradient hook; remove it")
    count = len(indices_of(rows))
    gradients = {name: Gradients(p, count, in_pieces) for name, p in objective.parameters.items()}
    scratch, refusals = ScratchTensors(count), Refusals()
    made: list[list[weakref.ref[torch.Tensor]]] = []

    def passes() -> tuple[torch.Tensor, Aux]:
        inputs, depth = examples.tensors(rows), functorch.transform_depth()
        layers = Layers(objective.guard.values, objective.names_by_id, gradients, count)
        layers.uniform.is_enabled = objective.shares_computed_weights
        experts.avoid_loops_over_experts(objective.modules.values())
        level = layers.start_vmap()
        tensors = [
            functorch.wrap(x.unsqueeze(1), level)
            if isinstance(x, torch.Tensor)
            else sparse.StandIn(x)
            for x in inputs
        ]
        reads.expect(tensors)
        batch = examples.mapped(tensors, refusals.refuse)
        randomness = RandomnessTracker(tensors, objective.devices)
        vote = BranchVote(layers, randomness, count, refusals)
        notes = objective.remarks, objective.slow_calls
        enter_mode(mode := MappedMode(objective.guard, reads, *notes, vote, scratch))
        made.extend([list(map(weakref.ref, tensors)), mode.results])
        try:
            loss, aux = objective.loss(batch)
        except Exception as error:
            if refusals.first in (None, error) or is_fatal(error):
                raise
        leave_mode(mode)
        if refusals.first:
            raise refusals.first
        mode.finish([loss, *pytree.tree_leaves(nests.opened(aux))])
        losses = layers.of_all_examples(loss)
        aux = stack_aux(aux, count, layers.of_all_examples)
        functorch.unwind_to(depth)
        if losses.requires_grad:
            objective.thread.disable_autocast()
            _backward(objective, layers, gradients, losses, mode.recomputation.is_needed)
        if not objective.guard.flags_are_as_found():
            raise NeedsLoopError("it leaves a parameter's requires_grad changed; set that before")
        return losses.detach(), aux

    def clean_up() -> None:
        refusals.first = None  # Its traceback would keep the activations.
        scratch.restore()
        escapes.mark_survivors(itertools.chain(*made))

    losses, aux = with_cleanup(lambda: objective.run_and_restore(passes), clean_up)
    if scratch.any_outlives_the_loss():
        raise NeedsLoopError(SHARED_WRITE)
    return losses, gradients, aux


def _backward(
    objective: Objective,
    layers: Layers,
    gradients: dict[str, Gradients],
    losses: torch.Tensor,
    recomputes: bool,
) -> None:
    """Fills `gradients`: layers record their factors, and other uses reach the stride-0 copies."""
    copies = dict(layers.copies)
    shared = {name: p for name, p in objective.parameters.items() if p.requires_grad}
    leaves = [*copies.values(), *shared.values(), layers.taps.anchor]
    grads = _differentiate(losses, leaves, layers.taps.edges, recomputes)
    layers.taps.finish(grads[len(leaves) :])
    layers.row_sums.finish()
    for name, grad in zip(shared, grads[len(copies) :], strict=False):
        if grad is not None:
            raise NeedsLoopError(
                f"{name} is used where Python cannot see it, as in TorchScript; use the "
                "Python module"
            )
    for name, grad in zip(copies, grads, strict=False):
        if grad is not None:
            gradients[name].add_dense(grad)
            gradients[name].has_unrecognised_use = True


@runs_users_code
def _differentiate(
    losses: torch.Tensor, leaves: list[torch.Tensor], edges: list[GradientEdge], recomputes: bool
) -> Sequence[torch.Tensor | None]:
    ones = [torch.ones_like(losses)]
    if not recomputes:
        inputs: list[Any] = [*leaves, *edges]
        return torch.autograd.grad([losses], inputs, ones, allow_unused=True)
    # If autograd got tensors, it would dispatch to our modes, which would then be off during the
    # backward pass. Gradient edges avoid that.
    output, *inputs = map(get_gradient_edge, (losses, *leaves))
    return torch.autograd.grad([output], inputs + edges, ones, allow_unused=True)
