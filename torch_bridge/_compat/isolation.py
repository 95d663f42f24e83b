"""Runs code outside the caller's transforms and modes, so that its results are safe to cache."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from torch_bridge._compat import dispatch, functorch, modes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def isolated(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a function run outside every transform, mode, autocast and `inference_mode`."""

    @functools.wraps(function)
    def wrapped(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if functorch.transform_depth():
            return functorch.outside_vmap(functools.partial(wrapped, *args, **kwargs))
        with (
            modes.no_function_handlers(),
            dispatch.no_dispatch_modes(),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
        ):
            return function(*args, **kwargs)

    return wrapped


def runs_eagerly(x: torch.Tensor) -> bool:
    """Whether operators on `x` compute real values, with no tracing or capture. vmap may be on."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    x = torch.func.debug_unwrap(x)
    return _is_plain(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_plain(x: torch.Tensor) -> bool:
    if functorch.transform_depth():
        return functorch.outside_vmap(_is_plain, x)
    return functorch.are_plain((x,))
