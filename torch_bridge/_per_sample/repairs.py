"""Works around a bug of torch's for a batch of one, both under vmap and in the loop."""

import functools
from typing import Any

import torch

from torch_bridge._compat import tensors
from torch_bridge._per_sample.fallback import runs_users_code


@runs_users_code
def call(func: Any, args: Any, kwargs: Any) -> Any:
    """Returns `func(*args, **kwargs)`, for operands that vmap does not map."""
    result = func(*args, **kwargs)
    if _is_batch_norm(func):
        _give_the_gradient_its_strides(result[0] if isinstance(result, tuple) else result)
    return result


@functools.lru_cache(1024)
def _is_batch_norm(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return ("batch_norm" in name or "instance_norm" in name) and "backward" not in name


def _give_the_gradient_its_strides(out: torch.Tensor) -> None:
    """Makes the gradient of `out` arrive with the strides of `out` itself.

    An axis of size 1 can have any stride. With an unusual one there, the backward pass of batch
    norm takes a channels-last gradient for a contiguous one, and reads it in the wrong order.
    """
    base = tensors.base_of(out)  # Instance norm returns a view of a batch norm's result.
    out = out if base is None else base
    if out.grad_fn is None:
        return
    strides = out.stride()

    def restrided(grads: Any) -> Any:
        grad, *others = grads
        if grad is None or grad.stride() == strides:
            return None
        return grad.new_empty_strided(grad.shape, strides).copy_(grad), *others

    out.grad_fn.register_prehook(restrided)
