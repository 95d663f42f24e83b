"""Tracks the mapped tensors that depend on no data, and so are uniform: equal for all examples."""

import dataclasses
import weakref
from typing import Any

import torch

from torch_bridge._compat import graph, tensors
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample.fallback import NeedsLoopError


class SharedWeightError(NeedsLoopError):
    """The loss can still be vectorised, if each example computes its own weights."""

    def __init__(self) -> None:
        super().__init__("it writes in place into a weight that it computed; clone() that first")


@dataclasses.dataclass
class Matrix:
    """A parameter, or a tensor computed from one, with all axes but the first flattened."""

    value: torch.Tensor  # Detached, in any shape.
    shape: tuple[int, int]
    gradients: Gradients | None  # None if it is frozen.
    square_of: "Matrix | None" = None

    def values(self) -> torch.Tensor:
        return self.value.reshape(self.shape)


@dataclasses.dataclass
class Uniform:
    """A uniform tensor's value. Without a `matrix`, autograd alone gives its gradient."""

    value: torch.Tensor  # Detached, and without the examples' axis.
    matrix: Matrix | None = None  # The same elements, in the same order unless `transposed`.
    transposed: bool = False
    may_unshare: bool = False  # Whether nothing views it, so each example may get a copy.
    hooks: Any = None  # The saved-tensor hooks under which it was made.
    is_in_a_checkpoint: bool = False  # If so, it must stay unchanged until the recomputation.


class UniformTensors:
    """The uniform tensors of one microbatch, by identity."""

    def __init__(self, known: set[int]) -> None:
        """`known` gains the ids of the tensors that are noted, for as long as those exist."""
        self._known = known
        self.is_enabled = True  # If not, each example computes its own weights.
        self._notes: dict[int, Uniform] = {}
        self._shared_memory: set[int | None] = set()

    def note(self, x: torch.Tensor, uniform: Uniform) -> torch.Tensor:
        if id(x) not in self._known:
            uniform.hooks = graph.saved_tensor_hooks()
            self._notes[id(x)] = uniform
            self._known.add(id(x))
            weakref.finalize(x, _forget, weakref.ref(self), id(x))
        return x

    def note_shared_memory(self, value: torch.Tensor) -> None:
        """Notes that all examples read this storage, so that none may write into it."""
        self._shared_memory.add(key := tensors.storage_of(value))
        weakref.finalize(value.untyped_storage(), self._shared_memory.discard, key)

    def find(self, x: Any) -> Uniform | None:
        uniform = self._notes.get(id(x))
        if uniform and (hooks := graph.saved_tensor_hooks()) and hooks != uniform.hooks:
            uniform.is_in_a_checkpoint = True
        return uniform

    def forget(self, key: int) -> None:
        if self._notes.pop(key, None):
            self._known.discard(key)

    def before_a_write(self, x: torch.Tensor) -> None:
        """Forgets the tensors in the storage of `x`, because the write may differ by example.

        `x` itself is forgotten even if it views a frozen parameter, since the write may change its
        strides or its storage.
        """
        if not self._notes and not self._shared_memory:
            return
        if (storage := tensors.storage_of(x)) in self._shared_memory:
            raise SharedWeightError
        for key, uniform in list(self._notes.items()):
            is_in_it = not uniform.matrix and tensors.storage_of(uniform.value) == storage
            if is_in_it or key == id(x):
                if uniform.is_in_a_checkpoint:
                    raise SharedWeightError
                self.forget(key)


def _forget(owner: weakref.ref[UniformTensors], key: int) -> None:
    if (uniform_tensors := owner()) is not None:
        uniform_tensors.forget(key)
