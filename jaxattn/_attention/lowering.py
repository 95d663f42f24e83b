"""Picks the back end when a program is lowered, which is when its platform becomes known.

`lax.platform_dependent` would trace every platform's branch at every level of vmap, and so compile
CUDA kernels for programs that run on the CPU. This primitive is only ever lowered: the transform
rules around it never let a transform reach it.
"""

import functools
from typing import Any

import jax

from jaxattn._backends import selection, xla
from jaxattn._core import unstable
from jaxattn._core.call import run_pass
from jaxattn._core.operands import Arrays, Pass, result_types


def run(step: Pass, operands: Arrays) -> Arrays:
    results = _primitive().bind(*operands.values(), step=step, names=tuple(operands))
    return dict(zip(result_types(step, operands), results, strict=True))


@functools.cache
def _primitive() -> Any:
    primitive = unstable.Primitive("jaxattn_pass")
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_avals)
    primitive.def_impl(_run_eagerly)
    for platform in (None, "cpu", "cuda"):
        lower = functools.partial(_lower, platform=platform)
        unstable.register_lowering(primitive, lower, platform)
    return primitive


def _result_avals(*avals: Any, step: Pass, names: tuple[str, ...]) -> list[Any]:
    operands = dict(zip(names, avals, strict=True))
    # Derived from the query's type, so that under shard_map they vary along the same mesh axes.
    like = operands["query"]
    unsharded = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=unsharded)
        for x in result_types(step, operands).values()
    ]


def _run_eagerly(*arrays: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive().bind, **params))(*arrays)


def _lower(ctx: Any, *values: Any, step: Pass, names: tuple[str, ...], platform: str | None) -> Any:
    def on_platform(*arrays: jax.Array) -> list[jax.Array]:
        operands = dict(zip(names, arrays, strict=True))
        target = platform or (ctx.platforms or ctx.module_context.platforms)[0]
        if fused := selection.kernels_for(step.options, operands, target):
            results = run_pass(selection.FUSED[fused].run, step, operands)
        else:
            results = xla.run(step, operands)
        return [results[name] for name in result_types(step, operands)]

    return unstable.lower_fun(on_platform, multiple_results=True)(ctx, *values)


selection.register_all()
