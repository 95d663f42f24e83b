"""The one entry point behind every public function and adapter."""

import dataclasses
import functools
import json
from typing import Any, cast

import torch
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from jaxattn._core.operands import check_element_count
from jaxattn._core.options import check_flag, check_options
from jaxattn._score_functions.program import Functions
from torch_bridge._attention import autograd
from torch_bridge._attention.arguments import check_tensor, make_operands
from torch_bridge._attention.steps import Step, Tensors, log_sum_exp
from torch_bridge._attention.subclasses import require_ordinary

_PLAIN_TYPES: dict[Any, Any] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_SCALARS = frozenset((bool, int, float, str, type(None)))
_DEFAULT_SETTINGS = {
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
    "implementation": None,
    "local_window_size": None,
    "softcap": None,
    "return_residual": False,
    "return_lse": False,  # Unlike the residual, this log-sum-exp is differentiable.
    "functions": None,  # The programs of a score and a mask function, in JSON.
}
_OPTIONAL_SETTINGS = ("return_lse", "functions")  # Traces record these only if they are used.

# Traces and exports record the whole call as this operator, so they work for other shapes, draw new
# dropout masks and can be differentiated. Its schema and JSON may only gain optional parts.
_library = torch.library.Library("jaxattn", "FRAGMENT")
_library.define(
    "attention(Tensor[] tensors, str names, str settings) -> Tensor[]",
    # Otherwise TorchScript merges calls that differ only in dropout.
    alias_analysis="CONSERVATIVE",
    tags=(torch.Tag.nondeterministic_seeded,),
)


@torch.compiler.allow_in_graph
def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **arguments: Any) -> Any:
    """Computes scaled_dot_product_attention, with its keywords, on dense tensors."""
    tensors = {"query": query, "key": key, "value": value}
    for name, x in arguments.items():
        if x is not None and name not in _DEFAULT_SETTINGS and name != "query_offset":
            if name in ("attn_mask", "bias"):
                require_ordinary(name, x)
            tensors[name] = x
    is_recorded = torch.jit.is_tracing() or torch.compiler.is_exporting()
    if not is_recorded and has_torch_function(given := tuple(tensors.values())):
        # A mode or a subclass sees one call, as with torch's own function.
        return handle_torch_function(attention, given, query, key, value, **arguments)

    settings = _settings_in(arguments)
    if not _are_plain(settings):
        settings = tuple(map(_to_python, _DEFAULT_SETTINGS, settings))
    for name, x in tensors.items():
        check_tensor(name, x, query)
    offset = arguments.get("query_offset", 0)
    if type(offset) is not int or offset:
        tensors["query_offset"] = _offset_tensor(offset, query)
    if is_recorded:
        named = dict(zip(_DEFAULT_SETTINGS, settings, strict=True))
        text = json.dumps({n: x for n, x in named.items() if x or n not in _OPTIONAL_SETTINGS})
        results = torch.ops.jaxattn.attention(list(tensors.values()), " ".join(tensors), text)
    else:
        results = _attend(tensors, settings)
    return tuple(results) if len(results) > 1 else results[0]


def _are_plain(settings: tuple[Any, ...]) -> bool:
    """Whether each is a Python scalar, or a pair of ints, and so can be a key of a cache."""
    return _SCALARS.issuperset(map(type, settings)) or all(
        type(x) in _SCALARS or (type(x) is tuple and tuple(map(type, x)) == (int, int))
        for x in settings
    )


def _settings_in(arguments: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(map(arguments.get, _DEFAULT_SETTINGS, _DEFAULT_SETTINGS.values()))


@torch.library.impl("jaxattn::attention", "CompositeImplicitAutograd")
def _attention_operator(
    tensors: list[torch.Tensor], names: str, settings: str
) -> list[torch.Tensor]:
    return _attend(
        dict(zip(names.split(), tensors, strict=True)), _settings_in(json.loads(settings))
    )


def _attend(tensors: Tensors, settings: tuple[Any, ...]) -> list[torch.Tensor]:
    query = tensors["query"]
    step, enable_gqa, return_residual = (
        _check_settings if _are_plain(settings) else _check_settings.__wrapped__
    )(
        int(query.shape[-1]) if query.ndim else 0,
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        *settings,
    )
    operands = make_operands(tensors, enable_gqa)
    if step.options.dropout_rate:
        # Check this before allocating the seeds.
        if type(count := operands["query"].numel()) is int:
            check_element_count(count)
        # torch draws the seeds, so manual_seed, vmap's randomness, checkpointing and CUDA graphs
        # all treat our dropout as they do torch's own.
        shape, device = (*operands["query"].shape[:-2], 2), query.device
        operands["seeds"] = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)

    out, stats, *lse = autograd.run(step, operands)
    results = [out, log_sum_exp(stats)] if return_residual else [out, *lse]
    has_heads = query.ndim > 2 or tensors["key"].ndim > 2 or tensors["value"].ndim > 2
    return results if has_heads else [x.squeeze(0) for x in results]


@functools.lru_cache(256, typed=True)
def _check_settings(head_dim: int, allow_tf32: bool, *given: Any) -> tuple[Step, bool, bool]:
    """Validates the settings, and returns the forward step, `enable_gqa` and `return_residual`."""
    settings = dict(zip(_DEFAULT_SETTINGS, given, strict=True))
    return_residual = check_flag("return_residual", settings.pop("return_residual"))
    enable_gqa = check_flag("enable_gqa", settings.pop("enable_gqa"))
    with_lse, text = check_flag("return_lse", settings.pop("return_lse")), settings.pop("functions")
    options = check_options(
        head_dim=head_dim,
        dropout_rate=settings.pop("dropout_p"),
        dropout_name="dropout_p",
        allow_tf32=allow_tf32,
        **settings,
    )
    if text is not None:
        options = dataclasses.replace(options, functions=Functions.from_json(json.loads(text)))
    return Step(options, with_lse=with_lse), enable_gqa, return_residual


def _to_python(name: str, value: Any) -> Any:
    """Returns a setting as a Python value, also if tracing has made it a tensor or a symbol."""
    if isinstance(value, tuple | list):
        return tuple(_to_python(name, x) for x in value)
    if isinstance(value, torch.Tensor) and (
        value.requires_grad or forward_ad.unpack_dual(value).tangent is not None
    ):
        cure = "; to learn it, multiply the query by it and pass scale=1" * (name == "scale")
        raise TypeError(
            f"{name} must be a constant, got a tensor that is being differentiated{cure}"
        )
    for symbol, plain in _PLAIN_TYPES.items():
        if isinstance(value, symbol):
            return plain(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _offset_tensor(offset: Any, query: torch.Tensor) -> torch.Tensor:
    """Returns `query_offset` as a tensor, so that a new offset needs no new program."""
    if isinstance(offset, int | torch.SymInt):
        dtype = torch.int32 if type(offset) is int and abs(offset) < 2**31 else torch.int64
        return torch.full((), cast(int, offset), dtype=dtype, device=query.device)
    if isinstance(offset, torch.Tensor) and offset.ndim == 0:
        offset = offset.to(query.device)  # torch lets a CPU scalar mix with any device.
    check_tensor("query_offset", offset, query)
    return offset
