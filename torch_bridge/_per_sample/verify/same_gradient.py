"""Checks whether two forms of an example, such as padded and unpadded, have the same gradient."""

import contextlib
import math
import warnings
from typing import Any

import torch

from torch_bridge._per_sample import loop
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.batch_of_one.ordinary import norm
from torch_bridge._per_sample.batch_of_one.probes import NoDropout, RoundingNoise
from torch_bridge._per_sample.batch_of_one.random_state import REPEATS, RandomState
from torch_bridge._per_sample.guards.loss_mode import Reads
from torch_bridge._per_sample.objective import LossFn, Objective
from torch_bridge._per_sample.verify.comparison import TOLERANCES
from torch_bridge._per_sample.verify.measurements import Sketch
from torch_bridge._per_sample.verify.trial import PARTS, split
from torch_bridge._per_sample.verify.verification import MOST_ELEMENTS, set_until_exit

_Sketches = dict[str, torch.Tensor]


class SameGradient:
    """Compares batches of one example by ordinary backward passes, with dropout off.

    It leaves the model and the random generators as it found them.
    """

    def __init__(
        self, loss_fn: LossFn, model: torch.nn.Module, has_aux: bool, clip_norm: float
    ) -> None:
        self._objective = Objective(loss_fn, model, has_aux)
        parameters = self._objective.parameters
        is_large = sum(p.numel() for p in parameters.values()) > MOST_ELEMENTS
        self._parts = split(parameters, PARTS if is_large else 1)
        self._sketch = Sketch(parameters, is_on=True)
        # The gradient of an example that is fitted well is mostly rounding error.
        self._floor = 1e-2 * min(clip_norm, 1.0)

    def __call__(self, one: Any, other: Any) -> bool | None:
        """Returns None if it cannot tell: there is no gradient, or randomness dominates it."""
        modules = list(self._objective.modules.values())
        recurrent = [x for x in modules if isinstance(x, torch.nn.RNNBase)]
        state = RandomState(self._objective)
        with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"):
            undo.callback(state.rewind)
            set_until_exit(undo, recurrent, "dropout", 0.0)
            is_same = self._compare(one, other, state)
            if is_same or not state.was_used():
                return is_same
            # Noise with the input's shape changes with the padding. Eval mode turns most of it off.
            set_until_exit(undo, [x for x in modules if x not in recurrent], "training", False)
            return self._compare(one, other, state)

    def _compare(self, one: Any, other: Any, state: RandomState) -> bool | None:
        mode = NoDropout()
        first, second = (self._gradient(x, mode, state) for x in (one, other))
        sizes = [_size(x) for x in (first, second)]
        if not all(map(math.isfinite, sizes)):
            return None if mode.may_overflow or not any(map(math.isfinite, sizes)) else False
        if not any(sizes):
            return None

        def gap(a: _Sketches, b: _Sketches) -> float:
            size = _size({name: x - b[name] for name, x in a.items()})
            return size / (max(sizes) + self._floor) if math.isfinite(size) else math.inf

        dtype, difference = mode.narrowest_dtype(), gap(first, second)
        if difference <= TOLERANCES[dtype]:
            return True
        # If rounding has flipped a router's choice or a ReLU, noise of one of the signs does too.
        others = [self._gradient(one, RoundingNoise(dtype, sign), state) for sign in (1, -1)]
        explained = max(gap(first, x) for x in others)
        for _ in range(REPEATS if state.was_used() else 1):
            explained = max(explained, gap(first, self._gradient(one, mode, None)))
        if difference > 3 * explained:
            return False
        return True if 3 * explained < 1 else None

    def _gradient(self, batch: Any, mode: NoDropout, draws: RandomState | None) -> _Sketches:
        """Returns a sketch of the gradient. If `draws` is given, the generators rewind to it."""
        own, sketches = self._objective, _Sketches()
        for part in self._parts:
            if draws:
                draws.rewind()
            objective = Objective(own.loss_fn, own.model, own.has_aux, mode)
            objective.parameters = {name: objective.parameters[name] for name in part}
            grads = loop.run(objective, Examples(batch), 0, Reads([]))[1]
            for name in part:
                sketches[name] = self._sketch.of(name, grads.pop(name).formed()[0])
        return sketches


def _size(sketches: _Sketches) -> float:
    return math.hypot(*map(norm, sketches.values()))
