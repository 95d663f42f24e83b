"""The private attributes by which a transformers model selects its attention.

`_convert.transformers_probe` tests them all on a tiny model before any model is converted.
"""

from typing import Any

SELECTOR = "_attn_implementation"  # A config's attribute.


def selected(config: Any) -> str | None:
    return getattr(config, SELECTOR, None)


def select(config: Any, name: str) -> None:
    setattr(config, SELECTOR, {"": name})  # A plain string would also switch the sub-configs.


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def supports_other_attention(model: Any) -> bool:
    return model._supports_attention_backend


def can_switch(model: Any) -> bool:
    return model._can_set_attn_implementation()
