"""Decides whether the examples of a microbatch can go on together, after a read of their data."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NoReturn

import torch

from torch_bridge._compat import functorch
from torch_bridge._per_sample.fallback import (
    DisagreementError,
    NeedsLoopError,
    Refusals,
    runs_users_code,
)
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.vmap.draws import Draws

_RANDOM_BRANCH = (
    "it branches on a value that may be random, as LayerDrop does; use torch.where, or turn off "
    "LayerDrop or the dropout before that line"
)


class Agreement:
    """`count` is the number of examples in the microbatch."""

    def __init__(self, layers: Layers, draws: Draws, count: int, refusals: Refusals) -> None:
        self.layers, self.draws, self.refusals = layers, draws, refusals
        self.count = count

    @runs_users_code
    def common_value(self, x: torch.Tensor, source: torch.Tensor, reason: str) -> torch.Tensor:
        """Returns `x`, which was computed from `source`, as a tensor that vmap does not map."""
        if not functorch.is_mapped(x):
            return x
        self.require_not_random([source])
        examples = self.layers.of_all_examples(x).detach()
        values = list(map(repr, examples.tolist()))  # As text, NaN equals itself.
        if len(set(values)) > 1:
            if x.is_floating_point() or x.is_complex():  # These rarely fall into a few groups.
                self.refusals.refuse(NeedsLoopError(reason))
            self.split(values, reason)
        return examples[0]

    def require_not_random(self, sources: Iterable[Any]) -> None:
        is_first_run = not self.layers.taps.is_recomputing
        if self.count > 1 and is_first_run and self.draws.may_be_random(sources):
            self.refusals.refuse(NeedsLoopError(_RANDOM_BRANCH))

    def split(self, keys: Sequence[Hashable], reason: str) -> NoReturn:
        """Gives up the microbatch, so that the examples of each key run by themselves."""
        groups: dict[Hashable, list[int]] = {}
        for i, key in enumerate(keys):
            groups.setdefault(key, []).append(i)
        if len(groups) == 1 or 2 < len(groups) == len(keys):  # Groups would gain nothing.
            self.refusals.refuse(NeedsLoopError(reason))
        self.refusals.refuse(DisagreementError(reason, list(groups.values())))
