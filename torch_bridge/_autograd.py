"""The two passes as autograd functions, each with a vmap rule that keeps it one call."""

from typing import Any

import torch

from jaxattn._operands import DIFFERENTIABLE, Options, Pass
from torch_bridge import _passes
from torch_bridge._passes import Tensors

_GRADS = tuple(f"{name}_grad" for name in DIFFERENTIABLE)


@torch.compiler.disable
def attend(options: Options, operands: Tensors) -> torch.Tensor:
    out, _ = _Forward.apply(options, tuple(operands), *operands.values())
    return out


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(options: Options, names: tuple[str, ...], *tensors: torch.Tensor) -> Any:
        results = _passes.run(Pass(options), dict(zip(names, tensors, strict=True)))
        return results["out"], results["stats"]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options, ctx.names, *tensors = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*tensors, *output)

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> Any:
        wanted = {
            name for name, needs in zip(ctx.names, ctx.needs_input_grad[2:], strict=True) if needs
        }
        step, saved = Pass(ctx.options, bias_grad="bias" in wanted), ctx.saved_tensors
        names = (*ctx.names, "out", "stats", "out_grad")
        grads = dict(
            zip(DIFFERENTIABLE, _Backward.apply(step, names, *saved, output_grads[0]), strict=True)
        )
        input_grads = (
            grads[name].sum_to_size(x.shape).to(x.dtype) if name in wanted else None
            for name, x in zip(ctx.names, saved, strict=False)
        )
        return None, None, *input_grads

    @staticmethod
    def vmap(info: Any, in_dims: Any, options: Options, names: Any, *tensors: torch.Tensor) -> Any:
        return _Forward.apply(options, names, *_with_batch_axis(tensors, in_dims[2:])), (0, 0)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(step: Pass, names: tuple[str, ...], *tensors: torch.Tensor) -> Any:
        results = _passes.run(step, dict(zip(names, tensors, strict=True)))
        return tuple(results.get(name) for name in _GRADS)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> Any:
        raise NotImplementedError(
            "torch_bridge has no second derivatives of attention; jaxattn.dot_product_attention has"
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, step: Pass, names: Any, *tensors: torch.Tensor) -> Any:
        grads = _Backward.apply(step.under_vmap(), names, *_with_batch_axis(tensors, in_dims[2:]))
        return grads, tuple(None if grad is None else 0 for grad in grads)


def _with_batch_axis(tensors: tuple[torch.Tensor, ...], dims: Any) -> list[torch.Tensor]:
    """An unmapped tensor gets an axis of size 1, which the kernels read with stride 0."""
    pairs = zip(tensors, dims, strict=True)
    return [x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in pairs]
