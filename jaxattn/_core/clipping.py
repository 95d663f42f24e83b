"""The clipping policy of both packages: argument checks, rounding bounds and clipping weights.

`xp` is `jax.numpy` or `torch`. docs/clipping.md derives the bounds. Errors are multiples of eps.
"""

import numbers
from typing import Any, NamedTuple

Array = Any  # An array of the library `xp`.

SUM_ERROR = 10  # The relative error of a sum that is taken as a tree, or in vector lanes.
_SAFETY = 1.5  # Covers the Gram entries between rows that are only partly aligned.
_PARALLEL_COSINE = 1 - 2**-5  # Above this, two rows' outer products count as parallel.
_STABILITY = 0.01  # Automatic clipping (Bu et al., 2023) divides by the norm plus this.


class Arithmetic(NamedTuple):
    """How the matrix products of the factors round."""

    chunk: int  # The most terms that one product may add, because it may add them serially.
    drift: float  # The error that each of those terms can add.
    scaling_error: float  # The squared norm's error from multiplying a factor by its weight.
    max_error: float  # A squared norm with a larger relative error needs the exact path.

    def gram_error(self, *widths: int) -> float:
        """The relative error of a product of Gram entries, for factors of these widths."""
        drifts = sum(self.drift * min(width, self.chunk) for width in widths)
        return _SAFETY * (SUM_ERROR + self.scaling_error + drifts)


# Rounding to nearest. A clipped example's norm falls short of the clip norm by at most 5e-5 of it.
IEEE = Arithmetic(chunk=128, drift=1 / 8, scaling_error=0, max_error=840)
# Tensor cores multiply 16-bit values exactly, but truncate each term to half an eps of the running
# sum, and that sum to one eps after every eighth term. A weighted factor keeps 16 bits, as a high
# and a low bfloat16 part. The shortfall is at most 1e-3, a quarter of a bfloat16 rounding.
TENSOR_CORES = Arithmetic(chunk=512, drift=5 / 8, scaling_error=256, max_error=2**14)


class SquaredNorms(NamedTuple):
    """Each example's squared gradient norm, and how far it may be off. Parts add up by field."""

    value: Array
    error: Array  # From rounding.
    underflow: Array  # At most this much is missing from `value`, in squares flushed to zero.


def check_max_grad_norm(value: Any) -> float:
    """Returns the clip norm as a float. Infinity turns clipping off."""
    if shape := tuple(getattr(value, "shape", ())):
        raise ValueError(f"max_grad_norm must be a scalar, got shape {shape}")
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"max_grad_norm must be a number, got {value!r}")
    if not float(number) > 0:
        raise ValueError(f"max_grad_norm must be above 0, got {number}")
    return float(number)


def check_microbatch_size(size: Any) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise TypeError(f"microbatch_size must be a static integer or None, got {size!r}")
    if size < 1:
        raise ValueError(f"microbatch_size must be a positive int or None, got {size}")
    return int(size)


def gram_sums(xp: Any, grams: tuple[Array, Array], diagonals: tuple[Array, Array]) -> Array:
    """Sums one strip of rows of the elementwise product of two Gram matrices, for a ghost norm.

    `grams` are `[..., t, s]`: the last `t` of `s` rows, against all `s`. Their whole diagonals are
    `[..., s]`. By symmetry the columns before the strip count twice, so the strips' sums add up.

    Returns `[4, ...]`, for `ghost_norms`: the sum of all terms; of the terms weighted by how well
    their two rows align; of the terms between rows that are equal in one factor; and the number of
    pairs of rows that are parallel in both. Only such rows have correlated rounding errors. The
    other terms' errors are independent, and do not grow with the length.
    """
    (left, right), (left_squares, right_squares) = grams, diagonals
    start = left.shape[-1] - left.shape[-2]
    lengths = xp.sqrt(left_squares * right_squares + xp.finfo(left.dtype).tiny)
    terms = left * right
    cosines = terms / (lengths[..., start:, None] * lengths[..., None, :])
    is_repeat = (left == left_squares[..., None, :]) | (right == right_squares[..., None, :])
    alignment = abs(cosines)
    repeated = xp.where(is_repeat, terms, 0)
    parallel = xp.where(alignment > _PARALLEL_COSINE, alignment, 0)
    columns = xp.stack([x.sum(-2) for x in (terms, terms * cosines, repeated, parallel)])
    return columns.sum(-1) + columns[..., :start].sum(-1) if start else columns.sum(-1)


def ghost_norms(
    xp: Any,
    sums: Array,
    diagonals: tuple[Array, Array],
    widths: tuple[int, int],
    arithmetic: Arithmetic,
) -> SquaredNorms:
    """The squared norms of `left.mT @ right`, from `gram_sums` over all strips."""
    (left, right), (p, q) = diagonals, map(float, widths)
    # Truncation shrinks every term, aligned or not, so the error is at least a share of the sum.
    magnitude = xp.maximum(sums[0], xp.maximum(sums[1], sums[2]))
    # The weighted product adds all rows serially, and n parallel ones drift as n equal terms do.
    error = (arithmetic.gram_error(*widths) + 2 * arithmetic.drift * xp.sqrt(sums[3])) * magnitude
    flushed = (p * right + q * left).sum(-1) * left.shape[-1] + p * q
    return SquaredNorms(sums[0], error, xp.finfo(left.dtype).tiny * flushed)


def clipping_weights(
    xp: Any,
    squares: SquaredNorms,
    max_norm: Array,
    limits: Any,
    max_error: float,
    rule: str = "flat",
) -> tuple[Array, Array]:
    """Returns the rule's weights, and a mask of the examples whose norms are exact enough to use.

    The weights come from an upper bound on each norm. An example outside the mask takes the exact
    path, which materialises its gradient.

    `squares` and the weights are `[examples]`, or `[groups, examples]` with a `max_norm` of
    `[groups, 1]`. The mask is `[examples]` in both cases. `limits` is the `finfo` of the dtype in
    which the products were summed.
    """
    eps, (value, error, underflow) = float(limits.eps), squares
    norms = xp.sqrt(value + eps * error)
    # A norm may underflow if that cannot change its weight: zero gradients are common.
    if rule == "automatic":
        weights = max_norm / (norms + _STABILITY)
        scale = xp.clip(value, min=eps * _STABILITY**2)
    else:
        weights = xp.clip(max_norm / norms, max=1)
        scale = xp.maximum(value, xp.clip(max_norm, max=1) ** 2)
    is_trusted = (
        xp.isfinite(value + error)
        & (underflow <= eps * scale)
        & (weights > float(limits.tiny) / eps)
    )
    if rule == "automatic":  # A weight above 1 must not make a factor overflow.
        is_trusted = is_trusted & (weights < float(limits.max) ** 0.5)
    is_certain = error / max_error <= value
    if value.ndim == 1:
        return weights, is_trusted & is_certain
    if rule == "per_layer":  # A group that is surely within its bound needs no exact norm.
        is_total_certain = error.sum(0) / max_error <= value.sum(0)
        is_certain = is_certain | ((weights == 1) & is_total_certain[None])
    return weights, (is_trusted & is_certain).all(0)


def exact_weight(xp: Any, length: Array, max_norm: Array, rule: str, unit: Any = 1.0) -> Array:
    """Returns the rule's weight for a materialised gradient that was divided by `unit`.

    `length`, an array of any shape, is the norm of that quotient. The weight times the quotient is
    the clipped gradient.
    """
    if rule == "automatic":
        return max_norm / (length + _STABILITY / unit)
    return xp.clip(max_norm / length, max=unit)
