"""Switches a model's attention to jaxattn."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from jaxattn._backends import selection
from jaxattn._backends.native import UnavailableError
from jaxattn._core.options import Implementation, check_implementation
from torch_bridge._compat import attention_configs
from torch_bridge._compat.flex_hook import PATCHABLE
from torch_bridge._convert import (
    detection,
    intercept,
    mode,
    transformers_models,
    transformers_probe,
)
from torch_bridge._convert.transformers_models import ConfigGroup

Model = TypeVar("Model", bound=nn.Module)

_STILL_CORRECT = "Per-sample gradients are still correct without fused attention"


class _NoAttentionError(ValueError):
    pass


def convert(model: Model, *, implementation: Implementation | None = None) -> Model:
    """Makes `model` use fused attention, in place, and returns it. Its `state_dict` is unchanged.

    It converts transformers models, `nn.MultiheadAttention`, the `nn.Transformer*` layers, and
    modules that call `F.scaled_dot_product_attention` or torch's `flex_attention`. It warns about
    attention that it cannot convert. If it can convert none, it raises and changes nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_implementation(implementation)
    _require_available(implementation)

    groups, obstacles = _groups_to_switch(model)
    converted = {module for group in groups for module in group.attention}
    callers = []
    for module in model.modules():
        if module not in converted and module not in obstacles and _calls_torch(module):
            if obstacle := _obstacle(module):
                obstacles[module] = obstacle
            else:
                callers.append(module)
    converted.update(callers)
    unconverted = _describe_unconverted(model, converted, obstacles)
    if not converted:
        sentences = f"found no attention to convert in {type(model).__name__}", unconverted
        message = ". ".join([*filter(None, sentences), _STILL_CORRECT])
        raise ValueError(message) if unconverted else _NoAttentionError(message)
    if unconverted:
        warnings.warn(
            f"some attention was not converted: {unconverted}. {_STILL_CORRECT}", stacklevel=2
        )

    with contextlib.ExitStack() as undo:
        for module in callers:
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = intercept.converted_class(module, implementation)
            if _calls_flex_attention(module):
                _set_attribute(undo, module, "_jaxattn_flex", _FlexRedirection())
            if isinstance(module, nn.TransformerEncoder):
                # Its nested-tensor fast path reads the mask's values, which fails under vmap.
                _set_attribute(undo, module, "use_nested_tensor", False)
        for group in groups:
            registration = _Registration(implementation, group.config, group.original)
            undo.callback(group.select, group.current)
            group.select(registration.name)
            for holder in group.holders:
                _set_attribute(undo, holder, "_jaxattn_registration", registration)
        undo.pop_all()
    return model


def convert_if_possible(model: nn.Module) -> None:
    """Converts a model unless it is converted already. Fusing only saves time, so failure warns."""
    if any(
        intercept.is_converted(module) or "_jaxattn_registration" in vars(module)
        for module in model.modules()
    ):
        return
    try:
        convert(model)
    except _NoAttentionError:
        pass
    except (ValueError, TypeError) as error:  # A class that forbids subclasses raises TypeError.
        warnings.warn(f"the model keeps its own attention: {error}", stacklevel=3)


@contextlib.contextmanager
def original_attention(model: nn.Module) -> Iterator[None]:
    """Within this context, a converted model runs the attention that it had before `convert`.

    Run the backward pass within it too, since a checkpoint recomputes attention there.
    """
    with contextlib.ExitStack() as undo:
        for module in filter(intercept.is_converted, model.modules()):
            _set_attribute(undo, module, "_jaxattn_paused", True)
        for group in transformers_models.config_groups(model):
            if group.is_converted:
                undo.callback(group.select, group.current)
                group.select(group.original)
        yield


def register_with_transformers() -> None:
    """Makes `attn_implementation="jaxattn"` available to transformers' models."""
    _Registration(None)


class _Registration:
    """Registers our attention with transformers, and does so again when copied or unpickled."""

    __module__ = "torch_bridge._convert"  # The name that pickled models hold must never change.

    def __init__(self, implementation: str | None, config: Any = None, original: str = "") -> None:
        transformers_probe.HOOKS.require()
        from torch_bridge._convert import transformers_attention  # transformers is optional.

        self.arguments = implementation, config, original
        self.name = transformers_attention.register(implementation)
        if config is not None:
            transformers_models.record_original(config, original)

    def __reduce__(self) -> Any:
        return _Registration, self.arguments


class _FlexRedirection:
    """Patches torch's flex_attention, and does so again when a converted model is unpickled."""

    __module__ = "torch_bridge._convert"

    def __init__(self) -> None:
        mode.redirect_flex_attention()

    def __reduce__(self) -> Any:
        return _FlexRedirection, ()


def _calls_flex_attention(module: nn.Module) -> bool:
    return detection.calls_torch_attention(module, detection.FLEX_ATTENTION)


def _require_available(implementation: str | None) -> None:
    # Probing for a GPU would start JAX. If torch sees one, the first attention call checks it.
    if implementation in selection.FUSED and not (
        implementation == "cuda" and torch.cuda.is_available()
    ):
        try:
            selection.FUSED[implementation].probe()
        except UnavailableError as error:
            message = f"implementation={implementation!r} is unavailable: {error}"
            raise RuntimeError(message) from None


def _groups_to_switch(model: nn.Module) -> tuple[list[ConfigGroup], dict[nn.Module, str]]:
    """Returns the configs that can switch, and a reason for each attention module that cannot."""
    groups = transformers_models.config_groups(model)
    obstacles = {m: why for g in groups if (why := g.obstacle()) for m in g.attention}
    switchable = {module for group in groups for module in group.attention} - obstacles.keys()

    def switches(group: ConfigGroup) -> bool:
        if group.attention:
            return switchable.issuperset(group.attention)
        # A composite model has no attention of its own, but may make the masks for its submodels.
        inner = {module for holder in group.holders for module in holder.modules()}
        return not inner.isdisjoint(switchable) and inner.isdisjoint(obstacles)

    return list(filter(switches, groups)), obstacles


def _calls_torch(module: nn.Module) -> bool:
    if transformers_models.is_model(module) or isinstance(module, torch.jit.ScriptModule):
        return False
    return isinstance(module, intercept.WITH_FAST_PATHS) or detection.calls_torch_attention(module)


def _obstacle(module: nn.Module) -> str | None:
    """Returns why a module that calls torch's attention cannot be converted, or None."""
    if "forward" in vars(module):
        return "its forward was replaced on the instance; call convert before replacing it"
    selected = attention_configs.selected(getattr(module, "config", None))
    if selected == "eager" and detection.mentions(module, attention_configs.SELECTOR):
        return "its config selects eager attention; load it with attn_implementation='sdpa'"
    return mode.obstacle() or (PATCHABLE.failure() if _calls_flex_attention(module) else None)


def _describe_unconverted(
    model: nn.Module, converted: set[nn.Module], obstacles: dict[nn.Module, str]
) -> str:
    """Names the first module of each class that keeps its own attention, and the reason."""
    left: dict[str, str] = {}
    known = converted | obstacles.keys()
    for name, module in model.named_modules():
        kind = type(module).__name__
        if module in obstacles:
            left.setdefault(kind, f"at {name!r}: {obstacles[module]}")
        elif kind.endswith("Attention") and known.isdisjoint(module.modules()):
            left.setdefault(kind, f"at {name!r}: it has no call that jaxattn can replace")
    return "; ".join(f"{kind} {why}" for kind, why in left.items())


def _set_attribute(undo: contextlib.ExitStack, module: nn.Module, name: str, value: Any) -> None:
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value
