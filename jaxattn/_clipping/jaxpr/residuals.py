"""Recomputes the elementwise values that a forward `scan` saves for the backward one.

JAX saves six arrays for a GELU. In straight-line code XLA fuses them away, but a scan stacks each
over all layers. So a saved value that is an elementwise function of other saved values, or of the
scan's inputs, is computed again from those.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxattn._clipping.jaxpr.nodes import Node

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "square", "integer_pow"),
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "logistic", "erf", "erfc"),
    *("sin", "cos", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "pvary", "reshape", "squeeze"),
}
_MAX_STEPS = 32  # A longer chain may cost more than the memory traffic that it saves.


class Recipe(NamedTuple):
    """The operations that recompute one saved value.

    It holds no tracer, so it can be used outside the scan that it came from.
    """

    sources: tuple[int, ...]  # Its inputs, as indices into the `[*inputs, *saved]` of `recipes`.
    # Each step adds one value: a primitive with its operands' indices and parameters, or a literal.
    steps: tuple[tuple[Any, tuple[int, ...], Any], ...]

    def run(self, sources: Sequence[Any]) -> Any:
        values = list(sources)
        for primitive, operands, params in self.steps:
            if primitive is None:
                values.append(params)
            else:
                values.append(primitive.bind(*(values[index] for index in operands), **params))
        return values[-1]


def recipes(inputs: Sequence[Node], saved: Sequence[Node]) -> list[Recipe | None]:
    """How to get each saved value from `[*inputs, *saved]`, or None for one that must be kept."""
    available = {node: index for index, node in enumerate([*inputs, *saved])}
    # A value that is recomputed will not be kept, so no other can be recomputed from it.
    everything = set(available)
    kept = everything.difference(node for node in saved if _chain(node, everything))
    chains = (_chain(node, kept) for node in saved)
    return [_recipe(chain, available) if chain else None for chain in chains]


def _chain(result: Node, sources: set[Node]) -> list[Node] | None:
    """The elementwise operations from `sources` to `result`, or None if no short chain exists."""
    chain: list[Node] = []

    def visit(node: Node, depth: int) -> bool:
        if node in chain or (depth and node in sources):
            return True
        if node.operation != "literal" and node.operation not in _ELEMENTWISE:
            return False
        if depth + len(chain) >= _MAX_STEPS or not all(visit(x, depth + 1) for x in node.operands):
            return False
        chain.append(node)
        return True

    return chain if visit(result, 0) else None


def _recipe(chain: list[Node], available: dict[Node, int]) -> Recipe:
    sources = list(dict.fromkeys(x for node in chain for x in node.operands if x not in chain))
    index = {node: i for i, node in enumerate([*sources, *chain])}
    steps = (
        (x.primitive, tuple(index[y] for y in x.operands), x.params if x.primitive else x.value)
        for x in chain
    )
    return Recipe(tuple(available[x] for x in sources), tuple(steps))
