"""The gradients of biases and of gains, which are sums over an example's rows."""

import collections
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._factors.arithmetic import acc_dtype, batches, joined
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.hardware import hardware_of

# A parameter, `out_grad`, and for a gain the layer's input.
_Use = tuple[Gradients, torch.Tensor, torch.Tensor | None]


class RowSums:
    """Sums rows into dense gradients. Small layers wait for `finish`, which batches them."""

    def __init__(self) -> None:
        self._waiting: dict[Any, list[_Use]] = collections.defaultdict(list)

    def add_bias(self, bias: Gradients | None, out_grad: torch.Tensor) -> None:
        """`out_grad` is `[examples, rows, width]`."""
        if bias:
            self._add((bias, out_grad, None), None)

    def add_scale(self, gain: Gradients | None, out_grad: torch.Tensor, x: torch.Tensor) -> None:
        """For `gain * x`. Both tensors are `[examples, rows, width]`."""
        if gain:
            self._add((gain, out_grad, x), None)

    def add_gain(
        self, gain: Gradients | None, out_grad: torch.Tensor, x: torch.Tensor, eps: float
    ) -> None:
        """`x` is the layer norm's input, in the shape of `out_grad`."""
        if gain:
            self._add((gain, out_grad, x), eps)

    def finish(self) -> None:
        while self._waiting:
            (eps, *_), uses = self._waiting.popitem()
            like = uses[0][1]
            for some in batches(uses, hardware_of(like).max_stack_elements // max(like.numel(), 1)):
                _sum_rows(some, eps)

    def _add(self, use: _Use, eps: float | None) -> None:
        _, out_grad, x = use
        if out_grad.numel() <= hardware_of(out_grad).small_tensor_elements:
            dtypes = out_grad.dtype, None if x is None else x.dtype
            self._waiting[eps, out_grad.shape, dtypes, out_grad.device].append(use)
        else:
            _sum_rows([use], eps)


def _sum_rows(uses: list[_Use], eps: float | None) -> None:
    """`eps` is None unless the parameters are the gains of layer norms."""
    parameters, out_grads, inputs = zip(*uses, strict=True)
    rows = joined(out_grads)
    if eps is not None:
        x = joined(inputs)
        rows = F.layer_norm(x.to(acc_dtype(x.dtype)), x.shape[-1:], eps=eps).mul_(rows)
    elif inputs[0] is not None:
        rows = rows * joined(inputs)
    sums = rows.sum(1, dtype=acc_dtype(rows.dtype))
    for gradients, own in zip(parameters, sums.chunk(len(uses)), strict=True):
        gradients.add_dense(own)
