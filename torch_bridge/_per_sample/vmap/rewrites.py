"""Rules that run a call under vmap, but only for some arguments, or after rewriting it.

A rule takes the torch function and its arguments. If it returns NotImplemented, the call takes the
slow path.
"""

import numbers
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._compat import functorch, pytree
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers.weight import as_autocast_would, is_autocasting

Rule = Callable[..., Any]

_T: Any = torch.Tensor
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
# A transposed convolution has `output_padding` in place of `dilation`.
_CONVOLUTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def only_if(is_proved: Callable[..., Any], rule: Rule | None = None) -> Rule:
    """Returns a rule for the arguments that `is_proved` accepts."""

    @runs_users_code
    def limited(func: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_proved(*args, **kwargs):
            return NotImplemented
        return rule(func, *args, **kwargs) if rule else func(*args, **kwargs)

    return limited


def tensors_in(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]


def have_axes(*args: Any, **kwargs: Any) -> bool:
    """Whether no tensor is 0-dim or empty, and no list of axes is empty.

    Some batching rules mistake the example axis of a 0-dim tensor for its own. They also take an
    empty list of axes to mean all axes, which torch does not always do.
    """
    if any(type(x) in (tuple, list) and not x for x in (*args, *kwargs.values())):
        return False
    return all(x.ndim and x.numel() for x in tensors_in(args, kwargs))


def have_one_dtype(*args: Any, **kwargs: Any) -> bool:
    return len({x.dtype for x in tensors_in(args, kwargs)}) == 1


@runs_users_code
def with_type_promotion(func: Any, a: Any, b: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    """Promotes two operands first. A 0-dim tensor has lower priority, but not under vmap."""
    if b is None:
        return func(a, **kwargs) if have_one_dtype(a, **kwargs) else NotImplemented
    if isinstance(b, _T) and isinstance(a, _T) and a.dtype != b.dtype and not (a.ndim and b.ndim):
        dtype = torch.result_type(a, b)
        is_narrow = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.int64)
        if is_narrow and getattr(func, "__name__", None) not in ("add", "sub"):
            return NotImplemented  # A true division would not wrap the wider integer.
        a, b = a.to(dtype), b.to(dtype)
    return func(a, b, *args, **kwargs)


def _is_number_or_count(x: Any) -> bool:
    """A count is a 0-dim tensor of integers, such as `mask.sum()`."""
    if isinstance(x, _T):
        return not (x.ndim or x.is_floating_point() or x.is_complex())
    return isinstance(x, numbers.Real)


@runs_users_code
def multiply_or_divide(func: Any, a: Any, b: Any = None, /, **kwargs: Any) -> Any:
    """Multiplies or divides. torch keeps a scalar factor in float32, where vmap would round it."""
    b = kwargs.pop("other", None) if b is None else b
    if isinstance(a, _T) and a.ndim and b is not None:
        if not isinstance(b, _T) or b.ndim:
            return func(a, b, **kwargs)
        if a.dtype != b.dtype and (dtype := torch.result_type(a, b)) in _SIXTEEN_BITS:
            return func(a.float(), b.float(), **kwargs).to(dtype)
    elif isinstance(a, _T) and a.dtype in _SIXTEEN_BITS and _is_number_or_count(b):
        return func(a.float(), b, **kwargs).to(a.dtype)
    return with_type_promotion(func, a, b, **kwargs)


@runs_users_code
def multiply_or_divide_in_place(func: Any, x: torch.Tensor, /, other: Any, **kwargs: Any) -> Any:
    """vmap would round an example's own count to the 16 bits of `x`."""
    is_count = x.dtype in _SIXTEEN_BITS and isinstance(other, _T) and _is_number_or_count(other)
    return func(x, other.float() if is_count else other, **kwargs)


@runs_users_code
def number_over_tensor(func: Any, x: torch.Tensor, other: Any) -> Any:
    """torch computes `other / x` as `x.reciprocal() * other`, so it promotes only afterwards."""
    return multiply_or_divide(torch.mul, x.reciprocal(), other)


@runs_users_code
def extremum(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch splits the gradient of `x.max()` evenly among ties, but vmap gives it all to one."""
    if args or kwargs or not x.is_floating_point() or not x.numel():
        return with_type_promotion(func, x, *args, **kwargs)
    flat, is_max = x.flatten(), func in (torch.max, _T.max)
    # With a NaN, all of amax's gradient would be NaN. torch treats the NaNs as the ties.
    others = flat.masked_fill(is_nan := flat.isnan(), 0)
    mean_of_nans = flat.where(is_nan, 0).sum(dtype=x.dtype) / is_nan.sum().clamp(min=1)
    return mean_of_nans.where(is_nan.any(), others.amax(0) if is_max else others.amin(0))


@runs_users_code
def where(func: Any, *args: Any) -> Any:
    if len(args) != 3:
        return NotImplemented
    a, condition, b = args if func is _T.where else (args[1], args[0], args[2])
    return with_type_promotion(lambda a, b: torch.where(condition, a, b), a, b)


@runs_users_code
def with_autocast(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Casts a product's operands as autocast would, since vmap may decompose it before autocast."""
    args = tuple(map(as_autocast_would, args))
    kwargs = {name: as_autocast_would(x) for name, x in kwargs.items()}
    is_proved = have_axes(*args, **kwargs) and have_one_dtype(*args, **kwargs)
    return func(*args, **kwargs) if is_proved else NotImplemented


@runs_users_code
def convolution(func: Any, *args: Any, **kwargs: Any) -> Any:
    """vmap runs weights that differ by example as one grouped convolution.

    oneDNN's strided bfloat16 kernel reads channels in pairs. If a group has an odd number, it
    multiplies the next group's first channel by zero, which would pass one example's NaN to its
    neighbour. So that case runs in float32.
    """
    given = dict(zip(_CONVOLUTION_ARGUMENTS, args, strict=False)) | kwargs
    weight, stride, groups = given["weight"], given.get("stride", 1), given.get("groups", 1)
    is_strided = set(stride if isinstance(stride, tuple | list) else [stride]) != {1}
    is_odd = weight.shape[1] % 2 or weight.shape[0] // max(groups, 1) % 2
    if not (is_strided and is_odd and functorch.is_mapped(weight)):
        return with_autocast(func, *args, **kwargs)

    def in_float32(*args: Any, **kwargs: Any) -> torch.Tensor:
        if tensors_in(args, kwargs)[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        args, kwargs = pytree.tree_map_only(_T, _T.float, (args, kwargs))
        with torch.autocast(weight.device.type, enabled=False):
            return func(*args, **kwargs).bfloat16()

    return with_autocast(in_float32, *args, **kwargs)


@runs_users_code
def matmul(func: Any, a: torch.Tensor, b: torch.Tensor) -> Any:
    """vmap would turn a product with a vector into one that autocast treats differently."""
    if a.ndim > 1 and b.ndim > 1:
        return with_autocast(func, a, b)
    if func not in (torch.matmul, _T.matmul, _T.__matmul__) or not (a.ndim and b.ndim):
        return NotImplemented
    out = with_autocast(func, a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    if out is NotImplemented:
        return out
    return out.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


@runs_users_code
def dot(func: Any, a: torch.Tensor, b: torch.Tensor) -> Any:
    """vmap would turn a dot product into a matrix product, which autocast runs in 16 bits."""
    if a.ndim != 1 or a.shape != b.shape or a.dtype != b.dtype or not a.is_floating_point():
        return NotImplemented
    dtype = torch.promote_types(a.dtype, torch.float32)
    return (a.to(dtype) * b.to(dtype)).sum().to(a.dtype)


@runs_users_code
def activation(func: Any, input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    """The rule for the activations that vmap cannot run in place."""
    return input.copy_(func(input.clone())) if inplace else func(input)


def by_copying(rule: Rule | None) -> Rule:
    """Returns a rule for an in-place method, given the rule for its out-of-place variant."""

    @runs_users_code
    def in_place(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        variant = getattr(_T, func.__name__[:-1])
        # The backward pass may need the values from before the write.
        before = x.clone() if torch.is_grad_enabled() and x.is_floating_point() else x
        result = (
            rule(variant, before, *args, **kwargs) if rule else variant(before, *args, **kwargs)
        )
        if result is NotImplemented or (result.shape, result.dtype) != (x.shape, x.dtype):
            return NotImplemented
        return x.copy_(result)

    return in_place


@runs_users_code
def masked_fill(func: Any, input: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return func(input, mask, value)
    if value.ndim or mask.dtype != torch.bool:
        return NotImplemented
    return torch.where(mask, value.to(input), input)


@runs_users_code
def masked_fill_in_place(func: Any, input: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return func(input, mask, value)
    result = masked_fill(func, input, mask, value)
    return result if result is NotImplemented else input.copy_(result)


@runs_users_code
def masked_scatter(func: Any, input: torch.Tensor, mask: torch.Tensor, source: Any) -> Any:
    """Gathers instead. Vision-language models use it to put image features among the tokens."""
    input, mask = torch.broadcast_tensors(input, mask)
    if not source.numel() and not torch.func.debug_unwrap(mask).any():  # There is no image.
        return input.clone()
    if not input.ndim or not source.numel() or source.dtype != input.dtype or not input.numel():
        return NotImplemented
    width = input.shape[-1]
    if mask.stride(-1) == 0 and source.numel() % width == 0:  # The mask chooses whole rows.
        mask, source = mask[..., :1], source.reshape(-1, width)
    else:
        source = source.reshape(-1, 1)
    positions = (mask.flatten().cumsum(0) - 1) * mask.flatten()
    return torch.where(mask, source[positions].view(input.shape), input)


@runs_users_code
def weight_norm(func: Any, v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> Any:
    axes = [axis for axis in range(v.ndim) if axis != dim]
    shape = tuple(size if axis == dim else 1 for axis, size in enumerate(v.shape))
    if dim < -1 or not axes or g.shape != (shape if dim >= 0 else ()):
        return NotImplemented
    dtype = torch.promote_types(v.dtype, torch.float32)
    if v.dtype != g.dtype or (v.dtype != dtype and is_autocasting(v)):
        return NotImplemented
    norms = torch.linalg.vector_norm(v, dim=axes, keepdim=True, dtype=dtype)
    return (v * (g / norms)).to(v.dtype)


@runs_users_code
def contiguous(func: Any, x: torch.Tensor, **options: Any) -> Any:
    """Always returns a new object for a mapped tensor, because a loop might have made a copy."""
    if (result := func(x, **options)) is not x or (level := functorch.lone_vmap_level()) is None:
        return result
    examples = functorch.unwrap(x, level)
    return x if examples is None else functorch.wrap(examples, level)


def of_all_examples(func: Any, x: torch.Tensor) -> Any:
    """Reads an autograd flag from the unwrapped tensor, because vmap's wrapper has none."""
    return func(torch.func.debug_unwrap(x))


@runs_users_code
def set_requires_grad(func: Any, x: torch.Tensor, requires_grad: bool = True) -> Any:
    """Sets the flag on the unwrapped tensor, as `enable_input_require_grads` and peft need."""
    examples = torch.func.debug_unwrap(x)
    if examples.requires_grad != requires_grad:
        examples.requires_grad = requires_grad
    return x if func is _T.requires_grad_ else None


def data(func: Any, x: torch.Tensor) -> Any:
    """vmap refuses `.data`. Unlike `detach`, it gives the result its own version counter."""
    if (level := functorch.lone_vmap_level()) is None:
        return NotImplemented
    return functorch.wrap(functorch.outside_vmap(func, functorch.unwrap(x, level)), level)
