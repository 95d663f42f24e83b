"""Calls that would silently give another gradient under vmap than in a loop."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import operators
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code


def _of_all_examples(func: Any, x: torch.Tensor) -> Any:
    """Reads an autograd flag from the unwrapped tensor, because vmap's wrapper has none."""
    return func(torch.func.debug_unwrap(x))


@runs_users_code
def _set_requires_grad(func: Any, x: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    """Sets the flag on the unwrapped tensor, as `enable_input_require_grads` and peft need."""
    examples = torch.func.debug_unwrap(x)
    if examples.requires_grad != requires_grad:
        examples.requires_grad = requires_grad
    return x


def _grad_fn(func: Any, x: torch.Tensor) -> None:
    """A module checks that a parameter has none whenever peft registers it again."""
    if not isinstance(x, torch.nn.Parameter):
        raise NeedsLoopError("it reads grad_fn; test requires_grad instead")


def _needs_the_loop(reason: str) -> Callable[..., None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NeedsLoopError(reason)

    return refuse


@runs_users_code
def _embedding(func: Any, input: torch.Tensor, weight: torch.Tensor, **options: Any) -> Any:
    """An embedding whose table is mapped.

    vmap concatenates the examples' tables. It then applies `padding_idx` only to the first, and an
    index out of range reads another example's table.
    """
    if options.get("max_norm") is not None:
        raise NeedsLoopError("an embedding has max_norm; set it to None")
    padding, within = options.get("padding_idx"), (input >= 0) & (input < len(weight))
    out = func(
        input.where(within, torch.iinfo(input.dtype).min // 2),
        weight,
        **options | {"padding_idx": None, "sparse": False},
    )
    if padding is None:
        return out
    return out.where((input != padding % len(weight))[..., None], out.detach())


@runs_users_code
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
    _T.requires_grad.__get__: _of_all_examples,
    _T.is_leaf.__get__: _of_all_examples,
    _T.requires_grad.__set__: _set_requires_grad,
    _T.requires_grad_: _set_requires_grad,
    _T.grad_fn.__get__: _grad_fn,
    _T.register_hook: _needs_the_loop("it sets a gradient hook; use an autograd.Function instead"),
    **dict.fromkeys(
        (torch.autograd.grad, _T.backward),
        _needs_the_loop("it takes gradients within itself; only a loss without that is vectorised"),
    ),
    torch.embedding: _needs_the_loop("it calls torch.embedding; call F.embedding instead"),
    F.embedding: _embedding,
    F.cross_entropy: _labelled_mean,
    F.nll_loss: _labelled_mean,
}
# These mean the parameter itself, and not its per-example copy.
ON_THE_PARAMETER = frozenset(
    {
        *(getattr(_T, x).__get__ for x in ("data", "grad", "is_leaf", "layout", "requires_grad")),
        *(_T.detach, torch.detach, _T.requires_grad.__set__, _T.requires_grad_, _T.grad_fn.__get__),
        *(_T.data_ptr, _T.untyped_storage, _T.stride, _T.is_contiguous),
        operators.has_compatible_shallow_copy_type,
    }
)
