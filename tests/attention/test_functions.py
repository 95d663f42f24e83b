"""Score and mask functions give what they would on dense scores, on every path."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._testing import cases
from tests.attention.function_cases import BASE, CASES, DOCUMENTS, EVERY_KIND, every_kind, score
from tests.attention.support import EVERYTHING
from tests.support import (
    assert_close,
    assert_conforms,
    assert_same_bits,
    assert_within_tolerance,
    kernel_calls,
)

pytestmark = pytest.mark.usefixtures("on_cpu")

SMALL = dataclasses.replace(BASE, queries=9, keys=11, heads=4, key_heads=2, dim=8)


def with_every_kind(case, **changes):
    case = dataclasses.replace(case, **changes)
    ids = DOCUMENTS[:, :: 275 // max(case.queries, case.keys)]
    return dataclasses.replace(case, functions=every_kind, captured=EVERY_KIND | {"ids": ids})


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", CASES)
def test_a_function_conforms_on_the_cpu_kernels(name):
    assert_conforms(CASES[name][0], "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_function_conforms_on_xla(name):
    assert_conforms(CASES[name][0], "xla")


@pytest.mark.parametrize("name", CASES)
def test_a_function_needs_only_the_vectors_that_it_should(name):
    case, kinds = CASES[name]
    arrays, options = cases.split(case.arguments())
    attend = jax.jit(lambda x: jaxattn.dot_product_attention(**cases.keywords(x | options)))
    (names,) = re.findall(r"names=\((.*?)\)", str(attend.trace(arrays).jaxpr))
    assert sorted(re.findall(r"(\w+)_term\d", names)) == kinds
    note = jaxattn.explain(**cases.keywords(arrays | options)).note
    assert "a lookup to query and key together" in note if "dense" in kinds else note is None


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cpu", "float32"),
        pytest.param("cpu", "bfloat16", marks=pytest.mark.slow),
        pytest.param("cpu", "float16", marks=pytest.mark.slow),
        pytest.param("xla", "float32", marks=pytest.mark.slow),
        pytest.param("cuda_emulator", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_functions_combine_with_every_option(name, dtype):
    assert_conforms(with_every_kind(EVERYTHING, dtype=dtype), name)


SHAPES = {
    "one_score": {"queries": 1, "keys": 1},
    "one_key": {"queries": 140, "keys": 1},
    "decoding": {"queries": 1, "keys": 275},
    "whole_blocks": {"queries": 256, "keys": 128},
    "split_among_threads": {"batch": (), "queries": 275, "heads": 5, "key_heads": 1, "dim": 64},
    "two_batch_axes": {"batch": (1, 2), "queries": 9, "keys": 11},
}


@pytest.mark.slow
@pytest.mark.parametrize("sizes", SHAPES.values(), ids=SHAPES)
def test_every_kind_of_term_on_other_shapes(sizes):
    assert_conforms(with_every_kind(BASE, **sizes), "cpu")


@pytest.mark.parametrize(
    "name", ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("xla", "cuda_emulator"))]
)
def test_each_example_gets_its_own_gradient_of_what_is_captured(name):
    case = with_every_kind(SMALL, batch=())
    shared = {n: x for n, x in case.arguments().items() if n in ("captured_table", "captured_gate")}
    examples = [dataclasses.replace(case, seed=i).arguments() | shared for i in range(3)]
    examples[1]["captured_ids"] = examples[1]["captured_ids"][::-1]
    arrays, options = cases.split(examples[0])
    own = {n: np.stack([x[n] for x in examples]) for n in arrays.keys() - shared.keys()}
    run = functools.partial(cases.results_of, **options, implementation=name)
    per_example = jax.jit(jax.vmap(lambda own: run(own | shared)))
    assert name == "xla" or kernel_calls(per_example, own) == [name] * 2
    results = per_example(own)
    for i, example in enumerate(examples):
        assert_within_tolerance({n: x[i] for n, x in results.items()}, example, name)

    for poisoned in ("query", "captured_rows"):
        own[poisoned][1] = np.nan
    others = [jax.tree.map(lambda x: x[::2], x) for x in (per_example(own), results)]
    assert_same_bits(*others)


@pytest.mark.parametrize("name", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_hidden_score_reaches_nothing_even_where_the_function_is_not_finite(name):
    def grads(distance):
        def loss(query, gain):
            return jaxattn.dot_product_attention(
                *[query] * 3,
                score_mod=lambda s, b, h, q, k: s * gain[h] / distance(q - k).astype(s.dtype),
                mask_mod=lambda b, h, q, k: q > k,
                implementation=name,
            ).var()

        return jax.grad(loss, (0, 1))(SMALL.arguments()["query"], jnp.arange(1.0, 5))

    assert_close(grads(lambda x: x), grads(lambda x: jnp.maximum(x, 1)))


@pytest.mark.parametrize("name", ["documents", "prefix_lm", "neighbourhood"])
def test_the_tiles_that_a_mask_function_hides_are_never_read(name):
    arguments = cases.keywords(dataclasses.replace(CASES[name][0], queries=100).arguments())
    clean = jaxattn.dot_product_attention(**arguments)
    arguments["value"][:, 256:] = np.nan  # A weight of zero would not hide this.
    assert np.isfinite(clean).all()
    assert_same_bits(jaxattn.dot_product_attention(**arguments), clean)


@pytest.mark.parametrize("name", ["cpu", "xla"])
def test_new_values_of_a_captured_array_compile_nothing(name, caplog):
    x = jnp.asarray(SMALL.arguments()["query"])
    rest = jnp.sin if name == "xla" else jax.nn.relu  # The first has no program.

    def attend(table, gain):
        return jaxattn.dot_product_attention(
            x,
            x,
            x,
            score_mod=lambda s, b, h, q, k: rest(s) * gain + table[q - k],
            implementation=name,
        )

    first, second = [(jnp.arange(17.0) * n, jnp.float32(n)) for n in (0.1, 0.2)]
    with jax.log_compiles():
        before = attend(*first)
        assert "XLA compilation of jit(_attention)" in caplog.text
        caplog.clear()
        after = attend(*second)
    assert "XLA compilation" not in caplog.text
    assert not np.allclose(before, after)
    assert_close(after, jax.jit(attend)(*second))


def test_a_function_that_changes_is_traced_again():
    x, settings = SMALL.arguments()["query"], {"reach": 0}

    def near(b, h, q, k):
        return jnp.abs(q - k) <= settings["reach"]

    for settings["reach"] in (1, 3):
        expected = jaxattn.dot_product_attention(x, x, x, local_window_size=settings["reach"])
        assert_close(jaxattn.dot_product_attention(x, x, x, mask_mod=near), expected)


@pytest.mark.slow
def test_second_derivatives_pass_through_a_function():
    query, key = (SMALL.arguments()[name][0, :9, :2] for name in ("query", "key"))
    table, positions = np.cos(np.arange(17.0)), np.arange(9)

    def dense(table):
        q, k = jnp.float64(query), jnp.float64(key)
        scores = jnp.einsum("thd,shd->hts", q, k) * 8**-0.5
        scores = jax.nn.softplus(scores * table[positions[:, None] - positions][None])
        return jnp.einsum("hts,shd->thd", jax.nn.softmax(scores), k).var()

    def fused(table):
        score_mod = lambda s, b, h, q, k: jax.nn.softplus(s * table[q - k])  # noqa: E731
        return jaxattn.dot_product_attention(query, key, key, score_mod=score_mod).var()

    with jax.enable_x64(True):
        expected = np.asarray(jax.jit(jax.hessian(dense))(table))
    assert_close(jax.jit(jax.hessian(fused))(table), expected)


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, grad: (grad / 2,))

UNFUSABLE = {
    "cannot apply sin to the score": score(
        lambda s, b, h, q, k, x: jnp.sin(s * x[h, q]), "", x="ht"
    ),
    "cannot apply a lookup to the score": score(
        lambda s, *_, x: s * x[jnp.floor(s).astype(int) * 0 + (s > 0).astype(int)], "", x="h"
    ),
    "cannot apply custom_vjp_call to the score": score(lambda s, *_: halve_gradient(s), ""),
    "at most 6 float inputs besides the score, got 7": score(
        lambda s, b, h, q, k, x: sum(jnp.tanh(s + x[h, i]) for i in range(7)), "", x="hs"
    ),
}


@pytest.mark.usefixtures("fresh")
@pytest.mark.sampled(4)
@pytest.mark.parametrize("reason", UNFUSABLE)
def test_what_the_kernels_cannot_run_falls_back_or_raises(reason):
    case = UNFUSABLE[reason][0]
    arguments = dataclasses.replace(
        SMALL, functions=case.functions, captured=case.captured
    ).arguments()
    with pytest.raises(ValueError, match=f"'cpu' cannot serve this call: the kernels.*{reason}"):
        jaxattn.dot_product_attention(**cases.keywords(arguments), implementation="cpu")
    assert reason in jaxattn.explain(**cases.keywords(arguments)).reason
    arrays, options = cases.split(arguments)
    with pytest.warns(UserWarning, match=reason):
        results = jax.jit(functools.partial(cases.results_of, **options))(arrays)
    assert_within_tolerance(results, arguments, "xla")


@pytest.mark.slow
def test_float64_runs_on_xla_and_int64_ids_stay_distinct_in_the_kernels():
    with jax.enable_x64(True):
        case = with_every_kind(SMALL, dtype="float64")
        arguments = case.arguments()
        wide = {
            n: x.astype(float) for n, x in arguments.items() if n[9:] in EVERY_KIND.keys() - {"ids"}
        }
        assert_conforms(arguments | wide, "xla")
        ids = (DOCUMENTS.astype(np.int64) - 1) * 2**32 + (np.arange(275) % 2) * 2**31
        assert_conforms(
            dataclasses.replace(CASES["every_kind"][0], captured=EVERY_KIND | {"ids": ids}), "cpu"
        )


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"score_mod": 3}, TypeError, "score_mod must be a function or None, got int"),
        ({"score_mod": lambda *_: None}, TypeError, "must return a scalar, got NoneType"),
        ({"score_mod": lambda s, *_: s > 0}, TypeError, "must return a real number, got bool"),
        ({"score_mod": lambda s, *_: s[None]}, ValueError, r"must return one, got shape \(1,\)"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "must return a boolean, got int32"),
        (
            {"mask_mod": lambda b, h, q, k: q > k or q == 0},
            TypeError,
            "write & and |, or jnp.where",
        ),
        ({"mask_mod": lambda b, h, q, k: np.ones(9, bool)[q]}, TypeError, "jnp.asarray"),
    ],
)
def test_a_malformed_function_is_refused(keywords, error, words):
    x = jnp.zeros((9, 2, 8))
    with pytest.raises(error, match=words.replace("|", r"\|")):
        jaxattn.dot_product_attention(x, x, x, **keywords)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_an_empty_call_gives_zeros(queries, keys):
    def total(table):
        query, key = jnp.ones((queries, 2, 8)), jnp.ones((keys, 2, 8))
        score_mod = lambda s, b, h, q, k: s + table[q - k]  # noqa: E731
        return jaxattn.dot_product_attention(query, key, key, score_mod=score_mod).sum()

    assert_same_bits(jax.value_and_grad(total)(jnp.ones(4)), (jnp.zeros(()), jnp.zeros(4)))


@pytest.mark.slow
def test_a_captured_table_is_clipped_with_the_other_parameters():
    x, positions = SMALL.arguments()["query"], jnp.arange(9)
    params = {"table": jnp.asarray(x[0, 0]), "gain": jnp.ones((1, 1, 1, 8))}

    def fused(params, x):
        score_mod = lambda s, b, h, q, k: s + params["table"][h, jnp.abs(q - k) // 2]  # noqa: E731
        return jaxattn.dot_product_attention(x * params["gain"], x, x, score_mod=score_mod).var()

    def dense(params, x):
        bias = params["table"][:, jnp.abs(positions[:, None] - positions[None]) // 2]
        return jaxattn.dot_product_attention(x * params["gain"], x, x, bias).var()

    sums = [
        jaxattn.clipped_grad_sum(f, params, x, max_grad_norm=1e-3).grads for f in (fused, dense)
    ]
    assert_close(*sums)


def test_flax_passes_the_functions_on():
    x = SMALL.arguments()["query"]
    functions = {"score_mod": lambda s, *_: 2 * s, "mask_mod": lambda b, h, q, k: q >= k}
    expected = jaxattn.dot_product_attention(x, x, x, scale=2 * 8**-0.5, is_causal=True)
    assert_close(jaxattn.flax.attention_fn(x, x, x, **functions), expected)
