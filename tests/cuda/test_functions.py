"""Score and mask functions as generated CUDA code, in the emulator and under NVRTC."""

import dataclasses
import functools
import itertools

import cuda_counts
import disassembly
import jax
import numpy as np
import pytest
from cuda_counts import FUNCTION_KERNELS, functions_of

from jaxattn._backends import selection, xla
from jaxattn._backends.cuda import emulator, functions, programs, random_terms, self_check
from jaxattn._backends.cuda.plan import Launch, Specialisation, plan
from jaxattn._backends.cuda.specs import GpuSpec
from jaxattn._core.call import run_pass
from jaxattn._core.operands import Options, Pass, Sizes, Variant
from jaxattn._score_functions import blocks, program
from jaxattn._score_functions.evaluate import operation
from jaxattn._testing import cases
from tests.attention.function_cases import CASES
from tests.cuda.support import KERNEL_FAULT
from tests.support import assert_close, assert_conforms, assert_same_bits

pytestmark = pytest.mark.usefixtures("on_cpu")
RUN_SELF_CHECK = emulator.run_self_check  # The tests' own fixture turns the self-check off.


def every_kind_of_score(op, score, head, query, key, diagonal, dense, other_diagonal, *masks):
    gated = op("mul", op("tanh", op("mul", score, query)), op("add", key, head))
    shifted = op("where", masks[0], op("mul", diagonal, dense), other_diagonal)
    return op("add", gated, shifted)


def every_kind_of_mask(op, _, *terms):
    *_, flag, query, key, diagonal, head, dense = terms
    near = op("or", op("eq", query, key), op("lt", diagonal, head))
    return op("and", op("or", near, flag), dense)


EVERY_KIND = functions_of(
    "head:float32 query:float32 key:float32 diagonal:float32 dense:float32 diagonal:float32 "
    "key:bool query:int32 key:int32 diagonal:int32 head:int32 dense:bool",
    every_kind_of_score,
    every_kind_of_mask,
)
# Its value and its slopes are NaN wherever the mask function hides a score of a partial block.
LOGARITHM = functions_of(
    "diagonal:float32",
    lambda op, score, x: op("mul", score, op("log", x)),
    lambda op, _, x: op("lt", op.constant(0.0), x),
)
OPTIONS = {
    "bias_dtype": "float32",
    "mask": True,
    "segments": True,
    "dropout": True,
    "softcap": True,
}
VARIANTS = {
    "sm86, every option": Variant("bfloat16", 16, 16, **OPTIONS, functions=EVERY_KIND),
    "sm80, bfloat16 128": Variant("bfloat16", 128, 128, functions=EVERY_KIND),
    "sm86, TF32": Variant("float32", 32, 24, functions=EVERY_KIND),
    "sm90, float32": Variant("float32", 7, 21, split_float32=True, functions=EVERY_KIND),
    "sm75, float16": Variant("float16", 64, 64, functions=EVERY_KIND),
    "sm86, head dim 256": Variant("float16", 256, 256, functions=EVERY_KIND),
    "sm86, head dim 512": Variant("bfloat16", 512, 512, functions=EVERY_KIND),
    "sm75, head dim 512": Variant("float16", 512, 512, **OPTIONS, functions=EVERY_KIND),
    "sm86, no terms": Variant(
        "bfloat16", 16, 16, functions=functions_of("", lambda op, score: op("log", score))
    ),
    "sm86, no score": Variant(
        "bfloat16", 16, 16, functions=functions_of("key:float32", lambda op, _, key: key)
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if "every option" in x else pytest.mark.slow) for x in VARIANTS],
)
def test_the_kernels_agree_with_plain_attention(name):
    device = emulator.EmulatedGpu(GpuSpec(int(name[2:4])))
    emulator.take_counters()
    for case in self_check._CASES:
        errors = self_check.errors_of(VARIANTS[name], device, case)
        assert errors.keys() >= {"out", "query", "key", *self_check._term_grads(VARIANTS[name])}
        assert max(errors.values()) * self_check._TOLERANCES_ALLOWED <= 1, errors
    assert emulator.take_counters().bank_conflicts == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_this_gpu_passes_the_self_check(name):
    assert selection.choose("cuda", VARIANTS[name], "cuda").implementation == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_users_function_passes_the_self_check_and_conforms(monkeypatch, name):
    monkeypatch.setattr(emulator, "run_self_check", RUN_SELF_CHECK)
    assert_conforms(dataclasses.replace(CASES[name][0], dtype="bfloat16"), "cuda_emulator")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["t5", "activations", "documents", "every_kind"])
def test_a_users_function_conforms_on_this_gpu(name):
    with jax.default_device(cases.device_for("cuda")):
        assert_conforms(dataclasses.replace(CASES[name][0], dtype="float16"), "cuda")


def operands_of(sizes, states):
    """For LOGARITHM. Each query sees the 100 keys before it."""
    random = np.random.default_rng(0)
    rows = ("query", "key", "value", "out_grad")
    operands = {x: random.standard_normal(sizes.shape(x)).astype("bfloat16") for x in rows}
    distance = np.arange(sizes.queries + sizes.keys - 1) - (sizes.queries - 1)
    term = np.where((distance > -100) & (distance <= 0), 2 - distance / 100, -1)
    operands["diagonal_term0"] = np.tile(np.float32(term), (*sizes.batch, 1, 1))
    return operands | {"blocks": np.int32(states).reshape(1, 1, *np.shape(states))}


def both_passes(operands, run=emulator.run, term_grads=("diagonal_term0",)):
    @jax.jit
    def compute(operands):
        options = Options(0.25, functions=LOGARITHM)
        saved = run_pass(run, Pass(options), {n: x for n, x in operands.items() if "grad" not in n})
        return saved | run_pass(run, Pass(options, term_grads=term_grads), operands | saved)

    return jax.device_get(compute(operands))


BAND = np.tri(4) - np.tri(4, k=-2)  # The blocks that the mask function partly hides.
SQUARE = Sizes((1,), 512, 512, 1, 1, 16, 16)


def test_hidden_blocks_cost_no_products_and_change_no_bit():
    def results_and_products(states):
        emulator.take_counters()
        results = both_passes(operands_of(SQUARE, states))
        return results, emulator.take_counters().matrix_instructions

    skipped, products = results_and_products(BAND * blocks.PARTIAL)
    evaluated, all_products = results_and_products(np.full((4, 4), blocks.PARTIAL))
    assert all_products == 9 * 512 * 512 * 16 // (16 * 8 * 16)  # Two more for the term's gradient.
    assert products == all_products * BAND.mean()
    assert all(np.isfinite(x.astype(np.float32)).all() for x in evaluated.values())
    assert np.count_nonzero(skipped["diagonal_term0_grad"]) == 100
    jax.tree.map(np.testing.assert_array_equal, *jax.tree.map(np.float32, (skipped, evaluated)))


def test_the_log_sum_exps_gradient_reaches_the_scores_and_the_terms():
    sizes = Sizes((2,), 70, 90, 2, 1, 16, 16)
    operands = operands_of(sizes, [[blocks.PARTIAL]])
    operands["lse_grad"] = 4 * np.random.default_rng(1).standard_normal((2, 2, 70), np.float32)
    results, options = both_passes(operands), Options(0.25, functions=LOGARITHM)
    wide = {n: np.float32(x) if x.dtype == "bfloat16" else x for n, x in operands.items()}
    step = Pass(options, term_grads=("diagonal_term0",))
    expected = jax.jit(functools.partial(xla.run, step))(wide)
    assert_close({n: np.float32(results[n]) for n in expected}, expected, share=2**-6)


def test_a_gradient_that_is_not_wanted_costs_nothing():
    emulator.take_counters()
    both_passes(operands_of(SQUARE, np.eye(4) * blocks.PARTIAL), term_grads=())
    assert emulator.take_counters().matrix_instructions == 7 * 4 * 128 * 128 * 16 // (16 * 8 * 16)


def test_results_depend_neither_on_other_examples_nor_on_the_order_of_blocks():
    operands = operands_of(Sizes((2,), 200, 300, 2, 1, 16, 16), np.full((2, 3), blocks.PARTIAL))
    clean = both_passes(operands)
    for name in ("query", "key", "value", "out_grad", "diagonal_term0"):
        operands[name][1] = np.nan
    poisoned = both_passes(
        operands, lambda call, x: emulator.run_plan(plan(call, emulator.spec()), x, seed=1)
    )
    assert_same_bits(*(jax.tree.map(lambda x: x[0], results) for results in (poisoned, clean)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda x: {"launches": tuple(y for y in x.launches if "term_sums" not in y.entry)},
            "asks for the gradient of a term, but no launch computes it",
        ),
        (
            lambda x: {"scratch": x.scratch | {"term_grad_parts": 4} if x.scratch else {}},
            "term_grad_parts must be an aligned buffer",
        ),
        (
            lambda x: {"attributes": x.attributes | {"signature": "forward bfloat16 16 16"}},
            "but the call is 'forward bfloat16 16 16 blocks diagonal_term0:float32'",
        ),
    ],
    ids=["launches", "scratch", "signature"],
)
def test_a_plan_that_does_not_fit_the_terms_is_refused(change, words):
    def run(call, buffers):
        planned = plan(call, emulator.spec())
        return emulator.run_plan(dataclasses.replace(planned, **change(planned)), buffers)

    with pytest.raises(KERNEL_FAULT, match=words):
        both_passes(operands_of(Sizes((1,), 9, 11, 1, 1, 16, 16), [[blocks.PARTIAL]]), run)


FLOATS = np.float32(
    [0, -0.0, 1, -1, 0.3, -0.7, 2.5, 1e-6, -30, 100, 257, 65520, 3e38, np.inf, -np.inf, np.nan]
)
INTEGERS = np.int32(
    [0, 1, -1, 2, -2, 3, 7, -7, 10, -10, 255, 65536, 2**30, 2**24 + 1, 2**31 - 1, -(2**31)]
)
UNARY = ("abs", "to_float", *program.FLOAT_OPS)
OPERATIONS = [
    *itertools.product((*program.ANY_TYPE_OPS, *program.FLOAT_OPS), ["float32"]),
    *itertools.product((*program.ANY_TYPE_OPS, *program.INTEGER_OPS), ["int32"]),
]


def test_every_operation_on_every_pair_of_awkward_values(cuda):
    """A row of the output has one operation's results, and a thread takes one pair of values."""
    pairs = {
        x.dtype.name: (x.repeat(16), np.tile(x, 16), np.int32(np.arange(256) % 3))
        for x in (FLOATS, INTEGERS)
    }
    lines, expected = [], []
    for row, (op, dtype) in enumerate(OPERATIONS):
        args = (2, 0, 1) if op == "where" else (0,) if op in UNARY else (0, 1)
        result = "int32" if op in program.COMPARISONS else "float32" if op == "to_float" else dtype
        with np.errstate(all="ignore"):
            expected.append(operation(op, result, np)(*(pairs[dtype][x] for x in args)))
        call = functions._expression(program.Node(op, result, args))
        kind, first = ("float", 0) if dtype == "float32" else ("int", 3)
        lines.append(
            f"{{ [[maybe_unused]] const {kind} v0 = load<{kind}>(p, {first}), "
            f"v1 = load<{kind}>(p, {first + 1}); [[maybe_unused]] const int v2 = load<int>(p, 2);"
            f"ptx::store_global(own(p.out, {row}), {call}); }}"
        )
    probe = f"""namespace jaxattn {{
      JAXATTN_INLINE char* own(const Tensor& x, int row) {{
        return x.matrix({{}}).row(row) + 4 * ptx::thread_index();
      }}
      template <class T> JAXATTN_INLINE T load(const Params& p, int row) {{
        return ptx::load_global<T>(own(p.value, row));
      }}
      JAXATTN_KERNEL(probe, 256) {{ {" ".join(lines)} }}
    }}"""

    def run(call, buffers):
        backend = selection.FUSED[cuda]
        planned = plan(call, selection.cuda_spec(cuda))
        source = planned.source.rpartition("#include")[0] + probe
        changes = {"source": source, "launches": (Launch("probe", 1, 256),)}
        return backend.run_plan(dataclasses.replace(planned, **changes), buffers)

    values = np.stack([x.view(np.float32) for arrays in pairs.values() for x in arrays])[:, None]
    buffers = {"query": np.zeros((len(lines), 1, 256), "f4"), "key": values, "value": values}
    out = jax.jit(functools.partial(run_pass, run, Pass(Options(1.0))))(buffers)["out"][:, 0]
    for name, actual, wanted in zip(OPERATIONS, np.asarray(out), expected, strict=True):
        is_exact = name[0] not in ("exp", "log", "log1p", "tanh", "sigmoid")
        tolerances = {"rtol": 0 if is_exact else 1e-6, "atol": 2e-38}  # Subnormals may be flushed.
        np.testing.assert_allclose(actual.view(wanted.dtype), wanted, **tolerances, err_msg=name[0])


@pytest.fixture
def verdict(monkeypatch):
    """Runs the self-check without its caches."""
    monkeypatch.setattr(programs, "_compiled", programs._compiled.__wrapped__)
    device = emulator.EmulatedGpu(emulator.spec())
    return lambda own: self_check._first_mismatch(
        Variant("bfloat16", 16, 16, functions=own), device
    )


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("}};\n}", " * 1.25f}};\n}", "the diagonal_term0 gradient is off"),
        ("ops::lt(v1, v0)", "ops::lt(v0, v1)", "out is off"),
    ],
    ids=["slope", "mask"],
)
@pytest.mark.slow
def test_the_self_check_finds_a_fault_in_generated_code(monkeypatch, verdict, right, wrong, words):
    source = Specialisation.source
    monkeypatch.setattr(Specialisation, "source", lambda *x: source(*x).replace(right, wrong))
    assert words in verdict(LOGARITHM)


def test_the_self_check_finds_terms_on_which_a_function_is_finite():
    def root_of_difference(op, score, query, key):
        return op("add", score, op("sqrt", op("to_float", op("sub", query, key))))

    own = functions_of("query:int32 key:int32", root_of_difference)
    query, key = random_terms.draw(own, Sizes((2,), 20, 30, 2, 1, 16, 16)).per_score()
    assert (query >= key).all()


def test_a_function_that_is_never_finite_is_not_trusted():
    own = functions_of(
        "", lambda op, score: op("log", op("sub", op.constant(-1.0), op("abs", score)))
    )
    with pytest.raises(ValueError, match="score_mod gives NaN or infinity on all the inputs"):
        random_terms.draw(own, Sizes((2,), 20, 30, 2, 1, 16, 16))


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 120])
@pytest.mark.slow
def test_both_passes_compile_for_every_gpu_without_atomics(arch):
    for backward in (False, True):
        kernel = Specialisation(backward, "float16", 32, 32, functions=EVERY_KIND)
        compiled = cuda_counts.compile_for(kernel, arch)
        assert "warning" not in compiled.log
        assert "bytes smem" not in compiled.log
        entries = disassembly.disassemble(compiled.image)
        assert ("attention_term_grads" in entries) == backward
        names = {x.name for code in entries.values() for x in code}
        assert "STG" in names
        assert not any(name.startswith(("ATOM", "RED")) for name in names)


@pytest.mark.parametrize("name", FUNCTION_KERNELS)
@pytest.mark.sampled(6)
def test_common_functions_do_not_spill_or_wait_for_their_terms(name):
    kernel = FUNCTION_KERNELS[name]
    compiled = cuda_counts.compile_for(kernel, 80)
    resources = cuda_counts.resources(kernel, 80, compiled)
    assert (resources.local_bytes, resources.resident_warps >= 8) == (0, True)
    _, longest = cuda_counts.main_loop(kernel, compiled)
    assert all(".128" in x.opcode for x in longest if x.name == "LDG")  # The query gradient's sums.
