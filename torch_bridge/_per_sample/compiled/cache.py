"""Caches a loss's traces by model and input signature, and limits how often it is traced again."""

import dataclasses
import functools
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from jaxattn._core.callables import wrapping_chain
from torch_bridge._per_sample.compiled.operators.replay import Compiler
from torch_bridge._per_sample.compiled.trace import Trace
from torch_bridge._per_sample.compiled_loss import Settings
from torch_bridge._per_sample.objective import Objective

MOST_SIGNATURES = 64
MOST_TRACES = 8  # How many traces a signature keeps, and how many it may make in a row.
# This many replays allow one more trace, so a setting may change with each epoch.
_REPLAYS_PER_TRACE = 64


@dataclasses.dataclass
class Traces:
    """The traces of one signature. They differ in the values that the loss read, or in a branch."""

    kept: list[Trace] = dataclasses.field(default_factory=list)  # The last one used comes first.
    credit: float = MOST_TRACES  # How many more traces may be made now.
    failed_runs: int = 0  # How many microbatches in a row the vectorised route raised on.
    with_side_effects: int = 0  # In how many traces in a row the loss changed some state.
    refusal: str | None = None  # Why this signature is no longer traced.

    def add(self, trace: Trace) -> None:
        self.kept = [trace, *self.kept[: MOST_TRACES - 1]]
        self.credit -= 1

    def note_use(self, trace: Trace) -> None:
        self.kept = [trace, *(x for x in self.kept if x is not trace)]
        self.credit = min(self.credit + 1 / _REPLAYS_PER_TRACE, MOST_TRACES)


class Cache:
    """Holds the traces of one loss on one model, by signature, and their compiler."""

    def __init__(self, settings: Settings) -> None:
        is_eager = settings.backend == "eager"
        self.compiler = None if is_eager else Compiler(settings.backend, settings.options)
        self._traces: dict[Hashable, Traces] = {}

    def traces_for(self, signature: Hashable) -> Traces | None:
        """Returns None if there are too many signatures."""
        if signature not in self._traces and len(self._traces) < MOST_SIGNATURES:
            self._traces[signature] = Traces()
        return self._traces.get(signature)


_caches = weakref.WeakKeyDictionary[torch.nn.Module, dict[Hashable, Cache]]()


def cache_of(objective: Objective, settings: Settings) -> Cache:
    """Finds the cache by the loss's code, since closures and bound methods are often recreated."""
    *_, innermost = wrapping_chain(objective.loss_fn)
    code: Any = getattr(innermost, "__code__", type(innermost))
    key = code, settings.backend, repr(sorted(settings.options.items()))
    caches = _caches.setdefault(objective.model, {})
    return caches.get(key) or caches.setdefault(key, Cache(settings))


def torch_settings(device_types: set[str]) -> Hashable:
    """Returns the global settings by which torch, or our attention, chooses its operators."""
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    kinds = sorted(filter(_has_autocast, device_types | {"cpu"}))
    return (
        *(torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in kinds),
        *(torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic, mkldnn.enabled),
        *(x.fp32_precision for x in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul)),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        *(backends.mha.get_fastpath_enabled(), torch.is_anomaly_enabled()),
    )


_has_autocast = functools.cache(torch.amp.is_autocast_available)
