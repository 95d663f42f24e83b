"""Infers what a torch call will do before it runs, from its name and its schema."""

import functools
from typing import Any

import torch
from torch.overrides import resolve_name

from torch_bridge._compat import composites, functorch, operators, pytree
from torch_bridge._per_sample.fallback import lacks_a_vmap_rule
from torch_bridge._per_sample.guards.loss_mode import METADATA_CALLS

_T: Any = torch.Tensor
_IN_PLACE_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITING = {"__setitem__", *(f"__i{name}__" for name in _IN_PLACE_OPERATORS.split())}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "bincount"}
_TAKING_INDICES = ("__setitem__", "index", "take", "scatter", "embedding", "loss", "entropy")
_SIZE_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_READING_NO_VALUES = METADATA_CALLS | {
    *(_T.requires_grad.__get__, _T.layout.__get__, _T.is_complex, _T.is_contiguous)
}
_VIEW_ATTRIBUTES = {getattr(_T, x).__get__ for x in ("T", "mT", "H", "mH", "real", "imag", "data")}
# These depend on a tensor's storage, or change its metadata in place.
_DEPENDING_ON_STORAGE = (
    *("as_strided", "_reshape_alias", "resize", "set_", "storage", "data_ptr", "is_set_to"),
    *("detach_", "share_memory_", "apply_", "map_", "map2_", "numpy", "__array__", "__dlpack__"),
)
_AUTOGRAD_REASONS = {
    _T.grad_fn.__get__: "it reads grad_fn; test requires_grad instead",
    _T.register_hook: "it sets a gradient hook; use an autograd.Function instead",
    **dict.fromkeys(
        (torch.autograd.grad, torch.autograd.backward, _T.backward),
        "it takes gradients within itself, as a gradient penalty does; there is no workaround",
    ),
}


@functools.lru_cache(1024)
def name_of(func: Any) -> str:
    if func is composites.AUTOGRAD_FUNCTION_CALL:
        return "torch.autograd.Function.apply"
    if getattr(torch, _short_name(func), None) is func:  # `resolve_name` may choose a rare alias.
        return f"torch.{_short_name(func)}"
    name = (
        resolve_name(func) or f"{getattr(func, '__module__', None) or 'torch'}.{_short_name(func)}"
    )
    return name.removesuffix(".__get__").removesuffix(".__set__")


def _short_name(func: Any) -> str:
    """Returns "add_" for the method, and also for the operator `aten.add_.Tensor`."""
    return getattr(func, "__name__", "").partition(".")[0]


def reads_no_values(func: Any) -> bool:
    return func in _READING_NO_VALUES


def why_only_the_loop_runs(func: Any, args: Any) -> str | None:
    """Returns why a call cannot even run on each example's slice of a mapped tensor, or None."""
    if func is not composites.AUTOGRAD_FUNCTION_CALL:
        return _why_only_the_loop_runs(func)
    # A function with a vmap rule must be stateless, and cannot run a backward pass of its own.
    has_rule = args[0].generate_vmap_rule or args[0].vmap is not torch.autograd.Function.vmap
    return None if has_rule else lacks_a_vmap_rule(args[0].__name__)


@functools.lru_cache(1024)
def _why_only_the_loop_runs(func: Any) -> str | None:
    name = _short_name(func)
    if func in _AUTOGRAD_REASONS or reads_no_values(func):
        return _AUTOGRAD_REASONS.get(func)
    if name in ("__get__", "__set__", "__delete__") and func not in _VIEW_ATTRIBUTES:
        return f"it uses {name_of(func)} of an example's tensor; compute with torch functions"
    if name.startswith(_DEPENDING_ON_STORAGE):
        return (
            f"it calls {name_of(func)}, which depends on a tensor's memory; use unfold, view or "
            "other operations on its values"
        )
    if composites.takes_functions(func):
        return f"it calls the operator {name}, which runs functions of its own; write it in Python"
    return None


@functools.lru_cache(1024)
def _writes_into_its_first_operand(func: Any) -> bool:
    name = _short_name(func)
    return name in _WRITING or (name.endswith("_") and not name.endswith("__"))


def written_operands(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Returns the tensors that a call writes into, by torch's conventions or by its schema."""
    targets = [kwargs.get("out")]
    if _writes_into_its_first_operand(func) or kwargs.get("inplace"):
        targets.append(args[0] if args else next(iter(kwargs.values()), None))
    elif not hides_writes(func):
        for position, keyword in operators.written_arguments(func):
            targets.append(args[position] if position < len(args) else kwargs.get(keyword))
    if len(targets) == 1 and targets[0] is None:
        return []
    return [x for x in pytree.tree_leaves(targets) if isinstance(x, torch.Tensor)]


def hides_writes(func: Any) -> bool:
    """Whether a call may update running statistics without bumping their version counter."""
    return any(
        words in _short_name(func) for words in ("batch_norm", "instance_norm", "fake_quant")
    )


def operands_that_decide_a_shape(func: Any, operands: list[Any]) -> list[Any]:
    """Returns the operands on whose values the shape of the call's result depends."""
    name = _short_name(func)
    if name in _SHAPED_BY_VALUES or (name == "where" and len(operands) == 1):
        return operands
    if name == "one_hot" and operands[1:] in ([], [-1]):
        return operands
    others = [x for x in operands[1:] if isinstance(x, torch.Tensor)]
    if name == "repeat_interleave":
        return others if operands[1:] else operands
    if name in ("__getitem__", "index", "masked_select"):
        return [x for x in others if x.dtype in (torch.bool, torch.uint8)]
    if any(word in name for word in _TAKING_INDICES):
        return []
    # An integer tensor with one element may be a size, as in topk.
    integers = [x for x in operands if functorch.is_mapped(x) and x.dtype in _SIZE_DTYPES]
    return [x for x in integers if x.numel() == 1]


def is_mapped_integer(x: Any) -> bool:
    return functorch.is_mapped(x) and not (x.ndim or x.is_floating_point() or x.is_complex())
