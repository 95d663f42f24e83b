"""Lets `accelerator.prepare` come before or after `make_private`.

Accelerate's wrappers would hide `optimizer.backward`, and shard batches that are already each
process's share. Accelerate does not wrap an object that is marked as prepared, so the private
optimizer and loader carry that mark, and do the wrappers' work themselves. Accelerate is imported
only once one of its objects has appeared.
"""

from typing import Any

from torch_bridge._compat import accelerate
from torch_bridge._compat.hooks import member
from torch_bridge.dp._optimizer import PrivateOptimizer

_FLOAT16_LOSS_SCALE = 2.0**16  # GradScaler's default.


def refuse_other_parallelism(state: Any) -> None:
    """Raises unless this `AcceleratorState` is one process, or plain data parallelism."""
    kind = state.distributed_type.value
    layout = member("accelerate", state, "parallelism_config")
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"):
        fault = kind
    elif layout is not None and layout.total_size != layout.dp_replicate_size:
        fault = "parallelism_config"
    elif state.mixed_precision == "fp8":
        raise ValueError(
            "fp8 scales each example by the others' values, so clipping would not bound an "
            "example's influence; use bf16"
        )
    else:
        return
    raise ValueError(
        f"private training cannot run under Accelerate's {fault}, which combines gradients before "
        "they can be clipped; configure plain data parallelism, with one process for each device"
    )


def unprepared_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer within an `AcceleratedOptimizer`, and any other as it is."""
    if not accelerate.is_wrapper(optimizer):
        return optimizer
    if state := accelerate.state():
        refuse_other_parallelism(state)
    return accelerate.wrapped_optimizer(optimizer)


def replace_within(prepared: Any, private: "AccelerateAdapter") -> None:
    """`accelerator.save_state` saves the optimizer that it prepared, which must hold the budget."""
    if accelerate.is_wrapper(prepared):
        accelerate.replace_wrapped_optimizer(prepared, private)
        private._join_accelerate()


class AccelerateAdapter(PrivateOptimizer):
    """The members of `AcceleratedOptimizer` that Accelerate and Trainer use."""

    step_was_skipped = False  # An example that overflows is repeated at a lower scale.

    _is_accelerate_prepared = accelerate.prepared_mark(lambda self: self._join_accelerate())

    def state_dict(self) -> dict[str, Any]:
        accelerate.require_mark_honoured()  # A wrapper that ignores the mark begins with this call.
        return super().state_dict()

    def _check_frameworks(self) -> None:
        accelerate.require_mark_honoured()
        super()._check_frameworks()

    def _join_accelerate(self) -> None:
        """Takes over from Accelerate's gradient scaler, which only its own wrapper would use."""
        if state := accelerate.state():
            refuse_other_parallelism(state)
            if state.mixed_precision == "fp16" and self.loss_scale is None:
                self.loss_scale = _FLOAT16_LOSS_SCALE

    @property
    def optimizer(self) -> Any:
        return self.original_optimizer

    def train(self) -> None:
        """Schedule-free optimizers have a training mode and an evaluation mode."""
        getattr(self.original_optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.original_optimizer, "eval", lambda: None)()
