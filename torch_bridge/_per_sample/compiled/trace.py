"""Runs the vectorised route once while it is watched, and keeps what a replay needs."""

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
from torch_bridge._per_sample.compiled.operators.host_reads import HostReads
from torch_bridge._per_sample.compiled.operators.recorder import Recorder
from torch_bridge._per_sample.compiled.operators.replay import Replay
from torch_bridge._per_sample.compiled.python.guard import Guard
from torch_bridge._per_sample.compiled.python.observer import Observer
from torch_bridge._per_sample.compiled.python.snapshot import Snapshot
from torch_bridge._per_sample.compiled.results import Result, Template
from torch_bridge._per_sample.guards.watch import Reads
from torch_bridge._per_sample.layers import quantised
from torch_bridge._per_sample.objective import Objective

_UNKNOWN_TENSOR = (
    "it uses a tensor that no operator has made, and that neither the model nor the loss holds; "
    "keep that tensor in a buffer"
)
_UNOBSERVED = (
    *(Recorder.__torch_dispatch__, HostReads.note_method, HostReads.require_operands_read),
    *(Recorder.refuse, quantised._mixes),
)


class Trace(NamedTuple):
    """It holds for as long as its guard passes. Without a replay, `refusal` says why."""

    guard: Guard
    replay: Replay | None
    refusal: str | None
    template: Template
    # What the run has learnt about the loss, which each replay reports again.
    remarks: dict[str, None]
    slow_calls: dict[str, None]
    reads: tuple[bool, bool]


class Recording(NamedTuple):
    result: Result
    sizes: list[float]  # Of the graph's outputs.
    trace: Trace | None  # None if the loss has changed what it read, so that no guard would pass.
    changed: str | None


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
    """Runs the examples whose tensors are `batch`. It raises whatever `vectorised.run` raises."""
    roots, reads = roots_of(objective, examples), Reads(examples.given)
    generators, thread = objective.host_generators(), modes.ThreadState(())
    _ = objective.guard  # Making it reads every attribute of the model, which the loss does not.
    recorder = Recorder(batch, objective.devices | {x.device for x in batch})
    host_reads = HostReads(recorder)
    observer = Observer(host_reads.note_native_call, _UNOBSERVED)
    own = examples.with_tensors(batch)

    def run() -> Result:
        torch.clear_autocast_cache()  # Or a weight's cast would seem to come from nowhere.
        modes.enter_mode(recorder)
        modes.enter_mode(host_reads)
        # A GPU's backward pass would otherwise run in a thread that the observer does not see.
        with torch.autograd.set_multithreading_enabled(False):
            return vectorised.run(objective, own, slice(0, own.count), reads, in_pieces)

    def clean_up() -> None:
        thread.restore()
        recorder.is_paused = bool  # A cycle would keep the model's tensors for a while.

    # That test runs once for a layer, on numbers of its own.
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
            graph, found = _with_inputs_from(observer.snapshot, recorder, graph, len(batch))
            if all(x is not None for x in found):
                replay, inputs = Replay(graph), found
            else:
                refusal = _UNKNOWN_TENSOR
        guard = Guard(observer.snapshot, roots, inputs)
    notes = dict(objective.remarks), dict(objective.slow_calls), (reads.of_batch, reads.of_example)
    trace = Trace(guard, replay, refusal, template, *notes)
    return Recording(result, sizes_of(outputs) if replay else [], trace, None)


def _with_inputs_from(
    snapshot: Snapshot, recorder: Recorder, graph: Graph, batch_size: int
) -> tuple[Graph, list[Any]]:
    """Drops unused inputs, and finds each one beyond the batch in the snapshot, if it is there."""
    used = graph.used_values()
    held = {(storage_of(x), Layout.of(x)): x for x in reversed(snapshot.dense_tensors())}
    others = [x for x in graph.inputs[batch_size:] if x in used]
    found = [held.get((storage_of(recorder.inputs[x]), x.layout)) for x in others]
    return graph._replace(inputs=graph.inputs[:batch_size] + others), found


def sizes_of(outputs: Sequence[torch.Tensor]) -> list[float]:
    """Returns each tensor's norm, which is enough to show that a replay has left something out."""
    with modes.no_function_handlers(), torch.no_grad():
        numbers = (x if x.is_floating_point() or x.is_complex() else x.float() for x in outputs)
        return [torch.linalg.vector_norm(x).item() for x in numbers]


def are_alike(sizes: list[float], expected: list[float]) -> bool:
    """On a GPU, two runs of one operator may add in another order."""
    floor = 1e-4 * max((x for x in expected if math.isfinite(x)), default=0)
    return all(
        math.isclose(a, b, rel_tol=1e-2, abs_tol=floor)
        or not (math.isfinite(a) or math.isfinite(b))
        for a, b in zip(sizes, expected, strict=True)
    )
