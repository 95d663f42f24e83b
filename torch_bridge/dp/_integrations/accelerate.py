"""Lets `accelerator.prepare` come before or after `make_private`.

Accelerate's wrappers would hide `optimizer.backward`, and shard batches that are already each
process's share. It returns an object that says it is prepared as it is, so the private optimizer
and loader say so, and do what the wrappers would have done. Accelerate is imported only once one of
its objects has appeared.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils import data

from torch_bridge.dp._sampling.loader_settings import settings_of

_FLOAT16_LOSS_SCALE = 2.0**16  # GradScaler's default.


def _state_module() -> Any:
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


class _Unprepared(data.DataLoader[Any]):
    """A plain loader that stands for one that Accelerate had prepared."""


def unprepared_loader(loader: Any) -> Any:
    """For a prepared loader, a plain one whose batch spans all processes and accumulation steps."""
    if not hasattr(loader, "base_dataloader") or isinstance(loader.dataset, data.IterableDataset):
        return loader
    from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler

    batches = loader.batch_sampler
    batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
    if type(batches) is not data.BatchSampler:
        return loader  # The engine refuses it by name.
    if isinstance(sampler := batches.sampler, SeedableRandomSampler):
        sampler = data.RandomSampler(loader.dataset, sampler.replacement, sampler.num_samples)
    return _Unprepared(
        loader.dataset,
        batch_size=loader.total_batch_size * loader.gradient_state.num_steps,
        sampler=sampler,
        drop_last=batches.drop_last,
        **settings_of(loader),
    )


def unprepared_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer within an `AcceleratedOptimizer`, and any other as it is."""
    module = sys.modules.get("accelerate.optimizer")
    if not (module and isinstance(optimizer, module.AcceleratedOptimizer)):
        return optimizer
    refuse_other_parallelism(optimizer.accelerator_state)
    return optimizer.optimizer


def replace_within(prepared: Any, private: "OptimizerSupport") -> None:
    """`accelerator.save_state` saves the optimizer that it prepared, which must hold the budget."""
    if unprepared_optimizer(prepared) is not prepared:
        prepared.optimizer, prepared.scaler = private, None
        private._join_accelerate()


class OptimizerSupport:
    """The members of `AcceleratedOptimizer` that Accelerate and Trainer use."""

    original_optimizer: Any
    loss_scale: float | None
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
        if module := _state_module():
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


class LoaderSupport:
    """Once prepared, yields each batch on the device, in a part for each accumulation step."""

    original: data.DataLoader[Any]
    _prepared = False
    _loader_of_parts: data.DataLoader[Any] | None = None

    @property
    def _is_accelerate_prepared(self) -> bool:
        self._prepared = True  # Only `accelerator.prepare` asks.
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def accumulation_steps(self) -> int | None:
        """None unless this loader, or the one that it was made from, has been prepared."""
        prepared = self._prepared or isinstance(self.original, _Unprepared)
        return (
            module.GradientState().num_steps if prepared and (module := _state_module()) else None
        )

    def parts_on_device(self: Any, count: int) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        refuse_other_parallelism(state := _state_module().AcceleratorState())
        if self._loader_of_parts is None:  # It is kept for its persistent workers.
            parts = _SplitBatches(self.batch_sampler)
            self._loader_of_parts = data.DataLoader(
                self.dataset, batch_sampler=parts, **settings_of(self)
            )
        self._loader_of_parts.batch_sampler.count = count
        skips = self.batch_sampler.skips
        for number, part in enumerate(self._loader_of_parts, 1):
            skips.clear()  # Some scripts call step() only for the last part.
            skips.append(number % count > 0)
            yield send_to_device(part, state.device, non_blocking=self.pin_memory)


class _SplitBatches(data.Sampler[list[int]]):
    """Cuts each batch of indices into `count` parts of nearly equal size."""

    def __init__(self, batches: Any) -> None:
        self._batches, self.count = batches, 1

    def __iter__(self) -> Iterator[list[int]]:
        for indices in self._batches:
            yield from (part.tolist() for part in np.array_split(indices, self.count))
