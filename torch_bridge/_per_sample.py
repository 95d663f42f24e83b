"""The gradient of each example's own loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_bridge._passes import Tensors

LossFn = Callable[[Any, Any], torch.Tensor]


def per_sample_grads(
    loss_fn: LossFn, model: torch.nn.Module, batch: Any, *, microbatch_size: int | None = None
) -> Tensors:
    """Returns `{name: [examples, *shape]}` for every trainable parameter of `model`.

    Args:
        loss_fn: `loss_fn(model, batch)`, the ordinary scalar loss. It sees a batch of one example,
            under `torch.func.vmap`. Dropout is independent for each example.
        model: It is left as it was; no `.grad` is set.
        batch: Tensors, nested in dicts, lists or tuples, that share a leading example axis.
        microbatch_size: How many examples to run at once, to bound the activations' memory.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if microbatch_size is not None and (type(microbatch_size) is not int or microbatch_size < 1):
        raise ValueError(f"microbatch_size must be a positive int or None, got {microbatch_size!r}")
    _refuse_batch_statistics(model)
    parameters = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise ValueError("model must have a parameter that requires grad, got none")
    examples = _Examples(batch)
    if examples.count == 0:
        return {name: p.new_zeros((0, *p.shape)) for name, p in parameters.items()}

    with_loss = _WithLoss(model, loss_fn)

    def example_loss(parameters: Tensors, tensors: list[torch.Tensor]) -> torch.Tensor:
        prefixed = {f"model.{name}": p for name, p in parameters.items()}
        return torch.func.functional_call(with_loss, prefixed, (examples.batch_of_one(tensors),))

    grads_of = torch.func.vmap(torch.func.grad(example_loss), (None, 0), randomness="different")
    size = microbatch_size or examples.count
    if size >= examples.count:
        grads = grads_of(parameters, examples.tensors)
        return {name: _writable(grad) for name, grad in grads.items()}
    grads = {name: p.new_empty((examples.count, *p.shape)) for name, p in parameters.items()}
    for start in range(0, examples.count, size):
        rows = slice(start, start + size)
        for name, grad in grads_of(parameters, [x[rows] for x in examples.tensors]).items():
            grads[name][rows] = grad
    return grads


class _WithLoss(torch.nn.Module):
    """functional_call swaps parameters only during a forward, and the loss may use them too."""

    def __init__(self, model: torch.nn.Module, loss_fn: LossFn) -> None:
        super().__init__()
        self.model = model
        self.compute_loss = lambda batch: loss_fn(model, batch)

    def forward(self, batch: Any) -> torch.Tensor:
        loss = self.compute_loss(batch)
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"loss_fn must return a scalar tensor, got {type(loss).__name__}")
        if loss.numel() != 1:
            raise ValueError(f"loss_fn must return a scalar, got shape {tuple(loss.shape)}")
        return loss.reshape(())


class _Examples:
    """A batch's tensors, and how to put one example of them back into its structure."""

    def __init__(self, batch: Any) -> None:
        # A tokenizer's output is a mapping that torch does not look inside.
        batch = pytree.tree_map(lambda x: dict(x) if isinstance(x, Mapping) else x, batch)
        leaves, self._structure = pytree.tree_flatten_with_path(batch)
        self._leaves = [x for _, x in leaves]
        shapes = {}
        for path, x in leaves:
            name = f"batch{pytree.keystr(path)}"
            if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                shapes[name] = tuple(x.shape)
            elif x is not None and not isinstance(x, bool):
                # It would reach the loss whole, and so mix the examples.
                kind = x.layout if isinstance(x, torch.Tensor) else type(x).__name__
                raise TypeError(f"{name} must be a dense tensor, None or a flag, got {kind}")
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise ValueError(f"batch's tensors must share a leading example axis, got {shapes}")
        self.tensors = [x.detach() for x in self._leaves if isinstance(x, torch.Tensor)]
        self.count = len(self.tensors[0])

    def batch_of_one(self, tensors: list[torch.Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest)[None] if isinstance(x, torch.Tensor) else x for x in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


def _writable(grad: torch.Tensor) -> torch.Tensor:
    """A gradient that does not depend on the example comes back expanded."""
    return grad.contiguous() if 0 in grad.stride() else grad


def _refuse_batch_statistics(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.training:
            raise ValueError(
                f"{name or 'model'} is a {type(module).__name__} in training mode, which mixes the "
                "examples of a batch; put it in eval mode or replace it with GroupNorm"
            )
