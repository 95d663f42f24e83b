"""Checks that all examples of a microbatch take the same path through the loss."""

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
from torch_bridge._per_sample.vmap.randomness import RandomnessTracker

_RANDOM_BRANCH = (
    "it branches on a value that may be random, as LayerDrop does; use torch.where, or turn off "
    "LayerDrop or the dropout before that line"
)


class BranchVote:
    """Compares the examples' values wherever Python reads a tensor, as an `if` does.

    If they agree, vmap continues. If not, this raises an error that either splits the microbatch
    into groups that agree, or sends it to the loop. `count` is the number of examples.
    """

    def __init__(
        self, layers: Layers, randomness: RandomnessTracker, count: int, refusals: Refusals
    ) -> None:
        self.layers, self.randomness, self.refusals = layers, randomness, refusals
        self.count = count

    @runs_users_code
    def common_value(self, x: torch.Tensor, source: torch.Tensor, reason: str) -> torch.Tensor:
        """Returns the value of `x` on which all examples agree, as a shared tensor.

        `x` was computed from `source`. `reason` is what the user is told if the loop takes over.
        """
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
        """Falls back to the loop if a branch on `sources` may be random: see `randomness`."""
        is_first_run = not self.layers.taps.is_recomputing
        if self.count > 1 and is_first_run and self.randomness.may_be_random(sources):
            self.refusals.refuse(NeedsLoopError(_RANDOM_BRANCH))

    def split(self, keys: Sequence[Hashable], reason: str) -> NoReturn:
        """Aborts the microbatch, so that the examples with equal keys are rerun together."""
        groups: dict[Hashable, list[int]] = {}
        for i, key in enumerate(keys):
            groups.setdefault(key, []).append(i)
        if len(groups) == 1 or 2 < len(groups) == len(keys):  # Groups would gain nothing.
            self.refusals.refuse(NeedsLoopError(reason))
        self.refusals.refuse(DisagreementError(reason, list(groups.values())))
