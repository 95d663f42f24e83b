"""Loss scaling for float16, in which each example's scale depends on that example alone.

A `GradScaler` skips a step and lowers its scale when any example overflows, and both would reveal
that overflow without noise. So the optimizer scales the loss itself, and reruns only the examples
that overflow; one that overflows at every scale adds zero. The user's scaler sees only a stand-in
that never overflows. Its scale is read once, and its later growth is ignored.
"""

import contextvars
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.amp import GradScaler

from jaxattn._core.options import check_positive
from torch_bridge._compat.grad_scaler import Method, ScalerPatch
from torch_bridge._compat.probes import unsupported
from torch_bridge._per_sample.for_engine import ClippedBatch, LossFn
from torch_bridge.dp._accounting.ledger import Ledger
from torch_bridge.dp._mechanisms.rows import select_examples

Result = TypeVar("Result")
# Takes a loss, some examples, the sizes of their groups, and the factor that the loss includes.
ClipAndSum = Callable[[LossFn, Any, list[int] | None, float], ClippedBatch]

_BACKOFF = 32  # Each rerun costs a pass, and float16's normal numbers span a factor of 2**30.
_LEAST_SCALE = 2.0**-10

_in_backward_of = contextvars.ContextVar[Ledger | None]("ledger", default=None)


def with_loss_scale(
    clip_and_sum: ClipAndSum,
    loss_fn: LossFn,
    batch: Any,
    group_sizes: list[int] | None,
    scale: float,
) -> ClippedBatch:
    """Returns the unscaled result. An example or group that overflows is rerun at lower scales."""
    result = clip_and_sum(scaled_loss(loss_fn, scale), batch, group_sizes, scale)
    result.losses.div_(scale)
    sizes = group_sizes or [1] * len(result.norms)
    starts = [0, *itertools.accumulate(sizes)]
    while (scale := scale / _BACKOFF) >= _LEAST_SCALE:
        if not (overflowed := (~result.norms.isfinite()).nonzero()[:, 0].tolist()):
            break
        rows = [row for i in overflowed for row in range(starts[i], starts[i + 1])]
        own_sizes = group_sizes and [sizes[i] for i in overflowed]
        examples = select_examples(batch, rows)
        rerun = clip_and_sum(scaled_loss(loss_fn, scale), examples, own_sizes, scale)
        result.norms[overflowed] = rerun.norms
        for name, total in result.grads.items():
            total += rerun.grads[name]
    return result


def warn_of_a_zero_sum(norms_by_part: Sequence[torch.Tensor]) -> None:
    norms = torch.cat(list(norms_by_part))
    if len(norms) and not (norms.isfinite() & (norms > 0)).any():
        warnings.warn(
            "every example's gradient is zero or not finite, so this step spends budget on noise "
            "alone. In float16, check that the forward pass does not overflow, and raise "
            "optimizer.loss_scale if optimizer.norms are zero; or use bfloat16.",
            stacklevel=4,
        )


def scaled_loss(loss_fn: LossFn, scale: float | None) -> LossFn:
    return loss_fn if scale is None else _ScaledLoss(loss_fn, scale)


class _ScaledLoss:
    """Multiplies a loss in float32 or better, and passes any `aux` through."""

    def __init__(self, loss_fn: LossFn, scale: float) -> None:
        self.__wrapped__, self._scale = loss_fn, scale

    def __call__(self, model: Any, batch: Any) -> Any:
        result: Any = self.__wrapped__(model, batch)
        if isinstance(result, tuple | list) and result:
            return self._scaled(result[0]), *result[1:]
        return self._scaled(result)

    def _scaled(self, loss: Any) -> Any:
        if not isinstance(loss, torch.Tensor):
            return loss  # The caller refuses it.
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale


class _ScalerInLoss(BaseException):
    """Aborts a backward pass that began without a loss scale. No `except Exception` catches it."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler


def intercepting_grad_scalers(ledger: Ledger, passes: Callable[[float | None], Result]) -> Result:
    """Runs `passes(loss_scale)`, during which `GradScaler.scale` returns its input unchanged.

    If there is no loss scale yet, the first scaler that the loss calls sets it, and `passes` starts
    again.
    """
    _PATCH.refresh()  # Another library may have restored the methods that it once replaced.
    context = contextvars.copy_context()
    context.run(_in_backward_of.set, ledger)
    try:
        return context.run(passes, ledger.mechanism.loss_scale)
    except _ScalerInLoss as signal:
        _PATCH.require_complete()
        ledger.update_mechanism(loss_scale=check_positive("loss_scale", signal.scaler.get_scale()))
    return context.run(passes, ledger.mechanism.loss_scale)


def with_current_autocast(call: Callable[[], Result], device: str) -> Callable[[], Result]:
    """Returns `call`, bound to the autocast setting that is in force now."""
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def later() -> Result:
        with torch.autocast(device, dtype, enabled):
            return call()

    return later


class ScalerStandIn:
    """What a `GradScaler` inspects and steps in place of the private optimizer.

    A scaler never calls the optimizer before `step`, and raises there if it never scaled a loss. So
    the `GradScaler` class is patched while any stand-in is alive. Other optimizers see no change.
    """

    def __init__(self) -> None:
        _PATCH.keep_for(self)
        self.param_groups: list[dict[str, Any]] = []
        self.steps = 0

    def represent(self, optimizer: Any, scaler: GradScaler) -> None:
        """Takes the optimizer's place, and shows the scaler one gradient of zero."""
        _PATCH.require_complete()
        if type(scaler).scale is not GradScaler.scale:
            raise TypeError(
                f"{type(scaler).__name__} overrides GradScaler.scale, so the bound might apply to "
                "the scaled gradient; use torch.amp.GradScaler, or set optimizer.loss_scale"
            )
        zero = torch.zeros((), device=optimizer.param_groups[0]["params"][0].device)
        zero.grad = scaler.scale(zero)  # A scaler has no state until it has scaled something.
        # The optimizer owns this object, and must be freed as soon as its user drops it.
        self.param_groups, self._optimizer = [{"params": [zero]}], weakref.proxy(optimizer)
        if optimizer.loss_scale is None:
            optimizer._begin_scaling(scaler.get_scale())

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self.steps += 1
        return self._optimizer.step(*args, **kwargs)


def _scale(scale: Method, scaler: GradScaler, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (ledger := _in_backward_of.get()) is None:
        return scale(scaler, outputs, *args, **kwargs)
    if scaler.is_enabled() and ledger.mechanism.loss_scale is None:
        raise _ScalerInLoss(scaler)
    return outputs


def _unscale(unscale: Method, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return unscale(scaler, _stand_in_for(optimizer, scaler) or optimizer, *args, **kwargs)


def _step(step: Method, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not (stand_in := _stand_in_for(optimizer, scaler)):
        return step(scaler, optimizer, *args, **kwargs)
    steps_before = stand_in.steps
    result = step(scaler, stand_in, *args, **kwargs)
    if stand_in.steps == steps_before:
        raise unsupported("torch", "GradScaler.step", "it skipped a step on finite gradients")
    return result


def _stand_in_for(optimizer: Any, scaler: GradScaler) -> ScalerStandIn | None:
    stand_in = getattr(optimizer, "_scaler_stand_in", None)
    if not (scaler.is_enabled() and isinstance(stand_in, ScalerStandIn)):
        return None
    stand_in.represent(optimizer, scaler)
    return stand_in


_PATCH = ScalerPatch({"scale": _scale, "unscale_": _unscale, "step": _step})
