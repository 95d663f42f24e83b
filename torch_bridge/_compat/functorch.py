"""The only module that uses functorch's private functions.

They step out of a vmap and back in for about a microsecond. The public way, an autograd.Function
with a vmap rule, takes over a hundred.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._functorch.vmap import lazy_load_decompositions
from torch.autograd import forward_ad

Result = TypeVar("Result")

transform_depth = _functorch.get_dynamic_layer_stack_depth

_END_TRANSFORM = {
    _functorch.TransformType.Vmap: _functorch._vmap_decrement_nesting,
    _functorch.TransformType.Grad: _functorch._grad_decrement_nesting,
    _functorch.TransformType.Jvp: _functorch._jvp_decrement_nesting,
    _functorch.TransformType.Functionalize: _functorch._func_decrement_nesting,
}


def is_mapped(x: Any) -> bool:
    """Whether `x` is a tensor with its own values for each example of a vmap."""
    return isinstance(x, torch.Tensor) and _functorch.is_batchedtensor(x)


def lone_vmap_level() -> int | None:
    """The level of the running vmap, or None unless it is the only running transform."""
    if transform_depth() != 1:
        return None
    transform = _functorch.peek_interpreter_stack()
    return transform.level() if transform.key() == _functorch.TransformType.Vmap else None


def innermost_transform() -> tuple[str, int]:
    """The name and level of the innermost running transform, such as ("Vmap", 1), or ("", 0)."""
    transform = _functorch.peek_interpreter_stack()
    return ("", 0) if transform is None else (transform.key().name, transform.level())


def unwrap(x: torch.Tensor, level: int) -> torch.Tensor | None:
    """All examples of `x` along a new first axis, or None if that vmap does not map `x`."""
    # A tensor that a finished `vjp` saved is still in that transform's wrapper.
    examples, axis = _functorch._unwrap_batched(_functorch.unwrap_if_dead(x), level)
    if axis is None:
        return None
    return examples.movedim(axis, 0) if axis else examples


def wrap(examples: torch.Tensor, level: int) -> torch.Tensor:
    """The inverse of `unwrap`."""
    return _functorch._add_batch_dim(examples, 0, level)


def wrap_innermost(examples: torch.Tensor) -> torch.Tensor:
    """`wrap`, for the vmap that is running."""
    return wrap(examples, _functorch.current_level())


def outside_vmap(function: Callable[..., Result], *args: Any) -> Result:
    """Calls `function` on unwrapped tensors, as if the innermost transform were not running."""
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        return function(*args)
    finally:
        _functorch.push_dynamic_layer_stack(layer)


# An autograd.Function that only the innermost `grad` sees. torch.func makes such a class for every
# call of an ordinary one, which takes longer than a small kernel.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction


def apply_in_grad(function: Any, constants: Sequence[Any], tensors: Iterable[torch.Tensor]) -> Any:
    """Applies a SingleLevelFunction, whose forward must do its work through `outside_grad`."""
    transform = _functorch.peek_interpreter_stack()  # The pointer below does not keep it alive.
    lift = _functorch.CGradInterpreterPtr(transform).lift
    with enable_single_level_autograd_function():
        return function.apply(*constants, *[lift(_functorch.unwrap_if_dead(x)) for x in tensors])


def outside_grad(
    function: Callable[[list[torch.Tensor]], Iterable[torch.Tensor]],
    tensors: Iterable[torch.Tensor],
) -> tuple[torch.Tensor, ...]:
    """Calls `function` as if the innermost `grad` were not running. It must return new tensors."""
    transform = _functorch.peek_interpreter_stack()
    level, was_enabled = transform.level(), _functorch.CGradInterpreterPtr(transform).prevGradMode()
    unwrapped = [_functorch._unwrap_for_grad(x, level) for x in tensors]
    with torch.set_grad_enabled(was_enabled), forward_ad._set_fwd_grad_enabled(True):
        results = outside_vmap(function, unwrapped)
    return tuple(_functorch._wrap_for_grad(x, level) for x in results)


def start_vmap(examples: int) -> int:
    """Starts a vmap with independent randomness, until `unwind_to`, and returns its level.

    Unlike `torch.vmap`, this cannot be left in a broken state by an interrupt.
    """
    lazy_load_decompositions()
    return _functorch._vmap_increment_nesting(examples, "different")


def unwind_to(depth: int) -> None:
    """Ends the innermost transforms, until this many are left."""
    # torch 2.11's own function for this pops each transform twice.
    while transform_depth() > depth:
        _END_TRANSFORM[_functorch.peek_interpreter_stack().key()]()


def _key_bits(*names: str) -> int:
    keys = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names]
    return functools.reduce(operator.or_, keys).raw_repr()


_UNUSUAL_KEYS = ~_key_bits(
    *("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"),
    *("ADInplaceOrView", "BackendSelect"),
)


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the tensors' memory holds their values, and no transform or dispatch mode is on.

    Fake, meta, wrapped, lazily negated and lazily zero tensors each have a dispatch key of their
    own, as do the modes.
    """
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        keys |= torch._C._dispatch_keys(x).raw_repr()
    return not keys & _UNUSUAL_KEYS
