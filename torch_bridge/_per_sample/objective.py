"""A model and its loss: what is refused, and the setting in which they run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from torch_bridge._per_sample import state

LossFn = Callable[[Any, Any], torch.Tensor]


class Objective:
    def __init__(self, loss_fn: LossFn, model: nn.Module) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, got {type(loss_fn).__name__}")
        check_model(model)
        self._loss_fn, self.model = loss_fn, model
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def loss(self, batch: Any) -> torch.Tensor:
        with state.ReadOnlyParameters(self.model):
            loss = self._loss_fn(self.model, batch)
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"loss_fn must return a scalar tensor, got {type(loss).__name__}")
        if loss.numel() != 1:
            raise ValueError(f"loss_fn must return a scalar, got shape {tuple(loss.shape)}")
        return loss.reshape(())

    def without_autocast(self) -> contextlib.ExitStack:
        """For all but the forward pass. A backward pass on the CPU would inherit the caller's."""
        stack = contextlib.ExitStack()
        for kind in {p.device.type for p in self.parameters.values()}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Around a forward and a backward pass."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # Our modes must see it.
            stack.enter_context(state.preserved(self.model))
            for module in self.model.modules():
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    stack.enter_context(module.no_sync())
            yield


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if fault := _fault_of(module):
            raise ValueError(f"{name or 'model'} is a {type(module).__name__} {fault}")
    for name, p in model.named_parameters():
        if nn.parameter.is_lazy(p):
            raise ValueError(f"{name} is not initialised; run the model once on public data")
        if p.requires_grad and (p.layout != torch.strided or hasattr(p, "placements")):
            raise ValueError(f"{name} must be dense and whole, got a sparse or sharded parameter")
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("model must have a parameter that requires grad, got none")


def _fault_of(module: nn.Module) -> str | None:
    if isinstance(module, _BatchNorm) and module.training:
        return (
            "in training mode, which mixes the examples of a batch; put it in eval mode or replace "
            "it with GroupNorm"
        )
    if isinstance(module, _NormBase) and module.training and module.track_running_stats:
        return "whose running statistics would hold the data; set track_running_stats=False"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "with max_norm, which rewrites the rows that the data names; set max_norm=None"
    if type(module).__name__ == "FullyShardedDataParallel":
        return "which sums gradients over ranks before they can be clipped; pass an unsharded model"
    return None
