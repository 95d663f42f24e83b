"""A list of operators in the order in which they ran, on values with fixed shapes and strides."""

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
    CHANCE = enum.auto()


class Layout(NamedTuple):
    """How a tensor lies in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    reading: tuple[torch.dtype, bool, bool]  # The dtype, and whether to conjugate and to negate.

    @classmethod
    def of(cls, x: torch.Tensor) -> "Layout":
        reading = x.dtype, x.is_conj(), x.is_neg()
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()), reading)


@dataclasses.dataclass(eq=False)
class Memory:
    """A storage, which a value shares with its views."""

    sources: Source
    is_input: bool = False


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor. Two with the same memory and layout are one value, so a `detach` is no step."""

    number: int
    memory: Memory
    layout: Layout
    viewed: "Value | None" = None  # The operand of the operator that made it, if it is a view.

    def __repr__(self) -> str:
        return f"v{self.number}"


@dataclasses.dataclass(eq=False)
class Step:
    """One call. Its arguments and results have a `Value` in place of each tensor."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # None stands for each one that is no new value.
    written: tuple[Value, ...] = ()
    is_view: bool = False
    in_grad_mode: bool = False  # A few kernels save what their backward pass needs only then.
    # Whether Python has read the results, so that a replay is right only if it gets the same.
    is_check: bool = False
    has_effect: bool = False  # It draws random numbers, or exists only to raise an error.
    repeats: "Step | None" = None  # The step whose draws it gets again, as in a checkpoint.

    def operands(self) -> list[Value]:
        return list(values_in((self.args, tuple(self.kwargs.values()))))


class Graph(NamedTuple):
    inputs: list[Value]
    constants: dict[Value, torch.Tensor]  # Made from Python's numbers. A step copies each.
    steps: list[Step]
    outputs: list[Value]
    devices: list[torch.device]  # Those that have a random generator.

    def with_only(self, steps: Iterable[Step], outputs: list[Value]) -> "Graph":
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
