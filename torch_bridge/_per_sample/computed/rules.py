"""Rules for the calls that compute a weight from parameters, without any data.

The result always comes from the torch function itself, called once for all examples. A rule only
defines how gradients flow back. It takes that result, and then the function's arguments with an
`Operand` for each tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, operators, tensors
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge._factors.gradients import Gradients, matrix_shape
from torch_bridge._per_sample.computed import pullbacks, statistics
from torch_bridge._per_sample.computed.operands import Operand, new_matrix, uniform_of
from torch_bridge._per_sample.fallback import is_fatal, runs_users_code
from torch_bridge._per_sample.layers.standard import RULES as LAYER_RULES
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.uniform import Uniform

_T: Any = torch.Tensor
Rule = Callable[..., Any]


def _affine(x: Operand, value: torch.Tensor, scale: Any = None, shift: Any = None) -> torch.Tensor:
    """For `value = scale * x + shift`. Each is None, or `[examples or 1, ...]` and broadcasts."""
    scale, shift = (None if y is None else x.in_matrix(y) for y in (scale, shift))
    pull = pullbacks.of_affine(x.matrix, scale, shift)
    return x.result(value, pull, (x.examples(), scale, shift))


def _examples(x: Operand | float, like: Operand) -> torch.Tensor:
    dtype, device = acc_dtype(like.value.dtype), like.value.device
    if isinstance(x, Operand):
        return x.examples().to(device, dtype)
    return torch.full((1,), x, dtype=dtype, device=device)


def _is_full_matrix(x: Any, value: torch.Tensor) -> bool:
    """Whether `x` is a matrix with the result's shape, and the same dtype once widened."""
    if not isinstance(x, Operand) or not x.uniform.matrix:
        return False
    return (x.value.shape, acc_dtype(x.value.dtype)) == (value.shape, acc_dtype(value.dtype))


def _in_order(value: torch.Tensor, a: Any, b: Any) -> tuple[Any, Any] | None:
    """Puts the matrix first, and of two matrices a trained one."""
    if _is_full_matrix(a, value) and (a.is_trained or not _is_full_matrix(b, value)):
        return a, b
    return (b, a) if _is_full_matrix(b, value) else None


def _multiply(value: torch.Tensor, a: Any, b: Any) -> Any:
    if not (pair := _in_order(value, a, b)):
        return NotImplemented
    if isinstance(pair[1], Operand) and a.given is b.given:
        return _power(value, a)
    return _affine(pair[0], value, scale=_examples(pair[1], pair[0]))


def _divide(value: torch.Tensor, a: Any, b: Any) -> Any:
    return (
        _affine(a, value, scale=_examples(b, a) ** -1)
        if _is_full_matrix(a, value)
        else NotImplemented
    )


def _add(value: torch.Tensor, a: Any, b: Any) -> Any:
    if not (pair := _in_order(value, a, b)):
        return NotImplemented
    a, b = pair
    if (
        _is_full_matrix(b, value)
        and len({(x.matrix.shape, x.uniform.transposed) for x in pair}) == 1
    ):
        return a.result(value, pullbacks.of_sum(a.matrix, b.matrix), (a.examples(), b.examples()))
    return _affine(a, value, shift=_examples(b, a))


def _subtract(value: torch.Tensor, a: Any, b: Any) -> Any:
    return (
        _affine(a, value, shift=-_examples(b, a)) if _is_full_matrix(a, value) else NotImplemented
    )


def _elementwise(func: Any, value: torch.Tensor, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_full_matrix(x, value) or any(
        isinstance(y, Operand) for y in (*args, *kwargs.values())
    ):
        return NotImplemented
    pull = pullbacks.of_elementwise(x.matrix, lambda values: func(values, *args, **kwargs))
    return x.result(value, pull, (x.examples(),))


def _power(value: torch.Tensor, x: Any, exponent: Any = 2) -> Any:
    """A square remembers its source, because its sums have a cheaper gradient."""
    result = _elementwise(torch.pow, value, x, exponent)
    if result is not NotImplemented and exponent == 2:
        x.layers.uniform.find(result).matrix.square_of = x.matrix
    return result


def _convert(value: torch.Tensor, x: Any, *_: Any, **__: Any) -> Any:
    """For a cast, or a copy."""
    if not x.uniform.matrix or value.device != x.value.device:
        return NotImplemented
    return x.given if value is x.value else _affine(x, value)


def _reshape(value: torch.Tensor, x: Operand, *_: Any, **__: Any) -> Any:
    if not x.uniform.matrix or x.uniform.transposed or value.dtype != x.value.dtype:
        return NotImplemented
    if tensors.storage_of(value) != tensors.storage_of(x.value):
        pull, sources = pullbacks.of_affine(x.matrix, None, None), (x.examples(), None, None)
        return new_matrix(x.layers, value, x.matrix.shape, False, pull, sources)
    if (
        value is not x.value
        and value.shape == x.value.shape
        and (weight := x.layers.weight(x.given))
    ):
        return x.layers.view(_T.view, x.given, (value.shape,), weight)  # It is still a parameter.
    return _view(x, value, lambda examples: examples.view(len(examples), *value.shape), False)


def _transpose(value: torch.Tensor, x: Operand, *_: Any, **__: Any) -> Any:
    if not x.layers.uniform.find(x.given) or not x.uniform.matrix:
        return NotImplemented  # `Layers.transpose` handles a parameter.
    is_whole = x.uniform.transposed or x.value.shape == x.matrix.shape
    if not is_whole or value.stride() != x.value.stride()[::-1]:
        return NotImplemented
    return _view(x, value, lambda examples: examples.mT, not x.uniform.transposed)


def _view(x: Operand, value: torch.Tensor, view: Rule, transposed: bool) -> torch.Tensor:
    if value is x.value:
        return x.given
    x.uniform.may_unshare = False
    result = x.layers.mapped(view(x.examples())) if x.is_trained else value.detach()
    return x.layers.uniform.note(result, Uniform(value, x.matrix, transposed))


def _product(value: torch.Tensor, a: Any, b: Any) -> Any:
    if not a.uniform.matrix or a.value.ndim != 2:
        return NotImplemented
    if b.value.ndim == 1:
        return statistics.times_vector(value, a, b)
    if not all(x.uniform.matrix and not x.uniform.transposed for x in (a, b)):
        return NotImplemented
    if (a.value.shape, b.value.shape) != (a.matrix.shape, b.matrix.shape):
        return NotImplemented
    pull, shape = pullbacks.of_product(a.matrix, b.matrix), (len(value), value.shape[1])
    return new_matrix(a.layers, value, shape, False, pull, (a.examples(), b.examples()))


def _normalise(
    value: torch.Tensor, x: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: None = None
) -> Any:
    if not _is_full_matrix(x, value) or p != 2 or not (axes := statistics.axes_of(x, dim)):
        return NotImplemented
    return _affine(x, value, scale=statistics.norms(x, axes).clamp_min(eps) ** -1)


def _weight_norm(value: torch.Tensor, v: Any, g: Any, dim: int = 0) -> Any:
    rank = v.value.ndim
    shape = tuple(size if axis == dim else 1 for axis, size in enumerate(v.value.shape))
    if (
        not _is_full_matrix(v, value)
        or not -1 <= dim < rank
        or g.value.shape != (shape if dim >= 0 else ())
    ):
        return NotImplemented
    if not (axes := statistics.axes_of(v, [axis for axis in range(rank) if axis != dim])):
        return NotImplemented
    return _affine(v, value, scale=_examples(g, v).view(-1, *shape) / statistics.norms(v, axes))


def _standardised(
    value: torch.Tensor, x: Any, dims: Sequence[int], eps: float, gain: Any = None, bias: Any = None
) -> Any:
    """A gain or a bias has one number for each slice that is standardised."""
    if not _is_full_matrix(x, value) or not (axes := statistics.axes_of(x, dims)):
        return NotImplemented
    variances, means = statistics.variances_and_means(x, axes)
    scale = (variances + eps).rsqrt()
    if gain is not None:
        scale = scale * _examples(gain, x).view(-1, *means.shape[1:])
    shift = -means * scale
    if bias is not None:
        shift = shift + _examples(bias, x).view(-1, *means.shape[1:])
    return _affine(x, value, scale, shift)


def _batch_norm(value: torch.Tensor, x: Operand, *_: None, **options: Any) -> Any:
    """timm standardises a kernel by batch norm, treating its output channels as an image's."""
    dims = [axis for axis in range(value.ndim) if axis != 1]
    return _standardised(value, x, dims, options["eps"], options["weight"], options["bias"])


def _layer_norm(value: torch.Tensor, x: Operand, shape: Sequence[int], **options: Any) -> Any:
    if options["weight"] is not None or options["bias"] is not None:
        return NotImplemented
    return _standardised(value, x, range(-len(shape), 0), options["eps"])


def _named(names: str) -> list[Any]:
    candidates: list[Any] = [
        getattr(place, name, None) for name in names.split() for place in (torch, _T)
    ]
    return [
        x if callable(x) else x.__get__ for x in candidates if callable(x) or hasattr(x, "__get__")
    ]


# These read only the dtype or the shape of their further operands, which may be an example's.
_READING_ONLY_THE_FIRST = {_T.to, _T.type_as, _T.reshape_as, _T.view_as}
_TRANSPOSES = _named("t T mT H transpose permute")
_PRODUCTS = _named("matmul __matmul__ mm mv")
_ELEMENTWISE = [*_named("abs exp tanh sigmoid relu clamp"), F.softplus]
_RULES: dict[Any, Rule] = {
    **dict.fromkeys(_named("mul multiply"), _multiply),
    **dict.fromkeys(_named("div true_divide"), _divide),
    **dict.fromkeys(_named("add"), _add),
    **dict.fromkeys(_named("sub"), _subtract),
    **dict.fromkeys(_named("square pow __pow__"), _power),
    **{func: functools.partial(_elementwise, func) for func in _ELEMENTWISE},
    **dict.fromkeys(_named("to type_as float double half bfloat16 clone contiguous"), _convert),
    **dict.fromkeys(_named("view view_as reshape reshape_as flatten squeeze unsqueeze"), _reshape),
    **dict.fromkeys(_TRANSPOSES, _transpose),
    **dict.fromkeys(_PRODUCTS, _product),
    F.normalize: _normalise,
    F.batch_norm: _batch_norm,
    F.layer_norm: _layer_norm,
    operators.weight_norm: _weight_norm,
    **statistics.RULES,
}
_WITHOUT_OPTIONS = (_multiply, _divide, _add, _subtract, _power, _product)


@runs_users_code
def _run(layers: Layers, func: Any, *args: Any, **kwargs: Any) -> Any:
    if functorch.transform_depth() != 1 or not (operands := _operands(layers, func, args, kwargs)):
        return NotImplemented
    rule, has_grad = _RULES[func], torch.is_grad_enabled()
    if has_grad and rule is not _reshape and not any(x.is_trained for x in operands.values()):
        return NotImplemented
    # Spectral normalisation iterates on a view of its parameter, without gradients.
    if not has_grad and (rule not in (_transpose, _product) or not functorch.is_mapped(args[0])):
        return NotImplemented

    def call(function: Rule, replace: Rule, *first: Any) -> Any:
        def argument(x: Any) -> Any:
            return replace(operands[id(x)]) if id(x) in operands else x

        return function(
            *first, *map(argument, args), **{name: argument(x) for name, x in kwargs.items()}
        )

    try:
        value = call(func, lambda x: x.value)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        if is_fatal(error):
            raise
        return NotImplemented  # If the call is at fault, it raises again without this rule.
    if not has_grad:
        operands[id(args[0])].uniform.may_unshare = False
        return value
    first = value[0] if isinstance(value, tuple) else value
    if functorch.is_mapped(first) or first.requires_grad or not first.is_floating_point():
        return NotImplemented
    return call(rule, lambda x: x, value)


def _operands(layers: Layers, func: Any, args: Any, kwargs: Any) -> dict[int, Operand] | None:
    """Returns the tensors by id, if all are uniform, one is a matrix, and none is written."""
    if not args or kwargs.get("out") is not None or (kwargs and _RULES[func] in _WITHOUT_OPTIONS):
        return None
    if _RULES[func] in _WITHOUT_OPTIONS and len(args) > 2:
        return None
    if func is F.batch_norm and any(x is not None for x in args[1:]):
        return None
    operands = {}
    for x in args[:1] if func in _READING_ONLY_THE_FIRST else (*args, *kwargs.values()):
        if isinstance(x, torch.Tensor):
            if functorch.is_mapped(x) and id(x) not in layers.known:  # The usual case, made short.
                return None
            operands[id(x)] = x
    uniform_operands = {}
    for key, x in operands.items():
        if not (uniform := uniform_of(layers, x)) or uniform.value.is_complex():
            return None
        uniform_operands[key] = Operand(layers, x, uniform)
    return uniform_operands if any(x.uniform.matrix for x in uniform_operands.values()) else None


@runs_users_code
def _layer(layers: Layers, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer once on a weight that no rule here computed. Its gradients are then formed."""
    given: Any = args[1] if len(args) > 1 else None
    if not (uniform := layers.uniform.find(given)) or given.ndim < 2 or not given.numel():
        return NotImplemented
    if layers.matrix(given, given.ndim):
        return NotImplemented
    dtype, shape = given.dtype, given.shape

    def pull(grads: Gradients) -> list[torch.Tensor]:
        return [grads.formed().view(-1, *shape).to(dtype)]

    value, sources = uniform.value.clone(), [layers.of_all_examples(given)]
    weight = new_matrix(layers, value, matrix_shape(value), False, pull, sources)
    return LAYER_RULES[func](layers, func, args[0], weight, *args[2:], **kwargs)


RULES: dict[Any, Rule] = dict.fromkeys(_RULES, _run)
# These are for the calls that a layer's own rule has declined.
OF_FORMED_WEIGHTS: dict[Any, Rule] = dict.fromkeys((F.linear, F.conv1d, F.conv2d, F.conv3d), _layer)
