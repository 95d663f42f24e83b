"""Splits a traced function into terms, which the framework computes, and a program for the kernels.

A term is a maximal subexpression that depends only on the example, the head, and one of q_idx,
kv_idx and their difference. So it is a vector, and the framework handles its lookups and gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxattn._score_functions import program
from jaxattn._score_functions.evaluate import astype
from jaxattn._score_functions.graph import Graph, Value, dependences
from jaxattn._score_functions.program import Builder, Functions, Node, Term

# The dtypes that a term can have, and how it is then stored. Each conversion is exact.
_STORED_AS = {
    **dict.fromkeys(("float32", "bfloat16", "float16"), "float32"),
    **dict.fromkeys(("int32", "int16", "uint16", "int8", "uint8"), "int32"),
    "bool": "bool",
}
_REVERSED = {"gt": "lt", "ge": "le"}
_FLOAT_OPS = {*program.ANY_TYPE_OPS, *program.FLOAT_OPS, *program.DERIVATIVE_OPS, "neg"}
_OPS_BY_DTYPE = {
    **dict.fromkeys(("float32", "bfloat16", "float16"), _FLOAT_OPS),
    "int32": {*program.ANY_TYPE_OPS, *program.INTEGER_OPS, "neg", "not"},
    "bool": {*program.COMPARISONS, *_REVERSED, "and", "or", "xor", "not", "where"},
}


class Unfusable(Exception):
    """The kernels cannot run a function. The message says why."""


class Part(NamedTuple):
    """Tells the framework how to compute a term: which value of the graph, over which axes."""

    value: int
    kind: str
    by_batch: bool
    by_head: bool
    half: str | None = None  # An int64 is held as two terms, "high" and "low".


class Plan(NamedTuple):
    """The programs for the kernels, and the parts that the framework must compute for them."""

    functions: Functions
    parts: tuple[Part, ...]  # By slot.
    note: str | None  # Says why a term is as large as the scores, if one is.


def hoist(graph: Graph, score: int | None, mask: int | None, longest: int = 0) -> Plan:
    """Splits a graph into terms and programs, or raises `Unfusable`.

    `score` and `mask` are the numbers of the two functions' results in the graph.
    """
    for merges_pairs in (False, True):
        plan = _Lowering(graph, max(longest, 2**20), merges_pairs).plan(score, mask)
        if not (excess := _exceeded_limit(plan.functions)):
            return plan
    raise Unfusable(f"the kernels take at most {excess}")


def _exceeded_limit(functions: Functions) -> str | None:
    """Describes a limit of the kernels that the functions exceed, or returns None."""
    nodes = max(len(x.nodes) for x in (functions.score, functions.mask) if x)
    for what, count, limit in (
        ("operations on each score", nodes, program.MAX_NODES),
        ("float inputs besides the score", len(functions.differentiable), program.MAX_TERM_GRADS),
        ("inputs besides the score", len(functions.terms), program.MAX_TERMS),
    ):
        if count > limit:
            return f"{limit} {what}, got {count}"
    return None


def positions(kind: str, queries: int, keys: int, arange: Callable[[int], Any]) -> tuple[Any, Any]:
    """Returns the query and the key at which to compute each element of a term. They broadcast."""
    if kind == "dense":
        return arange(queries)[:, None], arange(keys)[None, :]
    if kind == "diagonal":  # Where each diagonal begins, so that only real positions are used.
        difference = arange(queries + keys - 1) - (queries - 1)
        return (-difference).clip(0), difference.clip(0)
    return arange(queries if kind == "query" else 1), arange(keys if kind == "key" else 1)


def as_operand(x: Any, part: Part, term: Term, xp: Any) -> Any:
    """Converts a part's values to what the kernels read."""
    if part.half:  # Both halves are signed, and so keep the order.
        x = x >> 32 if part.half == "high" else (x & 0xFFFFFFFF) - 2**31
    return astype(x, term.dtype, xp)


class _Lowering:
    """Turns a graph into programs, and collects the terms that they read.

    With `merges_pairs`, what depends on both positions but not on the score becomes a dense term,
    which shortens the programs.
    """

    def __init__(self, graph: Graph, longest: int, merges_pairs: bool) -> None:
        self.values, self.dependences = graph.values, dependences(graph, longest)
        self.merges_pairs, self.build = merges_pairs, Builder()
        self.terms: dict[Part, Term] = {}
        self.nodes: dict[int, int] = {}
        self.note: str | None = None

    def plan(self, score: int | None, mask: int | None) -> Plan:
        outputs = [] if score is None else [self._lower(score, "score_mod")]
        differentiable = [x for x, term in self.terms.items() if term.dtype == "float32"]
        outputs += [] if mask is None else [self._lower(mask, "mask_mod")]
        as_seen = list(self.terms)
        parts = (*differentiable, *(x for x in as_seen if x not in differentiable))

        def in_slot(node: Node) -> Node:
            is_term = node.op == "term"
            return node._replace(args=(parts.index(as_seen[node.args[0]]),)) if is_term else node

        self.build.nodes = [in_slot(node) for node in self.build.nodes]
        programs = [self.build.program([x]) for x in outputs]
        functions = Functions(
            tuple(self.terms[part] for part in parts),
            None if score is None else programs[0],
            None if mask is None else programs[-1],
        )
        return Plan(functions, parts, self.note)

    def _lower(self, output: int, function: str) -> int:
        if self.values[output].op == "constant":  # So that every program reads an operand.
            return self._term(output)
        needed = {output}
        for number in reversed(range(output + 1)):
            if number in needed and self._is_in_kernel(number, function):
                args = self.values[number].args  # An int64 is lowered later, in halves.
                needed.update(x for x in args if self.values[x].dtype != "int64")
        for number in sorted(needed - self.nodes.keys()):
            value = self.values[number]
            if value.op == "constant":
                is_float = _STORED_AS[str(value.dtype)] == "float32"
                node = self.build.constant(value.detail, "float32" if is_float else "int32")
            elif self._is_in_kernel(number, function):
                node = self._operation(value)
            else:
                node = self._term(number)
            self.nodes[number] = node
        return self.nodes[output]

    def _is_in_kernel(self, number: int, function: str) -> bool:
        value, kind = self.values[number], self.dependences[number].kind
        if kind not in (None, "dense"):
            return False
        obstacle = self._obstacle(value)
        if kind is None and obstacle:
            raise Unfusable(f"the kernels cannot apply {obstacle} to the score, as score_mod does")
        if kind == "dense" and (obstacle or self.merges_pairs):
            cause = f"applies {obstacle} to query and key together" if obstacle else "is too long"
            self.note = self.note or f"{function} {cause}, so it needs a dense T x S operand"
            return False
        return True

    def _obstacle(self, value: Value) -> str | None:
        """Describes the operation if the kernels cannot run it, and otherwise returns None."""
        if value.op == "opaque":
            return str(value.detail)
        dtypes = [self.values[x].dtype for x in value.args]
        is_comparison = _REVERSED.get(value.op, value.op) in program.COMPARISONS
        are_terms = all(self.dependences[x].kind not in (None, "dense") for x in value.args)
        if is_comparison and dtypes[0] == "int64" and are_terms:
            return None
        if unknown := [x for x in (*dtypes, value.dtype) if x not in _STORED_AS]:
            return f"{unknown[0]} arithmetic"
        if value.op == "cast":
            truncates = _STORED_AS[str(dtypes[0])] == "float32" and value.dtype == "int32"
            is_known = value.dtype in _OPS_BY_DTYPE and not truncates
            return None if is_known else f"a cast from {dtypes[0]} to {value.dtype}"
        is_known = value.op == "score" or value.op in _OPS_BY_DTYPE.get(str(value.dtype), ())
        return None if is_known else f"{value.op} in {value.dtype}"

    def _term(self, number: int, half: str | None = None) -> int:
        dependence = self.dependences[number]
        part = Part(
            number, str(dependence.kind), "batch" in dependence.on, "head" in dependence.on, half
        )
        stored = "int32" if half else _STORED_AS[str(self.values[number].dtype)]
        self.terms.setdefault(part, Term(part.kind, stored))
        dtype = "float32" if stored == "float32" else "int32"
        return self.build.add(Node("term", dtype, (list(self.terms).index(part),)))

    def _operation(self, value: Value) -> int:
        build, op, inputs = self.build, value.op, value.args
        if op == "score":
            return build.add(Node("score", "float32"))
        if op in _REVERSED:
            op, inputs = _REVERSED[op], inputs[::-1]
        if self.values[inputs[0]].dtype == "int64":
            return self._compare_halves(op, *inputs)
        args = [self.nodes[x] for x in inputs]
        dtype = build.nodes[args[0]].dtype
        if op == "neg":
            node = build("mul", args[0], build.constant(-1, dtype))
        elif op == "not" and value.dtype == "bool":
            node = build("eq", args[0], build.constant(0, dtype))
        elif op == "not":
            node = build("xor", args[0], build.constant(-1, dtype))
        elif op == "xor" and value.dtype == "bool":
            node = build("ne", *args)
        elif op == "cast" and value.dtype == "bool":
            node = build("ne", args[0], build.constant(0, dtype))
        elif op == "cast":
            widens = dtype == "int32" and value.dtype != "int32"
            node = build("to_float", args[0]) if widens else args[0]
        else:
            node = build(op, *args)
        is_narrow = value.dtype in ("bfloat16", "float16") and op != "where"
        return build(f"round_{value.dtype}", node) if is_narrow else node

    def _compare_halves(self, op: str, *inputs: int) -> int:
        build = self.build
        high, low = ([self._term(x, half) for x in inputs] for half in ("high", "low"))
        if op in ("eq", "ne"):
            return build("and" if op == "eq" else "or", build(op, *high), build(op, *low))
        return build("where", build("eq", *high), build(op, *low), build("lt", *high))
