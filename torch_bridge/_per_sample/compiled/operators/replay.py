"""Runs a graph, by its eager program or through torch.compile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge._compat import modes, tracing
from torch_bridge._per_sample.compiled.operators import programs
from torch_bridge._per_sample.compiled.operators.graph import Graph
from torch_bridge._per_sample.compiled.operators.programs import Program

Outcome = list[torch.Tensor] | int  # The outputs, or the index of the step that did not match.


class Compiler:
    """Calls torch.compile with fixed options. Traces with the same source share one result."""

    def __init__(self, backend: Any, options: dict[str, Any]) -> None:
        self._compile = functools.partial(
            torch.compile, backend=backend, **options | {"dynamic": False, "fullgraph": True}
        )
        self._programs: dict[str, Program] = {}
        self._backend, self._options = backend, options

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether the back end may use CUDA graphs. An unknown one is assumed to."""
        if self._backend != "inductor":
            return self._backend != "aot_eager"
        return tracing.inductor_setting(self._options, "triton.cudagraphs") is not False

    def program(self, source: str) -> Program:
        if self._backend == "inductor" and tracing.inductor_setting(self._options, "freezing"):
            raise NotImplementedError("Inductor's freezing would fix the weights; turn it off")
        if source not in self._programs:
            self._programs[source] = self._compile(programs.function_from(source))
        return self._programs[source]


class Replay:
    """Runs one graph on new inputs: eagerly at first, and compiled once `compile` succeeds."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._run: Callable[..., Outcome] = functools.partial(_run_eagerly, programs.eager(graph))
        self._device_types = {x.type for x in graph.devices}
        # These outputs alias an input, such as a parameter, and must be detached.
        self._aliased_outputs = [i for i, x in enumerate(graph.outputs) if x.memory.is_input]
        self.reuses_its_outputs = False  # A CUDA graph overwrites them in its next replay.

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Outcome:
        """Runs with autocast and function modes off, because the graph was recorded below them."""
        with torch.inference_mode(False), torch.no_grad(), modes.no_function_handlers():
            autocast = [x for x in self._device_types if torch.is_autocast_enabled(x)]
            try:
                for kind in autocast:
                    torch.set_autocast_enabled(kind, False)
                outputs = self._run(*inputs, *self._graph.constants.values())
            finally:
                for kind in autocast:
                    torch.set_autocast_enabled(kind, True)
            if isinstance(outputs, list):
                for i in self._aliased_outputs:
                    outputs[i] = outputs[i].detach()
        return outputs

    def compile(self, compiler: Compiler, inputs: Sequence[torch.Tensor]) -> Outcome:
        """Switches to the compiled program, and runs it. If that raises, it switches back.

        The checks run first, and eagerly. Code after a failed check could index out of bounds,
        which is fatal on a GPU.
        """
        graph, eager = self._graph, self._run
        effects = [x for x in graph.steps if x.has_effect]
        main = graph.pruned_to(effects, graph.outputs)._replace(constants=graph.constants)
        if (source := programs.source_for_a_compiler(main)) is None:
            raise NotImplementedError("a checkpoint repeats a draw that is more than a mask")
        checks = graph.pruned_to([x for x in graph.steps if x.is_check], [])
        check = programs.eager(checks._replace(constants=graph.constants))
        program, marks_steps = compiler.program(source), compiler.uses_cuda_graphs

        def run(*inputs: torch.Tensor) -> Outcome:
            if isinstance(failed := _run_eagerly(check, *inputs), int):
                return graph.steps.index(checks.steps[failed])
            if marks_steps:
                torch.compiler.cudagraph_mark_step_begin()
            return program(*inputs)

        try:
            self._run, self.reuses_its_outputs = run, marks_steps
            return self(inputs)
        except BaseException:
            self._run, self.reuses_its_outputs = eager, False
            raise

    def is_check(self, number: int) -> bool:
        return self._graph.steps[number].is_check

    def operator_of(self, number: int) -> Any:
        return self._graph.steps[number].operator


def _run_eagerly(program: Program, *inputs: torch.Tensor) -> Outcome:
    with tracing.below_autograd(), torch.no_grad():  # The program switches grad mode.
        return program(*inputs)
