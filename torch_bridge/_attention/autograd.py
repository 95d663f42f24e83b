"""The backward, jvp and vmap rules of attention, and the cheapest way to apply them.

A custom operator's autograd rule fails under torch.func, and an autograd.Function cannot be
exported or compiled. So both exist, with the same rules. A plain eager call skips the operator.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_bridge._attention import operators, passes, steps
from torch_bridge._attention.steps import Step, Tensors
from torch_bridge._compat import functorch, graph

_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
# `xla` recomputes these operands of the backward pass, so its derivatives already cover them.
_RECOMPUTED = ("out", "stats")


def run(step: Step, operands: Tensors) -> Sequence[torch.Tensor]:
    """Returns the results in the order of `steps.result_names`."""
    tensors = operands.values()
    if not torch.compiler.is_compiling():
        if functorch.are_plain(tensors) and not graph.in_dual_level():
            if not _needs_grad(tensors):
                return tuple(passes.run(passes.plan_of(step, operands), operands).values())
            if step.order == 0 and not step.transforms:
                saved = dict(operands)
                results = _apply_plain(passes.plan_of(step, operands), saved, *tensors)
                out, *lse = results if step.with_lse else (results,)
                return out, saved["stats"], *lse
        transform, level = functorch.innermost_transform()
        if transform == "Grad" and functorch.can_step_out_of_grad():
            results = functorch.apply_in_grad(_GradPass, (step, " ".join(operands)), tensors)
            # Outer levels use their own grad mode, so detach to make them respect `no_grad`.
            return results if torch.is_grad_enabled() else [x.detach() for x in results]
        if transform == "Vmap":
            examples = [functorch.unwrap(x, level) for x in tensors]
            if all(x is None for x in examples):
                return functorch.outside_vmap(run, step, operands)
            results = functorch.outside_vmap(_run_mapped, step, operands, examples)
            return [functorch.wrap(x, level) for x in results]
    return _Pass.apply(step, " ".join(operands), *tensors)


def _run_by_name(step: Step, operands: Tensors) -> Tensors:
    return dict(zip(steps.result_names(step, operands), run(step, operands), strict=True))


def _needs_grad(tensors: Iterable[torch.Tensor]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x.requires_grad:
                return True
    return False


def _run_mapped(
    step: Step, operands: Tensors, examples: Sequence[torch.Tensor | None]
) -> Sequence[torch.Tensor]:
    """`examples` has each operand with vmap's axis first, or None for one that is not mapped."""
    if step.transforms:
        mapped = {name: x for name, x in zip(operands, examples, strict=True) if x is not None}
        return run(step.transformed("vmap", mapped), operands | mapped)
    # An unmapped tensor gets an axis of size 1, which the kernels read with stride 0.
    batched = {
        name: shared.expand(1, *shared.shape) if x is None else x
        for (name, shared), x in zip(operands.items(), examples, strict=True)
    }
    if step.bias_grad:
        step = step.under_vmap()
    if any(x is None for x in examples[:3]):  # These are query, key and value.
        step = dataclasses.replace(step, full_batch=False)
    return run(step, batched)


def _save(ctx: Any, step: Step, operands: Tensors, results: Sequence[torch.Tensor]) -> None:
    ctx.step = step
    if step.order == 0 and not step.transforms:
        ctx.mark_non_differentiable(results[1])
        ctx.names, saved = (*operands, "out", "stats"), (*operands.values(), *results[:2])
    else:
        ctx.names, saved = tuple(operands), tuple(operands.values())
        ctx.result_types = [(x.shape, x.dtype) for x in results]
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)


def _pull_back(ctx: Any, cotangents: Sequence[Any], needs_grad: Sequence[bool]) -> list[Any]:
    """Returns the operands' gradients. Autograd reduces each to its operand's shape and dtype."""
    step, operands = ctx.step, dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    wanted = dict(zip(ctx.names, needs_grad, strict=False))
    if step.order == 0 and not step.transforms:
        out_grad, _, *lse_grad = cotangents
        if lse_grad and lse_grad[0] is not None:
            operands["lse_grad"] = lse_grad[0]
        elif out_grad is None:
            return [None] * len(needs_grad)
        operands["out_grad"] = torch.zeros_like(operands["out"]) if out_grad is None else out_grad
        derivative = step.backward(list(filter(wanted.get, wanted)))
    else:
        operands = {name: x for name, x in operands.items() if name not in _RECOMPUTED}
        derivative = step.transformed("vjp", filter(wanted.get, operands))
        names = steps.result_names(step, operands)
        for name, x, (shape, dtype) in zip(names, cotangents, ctx.result_types, strict=True):
            cotangent = operands["query"].new_zeros(shape, dtype=dtype) if x is None else x
            operands[name + derivative.suffix] = cotangent
    grads = _run_by_name(derivative, operands)
    return [grads.get(f"{name}_grad") if needs else None for name, needs in wanted.items()]


def _push_forward(ctx: Any, tangents: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    """Returns the results' tangents. An operand that has no tangent costs nothing.

    torch turns forward mode off in this rule, and on again only within an autograd.Function. So the
    rule must be one pass and no other arithmetic, or an outer jvp would silently miss a term.
    """
    saved = zip(ctx.names, ctx.saved_tensors, strict=True)
    operands = {name: x for name, x in saved if name not in _RECOMPUTED}
    given = zip(ctx.names, tangents, strict=False)
    given_tangents = {name: x for name, x in given if x is not None and name in operands}
    derivative = ctx.step.transformed("jvp", given_tangents)
    operands |= {name + derivative.suffix: x for name, x in given_tangents.items()}
    return tuple(
        map(_run_by_name(derivative, operands).get, steps.result_names(ctx.step, operands))
    )


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: Sequence[torch.Tensor]) -> None:
    tensors, names, step = inputs
    _save(ctx, steps.decode(step, names), operators.named(names, tensors), output)


for _name in (operators.ANY_ROUTE, operators.DIRECT_ROUTE):
    torch.library.register_autograd(
        _name,
        lambda ctx, cotangents: (_pull_back(ctx, cotangents, ctx.needs_input_grad[0]), None, None),
        setup_context=_save_for_operator,
    )


class _Rules(torch.autograd.Function):
    """Derivative rules for a Function that takes a step, the operands' names, and the operands."""

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        return None, None, *_pull_back(ctx, cotangents, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> Any:
        return _push_forward(ctx, tangents[2:])


class _PlainPass(torch.autograd.Function):
    """A forward pass on plain tensors. It avoids setup_context and a `stats` output, for speed."""

    @staticmethod
    def forward(ctx: Any, plan: passes.Plan, saved: Tensors, *tensors: torch.Tensor) -> Any:
        """`saved` holds the operands by name. The results are added to it."""
        saved |= passes.run(plan, saved)
        lse = saved.pop("lse", None)
        ctx.plan, ctx.step, ctx.names = plan, plan.step, tuple(saved)
        ctx.save_for_backward(*saved.values())
        return saved["out"] if lse is None else (saved["out"], lse)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        names = ctx.names
        operands = dict(zip(names, ctx.saved_tensors, strict=True))
        operands.update(zip(("out_grad", "lse_grad"), cotangents, strict=False))
        plan = ctx.plan.backward(tuple(itertools.compress(names, ctx.needs_input_grad[2:])))
        # The saved tensors were plain, but a hook may have replaced them with a subclass.
        if (
            not torch.compiler.is_compiling()
            and not _needs_grad(operands.values())
            and not graph.in_dual_level()
            and functorch.are_plain(cotangents)
            and _PLAIN_TYPES.issuperset(map(type, operands.values()))
        ):
            grads = passes.run(plan, operands)
        else:
            grads = _run_by_name(plan.step, operands)
        return None, None, *[grads.get(f"{name}_grad") for name in names[:-2]]


_apply_plain = graph.bare_apply(_PlainPass)


class _GradPass(functorch.SingleLevelFunction):  # type: ignore[misc]
    """Records a pass for one level of torch.func.grad, and hands it to the levels outside."""

    backward, jvp = staticmethod(_Rules.backward), staticmethod(_Rules.jvp)

    @staticmethod
    def forward(ctx: Any, step: Step, names: str, *tensors: torch.Tensor) -> Any:
        results = functorch.outside_grad(lambda x: run(step, operators.named(names, x)), tensors)
        ctx.set_materialize_grads(False)
        _save(ctx, step, operators.named(names, tensors), results)
        return results


class _Pass(_Rules):
    """A pass through torch's public interface: for jvp, compilers, modes and tensor subclasses."""

    @staticmethod
    def forward(step: Step, names: str, *tensors: torch.Tensor) -> Any:
        return tuple(operators.run(step, operators.named(names, tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        _save(ctx, inputs[0], operators.named(inputs[1], inputs[2:]), output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, step: Step, names: str, *tensors: torch.Tensor) -> Any:
        pairs = zip(tensors, in_dims[2:], strict=True)
        examples = [None if dim is None else x.movedim(dim, 0) for x, dim in pairs]
        results = _run_mapped(step, operators.named(names, tensors), examples)
        return tuple(results), (0,) * len(results)


# torch inspects this signature on every call, which takes longer than a small kernel.
_Pass.forward.__signature__ = inspect.signature(_Pass.forward)  # type: ignore[attr-defined]
