"""The products and sums behind clipping, in the forms that suit a CPU and a GPU.

Nothing here synchronises with a GPU. Long sums are taken in chunks, because a BLAS library may add
one term after another, and the sum of 150,000 equal float32 numbers is then off by 3e-4.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from numpy.typing import ArrayLike

from jaxattn._core import clipping
from jaxattn._core.clipping import Arithmetic
from torch_bridge._factors.hardware import hardware_of

Item = TypeVar("Item")
Factors = tuple[torch.Tensor, torch.Tensor]  # `left.mT @ right`; both are [examples, rows, width].

# From this many rows on, the weights' gradients take a large share of a step's time.
_LONG_SEQUENCE = 256


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which values of this one are summed: float32 for 16 bits."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def as_real(x: torch.Tensor) -> torch.Tensor:
    """Interleaves the real and the imaginary parts of a complex tensor along its last axis."""
    return torch.view_as_real(x.resolve_conj()).flatten(-2) if x.is_complex() else x


def runs_on_tensor_cores(x: torch.Tensor) -> bool:
    """Whether cuBLAS multiplies this 16-bit factor as it is, and accumulates in float32."""
    return (
        x.is_cuda
        and x.dtype.itemsize == 2
        and not torch.version.hip
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
        and not torch.backends.cuda.matmul.allow_fp16_accumulation
    )


def for_matmul(x: torch.Tensor) -> torch.Tensor:
    """Casts a 16-bit factor to float32, unless tensor cores can multiply it as it is."""
    return x if x.dtype.itemsize > 2 or runs_on_tensor_cores(x) else x.float()


def arithmetic_of(factor: torch.Tensor) -> Arithmetic:
    """Returns the rounding model for this factor's matrix products."""
    return clipping.TENSOR_CORES if runs_on_tensor_cores(factor) else clipping.IEEE


def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`torch.bmm`, with a result in float32 or better."""
    return torch.bmm(a, b, out_dtype=torch.float32) if a.dtype.itemsize == 2 else torch.bmm(a, b)


def formed_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Returns each example's `left.mT @ right`, in float32 or better.

    A CPU has no bfloat16 product with a float32 result, and casting the factors to float32 doubles
    the time. So a long sequence's gradient is rounded to bfloat16 once, as autograd's is. Clipping
    stays exact, because the norm is taken of the rounded gradient.
    """
    if (
        left.dtype == torch.bfloat16
        and left.shape[1] >= _LONG_SEQUENCE
        and not hardware_of(left).is_gpu
    ):
        return torch.bmm(left.mT, right).float()
    return multiply(for_matmul(left).mT, for_matmul(right))


def weighted_products(
    left: torch.Tensor, right: torch.Tensor, weights: torch.Tensor, total: torch.Tensor | None
) -> torch.Tensor:
    """Returns `[layers, p, q]`: the sum over examples of `weight * left.mT @ right`.

    The factors are `[layers * examples, rows, p or q]`, and the weights `[examples]` or
    `[layers, examples]`. A given `total` is added to in place.
    """
    return add_products(weighted_factors(left, right, weights), total)


def weighted_factors(
    left: torch.Tensor, right: torch.Tensor, weights: torch.Tensor
) -> list[Factors]:
    """Applies the weights of `weighted_products`, and returns the pairs that are left to multiply.

    Each pair is `[layers, examples * rows, p or q]`. A weighted 16-bit factor is no longer exact in
    16 bits, so it is split into a high and a low part, which gives several pairs.
    """
    (count, rows, p), q = left.shape, right.shape[2]
    layers, scales_left = count // weights.shape[-1], p < q  # Only the narrower factor is copied.
    narrow, other = (left, right) if scales_left else (right, left)
    scaled = narrow.view(layers, -1, rows, min(p, q)) * weights.view(*weights.shape, 1, 1)
    scaled, other = scaled.reshape(layers, -1, min(p, q)), other.reshape(layers, -1, max(p, q))
    if other.dtype.itemsize > 2:
        pairs = [(scaled, other)]
    elif other.dtype == torch.bfloat16:
        pairs = [(part, other) for part in _high_and_low(scaled)]
    else:  # A small weight would underflow in float16, so both factors are split into bfloat16.
        (high, low), (other_high, other_low) = _high_and_low(scaled), _high_and_low(other)
        pairs = [(high, other_high), (low, other_high), (high, other_low)]
    return pairs if scales_left else [pair[::-1] for pair in pairs]


def add_products(pairs: Iterable[Factors], total: torch.Tensor | None) -> torch.Tensor:
    """Returns the sum of the pairs' products. A given `total` is added to in place."""
    for a, b in pairs:
        if total is None:
            total = multiply(a.mT, b)
        elif a.dtype == total.dtype:
            total.baddbmm_(a.mT, b)
        else:
            total += multiply(a.mT, b)
    assert total is not None
    return total


def split_for_matmul(x: torch.Tensor, factor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Returns terms that sum to `x`, in a dtype that can be multiplied with `factor`."""
    return _high_and_low(x) if factor.dtype == torch.bfloat16 else [x]


def _high_and_low(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns two bfloat16 tensors whose sum keeps 16 significant bits of `x`."""
    high = x.bfloat16()
    return high, torch.sub(x.float(), high, out=torch.empty_like(high))


def add_rows(total: torch.Tensor, index: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`total[index] += rows`, by the operation that is deterministic on this device."""
    if hardware_of(total).is_gpu:
        return total.index_put_((index,), rows, accumulate=True)
    return total.index_add_(0, index, rows)


def sent_to(numbers: ArrayLike, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Returns the numbers as a tensor on `device`, without waiting for the work queued there."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


def chunk_norms(x: torch.Tensor) -> torch.Tensor:
    """Returns the norms of short chunks of the last axis, for `sum_of_squares`."""
    size = clipping.IEEE.chunk
    chunks, rest = divmod(x.shape[-1], size)
    norms = torch.linalg.vector_norm(x[..., rest:].unflatten(-1, (chunks, size)), dim=-1)
    if not rest:
        return norms
    return torch.cat([norms, torch.linalg.vector_norm(x[..., :rest], dim=-1, keepdim=True)], -1)


def sum_of_squares(norms: torch.Tensor) -> torch.Tensor:
    """Turns the result of `chunk_norms` into the squared norm, in float64."""
    return norms.double().square().sum(-1)


def batches(items: list[Item], most: int) -> list[list[Item]]:
    """Deals the items out into the fewest lists of at most `most` items each, or of one."""
    count = math.ceil(len(items) / max(most, 1))
    return [items[i::count] for i in range(count)]


def joined(parts: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
    """Like `torch.cat`, but returns a single part without copying it."""
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]
