"""Sums, norms and variances of a matrix's rows or columns, and their gradients.

Each gradient is a multiple of the row itself plus a constant, so it needs a few numbers for each
row of an example, and no matrix. The rules follow the conventions of `rules`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._per_sample.computed import pullbacks
from torch_bridge._per_sample.computed.operands import Operand, for_each
from torch_bridge._per_sample.layers.uniform import Uniform

_T: Any = torch.Tensor
Axes = tuple[int, ...]
_Slope = torch.Tensor | float | None


def axes_of(x: Any, dims: Any) -> Axes | None:
    """Returns a reduction's axes, or None unless it removes the matrix's rows or its columns."""
    if not isinstance(x, Operand) or not x.uniform.matrix:
        return None
    rank = x.value.ndim
    dims = range(rank) if dims is None else [dims] if isinstance(dims, int) else dims
    if not dims or any(type(axis) is not int for axis in dims):
        return None
    axes = tuple(axis % rank for axis in dims)
    return None if min(x.shape_in_matrix(_kept_shape(x, axes))) > 1 else axes


def _kept_shape(x: Operand, axes: Axes) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.value.shape)]


def _size(x: Operand, axes: Axes) -> int:
    return math.prod(x.value.shape[axis] for axis in axes)


def _wide(x: Operand) -> torch.Tensor:
    return x.value.to(acc_dtype(x.value.dtype))


def _statistic(
    x: Operand, axes: Axes, value: torch.Tensor, multiple: _Slope, constant: _Slope
) -> torch.Tensor:
    """Returns `value` for each example. Its derivative by `x` is `multiple * x + constant`."""
    target, shape = x.matrix.gradients, _kept_shape(x, axes)
    if x.matrix.square_of and multiple is None and constant is not None:
        target, multiple, constant = x.matrix.square_of.gradients, 2 * constant, None
    layout, dtype = x._replace(layers=None, given=None), acc_dtype(x.value.dtype)  # type: ignore[arg-type]

    def backward(grad: torch.Tensor | None) -> list[None]:
        if grad is not None and target:
            grad = grad.reshape(len(grad), *shape).to(dtype)
            if multiple is not None:
                target.add_multiples(layout.in_matrix(grad * multiple))
            if constant is not None:
                pullbacks.add_constant(target, layout.in_matrix(grad * constant))
        return [None]

    return for_each(x.layers, value, backward, [x.examples()])


def _quotient(numerator: float, x: torch.Tensor) -> torch.Tensor:
    """As in torch, a norm or a deviation of zero has a gradient of zero."""
    return (numerator / x).masked_fill_(x == 0, 0)


def norms(x: Operand, axes: Axes, value: torch.Tensor | None = None) -> torch.Tensor:
    exact = torch.linalg.vector_norm(_wide(x), dim=axes, keepdim=True)
    return _statistic(x, axes, exact if value is None else value, _quotient(1, exact), None)


def variances_and_means(x: Operand, axes: Axes) -> tuple[torch.Tensor, torch.Tensor]:
    values, size = _wide(x), _size(x, axes)
    means = values.mean(axes, keepdim=True)
    variances = torch.linalg.vector_norm(values - means, dim=axes, keepdim=True).square() / size
    return (
        _statistic(x, axes, variances, 2 / size, means * (-2 / size)),
        _statistic(x, axes, means, None, 1 / size),
    )


def _for_the_loss(x: Operand, examples: torch.Tensor) -> torch.Tensor:
    """Copies a statistic for each example and maps it, because the loss may write into it."""
    own = examples.clone(memory_format=torch.contiguous_format)
    return x.layers.uniform.note(x.layers.mapped(own), Uniform(own.detach()[0]))


def _sum(is_mean: bool) -> Callable[..., Any]:
    def rule(
        value: torch.Tensor, x: Any, dim: Any = None, keepdim: bool = False, **rest: Any
    ) -> Any:
        if rest.keys() - {"dtype"} or not (axes := axes_of(x, dim)):
            return NotImplemented
        slope = 1 / _size(x, axes) if is_mean else 1
        return _for_the_loss(x, _statistic(x, axes, value, None, slope))

    return rule


def _norm(
    value: torch.Tensor, x: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, **rest: Any
) -> Any:
    order = rest.pop("ord", p)
    if order not in (2, "fro") or rest.keys() - {"dtype", "out"} or not (axes := axes_of(x, dim)):
        return NotImplemented
    return _for_the_loss(x, norms(x, axes, value))


def _linalg_norm(
    value: torch.Tensor, x: Any, ord: Any = None, dim: Any = None, *args: Any, **rest: Any
) -> Any:
    """Over two axes, `ord=2` means the largest singular value, which has no rule."""
    is_euclidean = ord in (None, "fro") or (ord == 2 and isinstance(dim, int))
    return _norm(value, x, 2, dim, *args, **rest) if is_euclidean else NotImplemented


def _spread(is_root: bool) -> Callable[..., Any]:
    """For `var` and `std`, and for `var_mean` and `std_mean`."""

    def rule(
        value: Any,
        x: Any,
        dim: Any = None,
        unbiased: Any = True,
        keepdim: bool = False,
        **rest: Any,
    ) -> Any:
        correction = rest.pop("correction", None)
        if rest or not (axes := axes_of(x, dim)):
            return NotImplemented
        size = _size(x, axes)
        if (freedom := size - (unbiased if correction is None else correction)) <= 0:
            return NotImplemented
        spread, *mean = value if isinstance(value, tuple) else (value,)
        means = _wide(x).mean(axes, keepdim=True)
        slope = (
            _quotient(1 / freedom, spread.reshape(means.shape).to(means))
            if is_root
            else 2 / freedom
        )
        results = [_statistic(x, axes, spread, slope, -slope * means)]
        results += [_statistic(x, axes, y, None, 1 / size) for y in mean]
        results = [_for_the_loss(x, y) for y in results]
        return tuple(results) if mean else results[0]

    return rule


def times_vector(value: torch.Tensor, x: Operand, vector: Operand) -> Any:
    """For `x @ vector`, by which spectral normalisation estimates the largest singular value."""
    if vector.is_trained or not (x.uniform.transposed or x.value.shape == x.matrix.shape):
        return NotImplemented
    target, transposed = x.matrix.gradients, x.uniform.transposed
    right = vector.value.to(acc_dtype(x.value.dtype), copy=True)

    def backward(grad: torch.Tensor | None) -> list[None]:
        if grad is not None and target:
            pair = grad[:, None].to(right), right.expand(len(grad), 1, -1)
            pullbacks.add_outer(target, *(pair[::-1] if transposed else pair))
        return [None]

    return _for_the_loss(x, for_each(x.layers, value, backward, [x.examples()]))


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.sum, _T.sum), _sum(is_mean=False)),
    **dict.fromkeys((torch.mean, _T.mean), _sum(is_mean=True)),
    **dict.fromkeys((torch.norm, _T.norm, torch.linalg.vector_norm), _norm),
    torch.linalg.norm: _linalg_norm,
    **dict.fromkeys((torch.var, _T.var, torch.var_mean), _spread(is_root=False)),
    **dict.fromkeys((torch.std, _T.std, torch.std_mean), _spread(is_root=True)),
}
