"""Keeps DPO's pass through the reference from affecting the other pairs, or what is trained."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torch_bridge._compat import trainers
from torch_bridge._compat.hooks import replacing
from torch_bridge._per_sample.for_engine import ModelState
from torch_bridge.dp._trainer import trl_losses


@contextlib.contextmanager
def forgetting(model: torch.nn.Module | None) -> Iterator[None]:
    """Drops what a forward pass stores in the model, as dynamic RoPE does its longest length."""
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
    """When PEFT switches back from the reference, it makes the whole adapter trainable."""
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
    """Surrounds TRL's pass over the training set, which must be given batches of one pair."""
    compute = trainer.compute_ref_log_probs

    def alone(model: torch.nn.Module, inputs: Any) -> Any:
        with forgetting(model):
            return compute(model, inputs)

    with (
        replacing("trl", (trainer, "compute_ref_log_probs", alone)),
        trainers.with_own_cache(trainer, "each pair alone"),  # An ordinary run's came from batches.
    ):
        yield
