"""Other forms of the operators that vmap has no rule for, and would run once for each example."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, operators
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.layers import grouped

_T: Any = torch.Tensor
_CHANNELS_LAST_RANKS: dict[Any, int] = {torch.channels_last: 4, torch.channels_last_3d: 5}
# vmap has a rule only for the version of each that is not in place.
_WITHOUT_IN_PLACE_RULE = """addbmm addcdiv addcmul addmm addmv addr baddbmm clamp clip cumprod
    cumsum eq floor_divide fmod ge gt index_copy le lerp lt ne remainder scatter square tril triu"""


def _by_copying(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a rule for the in-place version of a method."""

    @runs_users_code
    def in_place(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not functorch.is_mapped(x):
            return func(x, *args, **kwargs)
        # The backward pass may need the values from before the write.
        is_recorded = torch.is_grad_enabled() and x.is_floating_point()
        before = x.clone() if is_recorded else x
        return x.copy_(rule(getattr(_T, func.__name__[:-1]), before, *args, **kwargs))

    return in_place


@runs_users_code
def _call(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


@runs_users_code
def _masked_fill(func: Any, input: torch.Tensor, mask: torch.Tensor, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.ndim:
        return func(input, mask, value)
    return torch.where(mask, value.to(input), input)


@runs_users_code
def _masked_fill_in_place(func: Any, input: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.ndim:
        return func(input, mask, value)
    return input.copy_(_masked_fill(func, input, mask, value))


@runs_users_code
def _masked_scatter(func: Any, input: torch.Tensor, mask: torch.Tensor, source: Any) -> Any:
    """This is how a vision-language model puts an image's features among its tokens."""
    input, mask = torch.broadcast_tensors(input, mask)
    if not source.numel() and not torch.func.debug_unwrap(mask).any():
        return input.clone()
    if not input.ndim or not source.numel() or source.dtype != input.dtype:
        return func(input, mask, source)
    width = input.shape[-1]
    if mask.stride(-1) == 0 and source.numel() % width == 0:  # The mask chooses whole rows.
        mask, source = mask[..., :1], source.reshape(-1, width)
    else:
        source = source.reshape(-1, 1)
    positions = (mask.flatten().cumsum(0) - 1) * mask.flatten()
    return torch.where(mask, source[positions].view(input.shape), input)


@runs_users_code
def _weight_norm(func: Any, v: torch.Tensor, g: torch.Tensor, dim: int = 0) -> torch.Tensor:
    axes = [axis for axis in range(v.ndim) if axis != dim]
    if dim < -1 or not axes:
        return func(v, g, dim)
    dtype = torch.promote_types(v.dtype, torch.float32)
    norms = torch.linalg.vector_norm(v, dim=axes, keepdim=True, dtype=dtype)
    return (v * (g / norms)).to(v.dtype)


def _mean_if_global(axes: int) -> Callable[..., Any]:
    """torch takes the mean too, and then changes its strides in place."""

    @runs_users_code
    def pool(func: Any, input: torch.Tensor, output_size: Any) -> torch.Tensor:
        sizes = output_size if isinstance(output_size, tuple | list) else [output_size]
        if input.ndim - axes not in (1, 2) or any(size != 1 for size in sizes):
            return func(input, output_size)
        return input.mean(tuple(range(-axes, 0)), keepdim=True)

    return pool


@runs_users_code
def _isin(func: Any, elements: Any, test_elements: Any, **options: Any) -> torch.Tensor:
    """Models look for a few special tokens this way."""
    if not functorch.is_mapped(elements) or torch.as_tensor(test_elements).numel() > 64:
        return func(elements, test_elements, **options)
    candidates = torch.as_tensor(test_elements, device=elements.device).flatten()
    return (elements[..., None] == candidates).any(-1) ^ options.get("invert", False)


@runs_users_code
def _attention(
    func: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **options: Any
) -> torch.Tensor:
    """torch's own CPU attention, for unconverted models. The examples join its batch axis."""
    given, level = (
        [x for x in (query, key, value, attn_mask) if x is not None],
        functorch.lone_vmap_level(),
    )
    is_usual = all(x.ndim == 4 and len(x) == len(query) for x in given[:3])
    is_usual = is_usual and all(
        type(x) is torch.Tensor and x.is_cpu and 2 <= x.ndim <= 4 for x in given
    )
    if level is None or not is_usual or not functorch.is_mapped(query):
        return func(query, key, value, attn_mask, *rest, **options)
    leading = cast(torch.Tensor, functorch.unwrap(query, level)).shape[:2]

    @runs_users_code
    def joined(x: torch.Tensor | None) -> torch.Tensor | None:
        if x is None:
            return None
        x = x[(None,) * (4 - x.ndim)]
        examples = functorch.unwrap(x, level)
        return (x if examples is None else examples).expand(*leading, *x.shape[1:]).flatten(0, 1)

    call = functools.partial(func, *map(joined, (query, key, value, attn_mask)), *rest, **options)
    return functorch.wrap(functorch.outside_vmap(call).unflatten(0, leading), level)


@runs_users_code
def _in_memory_format(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """vmap does not know the channels-last formats."""
    if _CHANNELS_LAST_RANKS.get(kwargs.get("memory_format")) != x.ndim or not functorch.is_mapped(
        x
    ):
        return func(x, *args, **kwargs)
    del kwargs["memory_format"]
    if func is _T.is_contiguous:
        return x.movedim(1, -1).is_contiguous()
    result = x if func is _T.contiguous else func(x, *args, **kwargs)
    return result.movedim(1, -1).contiguous().movedim(-1, 1)


@runs_users_code
def _group_norm(func: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """For channels-last strides, as attention leaves them in a U-Net, vmap's rule raises."""
    return func(input.contiguous(), *args, **kwargs)


@runs_users_code
def _kl_div(func: Any, input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor:
    reduction = options.get("reduction")
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if is_legacy or reduction not in ("batchmean", "sum", "none") or not input.ndim:
        return func(input, target, **options)
    if options.get("log_target"):
        terms = target.exp() * (target - input)
    else:
        terms = torch.xlogy(target, target) - target * input
    if reduction == "none":
        return terms
    return terms.sum() / len(input) if reduction == "batchmean" else terms.sum()


@runs_users_code
def _data(func: Any, x: torch.Tensor) -> torch.Tensor:
    return x.detach() if functorch.is_mapped(x) else func(x)


RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(_T, f"{name}_"): _by_copying(_call) for name in _WITHOUT_IN_PLACE_RULE.split()},
    **dict.fromkeys((torch.masked_fill, _T.masked_fill), _masked_fill),
    _T.masked_fill_: _masked_fill_in_place,
    **dict.fromkeys((torch.masked_scatter, _T.masked_scatter), _masked_scatter),
    _T.masked_scatter_: _by_copying(_masked_scatter),
    operators.weight_norm: _weight_norm,
    F.adaptive_avg_pool1d: _mean_if_global(1),
    F.adaptive_avg_pool2d: _mean_if_global(2),
    F.adaptive_avg_pool3d: _mean_if_global(3),
    torch.isin: _isin,
    **dict.fromkeys((_T.contiguous, _T.is_contiguous, _T.to, _T.clone), _in_memory_format),
    F.group_norm: _group_norm,
    F.kl_div: _kl_div,
    _T.data.__get__: _data,
    **grouped.RULES,
    F.scaled_dot_product_attention: _attention,
}
