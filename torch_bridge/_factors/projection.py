"""Random projections of per-example gradients, by TensorSketch (Pham and Pagh, 2013).

Every index along every axis of a parameter gets a random bucket and a random sign. An element's
bucket is the sum of its indices' buckets, modulo `dim`, and its sign is the product of theirs. An
outer product's sketch is then a circular convolution of two count sketches, so the gradient need
not be formed.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from torch_bridge._factors.arithmetic import acc_dtype, add_rows, as_real
from torch_bridge._factors.blocks import Terms
from torch_bridge._factors.gradients import Lookups
from torch_bridge._factors.hardware import hardware_of


class _Hash(NamedTuple):
    """The bucket and the sign of each index along one axis."""

    buckets: torch.Tensor  # Not yet taken modulo `dim`.
    signs: torch.Tensor

    def at(self, index: torch.Tensor | slice) -> "_Hash":
        return _Hash(self.buckets[index], self.signs[index])

    def outer(self, other: "_Hash") -> "_Hash":
        """Returns the hash of all pairs of indices, flattened."""
        buckets, signs = self.buckets[:, None] + other.buckets, self.signs[:, None] * other.signs
        return _Hash(buckets.flatten(), signs.flatten())


def add_projection(
    total: torch.Tensor, terms: Terms, name: str, parameter: torch.Tensor, seed: int
) -> None:
    """Adds one parameter's share to `total`: `[examples, dim]`.

    The map depends only on `dim`, the seed, and the parameter's name and shape.
    """
    shape = [*parameter.shape, *[2] * parameter.is_complex()]
    # Three axes are hashed one by one, since the factors may part after the first or the second.
    sizes = shape if len(shape) == 3 else [math.prod(shape[:1]), math.prod(shape[1:])]
    rows, *others = _hashes(sizes, total.shape[1], f"{seed} {name}", total.device)
    if terms.experts:
        for expert, factors in terms.experts.by_expert():
            expert_rows = rows.at(slice(expert, expert + 1)).outer(others[0])
            _add_factors(total, *factors, expert_rows, others[1])
        return
    columns = others[0].outer(others[1]) if others[1:] else others[0]
    if terms.dense:
        for part, piece in zip(total.split(list(map(len, terms.dense))), terms.dense, strict=True):
            _add_dense(part, as_real(piece).unflatten(1, (sizes[0], -1)), rows, columns)
    if terms.factors:
        _add_factors(total, *terms.factors, rows, columns)
    if terms.lookups:
        _add_lookups(
            total, terms.lookups, *((columns, rows) if terms.lookups.axis else (rows, columns))
        )


def _hashes(sizes: Sequence[int], dim: int, key: str, device: torch.device) -> Iterator[_Hash]:
    """Yields a hash for each axis. A permutation gives the buckets, for the fewest collisions."""
    # NumPy keeps the raw stream of a bit generator the same in all its releases.
    bits = np.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest()))
    for size in sizes:
        buckets = np.argsort(bits.random_raw(math.ceil(size / dim) * dim), kind="stable")[:size]
        signs = (bits.random_raw(size) >> 63).astype(np.int8) * 2 - 1
        yield _Hash(torch.from_numpy(buckets).to(device), torch.from_numpy(signs).to(device))


def _count_sketch(x: torch.Tensor, hashed: _Hash, dim: int) -> torch.Tensor:
    """Maps `[n, width]` to `[n, dim]`."""
    signed, buckets = x.to(acc_dtype(x.dtype)) * hashed.signs, hashed.buckets % dim
    sketch = signed.new_zeros((len(x), dim))
    if hardware_of(x).is_gpu:  # There, scatter_add_ would add by atomics, in any order.
        return add_rows(sketch.T, buckets, signed.T).T
    return sketch.scatter_add_(1, buckets.expand(signed.shape), signed)


def _add_dense(total: torch.Tensor, grads: torch.Tensor, rows: _Hash, columns: _Hash) -> None:
    count, height, width = grads.shape
    step = max(hardware_of(grads).max_stack_elements // (count * width), 1)
    for start in range(0, height, step):
        part = slice(start, start + step)
        total += _count_sketch(
            grads[:, part].flatten(1), rows.at(part).outer(columns), total.shape[1]
        )


def _add_factors(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, rows: _Hash, columns: _Hash
) -> None:
    (count, dim), length = total.shape, left.shape[1]
    max_rows = max(
        hardware_of(left).max_stack_elements // max(dim, left.shape[2], right.shape[2]), 1
    )
    examples = max(max_rows // length, 1)
    for first in range(0, count, examples):
        part, spectrum = slice(first, first + examples), 0
        for pair in zip(left[part].split(max_rows, 1), right[part].split(max_rows, 1), strict=True):
            a, b = (
                torch.fft.rfft(_count_sketch(x.flatten(0, 1), hashed, dim))
                for x, hashed in zip(pair, (rows, columns), strict=True)
            )
            spectrum += a.mul_(b).unflatten(0, pair[0].shape[:2]).sum(1)
        total[part] += torch.fft.irfft(spectrum, dim)


def _add_lookups(total: torch.Tensor, lookups: Lookups, indexed: _Hash, other: _Hash) -> None:
    dim, width = total.shape[1], lookups.values.shape[1]
    step = max(hardware_of(total).max_stack_elements // width, 1)
    for example, at, values in zip(*(x.split(step) for x in lookups[1:4]), strict=True):
        buckets, signs = indexed.at(at).outer(other)
        index = (buckets % dim).view(-1, width) + dim * example[:, None]
        add_rows(total.view(-1), index.flatten(), (values.flatten() * signs).to(total.dtype))
