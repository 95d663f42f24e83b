"""JAX's other transforms. Derivatives of every order, against plain attention in float64."""

import functools
import re
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.support import assert_close, assert_same_bits, kernel_calls

CASE = Case(queries=5, keys=7, heads=4, key_heads=2, dim=8, bias="hts", sinks=True)
INPUTS = {name: CASE.arguments()[name] for name in ("query", "key", "value", "bias", "sinks")}
DIRECTION = {name: np.cos(3 * x) for name, x in INPUTS.items()}


def plain(x):
    key, value = (jnp.repeat(x[name], 2, axis=-2) for name in ("key", "value"))
    logits = jnp.einsum("bthd,bshd->bhts", x["query"], key) / 8**0.5
    logits = jnp.where(
        np.tri(5, 7, dtype=bool)[None, None], 4 * jnp.tanh(logits / 4) + x["bias"], -jnp.inf
    )
    weights = jnp.exp(logits)
    weights /= weights.sum(-1, keepdims=True) + jnp.exp(x["sinks"])[None, :, None, None]
    return jnp.einsum("bhts,bshd->bthd", weights, value)


def ours(implementation):
    options = {
        "is_causal": True,
        "softcap": 4.0,
        "precision": "highest",
        "implementation": implementation,
    }
    return lambda x: jaxattn.dot_product_attention(**x, **options)


def loss_of(attend):
    return lambda x: jnp.sum(jnp.sin(attend(x)) ** 2)


def like(tree, x):
    return jax.tree.map(lambda a, b: a.astype(b.dtype), tree, x)


def gradient_norm(attend):
    return lambda x: sum(jnp.sum(g**2) for g in jax.grad(loss_of(attend))(x).values())


def in_scan(attend):
    def layers(x):
        return jax.lax.scan(
            lambda query, _: (query + attend(x | {"query": query}), None), x["query"], length=3
        )[0]

    return layers


def per_example(function):
    return lambda x: jax.vmap(lambda factor: function(x | {"query": x["query"] * factor}))(
        jnp.array([1, 2, -1], x["query"].dtype)
    )


def tangent_of(function):
    return lambda x: jax.jvp(function, (x,), (like(DIRECTION, x),))[1]


def jacfwd_in(name, function):
    return lambda x: jax.jacfwd(lambda y: function(x | {name: y}))(x[name])


TRANSFORMS = {
    "jacrev": jax.jacrev,
    "checkpoint": lambda f: jax.grad(loss_of(jax.checkpoint(f))),
    "scan": lambda f: jax.grad(loss_of(in_scan(f))),
    "vmap_grad_scan_checkpoint": lambda f: per_example(
        jax.grad(loss_of(in_scan(jax.checkpoint(f))))
    ),
    "cond": lambda f: jax.grad(
        loss_of(lambda x: jax.lax.cond(x["sinks"][0] < 9, f, lambda x: x["query"], x))
    ),
    "grad_of_grad": lambda f: jax.grad(gradient_norm(f)),
    "vmap_of_grad_of_grad": lambda f: per_example(jax.grad(gradient_norm(f))),
    "grad_of_vmap_of_grad": lambda f: jax.grad(lambda x: per_example(gradient_norm(f))(x).sum()),
    "hessian_vector": lambda f: tangent_of(jax.grad(loss_of(f))),
    "hessian": lambda f: lambda x: jax.hessian(lambda s: loss_of(f)(x | {"sinks": s}))(x["sinks"]),
}
ONLY_ON_XLA = {
    "jvp": tangent_of,
    "jacfwd": lambda f: jacfwd_in("bias", f),
    "vmap_of_grad_of_jvp": lambda f: per_example(jax.grad(loss_of(tangent_of(f)))),
    "grad_of_grad_in_scan": lambda f: jax.grad(gradient_norm(in_scan(f))),
}


@functools.cache
def expected(name):
    with jax.enable_x64(True):
        inputs = {name: jnp.asarray(x, jnp.float64) for name, x in INPUTS.items()}
        return jax.device_get(jax.jit((TRANSFORMS | ONLY_ON_XLA)[name](plain))(inputs))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sampled(4)
def test_transform(implementation, name):
    assert_close(jax.jit(TRANSFORMS[name](ours(implementation)))(INPUTS), expected(name))


@pytest.mark.parametrize("name", ONLY_ON_XLA)
def test_transform_on_xla(name):
    assert_close(jax.jit(ONLY_ON_XLA[name](ours("xla")))(INPUTS), expected(name))


@pytest.mark.parametrize("name", ["jvp", "jacfwd"])
def test_the_error_of_forward_mode_names_the_cure(fused, name):
    with pytest.raises(TypeError, match=r'forward-mode.*pass implementation="xla"'):
        ONLY_ON_XLA[name](ours(fused))(INPUTS)
    for function in (jax.jit(ours(fused)), in_scan(ours(fused))):
        with pytest.raises(TypeError, match="forward-mode") as raised:
            jax.jit(ONLY_ON_XLA[name](function))(INPUTS)
        assert 'pass implementation="xla"' in "".join(traceback.format_exception(raised.value))


def test_jacrev_is_one_backward_call(fused):
    assert kernel_calls(jax.jacrev(ours(fused)), INPUTS) == [fused, fused]


def test_eager_jitted_and_with_jit_disabled_agree(fused):
    function = jax.grad(loss_of(ours(fused)))
    jitted = jax.jit(function)(INPUTS)
    assert_close(function(INPUTS), jitted)
    with jax.disable_jit():
        assert_close(function(INPUTS), jitted)


def test_a_constant_bias_costs_no_gradient(fused):
    def lowered(names):
        function = jax.grad(lambda moving, fixed: loss_of(ours(fused))(fixed | moving))
        text = jax.jit(function).lower({name: INPUTS[name] for name in names}, INPUTS).as_text()
        return " ".join(re.findall(r'operands = "([^"]*)"', text))

    assert "bias_grad" in lowered(["query", "bias"])
    assert "bias_grad" not in lowered(["query"])


def test_a_traced_scale_has_a_gradient(implementation):
    def loss(scale, **options):
        return jnp.sin(
            jaxattn.dot_product_attention(**INPUTS, scale=scale, precision="highest", **options)
        ).sum()

    with jax.enable_x64(True):
        wide = {name: x.astype(np.float64) for name, x in INPUTS.items()}
        low, high = (
            np.sin(jaxattn.dot_product_attention(**wide, scale=0.3 + h, implementation="xla")).sum()
            for h in (-1e-6, 1e-6)
        )
    assert jax.grad(loss)(0.3, implementation=implementation) == pytest.approx(
        (high - low) / 2e-6, rel=1e-4
    )


def test_a_traced_scale_ignores_padding_and_does_not_overflow_float16(implementation):
    query, key, value = (INPUTS[name] for name in ("query", "key", "value"))
    inputs = [x.astype(np.float16) for x in (query * 3000, key * 1e-4, value)]
    inputs[0][0, 3:] = np.nan

    def attend(scale):
        options = {"query_seq_lengths": np.array([3, 5]), "precision": "highest"}
        return jaxattn.dot_product_attention(
            *inputs, scale=scale, **options, implementation=implementation
        )

    np.testing.assert_allclose(jax.jit(attend)(20.0), attend(20.0), atol=4e-3, strict=True)
    assert np.isfinite(jax.grad(lambda scale: attend(scale).sum())(20.0))


def test_the_residual_has_no_gradient(implementation):
    def log_sum_exp(x):
        return jaxattn.dot_product_attention(
            **x, return_residual=True, implementation=implementation
        )[1].sum()

    assert not any(grad.any() for grad in jax.grad(log_sum_exp)(INPUTS).values())


@pytest.mark.usefixtures("on_cpu")
def test_an_exported_gradient_gives_the_same_bits():
    function = jax.jit(jax.grad(loss_of(ours("cpu"))))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxattn_cpu")]
    exported = jax.export.export(function, platforms=["cpu"], disabled_checks=allowed)(INPUTS)
    assert cases.kernel_calls(exported.mlir_module()) == ["cpu", "cpu"]
    assert_same_bits(exported.call(INPUTS), function(INPUTS))


def test_a_gradient_does_not_depend_on_those_taken_before(fused, fresh):
    """JAX keeps one trace of the call, and differentiates it by each set of operands."""
    loss = loss_of(ours(fused))
    first = jax.grad(loss)(INPUTS)
    jax.grad(lambda key: loss(INPUTS | {"key": key}))(INPUTS["key"])
    assert_close(jax.grad(jax.jit(loss))(INPUTS), first)
    jax.grad(lambda bias: loss(INPUTS | {"bias": bias}))(INPUTS["bias"])
    assert_close(jax.grad(jax.checkpoint(loss))(INPUTS), first)
