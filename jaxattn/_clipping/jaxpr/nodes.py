"""A value of the gradient's computation, with the operation that made it."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

# If the result has the operand's size, these operations keep its elements and their order.
KEEP_ORDER = {
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "pvary",
    "reduce_sum",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
}
# These only move or drop elements, which can be done to the factors instead.
MOVES = {"transpose", "rev", "slice", "split", "unstack"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    value: Any
    operation: str = "input"
    operands: Sequence["Node"] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    primitive: Any = None
    place: int = 0  # Which of the operation's results this is.
    is_shared: bool = False  # Whether it is known to be the same for all examples.
    # The reshapes, transposes and casts of this value so far, so that each is computed once.
    views: dict[Hashable, list["Node"]] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.typeof(self.value).shape

    @property
    def dtype(self) -> Any:
        return jax.typeof(self.value).dtype


def is_zero(node: Node) -> bool:
    while node.operation in KEEP_ORDER or node.operation in MOVES:
        node = node.operands[0]
    return node.operation == "literal" and node.shape == () and bool(node.value == 0)
