"""Keeps DPO's reference pass from affecting other pairs, or changing which weights train."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torch_bridge._compat import trainers
from torch_bridge._compat.hooks import replacing
from torch_bridge._per_sample.for_engine import ModelState
from torch_bridge.dp._trainer import trl_losses


@contextlib.contextmanager
def restoring_state(model: torch.nn.Module | None) -> Iterator[None]:
    """Undoes what a forward pass stores in the model, such as dynamic RoPE's longest length."""
    if model is None:
        yield
        return
    state = ModelState(list(model.modules()))
    try:
        state.lend_copies()
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def keeping_frozen(trainer: Any) -> Iterator[None]:
    """Freezes parameters again on exit, because PEFT unfreezes an adapter when it switches back."""
    switches = trl_losses.is_dpo(trainer) and trl_losses.reference_model(trainer) is None
    frozen = [p for p in trainer.model.parameters() if not p.requires_grad] if switches else []
    try:
        yield
    finally:
        for p in frozen:
            if p.requires_grad:
                p.requires_grad = False


@contextlib.contextmanager
def precomputing_alone(trainer: Any) -> Iterator[None]:
    """Isolates the pairs while TRL precomputes reference log-probabilities, in batches of one."""
    compute = trainer.compute_ref_log_probs

    def alone(model: torch.nn.Module, inputs: Any) -> Any:
        with restoring_state(model):
            return compute(model, inputs)

    with (
        replacing("trl", (trainer, "compute_ref_log_probs", alone)),
        trainers.with_cache_key(trainer, "each pair alone"),  # Other runs cache batched values.
    ):
        yield
