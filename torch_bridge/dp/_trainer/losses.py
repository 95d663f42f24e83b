"""Builds the per-example loss: the trainer's own `compute_loss` on a batch of one example."""

from typing import Any

import torch
import transformers

from torch_bridge._compat import trainers
from torch_bridge._compat.hooks import replacing
from torch_bridge._per_sample.for_engine import LossFn, compile_loss
from torch_bridge.dp._trainer import pairs, reference, trl_losses


def example_loss(trainer: Any) -> LossFn:
    """Returns a `loss_fn` in which `compute_loss` sees one process and one accumulation step."""
    as_inputs = pairs.as_trl_batch if trl_losses.takes_pairs(trainer) else dict

    def loss_fn(model: torch.nn.Module, example: Any) -> torch.Tensor:
        inputs, device = as_inputs(example), trainer.args.device
        with (
            replacing("torch_bridge", (trainer, "_computing_losses", True)),
            trainers.no_loss_rescaling(trainer),
            reference.restoring_state(trl_losses.reference_model(trainer)),
            reference.keeping_frozen(trainer),
            trl_losses.on_one_example(trainer),
        ):
            _, count = transformers.Trainer.get_batch_samples(trainer, iter([inputs]), 1, device)
            if isinstance(count, torch.Tensor):
                count = count.clamp(min=1)  # An example without labels has a loss of zero.
            with trainer.compute_loss_context_manager():
                return trainer.compute_loss(model, inputs, num_items_in_batch=count)

    return loss_fn


def compiled_if_asked(loss_fn: LossFn, args: transformers.TrainingArguments) -> LossFn:
    if not args.torch_compile:
        return loss_fn
    backend = args.torch_compile_backend or "inductor"
    return compile_loss(loss_fn, backend=backend, mode=args.torch_compile_mode)
