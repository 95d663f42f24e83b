"""The dispatch mode that records a graph while the vectorised route runs on real tensors.

It runs below vmap, autocast and autograd, so it sees the plain operators of the forward and
backward passes. It identifies a tensor by its storage and layout, and keeps only the inputs alive.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torch_bridge._compat import modes, operators, pytree, tracing
from torch_bridge._compat.tensors import storage_of
from torch_bridge._per_sample.compiled.operators import generators
from torch_bridge._per_sample.compiled.operators.graph import (
    Graph,
    Layout,
    Memory,
    Source,
    Step,
    Value,
)
from torch_bridge._per_sample.fallback import place_of_caller, runs_users_code

_aten: Any = torch.ops.aten
_READING_NO_VALUES = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.new_full),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_empty_strided),
}
_PLAIN_ARGUMENTS = (
    *(type(None), int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
READS_AN_EXAMPLE = (
    "it reads a value of an example into Python, and a graph may hold nothing of the examples; "
    "keep it a tensor, and return metrics with has_aux. Training very small experts also reads "
    "their token counts, and cannot be compiled"
)
_READS_A_DRAW = "it branches on a value that may be random; use torch.where"
_SHAPED_BY_DATA = (
    "a shape depends on a tensor's values, as with a boolean index; use a mask and torch.where"
)
_WRITES_AN_INPUT = (
    "it writes into a tensor that outlives it; return the value with has_aux, and write it outside"
)


class Recorder(modes.DispatchMode):
    """Records each operator as a `Step`. If one cannot be replayed, it only sets `refusal`.

    Attributes:
        inputs: Each tensor that was not computed within the trace. The batch's come first.
        storages_read: The storage of each tensor operand so far, in order.
        is_paused: Returns True while the code that is running should not be recorded.
    """

    def __init__(self, batch: Sequence[torch.Tensor], devices: Iterable[torch.device]) -> None:
        super().__init__()
        self.refusal: str | None = None
        self.is_paused: Callable[[], bool] = bool
        self.inputs: dict[Value, torch.Tensor] = {}
        self.storages_read: list[int | None] = []
        self._constants: dict[Value, torch.Tensor] = {}
        self._steps: list[Step] = []
        self._values: dict[tuple[int | None, Layout], Value] = {}
        # The weak reference keeps a later storage from getting the same id.
        self._memories: dict[int | None, tuple[Memory, StorageWeakRef]] = {}
        self._numbers = itertools.count()
        self._draws = generators.DrawHistory(generators.generator_devices(devices))
        for x in batch:
            self.inputs[self._add(x, Memory(Source.EXAMPLES, is_input=True))] = x

    def refuse(self, reason: str) -> None:
        if not self.refusal and not self.is_paused():
            self.refusal = reason + place_of_caller()

    def graph(self, outputs: Sequence[torch.Tensor]) -> Graph | None:
        """Ends the trace. Returns the graph without dead code, or None after a refusal."""
        if not self._draws.is_at_its_end():
            self.refusal = self.refusal or generators.SETS_THE_GENERATOR
        values = list(map(self._value_of, outputs))
        if self.refusal:
            return None
        whole = Graph([*self.inputs], self._constants, self._steps, values, self._draws.devices)
        return whole.pruned_to([x for x in self._steps if x.is_check or x.has_effect], values)

    def sources_of(self, x: torch.Tensor) -> Source:
        memory = self._memories.get(storage_of(x))
        return memory[0].sources if memory else Source.STATE

    def note_read(self, read: Any, operands: Sequence[torch.Tensor], result: Any) -> None:
        """Records that `read(*operands)` returned `result` to Python, so that replays check it."""
        self._note_check(Step(read, tuple(map(self._value_of, operands)), {}, result))

    @runs_users_code
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(x.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for x in types):
            return NotImplemented  # The subclass then dispatches plain operators, which we record.
        if self.refusal or self.is_paused() or getattr(func, "namespace", None) == "profiler":
            return func(*args, **kwargs)
        if not hasattr(func, "overloadpacket"):
            self.refuse(f"it calls the operator {func}, which runs functions of its own")
            return func(*args, **kwargs)
        with modes.no_function_handlers():
            given, named = pytree.tree_map(self._argument, (args, kwargs))
            step = Step(func, given, named, None, in_grad_mode=torch.is_grad_enabled())
            may_draw = torch.Tag.nondeterministic_seeded in func.tags
            start = self._draws.position() if may_draw or func.namespace != "aten" else None
            try:
                result = func(*args, **kwargs)
            except Exception:
                if not func.is_view:  # A view's failure does not depend on tensor values.
                    self.refuse(f"it goes on after an error in {func}; avoid the error")
                raise
            if not self.refusal:
                self._note_draws(step, start)
                self._record(step, args, kwargs, result)
        return result

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            self.storages_read.append(storage_of(x))
            return self._value_of(x)
        if isinstance(x, torch.Generator):
            self.refuse("it draws from a generator of its own; draw from torch's default one")
        elif not isinstance(x, _PLAIN_ARGUMENTS):
            self.refuse(f"it passes an operator an object of type {type(x).__name__}")
        return x

    def _value_of(self, x: torch.Tensor) -> Any:
        if not self._is_dense(x):
            return None
        storage = storage_of(x)
        if value := self._values.get((storage, Layout.of(x))):
            return value
        memory = self._memories[storage][0] if storage in self._memories else None
        if memory and not memory.is_input:
            self.refuse("it changes a tensor's shape or memory where no operator shows it")
        value = self._add(x, memory or Memory(Source.STATE, is_input=True))
        self.inputs[value] = x
        return value

    def _is_dense(self, x: torch.Tensor) -> bool:
        if x.layout is not torch.strided or x.is_nested or x.is_quantized or storage_of(x) is None:
            self.refuse("it computes with a sparse, nested or quantised tensor; use a dense one")
        return not self.refusal

    def _add(self, x: torch.Tensor, memory: Memory) -> Value:
        if (storage := storage_of(x)) not in self._memories:
            self._memories[storage] = memory, StorageWeakRef(x.untyped_storage())
        value = Value(next(self._numbers), self._memories[storage][0], Layout.of(x))
        self._values[storage, value.layout] = value
        return value

    def _note_draws(self, step: Step, start: bytes | None) -> None:
        if start is None:
            return
        # Attention is tagged as random even without dropout, so it counts only if it has drawn.
        # Other tagged operators always count, because they may draw for some inputs only.
        is_tagged = torch.Tag.nondeterministic_seeded in step.operator.tags
        always_draws = is_tagged and not tracing.has_a_dropout_rate(step.operator)
        if always_draws or self._draws.position() != start:
            step.has_effect = True
            if not self._draws.record_draw(step, start):
                self.refuse(generators.SETS_THE_GENERATOR)

    def _record(self, step: Step, args: Any, kwargs: Any, result: Any) -> None:
        func, operands = step.operator, step.operands()
        if func is _aten.lift_fresh.default and operands[0] in self.inputs:
            return self._record_constant(operands[0], result)
        sources = Source.RANDOMNESS if step.has_effect else Source.NONE
        if func.overloadpacket not in _READING_NO_VALUES:
            sources = functools.reduce(operator.or_, (x.memory.sources for x in operands), sources)
        if sources and _is_shaped_by_values(step):
            return self.refuse(_SHAPED_BY_DATA)
        if torch.Tag.inplace_view in func.tags:
            if not (out_of_place := tracing.out_of_place_view(func)):
                return self.refuse(f"it calls {func}, which changes a tensor's memory")
            step.operator = out_of_place
        else:
            self._note_writes(step, args, kwargs, sources)
        leaves = [x for x in pytree.tree_leaves(result) if x is not None]
        if leaves and not any(isinstance(x, torch.Tensor) for x in leaves):
            step.results = result
            # torch's other operators without a tensor result return only metadata, such as sizes.
            is_read = torch.Tag.data_dependent_output in func.tags or func.namespace != "aten"
            return self._note_check(step) if is_read and func.namespace != "prim" else None
        if func.namespace != "aten" and not all(isinstance(x, torch.Tensor) for x in leaves):
            return self.refuse(f"it calls {func}, which returns numbers beside its tensors")
        step.has_effect |= not leaves and not step.written
        step.results = pytree.tree_map(functools.partial(self._result, step, sources), result)
        return self._steps.append(step)

    def _record_constant(self, value: Value, x: torch.Tensor) -> None:
        """Records a result of `torch.tensor`, which modes first see already filled in."""
        del self.inputs[value]
        value.memory.sources, value.memory.is_input = Source.NONE, False
        constant = Value(next(self._numbers), Memory(Source.NONE), value.layout)
        self._constants[constant] = copy = x.clone()
        if Layout.of(copy) != value.layout:
            self.refuse("it makes a tensor of a strided NumPy array; use torch.tensor")
        self._steps.append(Step(_aten.clone.default, (constant,), {}, value))

    def _note_writes(self, step: Step, args: Any, kwargs: Any, sources: Source) -> None:
        for position, keyword in operators.written_arguments(step.operator):
            given = args[position] if position < len(args) else kwargs.get(keyword)
            for x in given if isinstance(given, list | tuple) else (given,):
                if x is None or (keyword.startswith("running_") and not _is_training(step)):
                    continue
                step.written += (value := self._value_of(x),)
                if self.refusal or value.memory.is_input:
                    return self.refuse(_WRITES_AN_INPUT)
                value.memory.sources |= sources
        return None

    def _result(self, step: Step, sources: Source, x: Any) -> Value | None:
        if not isinstance(x, torch.Tensor) or not self._is_dense(x):
            return None
        if (storage_of(x), Layout.of(x)) in self._values:
            return None
        value = self._add(x, Memory(sources))
        value.viewed = next((y for y in step.operands() if y.memory is value.memory), None)
        step.is_view |= value.viewed is not None and not step.written
        return value

    def _note_check(self, step: Step) -> None:
        if self.refusal:
            return
        sources = functools.reduce(
            operator.or_, (x.memory.sources for x in step.operands()), Source.NONE
        )
        outcomes = {(type(x), x) for x in pytree.tree_leaves(step.results)}
        if Source.RANDOMNESS in sources:
            self.refuse(_READS_A_DRAW)
        elif Source.EXAMPLES in sources and outcomes not in ({(bool, True)}, {(bool, False)}):
            self.refuse(READS_AN_EXAMPLE)
        elif sources:
            step.is_check = True
            self._steps.append(step)


def _is_shaped_by_values(step: Step) -> bool:
    if torch.Tag.dynamic_output_shape not in step.operator.tags:
        return False
    if step.operator is _aten.index.Tensor:
        masks = [
            x for x in step.args[1] if x and x.layout.element_type[0] in (torch.bool, torch.uint8)
        ]
        return any(x.memory.sources for x in masks)
    return step.kwargs.get("output_size") is None


def _is_training(step: Step) -> bool:
    """Whether a batch norm updates its statistics."""
    name = step.operator.__name__
    return (
        "backward" not in name
        and "no_training" not in name
        and False not in (x for x in step.args if type(x) is bool)
    )
