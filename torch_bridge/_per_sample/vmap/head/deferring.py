"""Rules for the calls that return deferred logits: a large head, and operations on its output.

A rule takes the microbatch's `DeferredHeads`, the torch function and that function's arguments. If
it returns NotImplemented, the logits are materialised and the call runs as usual. A rule learns a
result's shape and dtype from torch, by making the same call on a tiny stand-in.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, tensors
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._factors.hardware import hardware_of
from torch_bridge._per_sample.layers.weight import ABSENT, Weight, as_autocast_would
from torch_bridge._per_sample.vmap import indexing
from torch_bridge._per_sample.vmap.head.logits import DeferredHeads, Logits, Recipe

_T: Any = torch.Tensor
_LEAST_VOCABULARY = 1 << 14
_LEAST_GROWTH = 4  # A head's output is more than this many times as wide as its input.
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def has_a_narrow_weight(args: Any) -> bool:
    """Whether the weight is too small for a head. This quickly rules out most linear layers."""
    is_parameter = len(args) > 1 and type(args[1]) is torch.nn.Parameter
    return is_parameter and max((0, *args[1].shape)) < _LEAST_VOCABULARY


def recipe_of_head(heads: DeferredHeads, x: Any, matrix: Any, bias: Any) -> Recipe | None:
    """Returns None unless `F.linear(x, matrix, bias)` is a large head on an example's tokens."""
    return _recipe_of_head(heads, x, matrix, bias, is_flipped=False)


def _recipe_of_head(
    heads: DeferredHeads, x: Any, matrix: Any, bias: Any, is_flipped: bool
) -> Recipe | None:
    if not isinstance(matrix, _T) or matrix.ndim != 2:
        return None
    vocabulary, width = matrix.shape[:: -1 if is_flipped else 1]
    if vocabulary < _LEAST_VOCABULARY or not 1 < width < vocabulary / _LEAST_GROWTH:
        return None
    if type(x) is not _T or not functorch.is_mapped(x) or x.shape[-1:] != (width,):
        return None
    logits = heads.layers.of_all_examples(x).numel() // width * vocabulary
    if logits <= hardware_of(x).head_tile or x.device.type not in ("cpu", "cuda"):
        return None
    bias = _copied_if_constant(heads, bias)
    weight, offset = _weight(heads, matrix), _weight(heads, bias)
    if not weight or not offset or (bias is not None and bias.shape != (vocabulary,)):
        return None
    weight = weight.flipped() if is_flipped else weight
    if weight.transposed and weight.gradients:
        return None
    operands = [y for y in (x, matrix, bias) if y is not None]
    dtypes = {as_autocast_would(y.new_empty(0)).dtype for y in operands}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) not in _DTYPES:
        return None
    if any(y.device != x.device for y in operands):
        return None
    inputs = x.to(dtype, copy=True)  # The loss may write into `x` before it reads the logits.
    version = None if heads.layers.weight(matrix) else tensors.version_of(weight.value)
    return Recipe(inputs, x.ndim - 1, weight, offset, weight_version=version)


def _weight(heads: DeferredHeads, given: Any) -> Weight | None:
    """Accepts a plain parameter, or a constant such as a reference model's weight."""
    if weight := heads.layers.weight(given):
        return weight if weight.subclass is None else None
    if type(given) not in (_T, torch.nn.Parameter) or functorch.is_mapped(given):
        return None
    if given.layout != torch.strided or (given.requires_grad and torch.is_grad_enabled()):
        return None
    return Weight(given.detach())


def _copied_if_constant(heads: DeferredHeads, bias: Any) -> Any:
    """Copies a bias that is no parameter, since the loss may change it before using the logits."""
    is_constant = not heads.layers.weight(bias) and _weight(heads, bias)
    return bias.detach().clone() if is_constant else bias


def _linear(heads: DeferredHeads, func: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    if not (recipe := recipe_of_head(heads, input, weight, bias)):
        return NotImplemented
    bias = bias if heads.layers.weight(bias) else recipe.bias.value  # A constant was copied.
    return heads.defer(recipe, recipe.inputs.dtype, (func, (recipe.inputs, weight, bias), {}))


def _matmul(heads: DeferredHeads, func: Any, *operands: Any, **rest: Any) -> Any:
    if rest or len(operands) != 2:
        return NotImplemented
    if not (recipe := _recipe_of_head(heads, *operands, None, is_flipped=True)):
        return NotImplemented
    return heads.defer(recipe, recipe.inputs.dtype, (func, (recipe.inputs, operands[1]), {}))


def result_dtype(func: Any, logits: Logits, *args: Any, **kwargs: Any) -> torch.dtype | None:
    """Returns the call's result dtype, or None if it moves or casts the logits in other ways.

    Only the logits' own dtype and a widening to float32 are supported.
    """
    result = func(_tiny_like(logits), *args, **kwargs)
    if not isinstance(result, _T) or result.device != logits.device or result.dtype not in _DTYPES:
        return None
    return result.dtype if result.dtype in (logits.dtype, acc_dtype(logits.dtype)) else None


def _tiny_like(logits: Logits) -> torch.Tensor:
    return torch.zeros([1] * logits.ndim, dtype=logits.dtype, device=logits.device)


def _elementwise(change: Callable[..., Recipe | None]) -> Callable[..., Any]:
    """Returns a rule for a function that keeps the shape, and so changes the recipe."""

    def rule(heads: DeferredHeads, func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, _T) for x in (*args, *kwargs.values())):
            return NotImplemented
        recipe = change(logits.recipe, *args, **kwargs)
        if not recipe or not (dtype := result_dtype(func, logits, *args, **kwargs)):
            return NotImplemented
        return heads.defer(recipe, dtype, (func, (logits, *args), kwargs))

    return rule


_copy = _elementwise(lambda recipe, *_, **__: recipe)


def _cast(heads: DeferredHeads, func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
    """A cast that changes nothing returns its operand, with its gradient even under `no_grad`."""
    if any(isinstance(x, _T) for x in (*args, *kwargs.values())) or "memory_format" in kwargs:
        return NotImplemented
    if func(single := _tiny_like(logits), *args, **kwargs) is single:
        return logits
    return _copy(heads, func, logits, *args, **kwargs)


def _contiguous(heads: DeferredHeads, func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
    """Declines under `no_grad`, where a copy loses its gradient and a no-op does not."""
    if logits.recipe.requires_grad and not torch.is_grad_enabled():
        return NotImplemented
    return _copy(heads, func, logits, *args, **kwargs)


def _times(recipe: Recipe, factor: Any = None, /, *others: Any, **options: Any) -> Recipe | None:
    if others or options or type(factor) not in (int, float) or not math.isfinite(factor):
        return None
    if not factor:
        return None
    if recipe.times_log_softmax is not None:
        return recipe._replace(times_log_softmax=recipe.times_log_softmax * factor)
    if recipe.cap is not None:
        return recipe._replace(cap=recipe.cap * factor)
    return recipe._replace(scale=recipe.scale * factor)


def _divided(recipe: Recipe, divisor: Any = None, /, *others: Any, **options: Any) -> Recipe | None:
    is_number = type(divisor) in (int, float) and divisor
    return _times(recipe, 1 / divisor, *others, **options) if is_number else None


def _tanh(recipe: Recipe, **_: Any) -> Recipe | None:
    is_linear = recipe.cap is None and recipe.times_log_softmax is None
    return recipe._replace(cap=1.0) if is_linear else None


def _log_softmax(recipe: Recipe, dim: Any = None, *_: Any, **__: Any) -> Recipe | None:
    is_first = recipe.times_log_softmax is None and is_vocabulary_axis(recipe, dim)
    return recipe._replace(times_log_softmax=1.0) if is_first else None


def is_vocabulary_axis(recipe: Recipe, dim: Any) -> bool:
    return type(dim) is int and dim in (recipe.axis, recipe.axis - recipe.inputs.ndim)


def _add_bias(heads: DeferredHeads, func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
    recipe: Recipe = logits.recipe
    if kwargs or len(args) != 1 or not isinstance(given := args[0], _T) or given.ndim > logits.ndim:
        return NotImplemented
    is_bare = (recipe.scale, recipe.cap, recipe.times_log_softmax) == (1, None, None)
    if not is_bare or recipe.bias is not ABSENT or recipe.axis != logits.ndim - 1:
        return NotImplemented
    if given.shape[-1:] != logits.shape[-1:] or given.numel() != logits.shape[-1]:
        return NotImplemented
    given = _copied_if_constant(heads, given)
    if not (bias := _weight(heads, given)) or given.device != logits.device:
        return NotImplemented
    if bias.gradients and given.ndim > 1:
        return NotImplemented
    if not (
        dtype := result_dtype(func, logits, torch.zeros(1, dtype=given.dtype, device=given.device))
    ):
        return NotImplemented
    bias = bias if given.ndim == 1 else Weight(bias.value.flatten())
    return heads.defer(recipe._replace(bias=bias), dtype, (func, (logits, given), {}))


def _reshape(heads: DeferredHeads, func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
    recipe: Recipe = logits.recipe
    if recipe.axis != logits.ndim - 1 or not _are_plain_values((args, list(kwargs.values()))):
        return NotImplemented
    stand_in = torch.empty((), device="cpu").expand(logits.shape)
    if (reshaped := func(stand_in, *args, **kwargs)) is stand_in:  # As in `_cast`.
        return logits
    if (shape := reshaped.shape)[-1:] != logits.shape[-1:]:
        return NotImplemented
    inputs = recipe.inputs.reshape(*shape[:-1], recipe.inputs.shape[-1])
    recipe = recipe._replace(inputs=inputs, axis=len(shape) - 1)
    return heads.defer(recipe, logits.dtype, (func, (logits, *args), kwargs))


def _view(heads: DeferredHeads, func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
    """The rule for views that keep the vocabulary axis. A stand-in's strides show where it goes."""
    recipe: Recipe = logits.recipe
    if func is _T.__getitem__:
        is_plain = indexing.is_basic(args[0]) and not indexing.has_tensor_in_a_slice(args[0])
    else:
        is_plain = _are_plain_values((args, list(kwargs.values())))
    if not is_plain:
        return NotImplemented
    vocabulary = logits.shape[recipe.axis]
    strides = [int(axis == recipe.axis) for axis in range(logits.ndim)]
    stand_in = torch.empty(vocabulary, device="cpu").as_strided(logits.shape, strides)
    is_single = isinstance(views := func(stand_in, *args, **kwargs), _T)
    forms = [list(zip(x.shape, x.stride(), strict=True)) for x in ([views] if is_single else views)]
    if not all((vocabulary, 1) in form and all(n for n, _ in form) for form in forms):
        return NotImplemented
    inputs, call = func(recipe.inputs, *args, **kwargs), (func, (logits, *args), kwargs)
    recipes = [
        recipe._replace(inputs=x, axis=form.index((vocabulary, 1)))
        for x, form in zip([inputs] if is_single else inputs, forms, strict=True)
    ]
    if is_single:
        return heads.defer(recipes[0], logits.dtype, call)
    return tuple(heads.defer(x, logits.dtype, call, i) for i, x in enumerate(recipes))


def _are_plain_values(x: Any) -> bool:
    return all(map(_are_plain_values, x)) if isinstance(x, tuple | list) else type(x) is int


def _functions_named(names: str) -> list[Any]:
    candidates = (getattr(place, x, None) for x in names.split() for place in (torch, _T, F))
    return list(filter(callable, candidates))


HEADS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    **dict.fromkeys(_functions_named("matmul __matmul__"), _matmul),
}
# The first argument of these is deferred logits.
RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_functions_named("float to type"), _cast),
    **dict.fromkeys(_functions_named("contiguous"), _contiguous),
    **dict.fromkeys(_functions_named("clone"), _copy),
    **dict.fromkeys(_functions_named("detach"), _elementwise(Recipe.detached)),
    **dict.fromkeys(_functions_named("mul __rmul__"), _elementwise(_times)),
    **dict.fromkeys(_functions_named("div true_divide"), _elementwise(_divided)),
    **dict.fromkeys(_functions_named("neg"), _elementwise(lambda x: _times(x, -1))),
    **dict.fromkeys(_functions_named("tanh"), _elementwise(_tanh)),
    **dict.fromkeys(_functions_named("log_softmax"), _elementwise(_log_softmax)),
    **dict.fromkeys(_functions_named("add"), _add_bias),
    **dict.fromkeys(_functions_named("view reshape flatten"), _reshape),
    **dict.fromkeys(
        _functions_named(
            "__getitem__ transpose permute movedim squeeze unsqueeze chunk split unbind"
        ),
        _view,
    ),
}
