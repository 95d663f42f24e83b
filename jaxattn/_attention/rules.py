"""How the fused kernels behave under JAX's transforms.

From the outside in: custom_vjp pairs the forward kernel with the backward one; custom_jvp sends
higher derivatives to the xla back end; custom_vmap turns vmap's axis into a batch axis.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxattn._attention import sharding
from jaxattn._backends import xla
from jaxattn._core.call import sum_to
from jaxattn._core.operands import DIFFERENTIABLE, Arrays, Options, Pass, differentiable


def attend(options: Options, operands: Arrays) -> Arrays:
    operands = sharding.vary_alike(operands)
    # Under an outer jit, JAX refuses forward mode after we have returned. Its error quotes the next
    # line, so the cure must stay on that line.
    return _attend(options, operands)  # For forward mode (jvp, jacfwd), pass implementation="xla".


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, operands: Arrays) -> Arrays:
    return _differentiable_pass(Pass(options), operands)


def _attend_forward(options: Options, primals: dict[str, Any]) -> tuple[Arrays, Any]:
    operands = {name: primal.value for name, primal in primals.items()}
    results = _differentiable_pass(Pass(options), operands)
    # The backward rule must know statically which operands are perturbed, so that is encoded in the
    # shapes of empty arrays. The residuals' tree structure cannot carry it: JAX caches this rule
    # for each set of perturbed operands, but keeps only the structure that it traced last.
    flags = {name: jnp.zeros((0, int(primal.perturbed))) for name, primal in primals.items()}
    return results, (operands, results, flags)


def _attend_backward(options: Options, residuals: Any, cotangents: Arrays) -> tuple[Any]:
    operands, results, flags = residuals
    perturbed = {name for name, flag in flags.items() if flag.shape[-1]}
    grads: dict[str, jax.Array | None] = dict.fromkeys(operands)
    if isinstance(cotangents["out"], SymbolicZero):
        return (grads,)
    wanted = [name for name in differentiable(options) if name in perturbed]
    terms = tuple(name for name in wanted if name not in DIFFERENTIABLE)
    step = Pass(options, bias_grad="bias" in perturbed, term_grads=terms)
    computed = _differentiable_pass(step, operands | results | {"out_grad": cotangents["out"]})
    for name in wanted:
        x = operands[name]
        grad = sum_to(computed[f"{name}_grad"], x.shape).astype(x.dtype)
        grads[name] = sharding.shard_like(grad, x)
    return (grads,)


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable_pass(step: Pass, operands: Arrays) -> Arrays:
    return _batchable_pass(step, operands)


@_differentiable_pass.defjvp
def _differentiate_pass(step: Pass, primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
    # The xla back end recomputes `out` and `stats`, so it accounts for their tangents by itself.
    (operands,), (directions,) = primals, tangents
    names = operands.keys() & {*differentiable(step.options), "out_grad"}
    _, derivatives = jax.jvp(
        lambda moving: xla.run(step, operands | moving),
        ({name: operands[name] for name in names},),
        ({name: directions[name] for name in names},),
    )
    return _differentiable_pass(step, operands), derivatives


def _batchable_pass(step: Pass, operands: Arrays) -> Arrays:
    @custom_vmap
    def run(operands: Arrays) -> Arrays:
        return sharding.run(step, operands)

    @run.def_vmap
    def add_batch_axis(size: int, mapped: list[dict[str, bool]], operands: Arrays) -> Any:
        # An unmapped operand gets an axis of size 1, which the kernels read with stride 0.
        operands = {n: x if mapped[0][n] else jnp.expand_dims(x, 0) for n, x in operands.items()}
        results = _batchable_pass(step.under_vmap(), operands)
        return results, dict.fromkeys(results, True)

    return run(operands)
