"""The internals of torch that a compiled loss needs, to record operators and replay them."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._compat import dispatch, modes
from torch_bridge._compat.probes import expect, first_failure, probe, sample

_aten: Any = torch.ops.aten
# `torch.add` and the like parse their arguments several times as fast as `torch.ops` does. These
# overloads take the same arguments either way.
_WITH_A_PUBLIC_BINDING = """add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default mm.default
    bmm.default addmm.default cat.default stack.default pow.Tensor_Scalar rsqrt.default tanh.default
    sigmoid.default where.self native_layer_norm.default clone.default empty_like.default"""


@probe("how operators describe themselves")
def _operators() -> None:
    attention, dropout = _aten._scaled_dot_product_flash_attention, _aten.native_dropout
    expect(has_a_dropout_rate(attention.default), "attention has no dropout_p")
    expect(not has_a_dropout_rate(dropout.default), "dropout seems to be attention")
    expect(
        out_of_place_view(_aten.squeeze_.dim) is _aten.squeeze.dim, "squeeze_ has no view variant"
    )
    expect(out_of_place_view(_aten.resize_.default) is None, "resize_ seems to be a view")
    expect(torch.Tag.dynamic_output_shape in _aten.nonzero.default.tags, "nonzero has no tag")
    item = _aten._local_scalar_dense.default
    expect(torch.Tag.data_dependent_output in item.tags, "item has no tag")
    expect(unsafe_view()(sample(2), [2, 1]).shape == (2, 1), "_unsafe_view")


def has_a_dropout_rate(operator: Any) -> bool:
    return any(x.name in ("dropout_p", "dropout") for x in operator._schema.arguments)


def out_of_place_view(operator: Any) -> Any:
    """Returns `squeeze` for `squeeze_` and the like, and None for `resize_` and the like."""
    name, _, overload = operator.__name__.partition(".")
    variant = getattr(getattr(_aten, name.removesuffix("_"), None), overload, None)
    return variant if variant is not None and variant.is_view else None


def unsafe_view() -> Any:
    return _aten._unsafe_view.default


@probe("how an operator is called directly")
def _direct_calls() -> None:
    x = sample(2).requires_grad_()
    with below_autograd():
        result = _aten.exp.default._op(x)
    expect(result.grad_fn is None and result.equal(x.exp()), "it gives another result")
    expect(x.exp().grad_fn is not None, "autograd stays off")


# A context in which operators skip autograd's bookkeeping, also that of views and versions.
below_autograd: Callable[[], Any] = _direct_calls.function(
    "torch._C._AutoDispatchBelowADInplaceOrView", contextlib.nullcontext
)


@functools.cache
def fastest_binding(operator: Any) -> Callable[..., Any]:
    """Returns a function that takes the operator's arguments, with the least Python around it."""
    namespace, _, name = str(operator).partition(".")
    if namespace == "aten" and name in _WITH_A_PUBLIC_BINDING.split():
        return getattr(torch, name.partition(".")[0])
    return getattr(operator, "_op", operator) if _direct_calls.holds else operator


@probe("where it keeps the hooks of all modules")
def _global_hooks() -> None:
    """Only looks for the dictionaries, because registering a hook would affect other threads."""
    expect(all(isinstance(x, dict) for x in global_module_hooks()), "they are not dicts")
    readers = torch.nn.Module._call_impl.__code__.co_names
    expect(
        {x for x in readers if x.startswith("_global_")} <= {*_HOOK_TABLES}, "there are new kinds"
    )


_HOOK_TABLES = (
    *("_global_forward_hooks", "_global_forward_pre_hooks", "_global_backward_hooks"),
    *("_global_backward_pre_hooks", "_global_forward_hooks_with_kwargs"),
    "_global_forward_hooks_always_called",
)


def global_module_hooks() -> list[Any]:
    return [getattr(torch.nn.modules.module, name) for name in _HOOK_TABLES]


@probe("how Inductor keeps its settings")
def _inductor() -> None:
    with_graphs = _inductor_setting({"mode": "reduce-overhead"}, "triton.cudagraphs")
    expect(with_graphs is True, "a mode does not list its options")
    expect(isinstance(_inductor_setting({}, "freezing"), bool), "freezing is not a bool")


def _inductor_setting(options: dict[str, Any], name: str) -> Any:
    inductor = importlib.import_module("torch._inductor")
    given = inductor.list_mode_options(options.get("mode") or "default")
    given = given | (options.get("options") or {})
    return given.get(name, functools.reduce(getattr, name.split("."), inductor.config))


# The value of a setting, given the keywords of torch.compile. It is None if we cannot tell.
inductor_setting: Callable[[dict[str, Any], str], Any] = _inductor.function(
    _inductor_setting, lambda options, name: None
)


def reason_against_tracing() -> str | None:
    needed = _operators, _global_hooks, modes.FUNCTION_MODES, dispatch.SUSPENSION
    return first_failure(*needed)
