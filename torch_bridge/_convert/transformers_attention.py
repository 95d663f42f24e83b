"""Our entries in transformers' attention and mask interfaces."""

import functools
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from torch_bridge._attention.entry import attention
from torch_bridge._attention.packed import segment_ids
from torch_bridge._convert.band import Band, band_of, densified
from torch_bridge._convert.transformers_masks import expects_additive_masks, make_mask
from torch_bridge._convert.transformers_models import HARMLESS_KEYWORDS, NAME, originals


def register(implementation: str | None) -> str:
    """Registers our attention and masks, and returns their name for `attn_implementation`."""
    name = NAME if implementation is None else f"{NAME}_{implementation}"
    AttentionInterface.register(name, functools.partial(_attend, implementation))
    AttentionMaskInterface.register(name, make_mask)  # Without one, masks are silently dropped.
    return name


def _attend(
    implementation: str | None,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    _refuse_unknown(module, others)
    declared = getattr(module, "is_causal", True)
    is_causal = declared if is_causal is None else is_causal
    band = band_of(attention_mask)
    if band and not (torch.jit.is_tracing() or band.shape[2:] == (query.shape[2], key.shape[2])):
        band = None
    # For a batch without padding, transformers' sdpa drops the mask and uses is_causal. In a few
    # models, such as PaliGemma, the two disagree, and we follow sdpa. The module's own flag is
    # checked too, because other models pass is_causal=False whenever they have a mask.
    disagrees = band and not band.is_additive and band.is_causal not in (is_causal, declared)
    if band and disagrees and not band.has_function and band.original_is_none():
        band = attention_mask = None

    options: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "softcap": softcap}
    options |= {"enable_gqa": True, "implementation": implementation}
    attend = functools.partial(attention, query, key, value, **options)
    packing = _segment_options(module, band, query, key, others)
    if band is None:
        is_causal = attention_mask is None and is_causal and _applies_is_causal(module, query)
        mask = densified(attention_mask)
        out = attend(
            attn_mask=mask, is_causal=is_causal, **packing, bias=position_bias, sinks=s_aux
        )
    else:
        # sdpa makes a boolean mask additive, to merge it with a position bias.
        is_additive = band.is_additive or (position_bias is not None and not band.is_full)
        fills_empty_rows, lse = is_additive and s_aux is None, None
        masking = {**band.options, **packing, "bias": position_bias, "sinks": s_aux}
        if fills_empty_rows and band.has_function:
            out, lse = band.attend(query, key, value, **options, **masking, return_residual=True)
        else:
            out = band.attend(query, key, value, **options, **masking)
        if fills_empty_rows and (empty_rows := band.empty_rows(lse)) is not None:
            out = _fill_empty_rows(
                out, attend, empty_rows, position_bias if band.is_additive else None
            )
    return out.transpose(1, 2).contiguous(), None


def _segment_options(
    module: torch.nn.Module,
    band: Band | None,
    query: torch.Tensor,
    key: torch.Tensor,
    arguments: dict[str, Any],
) -> dict[str, torch.Tensor]:
    """Returns the segment ids that keep packed sequences apart, or {} if the batch is not packed.

    transformers puts packing into the mask only when the model runs without a cache. Its flash
    attention also reads `cu_seq_lens_q` and `position_ids`, whatever the mask.
    """
    all_ids = [] if band is None or band.segments is None else [band.segments]
    offsets, positions = arguments.get("cu_seq_lens_q"), arguments.get("position_ids")
    batch, _, length, _ = query.shape
    if offsets is not None and length == key.shape[2]:
        offsets = offsets.flatten().to(query.device)
        ids = segment_ids(offsets, batch * length).view(batch, length)
        # A model passes its keywords to all its submodels, so ignore offsets for other tokens.
        all_ids.append(ids * (offsets[-1] == batch * length))
    elif (
        positions is not None
        and "flash" in originals.get(id(getattr(module, "config", None)), "")
        and positions.shape == (batch, length) == (1, key.shape[2])
    ):
        ids = (positions == positions.min()).cumsum(-1)
        all_ids.append(ids if band is None or band.padding is None else ids * band.padding.all())
    if not all_ids:
        return {}
    # Both kinds of id rise along the row, so their sum changes wherever either does.
    return dict.fromkeys(("query_segment_ids", "key_segment_ids"), sum(all_ids[1:], all_ids[0]))


def _applies_is_causal(module: torch.nn.Module, query: torch.Tensor) -> bool:
    """Whether the model's own attention applies `is_causal` when it is given no mask.

    No implementation does for a single query, and transformers' eager attention never does. Eager
    attention from another package may.
    """
    config = getattr(module, "config", None)
    is_builtin = type(module).__module__.startswith("transformers.")
    return bool(query.shape[2] > 1) and not (is_builtin and expects_additive_masks(config))


def _fill_empty_rows(
    out: torch.Tensor, attend: Any, empty_rows: Any, position_bias: torch.Tensor | None
) -> torch.Tensor:
    """Gives queries that see no key, as in left padding, the output that an additive mask would.

    Such a mask adds the lowest float to every score of the row, so the row averages all values.
    That matters if the loss reads the row, as when the first real token has a label.
    """
    is_empty, lengths = empty_rows
    dtype = torch.promote_types(out.dtype, torch.float32)
    bias = torch.full((1, 1, 1, 1), torch.finfo(dtype).min, dtype=dtype, device=out.device)
    if position_bias is not None:
        bias = bias + position_bias
    return torch.where(is_empty, attend(bias=bias, query_seq_lengths=lengths), out)


def _refuse_unknown(module: torch.nn.Module, others: dict[str, Any]) -> None:
    configured = getattr(getattr(module, "config", None), "output_attentions", False)
    if others.get("output_attentions", configured):
        raise ValueError(
            "a converted model cannot honour output_attentions=True: fused attention never forms "
            "the attention weights; call model.set_attn_implementation('eager') to get them"
        )
    for name, x in others.items():
        if isinstance(x, torch.Tensor) and name not in HARMLESS_KEYWORDS:
            raise ValueError(
                f"jaxattn cannot honour the argument {name!r} of {type(module).__name__}; remove "
                "it, or if the model passes it itself, use attn_implementation='eager'"
            )
