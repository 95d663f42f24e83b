"""Calls that would silently give another gradient under vmap than in a loop."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


def _requires_grad(func: Any, x: torch.Tensor) -> bool:
    """vmap's wrappers always say no, so a model would skip the hooks that it sets."""
    return func(x) or torch.func.debug_unwrap(x).requires_grad


def _needs_the_loop(reason: str) -> Callable[..., None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(reason)

    return refuse


def _embedding(func: Any, input: torch.Tensor, weight: torch.Tensor, **options: Any) -> Any:
    """vmap stacks the examples' tables. It pads only the first, and a bad index hits the next."""
    padding, within = options.get("padding_idx"), (input >= 0) & (input < len(weight))
    out = func(
        input.where(within, torch.iinfo(input.dtype).min // 2),
        weight,
        **options | {"padding_idx": None, "sparse": False},
    )
    if padding is None:
        return out
    return out.where((input != padding % len(weight))[..., None], out.detach())


def _labelled_mean(func: Any, input: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
    """An example with no labels has a loss of NaN and, in torch's own kernels, a zero gradient."""
    legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if options.get("reduction", "mean") != "mean" or legacy or target.is_floating_point():
        return func(input, target, **options)
    labelled, weight = target != options.get("ignore_index", -100), options.get("weight")
    count = (labelled if weight is None else weight[(target * labelled).long()] * labelled).sum()
    losses = func(input, target, **options | {"reduction": "none"})
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total / count.where(count != 0, 1)).where(count != 0, torch.nan).to(losses.dtype)


_T: Any = torch.Tensor
RULES: dict[Any, Callable[..., Any]] = {
    _T.requires_grad.__get__: _requires_grad,
    _T.requires_grad.__set__: _needs_the_loop("it sets requires_grad"),
    _T.requires_grad_: _needs_the_loop("it calls requires_grad_"),
    _T.grad_fn.__get__: _needs_the_loop("it reads grad_fn"),
    _T.is_leaf.__get__: _needs_the_loop("it reads is_leaf"),
    _T.register_hook: _needs_the_loop("it sets a gradient hook"),
    torch.embedding: _needs_the_loop("it calls torch.embedding, and not F.embedding"),
    F.embedding: _embedding,
    F.cross_entropy: _labelled_mean,
    F.nll_loss: _labelled_mean,
}
