"""A tap is our backward hook: it passes a layer's input and output gradient to `record`."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from torch_bridge._compat import functorch, graph, modes
from torch_bridge._compat.tensors import base_of, stamp_of, version_of
from torch_bridge._factors.arithmetic import joined
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code

Record = Callable[[torch.Tensor, torch.Tensor], None]
Unpack = Callable[[], torch.Tensor]

_INPUT_CHANGED = "it changes a layer's input in place; change a copy"


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """Returns `x` as `[examples, rows, width]`."""
    if x.ndim == 2:
        return x.unsqueeze(1)
    return x if x.ndim == 3 else x.flatten(1, -2)


@runs_users_code
def pack(x: torch.Tensor) -> Unpack | None:
    """Hands a layer's input to the saved-tensor hooks, such as a checkpoint's, if there are any.

    Call it before the layer runs, so that a recomputation can stop before its last layer.
    """
    hooks = graph.saved_tensor_hooks()
    if not hooks:
        return None
    counter = functorch.outside_vmap(_version_counter_of, x)
    return functools.partial(_unpack, hooks[1], hooks[0](x.detach()), counter, version_of(counter))


def _version_counter_of(x: torch.Tensor) -> torch.Tensor:
    """Returns a tensor that shares the version of `x`, but does not keep its memory."""
    counter = x.detach()
    counter.data = x.new_empty(0)
    return counter


@runs_users_code
def _unpack(hook: Any, packed: Any, counter: torch.Tensor, version: int) -> torch.Tensor:
    if version_of(counter) != version:  # torch does not check this for a tensor that a hook keeps.
        raise NeedsLoopError(_INPUT_CHANGED)
    return hook(packed)


class Taps:
    """The taps of one microbatch.

    Run a backward pass to `anchor` and `edges`, and then `finish`, to make all the records.
    `anchor` is a dummy leaf. Asking for its gradient makes autograd run every `_Tap`.
    """

    def __init__(self, like: torch.Tensor) -> None:
        self.anchor = torch.zeros((), dtype=like.dtype, device=like.device, requires_grad=True)
        self.edges: list[GradientEdge] = []
        self.is_recomputing = False  # No gradient flows through a checkpoint's second run.
        self._waiting: list[tuple[Record, torch.Tensor, Any, torch.Size, Hashable]] = []

    def tap(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        record: Record,
        may_wait: bool,
        packed: Unpack | None,
        before: Sequence[torch.Tensor] = (),
        series: Hashable = None,
    ) -> torch.Tensor:
        """Returns `out`, and arranges for `record(x, out_grad)`.

        `packed` is `pack(x)`. With `may_wait`, the record is made after the backward pass, which is
        faster, but holds both tensors until then. It is always made before the backward pass goes
        on from the tensors in `before`. The records of one `series`, such as the steps of a
        recurrent cell, may be made as one, on the concatenated rows of their tensors.
        """
        if packed and self.is_recomputing and out.requires_grad:
            return out
        if may_wait and out.requires_grad and not packed and not before:
            # A later in-place change would cut a view's own node out of the graph.
            base = base_of(out)
            if base is None or (base.is_contiguous() and out.is_contiguous()):
                source: Any = out if base is None else base
                self.edges.append(GradientEdge(source.grad_fn, source.output_nr))
                self._waiting.append((record, x, stamp_of(x), out.shape, series))
                return out
        return functorch.outside_vmap(_apply_tap, out, (x, packed, record), self.anchor, *before)

    def finish(self, edge_grads: Sequence[torch.Tensor | None]) -> None:
        alike, last_input = collections.defaultdict(list), None
        for (record, x, stamp, shape, series), grad in zip(self._waiting, edge_grads, strict=True):
            if grad is None:
                continue
            if stamp_of(x) != stamp:
                raise NeedsLoopError(_INPUT_CHANGED)
            if series is None:
                record(x.detach(), grad if grad.shape == shape else grad.reshape(shape))
                continue
            if x is not last_input:  # Layers with one input, as in attention, share its rows.
                last_input, rows = x, as_rows(x.detach())
            grad = grad.reshape(shape[0], math.prod(shape[1:-1]), shape[-1])
            alike[series, x.shape, x.dtype, grad.dtype].append((record, rows, grad))
        while alike:
            records, inputs, grads = zip(*alike.pop(next(iter(alike))), strict=True)
            records[0](joined(inputs, 1), joined(grads, 1))


class _Tap(torch.autograd.Function):
    """An identity whose backward pass makes a record.

    A tensor hook would not do: autograd forgets it when a view is later changed in place.
    """

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, layer: Any, *anchors: Any) -> torch.Tensor:
        x, ctx.packed, ctx.record = layer
        if not ctx.packed:
            ctx.save_for_backward(x.detach())
        return out.detach()  # Not a view, so that an in-place activation may follow.

    @staticmethod
    @runs_users_code  # Unpacking may start a recomputation.
    def backward(ctx: Any, out_grad: torch.Tensor) -> Any:
        x, ctx.packed = ctx.packed() if ctx.packed else ctx.saved_tensors[0], None
        with modes.no_function_handlers():
            ctx.record(x, out_grad)
        return out_grad, *[None] * (len(ctx.needs_input_grad) - 1)


_apply_tap = graph.bare_apply(_Tap)
