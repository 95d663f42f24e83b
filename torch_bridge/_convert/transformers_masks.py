"""Translates transformers' masks into the kernels' options, to avoid T x S mask tensors."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionMaskInterface, PreTrainedModel, masking_utils

from torch_bridge._attention.flex import calls
from torch_bridge._attention.flex.terms import Grid
from torch_bridge._compat.attention_configs import supports_sdpa
from torch_bridge._convert import mask_probe
from torch_bridge._convert.band import UNBOUNDED, Band, as_tensor
from torch_bridge._convert.transformers_models import originals


def _code_of_closure(factory: str, *arguments: Any) -> Any:
    make = getattr(masking_utils, factory, None)
    return make and getattr(make(*arguments), "__code__", None)


# These names are not public. If a release renames one, its pattern is traced as a `mask_mod`.
_CAUSAL = getattr(masking_utils, "causal_mask_function", None)
_BIDIRECTIONAL = getattr(masking_utils, "bidirectional_mask_function", None)
_AND = _code_of_closure("and_masks")
_CAUSAL_WINDOW = _code_of_closure("sliding_window_overlay", 1)
_TWO_SIDED_WINDOW = _code_of_closure("sliding_window_bidirectional_overlay", 1)
_SAME_SEQUENCE = _code_of_closure("packed_sequence_mask_function", None)
_BY_POSITION = _code_of_closure("remap_positions_for_packed_sequence", None, None)
_GEOMETRY = ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset", "mask_function")

_BOOLEAN_MASK, _ADDITIVE_MASK = AttentionMaskInterface()["sdpa"], AttentionMaskInterface()["eager"]
_NEVER_NONE = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def make_mask(**arguments: Any) -> Any:
    """Returns the model's mask, which is lazy and carries a `Band` if the kernels can apply it.

    Unlike transformers' own, it never branches on the padding's values, so it runs under vmap.
    """
    is_additive = expects_additive_masks(arguments.get("config"))
    make_dense = _ADDITIVE_MASK if is_additive else _BOOLEAN_MASK
    original = functools.partial(make_dense, **arguments)
    dense = functools.partial(make_dense, **(arguments | _NEVER_NONE))
    is_known = all(name in arguments for name in _GEOMETRY)
    if not is_known:
        return dense()
    function, segments = _without_packing(arguments["mask_function"])
    window = _window_of(function)
    attend = None
    if (
        window is None
        or (segments is not None and not _is_self_attention(segments, arguments))
        or not _is_confirmed(arguments["mask_function"], window)
    ):
        window, segments, attend = (UNBOUNDED, UNBOUNDED), None, _attention_with_mask_mod(arguments)
        if attend is None:
            return dense()

    queries, keys, first_key = (arguments[name] for name in ("q_length", "kv_length", "kv_offset"))
    padding = arguments.get("attention_mask")
    if padding is not None:
        if (missing := first_key + keys - padding.shape[-1]) > 0:  # A static cache's unused end.
            padding = F.pad(padding, (0, missing))
        padding = padding[:, None, None, first_key : first_key + keys].bool()
    shape, offset = (arguments["batch_size"], 1, queries, keys), arguments["q_offset"] - first_key
    band = Band(shape, window, offset, padding, segments, is_additive, original, attend)
    if band.is_full and padding is None and arguments.get("allow_is_bidirectional_skip"):
        return None
    dtype = arguments.get("dtype", torch.float32) if is_additive else torch.bool
    return as_tensor(band, dense, dtype, arguments.get("device", "cpu"))


@torch.compiler.assume_constant_result
def _is_confirmed(function: Any, window: tuple[int, int]) -> bool:
    return mask_probe.is_band(function, window, {_SAME_SEQUENCE: "ids", _BY_POSITION: "positions"})


def _attention_with_mask_mod(arguments: dict[str, Any]) -> Any:
    """Returns `attention` with the model's mask function applied, or None if that is not fused."""
    if torch.jit.is_tracing():
        return None
    batch, queries, keys, *offsets, function = (arguments[name] for name in _GEOMETRY)
    device = torch.device(arguments.get("device", "cpu"))
    # The offsets are passed as tensors, so that each decoding step reuses the same plan.
    query_offset, key_offset = (_as_scalar(offset, device) for offset in offsets)

    def mask_mod(b: Any, h: Any, query: Any, key: Any) -> Any:
        zero = b.new_zeros(())  # A mask broadcasts over heads, and perhaps over the batch.
        return function(zero if batch == 1 else b, zero, query + query_offset, key + key_offset)

    return calls.with_mask(mask_mod, Grid(batch, 1, queries, keys, device))


def _as_scalar(offset: Any, device: torch.device) -> Any:
    if isinstance(offset, torch.Tensor):
        return offset.int().reshape(())
    return torch.full((), offset, dtype=torch.int32, device=device) if offset else 0


def expects_additive_masks(config: Any) -> bool:
    """Whether the unconverted model gets additive masks. Its own code may depend on that."""
    original = originals.get(id(config))
    return original == "eager" or (original != "sdpa" and not _declares_sdpa(type(config)))


_declared: dict[type, bool] = {}


@torch.compiler.assume_constant_result
def _declares_sdpa(config_class: type) -> bool:
    """Whether the models of this config declare support for sdpa, whose masks are boolean."""
    if config_class not in _declared:
        models = [x for x in _subclasses(PreTrainedModel) if x.config_class is config_class]
        _declared[config_class] = bool(models) and all(map(supports_sdpa, models))
    return _declared[config_class]


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _closure_of(function: Any, code: Any) -> list[Any]:
    """Returns the values that `function` closes over if it has this code, and otherwise none."""
    # Dynamo cannot look into a closure.
    if torch.compiler.is_dynamo_compiling() or getattr(function, "__code__", ()) is not code:
        return []
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _without_packing(function: Any) -> tuple[Any, torch.Tensor | None]:
    """Splits a mask function into the pattern within a packed sequence, and the sequences' ids."""
    match _closure_of(function, _AND):
        case [(pattern, last)] if ids := _closure_of(last, _SAME_SEQUENCE):
            # Some releases apply the pattern to position ids. Those are consecutive within a
            # sequence, so the window is the same.
            inner = [x for x in _closure_of(pattern, _BY_POSITION) if callable(x)]
            # Cast the ids to int32 once here, rather than in every layer.
            return (inner[0] if len(inner) == 1 else pattern), ids[0].int()
    return function, None


def _is_self_attention(segments: torch.Tensor, arguments: dict[str, Any]) -> bool:
    """Whether the segment ids cover exactly the queries and exactly the keys, with no padding."""
    batch, queries, keys, *offsets = (arguments[name] for name in _GEOMETRY[:5])
    return (
        segments.shape == (batch, queries) == (batch, keys)
        and all(type(offset) is int and offset == 0 for offset in offsets)
        and arguments.get("attention_mask") is None
    )


def _window_of(function: Any) -> tuple[int, int] | None:
    """How far a query sees to each side, or None for a pattern that is not known to be a band."""
    if function is _CAUSAL:
        return UNBOUNDED, 0
    if function is _BIDIRECTIONAL:
        return UNBOUNDED, UNBOUNDED
    match [_closure_of(function, code) for code in (_CAUSAL_WINDOW, _TWO_SIDED_WINDOW, _AND)]:
        case [[size], _, _]:
            return size - 1, UNBOUNDED
        case [_, [size], _]:
            return size, size
        case [_, _, [functions]]:
            parts: list[Any] = [_window_of(part) for part in functions]
            if None not in parts:
                return min(left for left, _ in parts), min(right for _, right in parts)
    return None
