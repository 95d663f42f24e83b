"""Registers attention passes as custom operators, for compilers, dispatch modes and subclasses."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge._attention import passes, steps
from torch_bridge._attention.steps import Step, Tensors
from torch_bridge._compat import graph

# Decomposed exports store calls to these operators, so their schema and JSON may only gain optional
# parts. Both run a pass. The second always launches the kernels directly, without JAX, so a CUDA
# graph can capture it.
ANY_ROUTE, DIRECT_ROUTE = "jaxattn::run_pass", "jaxattn::run_direct_pass"


def run(step: Step, operands: Tensors) -> Sequence[torch.Tensor]:
    namespace = torch.ops.jaxattn
    operator = namespace.run_direct_pass if _goes_direct(step, operands) else namespace.run_pass
    return operator.default(list(operands.values()), " ".join(operands), steps.encode(step))


def named(names: str, tensors: Sequence[Any]) -> Tensors:
    return dict(zip(names.split(), tensors, strict=True))


def _goes_direct(step: Step, operands: Tensors) -> bool:
    query = operands["query"]
    if query.is_cpu or (query.is_cuda and torch.cuda.is_available()):
        # If the requested back end cannot run the call, raise at run time rather than in a trace.
        with contextlib.suppress(ValueError, RuntimeError):
            return passes.plan_of(step, operands).is_direct
    return False


def _run_pass(operands: list[torch.Tensor], names: str, step: str) -> list[torch.Tensor]:
    # An operator cannot have a forward-mode rule, so torch would silently drop the tangents.
    # Forward mode is off when an autograd.Function, which has that rule, calls the operator.
    if graph.in_dual_level() and graph.is_forward_grad_enabled():
        raise NotImplementedError(
            "forward-mode AD does not work on a decomposed export, or on a graph that was compiled "
            "without it; differentiate the original function, and compile the result"
        )
    tensors = named(names, operands)
    return list(passes.run(passes.plan_of(steps.decode(step, names), tensors), tensors).values())


def _allocate_results(operands: list[torch.Tensor], names: str, step: str) -> list[torch.Tensor]:
    decoded, tensors = steps.decode(step, names), named(names, operands)
    reorder = dict if decoded.heads_first else steps.swap_heads_and_rows
    results = steps.allocate_results(decoded, reorder(tensors))
    return list(reorder(results).values())


for _name, _tags in ((ANY_ROUTE, [torch.Tag.cudagraph_unsafe]), (DIRECT_ROUTE, [])):
    torch.library.define(
        _name,
        "(Tensor[] operands, str names, str step) -> Tensor[]",
        tags=(*_tags, torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    torch.library.impl(_name, ("cpu", "cuda"), _run_pass)
    torch.library.register_fake(_name, _allocate_results)
