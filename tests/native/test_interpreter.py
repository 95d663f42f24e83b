"""The CPU's interpreter of score functions: each operation, and malformed programs."""

import itertools

import jax
import numpy as np
import pytest

from jaxattn._backends import cpu, direct, xla
from jaxattn._core.call import run_pass
from jaxattn._core.operands import Options, Pass
from jaxattn._score_functions import program
from jaxattn._score_functions.evaluate import operation
from jaxattn._score_functions.program import Builder, Functions, Node, Term
from tests.native.support import FORWARD, launch_on_cpu
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")

SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 61), np.linspace(0.01, 87, 90), [1, 89, np.inf]])
FLOATS = np.float32([*SIZES, *-SIZES, 0, np.nan, 1.00390625, 1.01171875, 65519, 65520])
INTEGERS = np.int32([0, 1, -1, 2, -3, 7, -7, 46341, 2**24 + 1, 2**31 - 1, -(2**31)])
STANDS_FOR_NAN = -12345.0


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("JAXATTN_CPU_ISA", request.param)


def launch(options, terms):
    """Returns the logits of queries that have one key, and an element of each term."""
    count = len(next(iter(terms.values())))
    query, key = np.zeros((1, count, 1), np.float32), np.zeros((1, 1, 1), np.float32)
    arrays = {"query": query, "key": key, "value": key} | {n: x[None] for n, x in terms.items()}
    results = {"out": query.copy(), "stats": np.empty((1, count, 2), np.float32)}
    launch_on_cpu(options, None, arrays, results)
    return results["stats"][0, :, 0]


def run(build_score, *terms):
    build = Builder()
    inputs = [build.add(Node("term", x.dtype.name, (slot,))) for slot, x in enumerate(terms)]
    score = build.program([build_score(build, *inputs)])
    functions = Functions(tuple(Term("query", x.dtype.name) for x in terms), score, None)
    options = Options(1.0, functions=functions)
    return launch(options, dict(zip(functions.names, terms, strict=True)))


def arguments_of(op, values):
    count = 1 if op in ("abs", "to_float", *program.FLOAT_OPS) else 2
    return list(np.array(list(itertools.product(values, repeat=count)), values.dtype).T.copy())


@np.errstate(all="ignore")
@pytest.mark.usefixtures("instruction_set")
def test_each_operation_on_floats_is_within_three_ulps():
    for op in {*program.ANY_TYPE_OPS, *program.FLOAT_OPS} - {"where"}:
        args = arguments_of(op, FLOATS if op in program.FLOAT_OPS else FLOATS[-170::3])

        def score(build, *inputs, op=op):
            x = build(op, *inputs)
            x = build("to_float", x) if op in program.COMPARISONS else x
            return build("where", build("ne", x, x), build.constant(STANDS_FOR_NAN), x)

        exact = operation(op, "float64", np)(*(x.astype(np.float64) for x in args))
        expected = np.where(np.isnan(exact), STANDS_FOR_NAN, exact).astype(np.float32)
        limits = np.finfo(np.float32)  # The kernels treat subnormal numbers as zero.
        np.testing.assert_allclose(
            run(score, *args), expected, 3 * limits.eps, limits.tiny, err_msg=op
        )


@np.errstate(all="ignore")
@pytest.mark.usefixtures("instruction_set")
def test_each_operation_on_integers_is_exact():
    for op in {*program.ANY_TYPE_OPS, *program.INTEGER_OPS} - {"where", "to_float"}:
        args = arguments_of(op, INTEGERS)

        def is_right(build, expected, *inputs, op=op):
            return build("to_float", build("eq", build(op, *inputs), expected))

        assert run(is_right, operation(op, "int32", np)(*args), *args).all(), op


# The words are: 3 nodes and 1 output; the score, term 0 and their sum; the output; no mask.
WORDS = [3, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 3, 0, 0, 1, 0, 2, 0, 0]


def launch_words(words):
    options = bytes(direct._Options(9, 9, 1.0, 0.0, 0.0, len(words))) + np.int64(words).tobytes()
    return launch(options, {"query_term0": np.float32([5, 6])})


def test_the_words_of_format_2_keep_their_meaning():
    assert launch_words(WORDS).tolist() == [5, 6]
    assert " ".join(program.OP_CODES).startswith(
        "score term constant add sub mul div minimum maximum abs where lt le eq ne rem and or xor "
        "to_float exp log log1p tanh sigmoid sqrt round_bfloat16 round_float16"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (WORDS[:-1], "program ends early"),
        ([*WORDS, 0], "program has words after its end"),
        ([*WORDS[:9], 1, *WORDS[10:]], "term 1 is missing"),
        ([*WORDS[:12], 99, *WORDS[13:]], "word 12 of program must be from 0 to 27, got 99"),
        ([*WORDS[:15], 2, *WORDS[16:]], "word 15 of program must be from 0 to 1, got 2"),
        ([*WORDS[:17], 3, 0, 0], "word 17 of program must be from 0 to 2, got 3"),
        ([0, 0, 1, 1, 1, 0, 0, 0, 0, 0], "a mask function and blocks must be given together"),
    ],
)
def test_a_malformed_program_is_refused(words, message):
    with pytest.raises(ValueError, match=message):
        launch_words(words)


def test_the_log_sum_exp_has_a_gradient():
    random, step = np.random.default_rng(0), Pass(Options(0.5, window=(2, 0)))
    operands = FORWARD | {"sinks": np.float32([[0, 1, -np.inf, 2]])}
    operands["key_lengths"] = np.int32([7, 1])  # Some rows are empty.
    operands |= run_pass(cpu.run, step, operands)
    operands["out_grad"] = random.standard_normal(operands["out"].shape, np.float32)
    without = run_pass(cpu.run, step, operands)
    operands["lse_grad"] = random.standard_normal((2, 4, 5), np.float32)
    found = run_pass(cpu.run, step, operands)
    assert_close(found, jax.jit(xla.run, static_argnums=0)(step, operands))
    assert not np.allclose(found["query_grad"], without["query_grad"], atol=0.1)
