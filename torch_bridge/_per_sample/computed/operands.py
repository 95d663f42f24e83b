"""The operands of the calls that compute a weight, each seen as a matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge._compat import functorch, graph, modes
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._factors.gradients import Gradients, matrix_shape
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.uniform import Matrix, Uniform

_Tensors = Sequence[torch.Tensor | None]
# Takes a result's per-sample gradients, and adds to those of the matrices that it came from. It
# returns the gradients of its other sources, such as a scale, for autograd to propagate.
Pullback = Callable[[Gradients], _Tensors]


def uniform_of(layers: Layers, x: Any) -> Uniform | None:
    """Returns None unless `x` is a tensor that is known to be equal for all examples."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or not layers.uniform.is_enabled:
        return None
    if uniform := layers.uniform.find(x):
        return uniform
    if (weight := layers.weight(x)) and weight.subclass is None:
        whole = weight.value.mT if weight.transposed else weight.value
        shape = matrix_shape(whole)
        matrix = Matrix(whole, shape, weight.gradients) if min(shape) > 1 else None
        return Uniform(weight.value, matrix, weight.transposed)
    is_constant = not functorch.is_mapped(x) and not x.requires_grad and x.layout == torch.strided
    return Uniform(x) if is_constant else None


class Operand(NamedTuple):
    """A tensor that is equal for all examples, with the mapping from its axes to its matrix."""

    layers: Layers
    given: torch.Tensor  # As the loss passed it.
    uniform: Uniform

    @property
    def value(self) -> torch.Tensor:
        return self.uniform.value

    @property
    def matrix(self) -> Matrix:
        assert self.uniform.matrix
        return self.uniform.matrix

    @property
    def is_trained(self) -> bool:
        return bool(self.given.requires_grad or torch.func.debug_unwrap(self.given).requires_grad)

    def examples(self) -> torch.Tensor:
        """Returns the tensor in autograd's graph, with an example axis (of size 1 if frozen)."""
        if not self.is_trained:
            return self.value[None]
        return self.layers.of_all_examples(self.layers.per_example(self.given))

    def shape_in_matrix(self, shape: Sequence[int]) -> tuple[int, int]:
        """Returns the shape in which a tensor of `shape` broadcasts over the matrix."""
        (p, q), sizes = self.matrix.shape, (1,) * (self.value.ndim - len(shape)) + tuple(shape)
        if self.uniform.transposed:
            return sizes[1], sizes[0]
        if (split := self._axes_of_rows()) is None:
            return (p, q) if math.prod(sizes) > 1 else (1, 1)
        return p if math.prod(sizes[:split]) > 1 else 1, q if math.prod(sizes[split:]) > 1 else 1

    def in_matrix(self, x: torch.Tensor) -> torch.Tensor:
        """Maps `[n, *shape]`, which broadcasts over this operand, to `[n, p or 1, q or 1]`."""
        own, shape = self.value.shape, self.shape_in_matrix(x.shape[1:])
        x = x.to(acc_dtype(self.value.dtype)).reshape(
            len(x), *[1] * (len(own) + 1 - x.ndim), *x.shape[1:]
        )
        if self.uniform.transposed:
            return x.mT
        split = self._axes_of_rows() or 0
        sizes = [n if shape[axis >= split] > 1 else 1 for axis, n in enumerate(own)]
        return x.expand(len(x), *sizes).reshape(len(x), *shape)

    def _axes_of_rows(self) -> int | None:
        """Returns how many leading axes are flattened into the matrix's rows."""
        shape, rows = self.value.shape, self.matrix.shape[0]
        return next((n for n in range(len(shape)) if math.prod(shape[:n]) == rows), None)

    def result(self, value: torch.Tensor, pull: Pullback, sources: _Tensors) -> torch.Tensor:
        """`new_matrix`, for a `value` with the shape and layout of this operand."""
        transposed = self.uniform.transposed
        return new_matrix(self.layers, value, self.matrix.shape, transposed, pull, sources)


def new_matrix(
    layers: Layers,
    value: torch.Tensor,
    shape: tuple[int, int],
    transposed: bool,
    pull: Pullback,
    sources: _Tensors,
) -> torch.Tensor:
    """Wraps a computed weight for the loss. `pull` returns a gradient for each of `sources`."""
    whole = value.T if transposed else value
    gradients = Gradients(whole.reshape(shape), layers.count)
    nothing = [None] * len(sources)

    def backward(grad: torch.Tensor | None) -> _Tensors:
        if grad is not None:  # From the uses that no rule knows.
            grad = grad.to_dense()  # An embedding's may be sparse.
            gradients.add_dense((grad.mT if transposed else grad).reshape(len(grad), -1))
            gradients.has_unrecognised_use = True
        if gradients.lookups:  # From a sparse input.
            gradients.formed()
        is_used = gradients.dense or gradients.products or gradients.multiples is not None
        source_grads = pull(gradients) if is_used else nothing
        gradients.dense, gradients.products, gradients.multiples = [], [], None
        return source_grads

    layers.uniform.note_shared_memory(value)
    uniform = Uniform(value, Matrix(whole, shape, gradients), transposed, may_unshare=True)
    return layers.uniform.note(layers.mapped(for_each(layers, value, backward, sources)), uniform)


def for_each(layers: Layers, value: torch.Tensor, backward: Any, sources: _Tensors) -> torch.Tensor:
    """Expands `value` along a new example axis, with a custom backward pass.

    `backward` runs after the backward passes of all the result's uses, and before those of
    `sources`. It gets the result's gradient, or None if all uses have recorded factors instead.
    """
    return functorch.outside_vmap(_apply, value, layers.count, backward, *sources)


class _ForEach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, count: int, backward: Any, *_: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.backward_of_ours = backward
        return value.expand(count, *value.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        with modes.no_function_handlers():
            return None, None, None, *ctx.backward_of_ours(grad)


_apply = graph.bare_apply(_ForEach)
