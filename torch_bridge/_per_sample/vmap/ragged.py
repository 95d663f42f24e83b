"""Tensors whose shape differs between examples, such as `logits[mask]`.

Every call on such a tensor runs once for each example. Once the shapes agree again, as after a
mean, the result is stacked and vmap goes on. If the loss needs the shape itself, as a layer does,
the microbatch is split into groups of one shape.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol, Self

import torch

from torch_bridge._compat import pytree, tensors
from torch_bridge._per_sample.fallback import DATA_DEPENDENT_SHAPE, ESCAPED, runs_users_code
from torch_bridge._per_sample.vmap.branch_vote import BranchVote


class Runner(Protocol):
    """Runs one call for each example of a microbatch."""

    vote: BranchVote

    def run(self, func: Any, args: Any, kwargs: Any) -> Any: ...


class Ragged(torch.Tensor):
    """Holds one tensor for each example. It reports no shape unless the examples agree on it."""

    is_ragged = True
    pieces: Sequence[torch.Tensor]
    _runner: weakref.ref[Runner]

    @staticmethod
    def __new__(cls, runner: Runner, pieces: Sequence[torch.Tensor]) -> "Ragged":
        self = cls.shaped_like(runner, pieces[0])
        self.pieces = pieces
        return self

    @classmethod
    def shaped_like(cls, runner: Runner, like: torch.Tensor) -> Self:
        self = tensors.without_data(cls, like.shape, like.dtype, like.device)
        # A checkpoint may hold this tensor, and a cycle through the graph is never collected.
        self._runner = weakref.ref(runner)
        return self

    def split_microbatch(self) -> NoReturn:
        shapes = [x.shape for x in self.pieces]
        self.runner().vote.split(shapes, DATA_DEPENDENT_SHAPE)

    def runner(self) -> Runner:
        if (runner := self._runner()) is None:
            raise RuntimeError(ESCAPED)
        return runner

    @classmethod
    @runs_users_code
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _first_ragged((args, kwargs)).runner().run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        _first_ragged((args, kwargs)).split_microbatch()


def _first_ragged(arguments: Any) -> Ragged:
    return next(x for x in pytree.tree_leaves(arguments) if isinstance(x, Ragged))
