"""Runs the vectorised route once under the recorder and the observer, and builds a `Trace`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge._cleanup import with_cleanup
from torch_bridge._compat import graph as autograd
from torch_bridge._compat import modes, tracing
from torch_bridge._compat.tensors import storage_of
from torch_bridge._per_sample import vectorised
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.compiled.operators.graph import Graph, Layout
from torch_bridge._per_sample.compiled.operators.host_reads import HostReadDetector
from torch_bridge._per_sample.compiled.operators.recorder import Recorder
from torch_bridge._per_sample.compiled.operators.replay import Replay
from torch_bridge._per_sample.compiled.python.guard import Guard
from torch_bridge._per_sample.compiled.python.observer import Observer
from torch_bridge._per_sample.compiled.python.snapshot import Snapshot
from torch_bridge._per_sample.compiled.results import Result, Template
from torch_bridge._per_sample.guards.loss_mode import Reads
from torch_bridge._per_sample.layers import quantised
from torch_bridge._per_sample.objective import Objective

_UNKNOWN_TENSOR = (
    "it uses a tensor that no operator has made, and that neither the model nor the loss holds; "
    "keep that tensor in a buffer"
)
_UNOBSERVED = (
    *(HostReadDetector.note_method, HostReadDetector.require_operands_read),
    *(Recorder.__torch_dispatch__, Recorder.refuse, quantised._mixes),
)


class Trace(NamedTuple):
    """A graph, and the guard under which it is valid. If `replay` is None, `refusal` says why."""

    guard: Guard
    replay: Replay | None
    refusal: str | None
    template: Template
    # The traced run's warnings and findings, which each replay reports again.
    remarks: dict[str, None]
    slow_calls: dict[str, None]
    reads: tuple[bool, bool]


class Recording(NamedTuple):
    """The result of a traced run, with its trace."""

    result: Result
    norms: list[float]  # The norms of the graph's outputs.
    trace: Trace | None  # None if the loss has changed what it read, so that no guard would pass.
    changed: str | None  # The path of what it changed.


def roots_of(objective: Objective, examples: Examples) -> dict[str, Any]:
    """Returns the objects from which a loss can reach others, by their names in messages."""
    return {
        "model": objective.model,
        "loss_fn": objective.loss_fn,
        "the batch's plain values": examples.plain_values(),
        "torch's modes": modes.function_modes(),
        "torch's hooks": [autograd.saved_tensor_hooks(), *tracing.global_module_hooks()],
    }


def record(
    objective: Objective, examples: Examples, batch: list[Any], all_reads: Reads, in_pieces: bool
) -> Recording:
    """Runs and traces the examples in `batch`. Errors of `vectorised.run` propagate."""
    roots, reads = roots_of(objective, examples), Reads(examples.given)
    generators, thread = objective.host_generators(), modes.ThreadState(())
    _ = objective.guard  # Build it now, or its reads of the model would count as the loss's.
    recorder = Recorder(batch, objective.devices | {x.device for x in batch})
    host_reads = HostReadDetector(recorder)
    observer = Observer(host_reads.on_native_call, _UNOBSERVED)
    traced_examples = examples.with_tensors(batch)

    def run() -> Result:
        torch.clear_autocast_cache()  # A cached cast of a weight would not be recorded.
        modes.enter_mode(recorder)
        modes.enter_mode(host_reads)
        # A GPU's backward pass would otherwise run in a thread that the observer does not see.
        with torch.autograd.set_multithreading_enabled(False):
            return vectorised.run(
                objective, traced_examples, slice(0, traced_examples.count), reads, in_pieces
            )

    def clean_up() -> None:
        thread.restore()
        recorder.is_paused = bool  # A cycle would keep the model's tensors for a while.

    # That test of a quantised layer runs only once, on its own inputs, so it is not recorded.
    recorder.is_paused = lambda: observer.is_within(quantised._mixes)
    result = observer.run(roots, lambda: with_cleanup(run, clean_up))
    all_reads.add(reads.of_batch, reads.of_example)
    if observer.changed:
        return Recording(result, [], None, observer.changed)
    outputs: list[torch.Tensor] = []
    with modes.no_function_handlers():
        template = Template(result, objective.parameters, outputs)
        graph = recorder.graph(outputs)
        refusal = recorder.refusal or observer.refusal or template.refusal
        if not refusal and (used := generators.used()):
            refusal = f"it draws from {used[0]}; draw with torch, or put the numbers in the batch"
        replay, inputs = None, list[torch.Tensor]()
        if graph and not refusal:
            graph, tensors = _with_inputs_from(observer.snapshot, recorder, graph, len(batch))
            if all(x is not None for x in tensors):
                replay, inputs = Replay(graph), tensors
            else:
                refusal = _UNKNOWN_TENSOR
        guard = Guard(observer.snapshot, roots, inputs)
    notes = dict(objective.remarks), dict(objective.slow_calls), (reads.of_batch, reads.of_example)
    trace = Trace(guard, replay, refusal, template, *notes)
    return Recording(result, norms_of(outputs) if replay else [], trace, None)


def _with_inputs_from(
    snapshot: Snapshot, recorder: Recorder, graph: Graph, batch_size: int
) -> tuple[Graph, list[Any]]:
    """Drops unused inputs, and looks up those that are not the batch's in the snapshot."""
    used = graph.used_values()
    held = {(storage_of(x), Layout.of(x)): x for x in reversed(snapshot.dense_tensors())}
    others = [x for x in graph.inputs[batch_size:] if x in used]
    tensors = [held.get((storage_of(recorder.inputs[x]), x.layout)) for x in others]
    return graph._replace(inputs=graph.inputs[:batch_size] + others), tensors


def norms_of(outputs: Sequence[torch.Tensor]) -> list[float]:
    """Returns each tensor's norm, which is enough to show that a replay has left something out."""
    with modes.no_function_handlers(), torch.no_grad():
        numbers = (x if x.is_floating_point() or x.is_complex() else x.float() for x in outputs)
        return [torch.linalg.vector_norm(x).item() for x in numbers]


def norms_agree(norms: list[float], expected: list[float]) -> bool:
    """Compares loosely, since on a GPU two runs of one operator may add in different orders."""
    floor = 1e-4 * max((x for x in expected if math.isfinite(x)), default=0)
    return all(
        math.isclose(a, b, rel_tol=1e-2, abs_tol=floor)
        or not (math.isfinite(a) or math.isfinite(b))
        for a, b in zip(norms, expected, strict=True)
    )
