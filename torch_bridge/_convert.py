"""Switches a model's attention to jaxattn."""

import sys
import warnings
from typing import Any, TypeVar

import torch

from jaxattn import _backends
from jaxattn._api import Implementation
from jaxattn._options import check_implementation

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(model: Model, *, implementation: Implementation | None = None) -> Model:
    """Makes `model` use fused attention, in place, and returns it. Its `state_dict` is unchanged.

    It converts the transformers models within `model`, through their attention interface. If it
    finds none, or one that it cannot convert, it raises and changes nothing.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_implementation(implementation)
    if implementation in _backends.FUSED:
        _backends.require_available(implementation)

    parts = _transformers_models(model)
    if not parts:
        raise ValueError(
            f"found no attention to convert in {type(model).__name__}: convert handles "
            "transformers models; elsewhere, call torch_bridge.scaled_dot_product_attention"
        )
    for part in parts:
        # A model that cannot take sdpa needs more from its attention than the interface passes.
        if not (part._supports_sdpa and part._can_set_attn_implementation()):
            raise ValueError(
                f"cannot convert {type(part).__name__}: it has no attention that goes through "
                "transformers' attention interface and supports sdpa"
            )
    if left := [n for n, m in model.named_modules() if isinstance(m, torch.nn.MultiheadAttention)]:
        warnings.warn(f"convert leaves nn.MultiheadAttention as it is, in {left}", stacklevel=2)

    from torch_bridge import _transformers

    name = _transformers.register(implementation)
    for part in parts:
        part.set_attn_implementation(name)
    return model


def _transformers_models(model: torch.nn.Module) -> list[Any]:
    # transformers is optional, and a model of its own would have imported it.
    modeling = sys.modules.get("transformers.modeling_utils")
    return [m for m in model.modules() if modeling and isinstance(m, modeling.PreTrainedModel)]
