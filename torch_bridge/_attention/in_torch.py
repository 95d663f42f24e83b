"""The last fallback: torch's own attention, for a pass that neither our kernels nor JAX can run.

It runs below our vmap and autograd rules, on plain tensors, because torch's CUDA kernels save
nothing for the backward pass when they are given vmap's wrappers.
"""

import math
from collections.abc import Callable, Iterator

import torch

from jaxattn._core.operands import differentiable
from torch_bridge._attention import plain, steps
from torch_bridge._attention.steps import Step, Tensors
from torch_bridge._compat import modes

# Queries are processed in blocks of about this many scores, which the backward pass recomputes. So
# memory is linear in the sequence length.
_BLOCK_SCORES, _MIN_BLOCK_ROWS = 1 << 25, 128


def run(step: Step, tensors: Tensors, like: Tensors) -> Tensors:
    """Returns results with the shapes and strides of `like`."""
    device = tensors["query"].device
    results = {
        name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).zero_()
        for name, x in like.items()
    }
    has_no_scores = any(0 in x.shape[:-1] for x in tensors.values())
    if has_no_scores and (step.order or step.transforms):
        return results  # Every derivative is zero.
    with (
        modes.no_function_handlers(),  # A converted model's mode would redirect the call to us.
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),  # This also turns autograd back on within an operator.
        torch.enable_grad(),
    ):
        operands = {name: _for_autograd(x) for name, x in tensors.items()}
        computed = _run(step, operands, is_differentiated=False)
    for name, x in computed.items():
        results[name].copy_(x.detach())
    return results


def _for_autograd(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.is_inference() else x.detach()


def _run(step: Step, operands: Tensors, is_differentiated: bool) -> Tensors:
    """Runs a step. `is_differentiated` says that the caller will differentiate the results."""
    if step.transforms:
        return _transformed(step, operands, is_differentiated)
    # torch's fused kernels have no second derivative, and even a jvp needs one here.
    attend = plain.attend if is_differentiated else plain.attend_fused
    if step.order == 1:
        return _backward(step, operands, attend, is_differentiated)
    functions = {"out": attend} if is_differentiated else {"out": attend, "stats": plain.stats}
    functions |= {"lse": plain.log_sum_exp} if step.with_lse else {}
    return {
        name: torch.cat(
            [function(step.options, operands, rows) for rows in _blocks(operands)],
            -1 if name == "lse" else -2,
        )
        for name, function in functions.items()
    }


def _blocks(operands: Tensors) -> Iterator[range]:
    *_, heads, queries, _ = operands["query"].shape
    scores = math.prod(plain.batch_shape(operands)) * heads * operands["key"].shape[-2]
    size = max(_BLOCK_SCORES // max(scores, 1), _MIN_BLOCK_ROWS)
    return (range(queries)[start : start + size] for start in range(0, max(queries, 1), size))


def _backward(
    step: Step, operands: Tensors, attend: Callable[..., torch.Tensor], is_differentiated: bool
) -> Tensors:
    """Runs the backward pass by recomputing the forward, so it can be differentiated again."""
    like = steps.allocate_results(step, {name: on_meta(x) for name, x in operands.items()})
    accumulator = steps.accumulator_dtype(operands["query"].dtype)
    inputs = {
        name: _variable(operands[name].to(accumulator).expand(like[f"{name}_grad"].shape))
        for name in differentiable(step.options)
        if f"{name}_grad" in like
    }
    totals: Tensors = {}
    for rows in _blocks(operands):
        out = {"out": attend(step.options, operands | inputs, rows)}
        out_grad = {"out": operands["out_grad"][..., rows.start : rows.stop, :]}
        if "lse_grad" in operands:
            out["lse"] = plain.log_sum_exp(step.options, operands | inputs, rows)
            out_grad["lse"] = operands["lse_grad"][..., rows.start : rows.stop]
        for name, grad in _vjp(out, out_grad, inputs, is_differentiated).items():
            totals[name] = totals[name] + grad if name in totals else grad
    return {f"{name}_grad": total for name, total in totals.items()}


def _transformed(step: Step, tensors: Tensors, is_differentiated: bool) -> Tensors:
    """Applies the outermost transform with plain autograd, which works inside any of torch.func."""
    (kind, names), inner = step.transforms[-1], step.inner()
    if kind == "vmap":
        slices = zip(*(tensors[name].unbind() for name in names), strict=True)
        examples = [tensors | dict(zip(names, row, strict=True)) for row in slices]
        outputs = [_run(inner, example, is_differentiated) for example in examples]
        return {name: torch.stack([x[name] for x in outputs]) for name in outputs[0]}
    operands, directions = step.split(tensors)
    primals = {name: _variable(operands[name]) for name in names}
    results = _run(inner, operands | primals, is_differentiated=True)
    if kind == "vjp":
        grads = _vjp(results, directions, primals, is_differentiated)
        return {f"{name}_grad": x for name, x in grads.items()}
    # Forward mode cannot be nested. The vjp is linear in its cotangents, so its own vjp is the jvp.
    cotangents = {name: _variable(torch.zeros_like(x)) for name, x in results.items()}
    grads = _vjp(results, cotangents, primals, is_differentiated=True)
    return _vjp(grads, directions, cotangents, is_differentiated)


def _variable(x: torch.Tensor) -> torch.Tensor:
    """Returns an alias of `x` whose gradient counts only uses of the alias, not others of `x`."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _vjp(
    results: Tensors, cotangents: Tensors, inputs: Tensors, is_differentiated: bool
) -> Tensors:
    tracked = {name: x for name, x in results.items() if x.requires_grad}
    if not tracked:
        return {name: torch.zeros_like(x) for name, x in inputs.items()}
    grads = torch.autograd.grad(
        list(tracked.values()),
        list(inputs.values()),
        [cotangents[name].to(x.dtype).expand(x.shape) for name, x in tracked.items()],
        create_graph=is_differentiated,
        materialize_grads=True,
    )
    return dict(zip(inputs, grads, strict=True))


def on_meta(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
