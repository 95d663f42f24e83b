"""The graph of a trace: its operators in order, on values with fixed shapes and strides."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch


class Source(enum.Flag):
    """What a tensor's values depend on. With none of these, they are the same in every run."""

    NONE = 0
    EXAMPLES = enum.auto()
    STATE = enum.auto()  # Parameters, buffers, and other tensors that the loss holds.
    RANDOMNESS = enum.auto()


class Layout(NamedTuple):
    """How a tensor lies in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    element_type: tuple[torch.dtype, bool, bool]  # The dtype, and the conjugate and negative bits.

    @classmethod
    def of(cls, x: torch.Tensor) -> "Layout":
        element_type = x.dtype, x.is_conj(), x.is_neg()
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()), element_type)


@dataclasses.dataclass(eq=False)
class Memory:
    """A storage, which a value shares with its views."""

    sources: Source
    is_input: bool = False


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor. Tensors with the same storage and layout are one value, so `detach` is no step."""

    number: int
    memory: Memory
    layout: Layout
    viewed: "Value | None" = None  # For a view, the value that it was taken from.

    def __repr__(self) -> str:
        return f"v{self.number}"


@dataclasses.dataclass(eq=False)
class Step:
    """One call. Its arguments and results have a `Value` in place of each tensor."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # A result that is not a new value is None here.
    written: tuple[Value, ...] = ()
    is_view: bool = False
    in_grad_mode: bool = False  # A few kernels save what their backward pass needs only then.
    # Python has read this step's results, so a replay is valid only if it gets the same ones.
    is_check: bool = False
    has_effect: bool = False  # It draws random numbers, or exists only to raise an error.
    repeats: "Step | None" = None  # An earlier step with the same draws, as in a checkpoint.

    def operands(self) -> list[Value]:
        return list(values_in((self.args, tuple(self.kwargs.values()))))


class Graph(NamedTuple):
    """A recorded run of the loss, which `programs` turns into Python."""

    inputs: list[Value]
    constants: dict[Value, torch.Tensor]  # From Python numbers. Each run uses a clone.
    steps: list[Step]
    outputs: list[Value]
    devices: list[torch.device]  # Those that have a random generator.

    def pruned_to(self, steps: Iterable[Step], outputs: list[Value]) -> "Graph":
        """Returns the part of the graph that these steps and outputs need."""
        wanted, values = set(steps), set(outputs)
        memories, kept = {x.memory for x in outputs}, []
        for step in reversed(self.steps):
            is_used = not values.isdisjoint(values_in(step.results))
            if is_used or step in wanted or any(x.memory in memories for x in step.written):
                kept.append(step)
                values.update(operands := step.operands())
                memories.update(x.memory for x in operands)
        constants = {value: x for value, x in self.constants.items() if value in values}
        return self._replace(constants=constants, steps=kept[::-1], outputs=outputs)

    def used_values(self) -> set[Value]:
        return {*self.outputs, *(x for step in self.steps for x in step.operands())}


def values_in(tree: Any) -> Iterator[Value]:
    if type(tree) is Value:
        yield tree
    elif isinstance(tree, tuple | list):
        for x in tree:
            yield from values_in(x)
