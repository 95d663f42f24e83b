"""Two primitives: running on all examples from within vmap, and seeing an output's gradient."""

from collections.abc import Callable
from typing import Any

import torch

Record = Callable[[torch.Tensor, torch.Tensor], None]


def on_all_examples(
    function: Callable[[torch.Tensor], torch.Tensor],
    record: Record | None,
    anchor: torch.Tensor,
    x: torch.Tensor,
) -> torch.Tensor:
    """`function(x)` with the example axis in front. The backward pass calls `record(x, out_grad)`.

    `anchor` is mapped and requires grad. So the result is per example even where `x` is not, and a
    backward pass to the anchor reaches every tap.
    """
    return _OnAllExamples.apply(function, record, anchor, x)


class _OnAllExamples(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        raise NotImplementedError("a layer runs outside the examples' vmap")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        raise NotImplementedError("a layer runs under a further torch.func transform")

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Any, record: Any, anchor: Any, x: Any) -> Any:
        if in_dims[2] is None:
            raise NotImplementedError("a layer runs under a further vmap")
        x = x.expand(info.batch_size, *x.shape) if in_dims[3] is None else x.movedim(in_dims[3], 0)
        out = function(x)
        return (_Tap.apply(out, anchor, x.detach(), record) if record else out), 0


class _Tap(torch.autograd.Function):
    """A tensor hook would not do: autograd forgets it when a view is later changed in place."""

    @staticmethod
    def forward(out: torch.Tensor, *others: Any) -> torch.Tensor:
        return out.detach()  # Not a view, so that an in-place activation may follow.

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[2])
        ctx.record = inputs[3]

    @staticmethod
    def backward(ctx: Any, out_grad: torch.Tensor) -> Any:
        ctx.record(*ctx.saved_tensors, out_grad)
        return out_grad, None, None, None
