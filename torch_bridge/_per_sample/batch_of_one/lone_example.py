"""Explains an error that a loss raises only because it is given a batch of one example."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_bridge._cleanup import with_cleanup
from torch_bridge._per_sample import fallback
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.batch_of_one import ordinary
from torch_bridge._per_sample.batch_of_one.probes import NoDropout
from torch_bridge._per_sample.batch_of_one.random_state import RandomState
from torch_bridge._per_sample.objective import Objective

_RESHAPE = re.compile(r"shape '\[(\d+),")
_ALONE = "loss_fn is given one example at a time"
_STATISTICS = (
    "It takes statistics over the batch, which mixes the examples; use LayerNorm or GroupNorm, or "
    "statistics that were fixed on public data"
)
_READ_THE_SIZE = "take the size from the input, as in x.view(len(x), -1)"
_READS_OTHER_EXAMPLES = (
    "If it reads other examples, as x[1], pairs and negatives do, put everything that one term "
    "needs into a single example, as in [examples, 2, ...], and index that second axis"
)
_WRONG_AXIS = (
    "Every tensor is cut along its first axis, so move the examples' axis to the front of a "
    "sequence-first batch, and build a mask that all examples share within loss_fn. Anything that "
    "comes from the examples, such as labels, hidden states or edges, must be passed in the batch"
)


def explain(
    error: Exception, objective: Objective, examples: Examples, row: int, microbatch_size: int
) -> None:
    """Adds the cause and the cure to `error`, if the loss runs on a larger batch."""
    if fallback.is_fatal(error):
        return
    search = _BatchSearch(objective, examples, row, microbatch_size)
    if cure := with_cleanup(lambda: search.cure_of(str(error)), RandomState(objective).rewind):
        if error.args == (str(error),):
            error.args = (f"{error}\n{cure}",)
        else:
            error.add_note(cure)


class _BatchSearch:
    """Looks for a larger batch on which the failing loss runs, and infers the cure from it."""

    def __init__(
        self, objective: Objective, examples: Examples, row: int, microbatch_size: int
    ) -> None:
        self._objective, self._examples, self._row = objective, examples, row
        self._run: Callable[..., float] = ordinary.value
        # A forward pass on this many examples needs no more memory than a training step.
        self._largest_batch = max(8, 2 * microbatch_size)

    def cure_of(self, message: str) -> str | None:
        """Returns advice for this error, or None if the batch size does not seem to cause it."""
        row, count = self._row, self._examples.count
        if self._runs([row]):  # As with `cross_entropy`, only the backward pass may fail.
            self._run, self._largest_batch = ordinary.gradient_norm, 2
            if self._runs([row]):  # The error came from elsewhere, or does not repeat.
                return None
        numbers = [int(x) for x in re.findall(r"\d+", message)[:4]]
        # Copies of this example show whether the batch size is at fault, or the example's data.
        batches = [
            [row] * n for n in dict.fromkeys([2, count, *numbers]) if 1 < n <= self._largest_batch
        ]
        batches += [list(range(count))] if 1 < count <= self._largest_batch else []
        if rows := next(filter(self._runs, batches), None):
            keeping = _KeepsFirstAxis()
            cure = _cure(message, len(rows), keeping.line if self._runs([row], keeping) else None)
            return f"{_ALONE}, and fails on that, though it runs on a batch of {len(rows)}. {cure}."
        if (reshape := _RESHAPE.search(message)) and int(reshape[1]) > self._largest_batch:
            return f"{_ALONE}. If {reshape[1]} is meant as the batch size, {_READ_THE_SIZE}."
        return None

    def _runs(self, rows: list[int], mode: NoDropout | None = None) -> bool:
        with ordinary.attempt():
            self._run(self._objective, self._examples, rows, mode or NoDropout())
            return True
        return False


def _cure(message: str, size: int, squeezing_line: str | None) -> str:
    if squeezing_line:
        return (
            f"squeeze at {squeezing_line} also removes the batch axis when its size is 1; remove "
            "only other axes, as squeeze(-1) does for a shape of [examples, 1]"
        )
    if re.search("more than 1 value per channel|degrees of freedom", message):
        return _STATISTICS
    if (reshape := _RESHAPE.search(message)) and int(reshape[1]) == size:
        return f"It assumes that batch size; {_READ_THE_SIZE}"
    if size == 2:
        return (
            f"{_READS_OTHER_EXAMPLES}. If it assumes a batch size, {_READ_THE_SIZE}. {_WRONG_AXIS}"
        )
    return (
        f"If it assumes that batch size, {_READ_THE_SIZE}. {_READS_OTHER_EXAMPLES}. {_WRONG_AXIS}"
    )


class _KeepsFirstAxis(NoDropout):
    """Lets `squeeze` keep a first axis of size 1, as it would keep that of a larger batch."""

    line: str | None = None  # The source line of the last `squeeze` that this mode changed.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_squeeze = func in (torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_)
        if is_squeeze and (x := args[0]).shape[:1] == (1,):
            given = args[1:] or (kwargs or {}).values() or [range(x.ndim)]
            axes = {axis % x.ndim for axis in np.ravel(list(given)).tolist()}
            if 0 in axes:
                self.line = ordinary.line_of(ordinary.users_frames()[0])
                args, kwargs = (x, tuple(axes - {0})), None
        return super().__torch_function__(func, types, args, kwargs)
