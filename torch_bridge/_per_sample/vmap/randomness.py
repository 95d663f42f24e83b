"""Tells whether a value that a loss branches on may depend on random numbers.

Examples that disagree on a branch are rerun, and then draw new random numbers. If those numbers
decide the branch, rerunning would bias it towards the likelier outcome: LayerDrop would drop too
few layers. So such a branch always falls back to the loop, even if the examples happen to agree.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_bridge._compat import dispatch, functorch
from torch_bridge._compat.operators import is_random
from torch_bridge._compat.tensors import version_of

_T: Any = torch.Tensor
_LESS = (_T.lt, _T.__lt__, torch.lt)


class RandomnessTracker:
    """Tracks the mapped tensors that certainly do not depend on random numbers.

    These are the inputs, and the masks and indices that are computed from the inputs alone. Once
    the loss has drawn any random number, every other mapped tensor may be random. Activations are
    not tracked, because that would slow every operation.
    """

    def __init__(self, inputs: Iterable[torch.Tensor], devices: Iterable[torch.device]) -> None:
        self._accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
        self._states = self.generator_states()
        self.used_another_generator = False
        # By id: the tensor, its version, and whether it is a result of `torch.rand`.
        self._notes: dict[int, tuple[weakref.ref[torch.Tensor], int, bool]] = {}
        self.followed: set[int] = set()  # A superset of those ids, which the mode tests quickly.
        for x in inputs:
            self._note(x, is_uniform=False)

    def may_be_random(self, tensors: Iterable[Any]) -> bool:
        if self._are_from_inputs(tensors):
            return False
        return self.used_another_generator or self.has_drawn_since(self._states)

    def generator_states(self) -> list[torch.Tensor]:
        states = (torch.get_device_module(x).get_rng_state(x) for x in self._accelerators)
        return [torch.get_rng_state(), *states]

    def has_drawn_since(self, states: list[torch.Tensor]) -> bool:
        # A trace must not take the states for the loss's tensors.
        with dispatch.try_no_dispatch_modes():
            return not all(map(torch.equal, self.generator_states(), states))

    def note_uniform(self, x: torch.Tensor) -> None:
        """Notes a result of `torch.rand`, for `is_never_true`."""
        self._note(x, is_uniform=True)

    def is_never_true(self, func: Any, args: Sequence[Any]) -> bool:
        """Whether this is `torch.rand(...) < 0`, which is how models run LayerDrop at rate 0."""
        is_below_zero = func in _LESS and len(args) == 2 and type(args[1]) in (int, float)
        return is_below_zero and args[1] <= 0 and self._is_noted(args[0], is_uniform=True)

    def follows_results_of(self, func: Any, operands: Sequence[Any]) -> bool:
        """Whether a call's results depend on the inputs alone. Ask before the call can write."""
        return not is_random(func) and self._are_from_inputs(operands)

    def follow(self, results: Any) -> None:
        """Records that the masks and indices among `results` are not random."""
        for x in results if isinstance(results, tuple | list) else (results,):
            if functorch.is_mapped(x) and not (x.is_floating_point() or x.is_complex()):
                self._note(x, is_uniform=False)

    def _are_from_inputs(self, tensors: Iterable[Any]) -> bool:
        # vmap maps every draw, so a tensor that all examples share is never random.
        return all(self._is_noted(x, False) for x in tensors if differs_by_example(x))

    def _note(self, x: torch.Tensor, is_uniform: bool) -> None:
        if functorch.is_mapped(x):
            self._notes[id(x)] = weakref.ref(x), version_of(x), is_uniform
            self.followed.add(id(x))

    def _is_noted(self, x: torch.Tensor, is_uniform: bool) -> bool:
        note = self._notes.get(id(x))
        return note is not None and note[0]() is x and note[1:] == (version_of(x), is_uniform)


def differs_by_example(x: Any) -> bool:
    return functorch.is_mapped(x) or getattr(type(x), "is_ragged", False)
