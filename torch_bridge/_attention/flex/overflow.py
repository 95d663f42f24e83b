"""Finds the lengths at which int32 indices cannot overflow. torch's eager code uses int64."""

from collections.abc import Mapping, Sequence

from jaxattn._score_functions.graph import Dependence, Graph

_ASSUMED_BOUND = 256  # Assumed for a batch index, a head index and a captured integer.
_FAST_GROWING = ("pow", "__pow__", "lshift", "__lshift__", "bitwise_left_shift")


def longest_without_overflow(
    graph: Graph, dependences: Sequence[Dependence], longest: int, bounds: Mapping[int, int]
) -> int:
    """Returns a length, at most `longest`, up to which arithmetic on the indices fits in int32.

    `bounds` gives the largest magnitude of some captured integers, by their numbers in the graph.
    """
    for value, dependence in zip(graph.values, dependences, strict=True):
        grows = value.op == "opaque" and value.detail in _FAST_GROWING
        if grows and value.dtype == "int32" and dependence.on & {"query", "key"}:
            return 0
    while longest and _overflows(graph, longest, bounds):
        longest //= 2
    return longest


def _overflows(graph: Graph, length: int, bounds: Mapping[int, int]) -> bool:
    sizes: list[int] = []
    for number, (op, dtype, args, detail) in enumerate(graph.values):
        inputs = [sizes[x] for x in args]
        if dtype != "int32" or op in ("opaque", "batch", "head"):
            size = 1 if dtype == "bool" else bounds.get(number, _ASSUMED_BOUND)
        elif op in ("query", "key", "constant"):
            size = abs(detail) if op == "constant" else length
        elif op in ("add", "sub", "mul"):
            size = inputs[0] * inputs[1] if op == "mul" else sum(inputs)
        elif op == "div" and graph.values[args[1]].op == "constant":
            size = inputs[0] // max(inputs[1], 1)
        else:
            size = min(inputs) if op == "rem" else max(inputs)
        if size >= 2**31:
            return True
        sizes.append(size)
    return False
