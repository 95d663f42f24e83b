"""Runs a batch microbatch by microbatch, each by the fastest route that is correct for it.

The routes are, in order: replaying a compiled trace, vmap (`vectorised`), and one example at a time
(`loop`). A microbatch whose examples take different branches is split into groups first.
"""

import gc
import sys
import threading
import traceback
from collections.abc import Callable

import torch

from jaxattn._core.clipping import check_microbatch_size
from torch_bridge._cleanup import Interrupts, SharedOverride, with_cleanup
from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample import fallback, loop, notices, vectorised
from torch_bridge._per_sample.batch.auxiliary import Aux
from torch_bridge._per_sample.batch.examples import Examples, Rows, indices_of
from torch_bridge._per_sample.batch_of_one import lone_example
from torch_bridge._per_sample.compiled.route import CompiledRoute
from torch_bridge._per_sample.guards.loss_mode import Reads
from torch_bridge._per_sample.layers.uniform import SharedWeightError
from torch_bridge._per_sample.objective import Objective

Take = Callable[[Rows, torch.Tensor, dict[str, Gradients], Aux], None]
_Result = tuple[torch.Tensor, dict[str, Gradients], Aux]

# How often a group of examples may be split again. Each split wastes part of a forward pass.
_MOST_SPLITS = 4
# A step holds thousands of small objects, and frees them itself. At Python's usual threshold the
# garbage collector would search them for cycles several times. A threshold of 0 means never.
_FEWER_COLLECTIONS = SharedOverride(
    gc.get_threshold,
    lambda thresholds: gc.set_threshold(*thresholds),
    lambda usual: (usual[0] and max(usual[0], 10_000), *usual[1:]),
)


class BatchDriver:
    """Computes the per-sample gradients of one batch, and passes them on a microbatch at a time."""

    def __init__(
        self,
        objective: Objective,
        examples: Examples,
        microbatch_size: int | None,
        in_pieces: bool,
        least_compiled_size: int | None = 1,
    ) -> None:
        """`in_pieces` lets a CPU form dense gradients a few examples at a time: see `Gradients`.

        A compiled microbatch is padded to at least `least_compiled_size`, so that `verify` can run
        the same graph as training. With None, nothing is compiled.
        """
        self._objective, self._examples, self._in_pieces = objective, examples, in_pieces
        self._size = (size := check_microbatch_size(microbatch_size)) or examples.count
        self._reads, self._interrupts = Reads(examples.given), Interrupts()
        self.reason_for_loop: str | None = None
        self._compiled: CompiledRoute | None = None
        if (settings := objective.compile_settings) and least_compiled_size:
            self._compiled = CompiledRoute(
                settings, objective, examples, self._reads, size, in_pieces, least_compiled_size
            )

    @property
    def why_not_compiled(self) -> str | None:
        """Why a loss from `compile` ran uncompiled. For any other loss, this is None."""
        return (self.reason_for_loop or self._compiled.refusal) if self._compiled else None

    @property
    def has_replayed(self) -> bool:
        return self._compiled is not None and self._compiled.has_replayed

    def visit(self, take: Take, keeps_gradients: bool = True) -> None:
        """Calls `take` with the rows, losses, gradients and aux of each microbatch.

        Every example comes once, but not always in the batch's order. Without `keeps_gradients`,
        the next microbatch may overwrite the losses and the gradients.
        """
        if self._compiled:
            self._compiled.outputs_are_kept = keeps_gradients

        def clean_up() -> None:
            _FEWER_COLLECTIONS.release(self)
            self._interrupts.stop_listening()
            self._objective.thread.restore()
            self._interrupts.raise_again()

        with_cleanup(lambda: self._visit(take), clean_up)

    def warn(self, caller: str) -> None:
        """Gives each warning once for a model, at the line that called `caller`."""
        messages, reads, count = [], self._reads, self._examples.count
        if self.reason_for_loop:
            messages.append(f"{caller} runs one example at a time, because {self.reason_for_loop}")
        messages += self._about_compilation()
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
            notices.warn_once(self._objective.model, message, stacklevel=3)

    def _about_compilation(self) -> list[str]:
        """Returns at most one warning. With `fullgraph=True` it raises instead."""
        if not (compiled := self._compiled) or not (settings := self._objective.compile_settings):
            return [notices.USE_OUR_COMPILE] if notices.uses_torch_compile(self._objective) else []
        if reason := self.why_not_compiled:
            message = f"the loss is not compiled, because {reason}"
        elif compiled.remark:
            message = f'the loss is replayed as with backend="eager", because {compiled.remark}'
        else:
            return []
        if settings.must_compile:
            raise RuntimeError(f"cannot honour fullgraph=True: {message}")
        return [] if self.reason_for_loop else [message]

    def _visit(self, take: Take) -> None:
        self._interrupts.listen()
        _FEWER_COLLECTIONS.acquire(self)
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
        # Otherwise a cycle that holds activations could pile up over the remaining microbatches.
        _FEWER_COLLECTIONS.release(self)

    def _try_vectorised(self, rows: Rows, may_split: bool) -> _Result | list[list[int]]:
        """Returns the result, or the groups to rerun instead. An empty list means the loop."""
        compiled = self._compiled
        if compiled and (replayed := compiled.replay(rows)):
            return replayed
        outer, generators = sys.exception(), self._objective.host_generators()
        groups: list[list[int]] = []
        try:
            if compiled:
                result = compiled.run(rows)
            else:
                result = vectorised.run(
                    self._objective, self._examples, rows, self._reads, self._in_pieces
                )
        except Exception as error:
            if (reason := fallback.reason_for_loop(error, outer)) is None:
                self._explain(error, indices_of(rows)[0])  # The loss may fail on one example.
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            if isinstance(error, SharedWeightError):
                self._objective.shares_computed_weights = False
                groups = [list(range(len(indices_of(rows))))]
            elif (  # If all examples shared a random number, that may have decided the groups.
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
        if threading.active_count() == 1:  # Rewinding could make another thread repeat its numbers.
            generators.rewind()
        return groups
