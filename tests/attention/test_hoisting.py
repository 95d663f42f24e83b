"""Terms, programs and block states say what the traced function said. This is all in NumPy."""

import json

import numpy as np
import pytest

from jaxattn._score_functions import blocks, hoisting
from jaxattn._score_functions.evaluate import evaluate, operation
from jaxattn._score_functions.graph import Graph
from jaxattn._score_functions.program import Functions

QUERIES, KEYS = 260, 300
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
ARITHMETIC = ["add", "sub", "sub", "mul", "minimum", "maximum", "div"]


class RandomMask:
    """A random expression of positions, constants and lookups in tables."""

    def __init__(self, seed):
        self.graph, self.random, self.tables = Graph(), np.random.default_rng(seed), {}
        self.output = self.truth(3)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def truth(self, depth):
        apply, op = self.graph.apply, self.pick(["and", "or", "xor", "not", *COMPARISONS])
        if op in COMPARISONS or not depth:
            dtype = self.pick(["int32", "int32", "int64", "float32", "bfloat16"])
            return apply(self.pick(COMPARISONS), "bool", *(self.number(dtype, depth) for _ in "ab"))
        return apply(op, "bool", *(self.truth(depth - 1) for _ in range(2 - (op == "not"))))

    def number(self, dtype, depth):
        graph = self.graph
        op = self.pick(["leaf", "leaf", "abs", "neg", "where", *ARITHMETIC]) if depth else "leaf"
        if op != "leaf":
            args = [self.number(dtype, depth - 1) for _ in range(1 if op in ("abs", "neg") else 2)]
            return graph.apply(op, dtype, *[self.truth(0)] * (op == "where"), *args)
        position, leaf = self.pick([graph.query, graph.key]), self.random.random()
        if leaf < 0.2:
            return graph.constant(self.pick([-1, 0, 2, 128, 200, 2**30]), dtype)
        if leaf < 0.8:
            return graph.apply("cast", dtype, position)
        table = np.sort(self.random.integers(-2, 3, KEYS)).astype(dtype)
        if "float" in dtype:
            table[self.random.integers(KEYS)] = self.pick([np.nan, np.inf, 0.5])
        else:  # Large enough to wrap, or to differ only in the high half.
            table *= self.pick([1, 2**29 if dtype == "int32" else 2**32])
        self.tables[number := graph.opaque("a lookup", dtype, position)] = table
        return number

    def compute(self, output, query, key):
        found = {Graph.query: query, Graph.key: key}

        def value(number):
            if number not in found:
                op, dtype, args, detail = self.graph.values[number]
                if op == "constant":
                    found[number] = np.asarray(detail).astype(dtype)
                elif op == "opaque":
                    found[number] = self.tables[number][value(args[0])]
                else:
                    found[number] = operation(op, dtype, np)(*map(value, args))
            return found[number]

        return np.broadcast_to(value(output), np.broadcast_shapes(query.shape, key.shape))


def terms_of(plan, compute):
    return [
        hoisting.as_operand(compute(part.value, *positions(part.kind)), part, term, np)[None]
        for part, term in zip(plan.parts, plan.functions.terms, strict=True)
    ]


def positions(kind):
    return hoisting.positions(kind, QUERIES, KEYS, lambda n: np.arange(n, dtype=np.int32))


def per_score(x, kind):
    query, key = positions("dense")
    index = {"head": 0, "query": query, "key": key, "diagonal": key - query + QUERIES - 1}
    return x[0] if kind == "dense" else x[0][index[kind]]


def by_score(states):
    query, key = positions("dense")
    return np.broadcast_to(states[0], (3, 3))[query // blocks.BLOCK, key // blocks.BLOCK]


@np.errstate(all="ignore")
@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_random_mask_keeps_its_meaning(count):
    kinds, seen_states = set(), set()
    for seed in range(count):
        mask = RandomMask(seed)
        plan = hoisting.hoist(mask.graph, None, mask.output)
        functions, terms = plan.functions, terms_of(plan, mask.compute)
        assert Functions.from_json(json.loads(json.dumps(functions))) == functions
        expected = mask.compute(mask.output, *positions("dense"))
        spread = [per_score(x, term.kind) for x, term in zip(terms, functions.terms, strict=True)]
        assert (evaluate(functions.mask, np, None, spread)[0] == expected).all(), seed
        states = by_score(blocks.block_states(functions, terms, QUERIES, KEYS, np))
        assert expected[states == blocks.VISIBLE].all(), seed
        assert not expected[states == blocks.HIDDEN].any(), seed
        kinds.update(term.kind for term in functions.terms)
        seen_states.update(np.unique(states))
    assert kinds >= {"query", "key", "diagonal", "dense"}
    assert seen_states == {blocks.HIDDEN, blocks.PARTIAL, blocks.VISIBLE}


def causal(graph):
    return graph.apply("ge", "bool", graph.query, graph.key)


def chunks(graph, dtype="int32"):
    size, indices = graph.constant(128, dtype), (graph.query, graph.key)
    sides = [graph.apply("div", dtype, graph.apply("cast", dtype, x), size) for x in indices]
    return graph.apply("eq", "bool", *sides)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (causal, [[1, 0, 0], [2, 1, 0], [2, 2, 1]]),
        (chunks, [[2, 0, 0], [0, 2, 0], [0, 0, 2]]),
        (lambda graph: chunks(graph, "int64"), [[2, 0, 0], [0, 2, 0], [0, 0, 2]]),
        (
            lambda graph: graph.apply("and", "bool", causal(graph), chunks(graph)),
            np.eye(3).tolist(),
        ),
    ],
)
def test_a_common_mask_leaves_no_block_undecided(build, expected):
    mask = RandomMask(0)
    plan = hoisting.hoist(mask.graph, None, build(mask.graph))
    states = blocks.block_states(plan.functions, terms_of(plan, mask.compute), QUERIES, KEYS, np)
    assert states[0].tolist() == expected


@pytest.mark.parametrize(("longest", "kinds"), [(2**20, ["diagonal"]), (2**25, ["query", "key"])])
def test_a_difference_of_floats_is_a_diagonal_only_while_positions_are_exact(longest, kinds):
    graph = Graph()
    query, key = (graph.apply("cast", "float32", x) for x in (graph.query, graph.key))
    score = graph.apply("add", "float32", graph.score, graph.apply("sub", "float32", query, key))
    assert [x.kind for x in hoisting.hoist(graph, score, None, longest).parts] == kinds
