"""Lets `accelerator.prepare` come before or after `make_private`.

Accelerate's wrappers would hide `optimizer.backward`, and shard batches that are already each
process's share. It returns an object that says it is prepared as it is, so the private optimizer
and loader say so, and do what the wrappers would have done. Accelerate is imported only once one of
its objects has appeared.
"""

import sys
from typing import Any

from torch_bridge.dp._optimizer import PrivateOptimizer

_FLOAT16_LOSS_SCALE = 2.0**16  # GradScaler's default.


def state_module() -> Any:
    """The `accelerate.state` module if an `Accelerator` has been made, and otherwise None."""
    module = sys.modules.get("accelerate.state")
    return module if module and module.is_initialized() else None


def refuse_other_parallelism(state: Any) -> None:
    """Raises unless this `AcceleratorState` is one process, or plain data parallelism."""
    kind = state.distributed_type.value
    layout = getattr(state, "parallelism_config", None)
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"):
        fault = kind
    elif layout is not None and layout.total_size != layout.dp_replicate_size:
        fault = "parallelism_config"
    elif state.mixed_precision == "fp8":
        raise ValueError("fp8 scales each example by the others' values; use bf16 for privacy")
    else:
        return
    raise ValueError(
        f"private training cannot run under Accelerate's {fault}, which combines gradients before "
        "they can be clipped; configure plain data parallelism, with one process for each device"
    )


def unprepared_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer within an `AcceleratedOptimizer`, and any other as it is."""
    module = sys.modules.get("accelerate.optimizer")
    if not (module and isinstance(optimizer, module.AcceleratedOptimizer)):
        return optimizer
    refuse_other_parallelism(optimizer.accelerator_state)
    return optimizer.optimizer


def replace_within(prepared: Any, private: "AccelerateAdapter") -> None:
    """`accelerator.save_state` saves the optimizer that it prepared, which must hold the budget."""
    if unprepared_optimizer(prepared) is not prepared:
        prepared.optimizer, prepared.scaler = private, None
        private._join_accelerate()


class AccelerateAdapter(PrivateOptimizer):
    """The members of `AcceleratedOptimizer` that Accelerate and Trainer use."""

    step_was_skipped = False  # An example that overflows is repeated at a lower scale.

    @property
    def _is_accelerate_prepared(self) -> bool:
        self._join_accelerate()
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _join_accelerate(self) -> None:
        """Takes over from Accelerate's gradient scaler, which only its own wrapper would use."""
        if module := state_module():
            refuse_other_parallelism(state := module.AcceleratorState())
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
