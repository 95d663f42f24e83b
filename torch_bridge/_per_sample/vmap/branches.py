"""Lets a loss read values into Python, and use shapes that depend on data, under vmap.

vmap refuses both, because the examples could differ. Where they agree, going on is exact. Where
they do not, the microbatch is given up, and each group of examples that agree is run by itself.
A rule takes the `Agreement`, the torch function, and that function's arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, pytree
from torch_bridge._per_sample.fallback import (
    DATA_DEPENDENT_BRANCH,
    DATA_DEPENDENT_SHAPE,
    READ_INTO_PYTHON,
    NeedsLoopError,
    runs_users_code,
)
from torch_bridge._per_sample.vmap.agreement import Agreement
from torch_bridge._per_sample.vmap.indices import (
    is_advanced,
    is_mapped_integer,
    parts_of,
    select,
    without_misplaced_masks,
)
from torch_bridge._per_sample.vmap.ragged import Ragged, for_each_example

_T: Any = torch.Tensor
# Words in the errors with which vmap refuses a call that depends on its operands' values.
_REFUSALS = (
    *(".item()", "data-dependent control flow", "generate a fallback", "num_classes"),
    "torch.allclose",
    *("dynamic shape", "differently shaped", "stack expects each tensor to be equal size"),
)


def can_recover(error: Exception) -> bool:
    return not isinstance(error, NeedsLoopError) and any(x in str(error) for x in _REFUSALS)


@runs_users_code
def recover(agreement: Agreement, func: Any, args: Any, kwargs: Any) -> Any:
    """Returns the result of a call that vmap has refused."""
    if func is _T.__getitem__:
        return func(args[0], _static_index(agreement, args[1]))
    if func in (torch.nonzero, _T.nonzero, torch.argwhere, _T.argwhere, torch.where) and args:
        as_tuple = func is torch.where or kwargs.get("as_tuple", False)
        return _nonzero(agreement, args[0], args[0], as_tuple)
    if func in (torch.masked_select, _T.masked_select) and not kwargs:
        x, mask = torch.broadcast_tensors(*args)
        return x[_nonzero(agreement, mask, args[1], as_tuple=True)]
    leaves = pytree.tree_leaves((args, kwargs))
    if not any(map(is_mapped_integer, leaves)):
        agreement.require_not_random(leaves)
        return for_each_example(agreement, func, args, kwargs)
    args, kwargs = pytree.tree_map(functools.partial(_static_size, agreement), (args, kwargs))
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if not can_recover(error):
            raise
    return recover(agreement, func, args, kwargs)


@runs_users_code
def assign(agreement: Agreement, x: torch.Tensor, index: Any, value: Any) -> None:
    """Does `x[index] = value`."""
    if not functorch.is_mapped(x):
        x[_static_index(agreement, index)] = value
        return
    if _is_mapped_mask(index) and index.shape == x.shape[: index.ndim]:
        inner = x.ndim - index.ndim
        if getattr(value, "ndim", 0) <= inner:  # The chosen rows get one value, however many.
            value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
            x.copy_(torch.where(index.reshape(*index.shape, *[1] * inner), value, x))
            return
    index = _static_index(agreement, index)
    advanced = [i for i, part in enumerate(index) if is_advanced(part)]
    is_simple = len(advanced) == 1 and not functorch.is_mapped(index[advanced[0]])
    is_one_value = not getattr(value, "ndim", 0) and len(advanced) == 1
    if is_simple or is_one_value or advanced == list(range(len(advanced))):
        x[index] = value
        return
    # For other indices, vmap mixes up the axes of `value`, and where they are equally long it
    # gives no error.
    positions, rest = select(torch.arange(x.numel(), device=x.device).view(x.shape), index)
    positions = positions[rest]
    value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    while value.ndim > positions.ndim and len(value) == 1:
        value = value[0]
    x.copy_(x.flatten().index_put((positions,), value).view(x.shape))


@runs_users_code
def _truth(agreement: Agreement, func: Any, x: torch.Tensor) -> Any:
    return func(agreement.common_value(x.bool(), x, DATA_DEPENDENT_BRANCH))


@runs_users_code
def _python_value(agreement: Agreement, func: Any, x: torch.Tensor) -> Any:
    return func(agreement.common_value(x, x, READ_INTO_PYTHON))


@runs_users_code
def _repeat_interleave(agreement: Agreement, func: Any, *args: Any, **kwargs: Any) -> Any:
    repeats = kwargs.get("repeats", args[:2][-1] if args else None)
    if not functorch.is_mapped(repeats):
        return func(*args, **kwargs)
    agreement.require_not_random([repeats])
    return for_each_example(agreement, func, args, kwargs)


@runs_users_code
def _narrow(agreement: Agreement, func: Any, *args: Any, **kwargs: Any) -> Any:
    """vmap has no rule for a start that is a tensor."""
    bounds = [int(_static_size(agreement, x)) for x in args[2:]]
    return func(*args[:2], *bounds, **kwargs)


@runs_users_code
def _in_a_loop(agreement: Agreement, func: Any, *args: Any, **kwargs: Any) -> Any:
    return for_each_example(agreement, func, args, kwargs)


@runs_users_code
def _nonzero(agreement: Agreement, x: torch.Tensor, source: torch.Tensor, as_tuple: bool) -> Any:
    """Returns `x.nonzero()`, where `x` was computed from `source`."""
    agreement.require_not_random([source])
    examples = agreement.layers.of_all_examples(x)
    lengths = examples.bool().reshape(agreement.count, x.numel()).sum(1).tolist()
    indices = examples.nonzero()[:, 1:]
    if len(set(lengths)) > 1:
        result: torch.Tensor = Ragged(agreement, indices.split(lengths))
    else:
        result = functorch.wrap_innermost(indices.reshape(agreement.count, lengths[0], x.ndim))
    return result.unbind(1) if as_tuple else result


def _static_index(agreement: Agreement, index: Any) -> tuple[Any, ...]:
    """Returns an index with the same meaning, and without masks or sizes that vmap maps."""
    parts: list[Any] = []
    for part in parts_of(index):
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            parts.append(slice(*(_static_size(agreement, x) for x in bounds)))
        elif not _is_mapped_mask(part):
            parts.append(part)
        elif part.ndim:
            parts += _nonzero(agreement, part, part, as_tuple=True)
        else:
            parts.append(agreement.common_value(part, part, DATA_DEPENDENT_SHAPE))
    return without_misplaced_masks(tuple(parts))


def _static_size(agreement: Agreement, x: Any) -> Any:
    return agreement.common_value(x, x, DATA_DEPENDENT_SHAPE) if is_mapped_integer(x) else x


def _is_mapped_mask(x: Any) -> bool:
    return functorch.is_mapped(x) and x.dtype is torch.bool


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((_T.__bool__, _T.is_nonzero, torch.is_nonzero), _truth),
    **dict.fromkeys((_T.item, _T.tolist, _T.__int__, _T.__float__, _T.__index__), _python_value),
    **dict.fromkeys((_T.repeat_interleave, torch.repeat_interleave), _repeat_interleave),
    **dict.fromkeys((_T.narrow, torch.narrow), _narrow),
    F.ctc_loss: _in_a_loop,  # Its kernels read the lengths on the host.
}
