"""Backpropagates per-sample gradients from a computed matrix to the matrices that it came from.

Factors stay factors, as long as the computation scales and shifts whole rows or whole columns. Such
a scale or shift is `[examples or 1, p, 1]` or `[examples or 1, 1, q]`. One that is `[..., p, q]`
works too, but the gradients are then formed. Autograd's graph holds each pullback, so a pullback
that referred to `Layers` would make a reference cycle.
"""

from collections.abc import Callable

import torch

from torch_bridge._factors import multiples
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample.computed.operands import Pullback
from torch_bridge._per_sample.layers.uniform import Matrix

_Optional = torch.Tensor | None


def of_affine(source: Matrix, scale: _Optional, shift: _Optional) -> Pullback:
    """For `scale * source + shift`. The sources are those three, in this order."""
    is_scale_trained, is_shift_trained = (x is not None and x.requires_grad for x in (scale, shift))
    # Both are equal for all examples. They are copied, because the loss may change them later.
    scale, shift = (None if x is None else x[:1].detach().clone() for x in (scale, shift))

    def pull(grads: Gradients) -> list[_Optional]:
        has_multiples = grads.multiples is not None
        if (
            multiples.vary_both_ways(scale)
            or (is_shift_trained and multiples.vary_both_ways(shift))
            or (has_multiples and multiples.vary_both_ways(grads.multiples, scale, shift))
        ):
            grads.formed()
        of_scale = _sums(grads, scale, source.values()) if is_scale_trained else None
        of_shift = _sums(grads, shift, None) if is_shift_trained else None
        if source.gradients:
            _add_scaled(source.gradients, grads, scale)
            if grads.multiples is not None:  # m * result = m * scale * source + m * shift.
                each = _times(grads.multiples, scale)
                source.gradients.add_multiples(_times(each, scale))
                if shift is not None:
                    add_constant(source.gradients, each * shift)
        return [None, of_scale, of_shift]

    return pull


def of_sum(first: Matrix, second: Matrix) -> Pullback:
    def pull(grads: Gradients) -> list[_Optional]:
        if grads.multiples is not None:
            grads.formed()
        for source in (first, second):
            if source.gradients:
                _add_scaled(source.gradients, grads, None)
        return [None, None]

    return pull


def of_elementwise(source: Matrix, function: Callable[[torch.Tensor], torch.Tensor]) -> Pullback:
    """For an elementwise function. Its derivative varies by element, so gradients are formed."""

    def pull(grads: Gradients) -> list[_Optional]:
        if source.gradients:
            x = source.values().to(acc_dtype(source.value.dtype)).detach().requires_grad_()
            with torch.enable_grad():
                (slopes,) = torch.autograd.grad(function(x).sum(), x)
            source.gradients.add_dense(grads.formed() * slopes)
            source.gradients.has_unrecognised_use |= grads.has_unrecognised_use
        return [None]

    return pull


def of_product(first: Matrix, second: Matrix) -> Pullback:
    """For `first @ second`, such as a low-rank update."""

    def pull(grads: Gradients) -> list[_Optional]:
        if grads.dense or grads.multiples is not None:
            formed = grads.formed()
            if first.gradients:
                first.gradients.add_dense(formed @ second.values().to(formed).T)
            if second.gradients:
                left = first.values().to(formed, copy=True).expand(grads.count, -1, -1)
                _add_product(second.gradients, left, formed)
        for left, right in map(multiples.in_full_range, grads.products):
            if first.gradients:
                _add_product(first.gradients, left, right @ second.values().to(right).T)
            if second.gradients:
                _add_product(second.gradients, left @ first.values().to(left), right)
        return [None, None]

    return pull


def add_constant(target: Gradients, x: torch.Tensor) -> None:
    """Adds gradients that are constant along each row or column, as one more row of factors."""
    (p, q), ones = target.matrix_shape, x.new_ones(())
    left, right = (x.mT, ones) if x.shape[2] == 1 else (ones, x)
    add_outer(target, left.expand(len(x), 1, p), right.expand(len(x), 1, q))


def add_outer(target: Gradients, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds a row to the factors, which stay in bfloat16 if they are."""
    if target.products and target.products[0][0].dtype == torch.bfloat16:
        left, right = left.bfloat16(), right.bfloat16()
    _add_product(target, left, right)


def _add_product(target: Gradients, left: torch.Tensor, right: torch.Tensor) -> None:
    dtype = acc_dtype(target.parameter.dtype)
    dtype = left.dtype if acc_dtype(left.dtype) == dtype else dtype
    target.add_product(left.to(dtype), right.to(dtype))


def _add_scaled(target: Gradients, grads: Gradients, scale: _Optional) -> None:
    """Adds `scale` times the dense part and the factors of `grads`."""
    target.has_unrecognised_use |= grads.has_unrecognised_use
    for x in grads.dense:
        target.add_dense(_times(x.view(grads.count, *grads.matrix_shape), scale))
    for left, right in grads.products:
        if scale is not None:
            left, right = multiples.in_full_range((left, right))
            if scale.shape[2] == 1:
                left = (left * scale.mT).to(left.dtype)
            else:
                right = (right * scale).to(right.dtype)
        _add_product(target, left, right)


def _sums(grads: Gradients, like: _Optional, matrix: _Optional) -> torch.Tensor:
    """Returns the gradients, times `matrix` if given, summed to the shape of a scale or a shift."""
    assert like is not None
    shape = grads.count, *like.shape[1:]
    if multiples.vary_both_ways(like):
        return _times(grads.formed(), matrix).to(like.dtype)
    by_rows = all(x is None or x.shape[2] == 1 for x in (like, grads.multiples))

    def oriented(x: torch.Tensor) -> torch.Tensor:
        return (x if by_rows else x.mT).to(like.dtype)

    weights, parts = None if matrix is None else oriented(matrix), []
    for x in grads.dense:
        dense = oriented(x.view(grads.count, *grads.matrix_shape))
        if weights is None:
            parts.append(dense.sum(2))
        else:
            parts.append(torch.bmm(weights[:, None], dense.permute(1, 2, 0))[:, 0].T)
    for pair in map(multiples.in_full_range, grads.products):
        left, right = pair if by_rows else pair[::-1]
        parts.append(multiples.row_sums(left, right, weights).to(like.dtype))
    if grads.multiples is not None:
        by_row = _times(oriented(grads.parameter), weights).sum(1)
        parts.append(oriented(grads.multiples)[..., 0] * by_row)
    return oriented(sum(parts[1:], parts[0])[..., None]).sum_to_size(shape)


def _times(x: torch.Tensor, factor: _Optional) -> torch.Tensor:
    return x if factor is None else x * factor
