"""Checks the arguments that are not arrays. The JAX function and the torch bridge share this."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import lax

from jaxattn._core import unstable
from jaxattn._core.operands import NO_LIMIT, Options

Implementation = Literal["cuda", "cpu", "cuda_emulator", "xla"]
IMPLEMENTATIONS: tuple[str, ...] = get_args(Implementation)

_FLOAT32 = np.finfo(np.float32)


def check_options(
    *,
    head_dim: int,
    scale: Any,
    is_causal: Any,
    local_window_size: Any,
    dropout_rate: Any,
    softcap: Any,
    allow_tf32: bool,
    implementation: Any,
    dropout_name: str = "dropout_rate",
) -> Options:
    check_implementation(implementation)
    scale = 1 / math.sqrt(max(head_dim, 1)) if scale is None else _number("scale", scale)
    rate = _number(dropout_name, dropout_rate)
    if not 0 <= rate <= 1:
        raise ValueError(f"{dropout_name} must be from 0 to 1, got {rate}")
    cap = 0.0 if softcap is None else _number("softcap", softcap)
    if softcap is not None and cap < float(_FLOAT32.tiny):
        raise ValueError(f"softcap must be positive or None, got {softcap}")
    left, right = _window(local_window_size)
    if check_flag("is_causal", is_causal):
        right = min(right, 0)
    return Options(scale, (left, right), rate, cap, allow_tf32, implementation)


def check_implementation(implementation: Any) -> None:
    if implementation is not None and not (
        isinstance(implementation, str) and implementation in IMPLEMENTATIONS
    ):
        raise ValueError(
            f"implementation must be None or one of {IMPLEMENTATIONS}, got {implementation!r}"
        )


def check_flag(name: str, value: Any) -> bool:
    value = _static(name, value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_positive(name: str, value: Any, or_zero: bool = False) -> float:
    number = _number(name, value.item() if getattr(value, "ndim", None) == 0 else value)
    if number < 0 or not (number or or_zero):
        raise ValueError(f"{name} must be {'at least' if or_zero else 'above'} 0, got {value}")
    return number


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive int, got {value!r}")
    return int(value)


def check_delta(name: str, delta: Any) -> float:
    if (number := check_positive(name, delta)) >= 1:
        raise ValueError(f"{name} must be below 1, got {delta}")
    return number


def allows_tf32(precision: Any) -> bool:
    """Whether JAX's own float32 matrix product would use TF32 on a GPU at this precision."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return all([allows_tf32(side) for side in precision])  # noqa: C419 (checks both)
    presets = lax.DotAlgorithmPreset
    if isinstance(precision, str):
        precision = presets.__members__.get(precision, precision)
    if isinstance(precision, presets):
        return precision in (presets.DEFAULT, presets.TF32_TF32_F32)
    try:
        return lax.Precision(precision) != lax.Precision.HIGHEST
    except (ValueError, TypeError):
        raise ValueError(
            "precision must be None, a lax.Precision, a lax.DotAlgorithmPreset or the name of "
            f"one, got {precision!r}"
        ) from None


def _static(name: str, value: Any) -> Any:
    """Converts a NumPy or JAX scalar to a Python value, and refuses a traced one."""
    if isinstance(value, jax.Array) and isinstance(value, unstable.Tracer):
        raise TypeError(
            f"{name} must be known when the call is traced, got a traced {value.aval}; make it a "
            "static argument of jit"
        )
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if is_scalar else value


def _number(name: str, value: Any) -> float:
    value = _static(name, value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not abs(float(value)) <= float(_FLOAT32.max):
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def _window(size: Any) -> tuple[int, int]:
    if size is None:
        return NO_LIMIT, NO_LIMIT
    sides = size if isinstance(size, Sequence) else (size, size)
    sides = [_static("local_window_size", side) for side in sides]
    if len(sides) != 2 or not all(isinstance(side, int) for side in sides):
        raise TypeError(f"local_window_size must be an int or (left, right), got {size!r}")
    # As in jax.nn, a negative side moves that edge of the window past the query.
    left, right = (NO_LIMIT if side >= 2**31 else max(side, 1 - 2**31) for side in sides)
    return left, right
