"""Lets torch's pytree functions look inside any mapping or dataclass."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch_bridge._compat import pytree


class _Opened(dict[Any, Any]):
    """The items of a container that pytree treats as a leaf, such as a tokenizer's output."""

    kind: type


def opened(nest: Any) -> Any:
    """Returns a pytree with the contents of `nest`. Unflattening it gives the original types."""

    def open_leaf(x: Any) -> Any:
        if isinstance(x, Mapping):
            items = dict(x)
        elif dataclasses.is_dataclass(x) and not isinstance(x, type):
            items = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        else:
            return x
        result = _Opened(opened(items))
        result.kind = type(x)
        return result

    return pytree.tree_map(open_leaf, nest)


def _rebuilt(values: Any, context: Any) -> Any:
    kind, keys = context
    items = dict(zip(keys, values, strict=True))
    if not issubclass(kind, Mapping):
        instance = object.__new__(kind)  # `__post_init__` has already been applied to the values.
        for name, value in items.items():
            object.__setattr__(instance, name, value)
        return instance
    try:
        return kind(items)
    except TypeError:
        return items


pytree.register_pytree_node(
    _Opened,
    lambda x: (list(x.values()), (x.kind, list(x))),
    _rebuilt,
    flatten_with_keys_fn=lambda x: (
        [(pytree.MappingKey(key), value) for key, value in x.items()],
        (x.kind, list(x)),
    ),
)
