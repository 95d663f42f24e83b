"""The products and sums behind clipping, in the forms that suit a CPU and a GPU.

Nothing here synchronises with a GPU. Long sums are taken in chunks, because a BLAS library may add
one term after another, and the sum of 150,000 equal float32 numbers is then off by 3e-4.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from numpy.typing import ArrayLike

from jaxattn._core import clipping
from jaxattn._core.clipping import Arithmetic, SquaredNorms
from torch_bridge._compat.tensors import storage_of

Item = TypeVar("Item")
Factors = tuple[torch.Tensor, torch.Tensor]  # `left.mT @ right`; both are [examples, rows, width].

# A Gram matrix is summed over chunks of columns: this many in float32, and such groups in float64.
_CHUNKS_IN_GROUP = 16
# From this many rows on, the weights' gradients take a large share of a step's time.
_LONG_SEQUENCE = 256


class Hardware(NamedTuple):
    """The tile sizes and thresholds that suit one kind of device."""

    is_gpu: bool
    # Small tensors are concatenated so that one operation serves them all, and large intermediate
    # results are computed in parts. Both aim at this size.
    stack: int
    # Up to this size, copying a tensor costs less than running an operation for it alone.
    small: int
    # The same limit for a layer's two factors, whose ghost norm takes many operations.
    small_factors: int
    # This many rows of a Gram matrix are computed at once.
    strip: int
    # Values that are read only once, such as gradients formed for a norm, come in such tiles.
    slab: int
    # One example's rows for one expert are padded to a multiple of this, or less if they are few.
    segment: int
    # A large head computes about this many logits at once.
    head_tile: int
    # Short examples share a head's tiles up to this many tokens. It also keeps tiles about as wide.
    head_rows: int
    # A head's gradient is formed if it is this many times smaller than the example's logits. That
    # costs memory, but saves one recomputation of the logits.
    head_saving: int


# On a CPU the work should stay in the cache. On a GPU a launch costs as much as copying megabytes.
CPU = Hardware(
    is_gpu=False,
    stack=1 << 19,
    small=1 << 15,
    small_factors=1 << 16,
    strip=64,
    slab=1 << 22,
    segment=8,
    head_tile=1 << 20,
    head_rows=256,
    head_saving=2,
)
GPU = Hardware(
    is_gpu=True,
    stack=1 << 27,
    small=1 << 20,
    small_factors=1 << 24,
    strip=512,
    slab=1 << 26,
    segment=128,
    head_tile=1 << 26,
    head_rows=512,
    head_saving=16,
)


def hardware_of(x: torch.Tensor) -> Hardware:
    return CPU if x.is_cpu else GPU


def wide(dtype: torch.dtype) -> torch.dtype:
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


def as_factor(x: torch.Tensor) -> torch.Tensor:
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
    return multiply(as_factor(left).mT, as_factor(right))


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


def as_factors_like(x: torch.Tensor, factor: torch.Tensor) -> Sequence[torch.Tensor]:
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


def ghost_norms(products: Sequence[Factors]) -> SquaredNorms:
    """Returns the squared Frobenius norm of each `left.mT @ right`, from Gram matrices.

    The factors are `[n, rows, width]`, all with the same rows and dtype. The pairs' results are
    concatenated. Only the lower triangle of a Gram matrix is computed, a few rows at a time.
    """
    first = products[0][0]
    rows, arithmetic = first.shape[1], arithmetic_of(first)
    step = math.ceil(rows / math.ceil(rows / hardware_of(first).strip))
    sides = list(zip(*products, strict=True))
    # Layers that share their input, as a query and a key projection do, share its Gram matrix.
    distinct = {_view_key(x): x for side in sides for x in side}
    keys = [list(map(_view_key, side)) for side in sides]
    folded = {
        key: (_fold_column_groups(x, arithmetic.chunk), x.shape[0]) for key, x in distinct.items()
    }
    sums, squares = [], [first.new_empty(0)] * 2
    for start in range(0, rows, step):
        grams = {}
        for key, (x, count) in folded.items():
            pair = (x[:, start : start + step], x[:, : start + step]) if step < rows else (x, x)
            grams[key] = _gram(*pair, count, arithmetic.chunk)
        left, right = (joined([grams[key] for key in side]) for side in keys)
        for i, gram in enumerate((left, right)):
            diagonal = gram.diagonal(start, 1, 2)
            squares[i] = torch.cat([squares[i], diagonal], 1) if start else diagonal.contiguous()
        sums.append(clipping.gram_sums(torch, (left, right), (squares[0], squares[1])))
    p, q = (max(x.shape[2] for x in side) for side in sides)
    total = _add_up(x.double() for x in sums)
    return clipping.ghost_norms(torch, total, (squares[0], squares[1]), (p, q), arithmetic)


def ghost_norms_of_grams(
    grams: Factors, widths: tuple[int, int], arithmetic: Arithmetic
) -> SquaredNorms:
    """Returns what `ghost_norms` does, given both factors' whole Gram matrices and widths."""
    left, right = (x.diagonal(0, 1, 2).contiguous() for x in grams)
    sums = clipping.gram_sums(torch, grams, (left, right)).double()
    return clipping.ghost_norms(torch, sums, (left, right), widths, arithmetic)


def gram_of_rows(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Returns `[n, rows, rows]`: the Gram matrix of each `x[index[i]]`."""
    chunk, flat = arithmetic_of(x).chunk, index.flatten()

    def of_columns(columns: torch.Tensor) -> torch.Tensor:
        return gram(as_factor(columns.index_select(0, flat)).unflatten(0, index.shape))

    if hardware_of(x).is_gpu:
        return of_columns(x)
    # A CPU gathers one chunk of columns at a time, and multiplies it while it is in the cache.
    groups = x.split(chunk * _CHUNKS_IN_GROUP, 1)
    first, *others = (_add_up(map(of_columns, group.split(chunk, 1))) for group in groups)
    return _add_up([first.double(), *others]).to(first.dtype) if others else first


def _view_key(x: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors that view the same memory in the same way."""
    # Not the address, which is zero for all the weights that a sharded model has released.
    return storage_of(x), x.storage_offset(), x.shape, x.stride()


def batches(items: list[Item], most: int) -> list[list[Item]]:
    """Deals the items out into the fewest lists of at most `most` items each, or of one."""
    count = math.ceil(len(items) / max(most, 1))
    return [items[i::count] for i in range(count)]


def joined(parts: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
    """Like `torch.cat`, but returns a single part without copying it."""
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]


def gram(x: torch.Tensor) -> torch.Tensor:
    """Returns `x @ x.mT`, summed in chunks of columns to bound its rounding error."""
    chunk = arithmetic_of(x).chunk
    folded = _fold_column_groups(x, chunk)
    return _gram(folded, folded, len(x), chunk)


def cross_gram(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Returns `x @ y.mT`, summed in the same way as `gram`."""
    chunk = arithmetic_of(x).chunk
    return _gram(_fold_column_groups(x, chunk), _fold_column_groups(y, chunk), len(x), chunk)


def _fold_column_groups(x: torch.Tensor, chunk: int) -> torch.Tensor:
    """On a GPU, moves a very wide factor's groups of columns to axis 0, to save launches."""
    groups = math.ceil(x.shape[2] / (chunk * _CHUNKS_IN_GROUP))
    if groups == 1 or not hardware_of(x).is_gpu:
        return x
    width = math.ceil(x.shape[2] / groups / chunk) * chunk
    whole, rest = divmod(x.shape[2], width)
    folded = x.new_empty((len(x), whole + bool(rest), x.shape[1], width))
    folded[:, :whole] = x[:, :, : whole * width].unflatten(2, (whole, width)).transpose(1, 2)
    if rest:
        folded[:, whole, :, :rest], folded[:, whole, :, rest:] = x[:, :, -rest:], 0
    return folded.flatten(0, 1)


def _gram(x: torch.Tensor, y: torch.Tensor, examples: int, chunk: int) -> torch.Tensor:
    """Returns each example's `x @ y.mT`, given results of `_fold_column_groups`."""
    width, group = x.shape[2], chunk * _CHUNKS_IN_GROUP
    if width > group:
        pairs = zip(x.split(group, 2), y.split(group, 2), strict=True)
        return _add_up(_gram(a, b, examples, chunk).double() for a, b in pairs).to(x.dtype)
    if width > chunk:
        pairs = zip(torch.split(x, chunk, 2), torch.split(y.mT, chunk, 1), strict=True)
        gram = _add_up(multiply(a, b) for a, b in pairs)
    else:
        gram = multiply(x, y.mT)
    if gram.shape[0] == examples:
        return gram
    return gram.unflatten(0, (examples, -1)).sum(1, dtype=torch.float64).to(gram.dtype)


def _add_up(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """Adds in place, so that the sum stays in the cache."""
    return functools.reduce(torch.Tensor.add_, parts)
