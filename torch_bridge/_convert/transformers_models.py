"""Decides which modules of a transformers model can switch to fused attention.

transformers selects attention by a name in each config, so a config is the unit that switches.
This module does not import transformers, which is optional.
"""

import dataclasses
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from torch_bridge._compat import attention_configs
from torch_bridge._compat.attention_configs import supports_other_attention, supports_sdpa
from torch_bridge._convert import detection, transformers_probe

NAME = "jaxattn"
_OLDEST, _FIRST_UNKNOWN = (5, 17), (6, 0)

# Models pass their forward's keywords on to the attention function. These ones are safe to accept:
# they do not affect attention, or are covered by the mask or the segment ids.
HARMLESS_KEYWORDS = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "deterministic",
        "labels",
        "logits_to_keep",
        "margin",  # TRL's RewardTrainer passes its whole batch to the model.
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_attentions",
        "position_ids",
        "seq_idx",
        "shift_labels",
        "sliding_window",
        "token_type_ids",
    }
)
_EAGER_ONLY = {"softcap", "s_aux"}  # transformers' sdpa ignores or refuses these.
_OPERANDS = {"query", "key", "value", "attention_mask", "position_bias"}
_SUPPORTED = HARMLESS_KEYWORDS | _EAGER_ONLY | _OPERANDS | {"dropout", "scaling", "is_causal"}

# The attention that each converted config had before, by the config's id. An attribute would be
# saved in config.json.
originals: dict[int, str] = {}


def record_original(config: Any, name: str) -> None:
    if id(config) not in originals:
        weakref.finalize(config, originals.pop, id(config), None)
    originals[id(config)] = name


@dataclasses.dataclass
class ConfigGroup:
    """The modules of a transformers model that share one config, and so switch attention together.

    `holders` are all the modules that have the config. `attention` maps each attention module among
    them to the nearest PreTrainedModel that contains it.
    """

    config: Any
    holders: list[nn.Module] = dataclasses.field(default_factory=list)
    attention: dict[nn.Module, Any] = dataclasses.field(default_factory=dict)

    @property
    def current(self) -> str:
        return attention_configs.selected(self.config) or "eager"

    @property
    def is_converted(self) -> bool:
        return self.current.startswith(NAME)

    @property
    def original(self) -> str:
        """The implementation before conversion, or the one that transformers would choose."""
        name = originals.get(id(self.config), "sdpa") if self.is_converted else self.current
        if name != "sdpa":
            return name
        owners = [*self.attention.values(), *filter(is_model, self.holders)]
        declared = all(owner is not None and supports_sdpa(owner) for owner in owners)
        passed = {name for module in self.attention for name in detection.keywords_passed(module)}
        return "sdpa" if declared and _EAGER_ONLY.isdisjoint(passed) else "eager"

    def select(self, name: str) -> None:
        attention_configs.select(self.config, name)

    def obstacle(self) -> str | None:
        """Returns why these modules must keep their own attention, or None."""
        if reason := _unsupported_version() or transformers_probe.HOOKS.failure():
            return reason
        original = self.original
        if original not in ("eager", "sdpa", "flex_attention") and "flash" not in original:
            return f"jaxattn does not know what {original!r} attention computes"
        if getattr(self.config, "output_attentions", False):
            return "its config sets output_attentions, which fused attention cannot return"
        for module, owner in self.attention.items():
            if owner is None:
                return "it is not inside a PreTrainedModel, which would make its masks"
            if not (supports_sdpa(owner) or supports_other_attention(owner)):
                return f"{type(owner).__name__} supports only eager attention"
            if not attention_configs.can_switch(owner):
                return f"{type(owner).__name__} cannot switch its attention"
            if unknown := sorted(detection.keywords_passed(module) - _SUPPORTED):
                return f"jaxattn cannot honour its argument {unknown[0]!r}"
        return None


def is_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # Any such model has imported this.
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _is_config(config: Any) -> bool:
    """Whether this is a transformers config. One without `SELECTOR` counts, and fails the probe."""
    if (configs := sys.modules.get("transformers.configuration_utils")) is None:
        return False
    return hasattr(config, attention_configs.SELECTOR) or isinstance(
        config, configs.PreTrainedConfig
    )


def _unsupported_version() -> str | None:
    version = sys.modules["transformers"].__version__
    if _OLDEST <= tuple(map(int, version.split(".")[:2])) < _FIRST_UNKNOWN:
        return None
    wanted = ">={}.{},<{}".format(*_OLDEST, _FIRST_UNKNOWN[0])
    return f"jaxattn supports transformers{wanted}, and {version} is installed"


def config_groups(model: nn.Module) -> list[ConfigGroup]:
    groups: dict[int, ConfigGroup] = {}
    for module, owner in _with_owners(model, None, set()):
        config = getattr(module, "config", None)
        if _is_config(config):
            group = groups.setdefault(id(config), ConfigGroup(config))
            group.holders.append(module)
            if not is_model(module) and detection.uses_transformers_interface(module):
                group.attention[module] = owner
    return list(groups.values())


def _with_owners(module: nn.Module, owner: Any, seen: set[nn.Module]) -> Iterator[Any]:
    if module not in seen:
        seen.add(module)
        owner = module if is_model(module) else owner
        yield module, owner
        for child in module.children():
            yield from _with_owners(child, owner, seen)
