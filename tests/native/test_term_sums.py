"""Terms and mask functions against the bias and the mask that they stand for, on random calls."""

import dataclasses

import numpy as np
import pytest

from jaxattn._backends import cpu
from jaxattn._core.operands import NO_LIMIT, Options
from jaxattn._score_functions import blocks
from jaxattn._score_functions.program import Builder, Functions, Node, Term
from tests.native.support import launch_on_cpu

KINDS = ("head", "query", "key", "diagonal", "dense")


def sum_of_terms():
    """The score function adds a term of each kind, and the mask function reads one more."""
    build = Builder()
    score = build.add(Node("score", "float32"))
    for slot in range(len(KINDS)):
        score = build("add", score, build.add(Node("term", "float32", (slot,))))
    mask = build.add(Node("term", "int32", (len(KINDS),)))
    terms = (*(Term(kind, "float32") for kind in KINDS), Term("dense", "bool"))
    return Functions(terms, build.program([score]), build.program([mask]))


def both_passes(options, inputs, out_grad, grad_shapes, threads):
    def empty(shapes):
        return {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items()}

    results = empty({"out": out_grad.shape, "stats": (*out_grad.shape[:-1], 2)})
    launch_on_cpu(options, None, inputs, results, threads)
    shapes = {name: inputs[name].shape for name in ("query", "key", "value")} | grad_shapes
    grads = empty({f"{name}_grad": shape for name, shape in shapes.items()})
    terms = tuple(name for name in grad_shapes if name != "bias")
    launch_on_cpu(options, terms, inputs | results | {"out_grad": out_grad}, grads, threads)
    return {"out": results["out"]} | grads


def random_mask(random, heads, t, s):
    """A slanted band, with a hidden rectangle, and sometimes noise."""
    q, k = np.ogrid[:t, :s]
    middle = q * random.choice([-1, 0, 0.5, 1, 2]) + random.integers(-s, s + 1, (heads, 1, 1))
    mask = np.abs(k - middle) < random.choice([3, 40, 150, 999])
    mask[:, random.integers(t) :, : random.integers(s)] &= random.random() < 0.5
    return mask & (random.random((t, s)) < random.choice([0.5, 1, 1]))


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@pytest.mark.parametrize("count", [8, pytest.param(150, marks=pytest.mark.slow)])
def test_a_random_call_equals_its_dense_form(instruction_set, count, monkeypatch):
    monkeypatch.setenv("JAXATTN_CPU_ISA", instruction_set)
    for seed in range(count):
        check(np.random.default_rng(seed))


def check(random):
    t, s = (int(random.choice([1, 2, 17, 128, 150, 300])) for _ in "ts")
    key_heads, group, threads = random.choice([1, 2]), random.choice([1, 3]), random.choice([1, 3])
    h, functions = key_heads * group, sum_of_terms()

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    inputs = {"query": normal(h, t, 24), "key": normal(key_heads, s, 24)}
    inputs |= {"value": normal(key_heads, s, 24)}
    inputs["key_lengths"] = np.array(random.integers(s // 2, s + 1), np.int32)
    window = [(NO_LIMIT, NO_LIMIT), (NO_LIMIT, 0), (70, 33)][random.integers(3)]
    options, out_grad = Options(0.2, window), normal(h, t, 24)

    diagonal = np.arange(s) - np.arange(t)[:, None] + t - 1
    mask = random_mask(random, random.choice([1, h]), t, s)
    # The transposed ones have a stride along their last axis.
    terms = [
        normal(h, 1),
        normal(t, h).T,
        normal(s, h).T,
        normal(1, t + s - 1),
        normal(h, t, s),
        mask,
    ]
    bias = terms[0][..., None] + terms[1][..., None] + terms[2][:, None] + terms[3][:, diagonal]
    dense = inputs | {"bias": bias + terms[4], "mask": mask}
    expected = both_passes(options, dense, out_grad, {"bias": (h, t, s)}, threads)
    grad = expected.pop("bias_grad").astype(np.float64)
    along_diagonals = [np.bincount(diagonal.ravel(), x.ravel()) for x in grad]
    sums = [grad.sum(1), grad.sum(2), grad.sum(1), np.array(along_diagonals), grad]
    sums = dict(zip(functions.names, sums, strict=False))
    expected |= {f"{name}_grad": x for name, x in sums.items()}

    inputs |= dict(zip(functions.names, terms, strict=True))
    inputs["blocks"] = blocks.block_states(functions, terms, t, s, np)
    options = dataclasses.replace(options, functions=functions)
    found = both_passes(options, inputs, out_grad, {n: x.shape for n, x in sums.items()}, threads)
    for name, x in expected.items():  # Sums of unit normals may cancel, so the floor is absolute.
        np.testing.assert_allclose(found[name], x, 0, 1e-5 * max(np.abs(x).max(), 5), err_msg=name)
