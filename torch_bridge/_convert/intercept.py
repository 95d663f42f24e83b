"""Gives a module a subclass whose forward redirects its calls to torch's attention functions."""

import functools
from typing import Any

from torch import nn

from torch_bridge._convert.mode import run_fused

_STORED_MODULE = "torch_bridge._intercept"  # The name that pickled models hold.

# In inference these bypass their attention modules, unless a torch function mode is on.
WITH_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


def converted_class(module: nn.Module, implementation: str | None) -> Any:
    return _converted_class(original_class(module), implementation)


def is_converted(module: nn.Module) -> bool:
    return hasattr(type(module), "_jaxattn_original")


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get("_jaxattn_original", type(module))


@functools.cache
def _converted_class(original: Any, implementation: str | None) -> Any:
    """Makes the subclass. A `forward` patched on the instance would break deepcopy."""
    only_for_inference = original in WITH_FAST_PATHS

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._jaxattn_paused or (only_for_inference and self.training):
            return original.forward(self, *args, **kwargs)
        return run_fused(implementation, original.forward, (self, *args), kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        return new_converted, (original, implementation), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_jaxattn_original": original}
    members |= {"_jaxattn_paused": False, "__module__": _STORED_MODULE}
    return type(original.__name__, (original,), members)


def new_converted(original: type, implementation: str | None) -> Any:
    """Returns an empty instance of the converted class, for pickle to fill."""
    return object.__new__(_converted_class(original, implementation))


new_converted.__module__ = _STORED_MODULE
