"""Takes a batch through the vectorised route, in groups if need be, or else through the loop."""

import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable

import torch

from jaxattn._core.clipping import check_microbatch_size
from torch_bridge._cleanup import Interrupts, with_cleanup
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample import fallback, loop, vectorised
from torch_bridge._per_sample.batch.auxiliary import Aux
from torch_bridge._per_sample.batch.examples import Examples, Rows, indices_of
from torch_bridge._per_sample.batch_of_one import lone_example
from torch_bridge._per_sample.guards.watch import Reads
from torch_bridge._per_sample.objective import Objective

Take = Callable[[Rows, torch.Tensor, dict[str, Gradients], Aux], None]
_Result = tuple[torch.Tensor, dict[str, Gradients], Aux]

# How often a group of examples may be split again. Each split wastes part of a forward pass.
_MOST_SPLITS = 4

_warned: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()


class Routes:
    """`in_pieces` is passed on to `Gradients`."""

    def __init__(
        self, objective: Objective, examples: Examples, microbatch_size: int | None, in_pieces: bool
    ) -> None:
        self._objective, self._examples, self._in_pieces = objective, examples, in_pieces
        self._size = check_microbatch_size(microbatch_size) or examples.count
        self._reads, self._interrupts = Reads(examples.given), Interrupts()
        self.reason_for_loop: str | None = None

    def visit(self, take: Take) -> None:
        """Gives `take` the rows, losses, gradients and aux of each microbatch.

        Every example comes once, but not always in the batch's order.
        """

        def clean_up() -> None:
            self._interrupts.stop_listening()
            self._objective.thread.restore()
            self._interrupts.raise_again()

        with_cleanup(lambda: self._visit(take), clean_up)

    def warn(self, caller: str) -> None:
        """Gives each warning once for a model, at the line that called `caller`."""
        messages, reads, count = [], self._reads, self._examples.count
        if self.reason_for_loop:
            messages.append(f"{caller} runs one example at a time, because {self.reason_for_loop}")
        if (reads.of_batch and count > 1) or (count and not reads.of_example):
            fault = "reads the whole batch" if reads.of_example else "ignores its example"
            messages.append(
                f"the loss {fault}, so clipping does not bound any one example's influence; "
                "compute it only from the batch that loss_fn is given"
            )
        messages += [
            f"{name} is taken for a list of fields, each with a leading example axis, but could "
            "also hold one item per example; use a tuple or a dict for fields, and pad and stack "
            "the examples' tensors"
            for name in self._examples.ambiguous_lists
        ]
        for message in [*messages, *self._objective.remarks]:
            if message not in (seen := _warned.setdefault(self._objective.model, set())):
                warnings.warn(message, stacklevel=3)
                seen.add(message)

    def _visit(self, take: Take) -> None:
        self._interrupts.listen()
        count = self._examples.count
        for start in range(0, count, max(self._size, 1)):
            self._visit_rows(take, slice(start, min(start + self._size, count)), _MOST_SPLITS)

    def _visit_rows(self, take: Take, rows: Rows, splits_left: int) -> None:
        if not self.reason_for_loop:
            result = self._try_vectorised(rows, may_split=splits_left > 0)
            self._interrupts.raise_again()
            if isinstance(result, tuple):
                return self._hand_over(take, rows, result)
            indices = indices_of(rows)
            for group in result:
                self._visit_rows(take, [indices[i] for i in group], splits_left - 1)
            if result:
                return None
        for i in indices_of(rows):
            self._hand_over(take, slice(i, i + 1), self._run_alone(i))
        return None

    def _run_alone(self, row: int) -> _Result:
        try:
            return loop.run(self._objective, self._examples, row, self._reads)
        except Exception as error:
            self._explain(error, row)
            raise

    def _explain(self, error: Exception, row: int) -> None:
        self._interrupts.raise_again()
        lone_example.explain(error, self._objective, self._examples, row, self._size)

    def _hand_over(self, take: Take, rows: Rows, result: _Result) -> None:
        self._interrupts.raise_again()
        self._objective.thread.disable_autocast()
        take(rows, *result)
        self._objective.thread.restore()

    def _try_vectorised(self, rows: Rows, may_split: bool) -> _Result | list[list[int]]:
        """Returns the result, or else the groups to run instead. For the loop there are none."""
        outer, generators = sys.exception(), self._objective.host_generators()
        groups: list[list[int]] = []
        try:
            result = vectorised.run(
                self._objective, self._examples, rows, self._reads, self._in_pieces
            )
        except Exception as error:
            if (reason := fallback.reason_for_loop(error, outer)) is None:
                self._explain(error, indices_of(rows)[0])  # A layer's rule may have met the fault.
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            # A draw that all examples have shared may have decided the groups.
            if (
                may_split
                and isinstance(error, fallback.DisagreementError)
                and not generators.used()
            ):
                groups = error.groups
            else:
                self.reason_for_loop = reason
        else:
            if len(result[0]) == 1 or not (used := generators.used()):
                return result
            self.reason_for_loop = (
                f"it, or another thread, draws from {used[0]}, and under vmap all "
                "examples would share the draw; draw with torch, or put the numbers in the batch"
            )
        if threading.active_count() == 1:  # Or another thread could get its draws twice.
            generators.rewind()
        return groups
