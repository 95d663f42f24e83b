"""What is left of a score or mask function for the kernels: a short elementwise program."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

# common_ffi/params.h has the same limits.
MAX_TERMS, MAX_TERM_GRADS = 16, 6
MAX_NODES = 256

# Each kind of term, with its axes after the batch's. A head term's key axis has size 1, so that its
# gradient can be written per key. The axis r counts the diagonals, as key - query + T - 1.
TERM_AXES = {"head": "hs", "query": "ht", "key": "hs", "diagonal": "hr", "dense": "hts"}

LEAVES = ("score", "term", "constant")
COMPARISONS = ("lt", "le", "eq", "ne")
ANY_TYPE_OPS = ("add", "sub", "mul", "div", "minimum", "maximum", "abs", "where", *COMPARISONS)
INTEGER_OPS = ("rem", "and", "or", "xor", "to_float")
FLOAT_OPS = ("exp", "log", "log1p", "tanh", "sigmoid", "sqrt", "round_bfloat16", "round_float16")
# These return their first argument, and only affect derivatives. No back end sees them.
# with_slope(a, x, slope) adds slope * dx to the derivative of a.
DERIVATIVE_OPS = ("stop_gradient", "with_slope")
# Exported calls and cpu_ffi/program.h use these indices as opcodes, so add only at the end.
OP_CODES = (*LEAVES, *ANY_TYPE_OPS, *INTEGER_OPS, *FLOAT_OPS)


class Node(NamedTuple):
    """One operation on scalars. A truth value is an int32 of 0 or 1."""

    op: str
    dtype: str  # Of the result: "float32" or "int32".
    args: tuple[int, ...] = ()  # Earlier nodes; for a term its slot, and for a constant its bits.

    @property
    def inputs(self) -> tuple[int, ...]:
        return () if self.op in LEAVES else self.args


class Program(NamedTuple):
    """Operations in the order in which they run, and the numbers of those that are its results."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def slots(self) -> list[int]:
        """The slots of the terms that it reads. A slot is an index into `Functions.terms`."""
        return sorted(node.args[0] for node in self.nodes if node.op == "term")


class Term(NamedTuple):
    """An array that the framework computes, of which a program reads one element for each score."""

    kind: str
    dtype: str  # "float32", "int32" or "bool".


class Functions(NamedTuple):
    """A call's score function and mask function. They hold no shape, so they serve every length."""

    terms: tuple[Term, ...]
    score: Program | None
    mask: Program | None

    @property
    def names(self) -> list[str]:
        """Each term's name as an operand."""
        return [term_name(term.kind, slot) for slot, term in enumerate(self.terms)]

    @property
    def differentiable(self) -> list[int]:
        slots = self.score.slots if self.score else []
        return [slot for slot in slots if self.terms[slot].dtype == "float32"]

    @classmethod
    def from_json(cls, lists: Any) -> "Functions":
        def program(nodes: Any, outputs: Any) -> Program:
            return Program(tuple(Node(op, dtype, (*xs,)) for op, dtype, xs in nodes), (*outputs,))

        terms, score, mask = lists
        kinds = tuple(Term(*term) for term in terms)
        return cls(kinds, program(*score) if score else None, program(*mask) if mask else None)


def term_name(kind: str, slot: int) -> str:
    return f"{kind}_term{slot}"


def constant_value(node: Node) -> float | int:
    (bits,) = node.args
    return bits if node.dtype == "int32" else struct.unpack("f", struct.pack("i", bits))[0]


class Builder:
    """Collects nodes, and gives equal ones the same number."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def constant(self, value: float, dtype: str = "float32") -> int:
        bits = int(value) if dtype == "int32" else struct.unpack("i", struct.pack("f", value))[0]
        return self.add(Node("constant", dtype, (bits,)))

    def __call__(self, op: str, *args: int) -> int:
        """Adds an operation, whose type follows from its arguments."""
        dtype = self.nodes[args[-1]].dtype
        dtype = "int32" if op in COMPARISONS else "float32" if op == "to_float" else dtype
        return self.add(Node(op, dtype, args))

    def program(self, outputs: Iterable[int]) -> Program:
        """Returns the nodes that the outputs need."""
        outputs = tuple(outputs)
        needed = set(outputs)
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.nodes[number].inputs)
        new = {number: index for index, number in enumerate(sorted(needed))}
        nodes = [
            node._replace(args=tuple(new[x] for x in node.args)) if node.inputs else node
            for node in map(self.nodes.__getitem__, new)
        ]
        return Program(tuple(nodes), tuple(new[x] for x in outputs))
