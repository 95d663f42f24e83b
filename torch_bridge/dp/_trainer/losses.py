"""An example's loss is what the trainer's own `compute_loss` gives for a batch of it alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from torch_bridge._compat import trainers
from torch_bridge._compat.hooks import replacing
from torch_bridge._per_sample.for_engine import LossFn
from torch_bridge.dp._trainer import sft


@contextlib.contextmanager
def example_loss(trainer: Any) -> Iterator[LossFn]:
    """Gives the loss function, and meanwhile hides the other processes and accumulation steps."""

    def loss_fn(model: torch.nn.Module, example: Any) -> torch.Tensor:
        inputs = dict(example)
        device = trainer.args.device
        _, count = transformers.Trainer.get_batch_samples(trainer, iter([inputs]), 1, device)
        if isinstance(count, torch.Tensor):
            count = count.clamp(min=1)  # An example without labels has a loss of zero.
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, inputs, num_items_in_batch=count)

    with (
        replacing("torch_bridge", (trainer, "_computing_losses", True)),
        trainers.as_the_only_part(trainer),
        sft.one_example_at_a_time(trainer),
    ):
        yield loss_fn
