"""Many examples at once: vmap over the forward pass alone, and then one ordinary backward pass.

Every use of a parameter gets a stride-0 copy per example, so its gradient is per example by
construction. `layers` only replaces some uses by ones whose gradients are cheaper to store.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._per_sample import corrections, sparse
from torch_bridge._per_sample.examples import Examples
from torch_bridge._per_sample.gradients import Gradients
from torch_bridge._per_sample.layers import RULES, Layers
from torch_bridge._per_sample.objective import Objective

_NO_HOOKS = "gradient checkpointing and other saved-tensor hooks cannot run under vmap"
_SPARSE_FACTS = {
    torch.Tensor.layout.__get__: lambda layout: layout,  # type: ignore[attr-defined]
    torch.Tensor.is_sparse.__get__: lambda layout: layout == torch.sparse_coo,  # type: ignore[attr-defined]
    torch.Tensor.is_sparse_csr.__get__: lambda layout: layout == torch.sparse_csr,  # type: ignore[attr-defined]
}


def run(
    objective: Objective, examples: Examples, rows: slice, in_pieces: bool
) -> tuple[torch.Tensor, dict[str, Gradients]]:
    count, parameters = rows.stop - rows.start, objective.parameters
    for name, part in (*parameters.items(), *objective.model.named_modules()):
        if part._backward_hooks:
            raise NotImplementedError(f"{name or 'the model'} has a gradient hook")
    found = {name: Gradients(p, count, in_pieces) for name, p in parameters.items()}
    with objective.borrowed():
        parts = examples.tensors(rows)

        def example_loss(anchor: torch.Tensor, copies: Any, dense: Any) -> torch.Tensor:
            rest = iter(dense)
            tensors = [
                next(rest)[None] if isinstance(x, torch.Tensor) else sparse.StandIn(x)
                for x in parts
            ]
            layers = Layers(
                objective.model, found, dict(zip(parameters, copies, strict=True)), anchor
            )
            with _PerExample(layers):
                return objective.loss(examples.as_batch(tensors))

        anchor = torch.zeros(count, requires_grad=True)
        copies = [p.detach().expand(count, *p.shape).requires_grad_() for p in parameters.values()]
        dense = [x for x in parts if isinstance(x, torch.Tensor)]
        with torch.autograd.graph.disable_saved_tensors_hooks(_NO_HOOKS):
            losses = torch.func.vmap(example_loss, randomness="different")(anchor, copies, dense)
        if not losses.requires_grad:
            return losses, found
        with objective.without_autocast():
            leaves = [*copies, *parameters.values(), anchor]
            grads = torch.autograd.grad(losses.sum(), leaves, allow_unused=True)
    for name, own, shared in zip(parameters, grads, grads[len(copies) :], strict=False):
        if shared is not None:
            raise NotImplementedError(
                f"{name} is used where Python cannot see it, as in TorchScript"
            )
        if own is not None:
            found[name].add_dense(own)
    return losses.detach(), found


def reason_for(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:300]
    if "must override the setup_context" in first_line:
        return "vmap cannot run an old-style autograd.Function, as in gradient checkpointing"
    return f"vmap cannot run this loss: {first_line or type(error).__name__}"


class _PerExample(TorchFunctionMode):
    """Finds parameters by identity, so also those that a closure or a plain list holds."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self._layers = layers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SPARSE_FACTS and isinstance(args[0], sparse.StandIn):
            return _SPARSE_FACTS[func](args[0].part.layout)
        args = self._with_copies(args)
        kwargs = {name: self._with_copies(x) for name, x in kwargs.items()}
        if rule := RULES.get(func):
            result = rule(self._layers, func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if correction := corrections.RULES.get(func):
            return correction(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _with_copies(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._with_copies, x))
        return self._layers.copies.get(id(x), x)
