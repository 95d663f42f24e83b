"""Replays a microbatch from a trace whose guard passes, or else runs and traces it."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._compat import functorch, modes, tracing
from torch_bridge._per_sample import fallback, vectorised
from torch_bridge._per_sample.batch.examples import Examples, Rows, indices_of
from torch_bridge._per_sample.compiled import cache, padding, trace
from torch_bridge._per_sample.compiled.operators import generators
from torch_bridge._per_sample.compiled.operators.replay import Outcome
from torch_bridge._per_sample.compiled.python import observer
from torch_bridge._per_sample.compiled.results import Result
from torch_bridge._per_sample.compiled.trace import Recording, Trace
from torch_bridge._per_sample.compiled_loss import Settings
from torch_bridge._per_sample.guards.loss_mode import Reads
from torch_bridge._per_sample.objective import Objective

_LOGGER = logging.getLogger("torch_bridge")
_TOO_MANY_SHAPES = (
    f"its batches have had more than {cache.MOST_SIGNATURES} shapes; pad the examples to a few "
    "lengths, and set microbatch_size"
)
_BRANCH_VALUE = "a value that it reads from a tensor"


class CompiledRoute:
    """Runs one batch of a compiled loss. For each microbatch, call `replay`, and if need be `run`.

    Attributes:
        refusal: Why some microbatch could not be replayed. Making a new trace does not count.
        remark: Why a trace was replayed eagerly although a compiler was asked for.
        has_replayed: Whether some microbatch was replayed.
    """

    def __init__(
        self,
        settings: Settings,
        objective: Objective,
        examples: Examples,
        reads: Reads,
        microbatch_size: int | None,
        in_pieces: bool,
        least_size: int,
    ) -> None:
        """With a compiler, each microbatch is padded to at least `least_size` examples."""
        self._objective, self._examples, self._reads = objective, examples, reads
        self._microbatch_size, self._in_pieces = microbatch_size, in_pieces
        self._cache = cache.cache_of(objective, settings)
        self._least_size = least_size if self._cache.compiler else 1
        self._to_trace: tuple[cache.Traces, list[torch.Tensor]] | None = None  # For `run`.
        self.refusal: str | None = None
        self.remark: str | None = None
        self.has_replayed = False
        self.outputs_are_kept = True  # Whether a result may be used after the next is computed.

    def replay(self, rows: Rows) -> Result | None:
        """Returns the result from a valid trace, or None if `run` must compute it."""
        self._to_trace, count = None, len(indices_of(rows))
        if reason := self._obstacle():
            return self._refuse(reason)
        size = padding.padded_size(max(count, self._least_size), self._microbatch_size)
        batch: Any = self._examples.tensors(padding.padded_rows(rows, size))
        if not (traces := self._cache.traces_for(self._signature(batch))):
            return self._refuse(_TOO_MANY_SHAPES)
        roots, changes = trace.roots_of(self._objective, self._examples), []
        for kept in traces.kept:
            if isinstance(inputs := _inputs_or_change(kept, roots), str):
                changes.append(inputs)
                continue
            if not kept.replay:
                return self._refuse(kept.refusal)
            try:
                outputs = kept.replay([*batch, *inputs])
            except Exception as error:
                if fallback.is_fatal(error):
                    raise
                # If the batch is at fault, the vectorised route will raise the usual error.
                self.refusal = self.refusal or f"its replay raises {_describe_error(error)}"
                return None
            if isinstance(outputs, list):
                traces.note_use(kept)
                return padding.without_padding(self._result(kept, outputs), count)
            changes.append(
                _BRANCH_VALUE
                if kept.replay.is_check(outputs)
                else _describe_shape_change(kept, outputs)
            )
        if traces.refusal or traces.credit < 1:
            return self._refuse(traces.refusal or _keeps_changing(changes[0]))
        change = changes[0] if changes else "the batch's shape, or a setting of torch's"
        _LOGGER.debug("the loss needs a new trace, because of a change in %s", change)
        self._to_trace = traces, batch
        return None

    def run(self, rows: Rows) -> Result:
        """Runs `vectorised.run`, and traces it if `replay` asked for that. Its errors propagate."""
        to_trace, self._to_trace, count = self._to_trace, None, len(indices_of(rows))
        if to_trace is None or not self._is_worth_tracing(to_trace[0]):
            return self._run_untraced(rows, to_trace and to_trace[0])
        (traces, batch), objective = to_trace, self._objective
        states = generators.states_of(generators.generator_devices(objective.devices))
        traces.failed_runs += 1
        try:
            recording = trace.record(objective, self._examples, batch, self._reads, self._in_pieces)
        except fallback.DisagreementError as error:
            error.groups = [[i for i in group if i < count] for group in error.groups]
            raise
        traces.failed_runs = 0
        if not (new_trace := self._accepted(traces, recording)):
            return padding.without_padding(recording.result, count)
        norms = recording.norms
        del recording  # Free its tensors before the replay allocates its own.
        inputs = [*batch, *_inputs_or_change(new_trace, trace.roots_of(objective, self._examples))]
        outputs = self._first_replay(new_trace, inputs, norms, states)
        if isinstance(outputs, str):
            traces.add(new_trace._replace(replay=None, refusal=outputs))
            self._refuse(outputs)
            generators.set_states(states)
            return self._run_untraced(rows, None)
        traces.add(new_trace)
        return padding.without_padding(self._result(new_trace, outputs), count)

    def _run_untraced(self, rows: Rows, traces: cache.Traces | None) -> Result:
        if traces:
            traces.failed_runs += 1
        result = vectorised.run(self._objective, self._examples, rows, self._reads, self._in_pieces)
        if traces:
            traces.failed_runs = 0
        return result

    def _obstacle(self) -> str | None:
        if self._examples.has_sparse_tensors or not self._examples.given:
            return "its batch has a sparse tensor, or no tensor at all; pass dense tensors"
        if functorch.transform_depth():
            return "it runs under a torch.func transform; call it outside of that"
        return tracing.reason_against_tracing()

    def _signature(self, batch: Sequence[torch.Tensor]) -> Any:
        """Returns what a trace assumes, apart from what its guard checks."""
        objective = self._objective
        tensors = tuple((x.shape, x.stride(), x.dtype, x.device, type(x)) for x in batch)
        devices = objective.devices.union(x.device for x in batch)
        settings = cache.torch_settings({x.type for x in devices})
        options = objective.variant, self._in_pieces, modes.has_dispatch_modes()
        return tensors, self._examples.form(), settings, options

    def _is_worth_tracing(self, traces: cache.Traces) -> bool:
        """Whether to trace now. It backs off exponentially while the vectorised route raises."""
        if not observer.is_free() or traces.failed_runs & (traces.failed_runs - 1):
            return False
        if reason := observer.obstacle():
            self._refuse(reason)
        return not reason

    def _accepted(self, traces: cache.Traces, recording: Recording) -> Trace | None:
        """Returns the recording's trace, if it can be replayed."""
        if (new_trace := recording.trace) is None:
            _LOGGER.debug("the trace is dropped, because the loss changed %s", recording.changed)
            traces.with_side_effects += 1
            if traces.with_side_effects > 1:  # The first run may only have filled a cache.
                traces.refusal = (
                    f"it changes {recording.changed}, which a replay would not; do that outside "
                    "the loss, and return what it needs with has_aux"
                )
                self._refuse(traces.refusal)
            return None
        traces.with_side_effects = 0
        if new_trace.replay is None:
            traces.add(new_trace)
            return self._refuse(new_trace.refusal)
        return new_trace

    def _first_replay(
        self, new_trace: Trace, inputs: list[Any], norms: list[float], states: Any
    ) -> list[torch.Tensor] | str:
        """Tests and compiles a new trace on its batch. Returns the outputs, or why it failed."""
        assert new_trace.replay
        generators.set_states(states)
        try:
            outputs: Outcome = new_trace.replay(inputs)
        except Exception as error:
            if fallback.is_fatal(error):
                raise
            return f"its replay raises {_describe_error(error)}; report this to jaxattn"
        if isinstance(outputs, int) or not trace.norms_agree(trace.norms_of(outputs), norms):
            return (
                "its replay gives other results, as when a kernel runs outside of torch's "
                "operators; register that kernel with torch.library"
            )
        if not (compiler := self._cache.compiler):
            return outputs
        if modes.has_dispatch_modes():
            self._do_without_compiler("a dispatch mode is on, as it is for a sharded model")
            return outputs
        del outputs
        generators.set_states(states)
        try:
            outputs = new_trace.replay.compile(compiler, inputs)
        except Exception as error:
            if fallback.is_fatal(error):
                raise
            self._do_without_compiler(f"the compiler raises {_describe_error(error)}")
            generators.set_states(states)
            outputs = new_trace.replay(inputs)
        return outputs if isinstance(outputs, list) else "its checks fail on the traced batch"

    def _result(self, used: Trace, outputs: list[torch.Tensor]) -> Result:
        objective, self.has_replayed = self._objective, True
        objective.remarks |= used.remarks
        objective.slow_calls |= used.slow_calls
        self._reads.add(*used.reads)
        is_reused = used.replay is not None and used.replay.reuses_its_outputs
        if is_reused and self.outputs_are_kept:
            outputs = [x.clone() for x in outputs]
        losses, grads, aux = used.template.build(outputs, objective.parameters)
        if is_reused:
            leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in aux.leaves]
            aux = aux._replace(leaves=leaves)
        return losses, grads, aux

    def _refuse(self, reason: str | None) -> Any:
        """Keeps the first reason, and returns None, which callers return for "no result"."""
        self.refusal = self.refusal or reason

    def _do_without_compiler(self, reason: str) -> None:
        self.remark = self.remark or reason


def _inputs_or_change(kept: Trace, roots: dict[str, Any]) -> Any:
    with modes.no_function_handlers():
        return kept.guard.check(roots)


def _describe_shape_change(kept: Trace, number: int) -> str:
    assert kept.replay
    return f"the shape that {kept.replay.operator_of(number)} returns"


def _keeps_changing(path: str) -> str:
    return (
        f"{path} keeps changing, and each change needs a new trace; keep a changing number in a "
        "tensor, and choose between values with torch.where"
    )


def _describe_error(error: Exception) -> str:
    lines = [x for x in str(error).splitlines() if x.strip()]
    return f"{type(error).__name__} ({' '.join(lines[:2])[:300]})"
