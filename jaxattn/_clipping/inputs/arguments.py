"""Checks the bounds, the padding and the key, and turns them into arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._clipping.inputs.parameters import ARRAYS, Skeleton, named_leaves
from jaxattn._core import unstable
from jaxattn._core.clipping import check_max_grad_norm
from jaxattn._core.clipping_rules import Clipping, check_clipping


def clipping(rule: Any, max_grad_norm: Any, params: Any, skeleton: Skeleton) -> Clipping:
    names = skeleton.names
    is_tree = not jax.tree_util.all_leaves([max_grad_norm]) and max_grad_norm is not None
    if isinstance(max_grad_norm, list | tuple) and jax.tree_util.all_leaves(max_grad_norm):
        # One bound for each parameter, unless it can only be one for each item of `params`.
        is_tree = len(max_grad_norm) != len(names) and isinstance(params, list | tuple)
    if is_tree and rule == "per_layer":
        untrained = set(skeleton.all_names).difference(names)
        max_grad_norm = {
            prefix: bound
            for prefix, bound in named_leaves(with_dotted_keys(max_grad_norm)).items()
            if prefix not in untrained
        }
    return check_clipping(rule, max_grad_norm, names, _bound)


def is_real(is_padding: Any, size: int) -> jax.Array:
    if is_padding is None:
        return jnp.asarray(np.ones(size, bool))
    is_padding = jnp.asarray(is_padding)
    if (is_padding.dtype, is_padding.shape) != (bool, (size,)):
        actual = f"{is_padding.dtype}{list(is_padding.shape)}"
        raise ValueError(f"is_padding must be bool[{size}], one for each example, got {actual}")
    return ~is_padding


def check_key(key: Any) -> None:
    is_array = isinstance(key, ARRAYS)
    is_typed = is_array and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (key.ndim == 0 if is_typed else is_array and (key.dtype, key.ndim) == (np.uint32, 1)):
        actual = f"{key.dtype}{list(key.shape)}" if is_array else repr(key)
        raise TypeError(f"key must be one PRNG key, such as jax.random.key(0), got {actual}")


def _bound(value: Any) -> Any:
    if isinstance(value, unstable.Tracer) and not value.shape:
        value = jnp.asarray(value, float)
        return jnp.where(value > 0, value, jnp.nan)  # A traced value cannot raise an error.
    return check_max_grad_norm(value)


def with_dotted_keys(bounds: Any) -> Any:
    """Turns a dict's keys into dotted strings, as JAX cannot sort keys of mixed types."""
    if type(bounds) is not dict:
        return bounds
    paths = (key if isinstance(key, tuple) else (key,) for key in bounds)
    keys = (".".join(map(str, path)) for path in paths)
    return dict(zip(keys, map(with_dotted_keys, bounds.values()), strict=True))
