"""The private training loop of the PyTorch experiments."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from experiment import Record
from torch.utils import data

import torch_bridge

Batch = list[torch.Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_EVALUATIONS = 6


def train_privately(
    arguments: argparse.Namespace,
    model: torch.nn.Module,
    optimizer: Any,
    examples: data.Dataset[Any],
    loss_fn: Callable[[Any, Batch], torch.Tensor],
    held_out: data.Dataset[Any],
    metric: str,
    score: Callable[[Any, Batch], torch.Tensor],
) -> None:
    """Trains with DP-SGD, and records `score` on `held_out` under the name `metric`.

    `score` returns a mean over a batch. The privacy guarantee does not cover `held_out`.
    """
    torch.seed() if arguments.seed is None else torch.manual_seed(arguments.seed)  # For dropout.
    engine = torch_bridge.dp.PrivacyEngine(seed=arguments.seed)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        data_loader=data.DataLoader(examples, arguments.batch_size),
        target_epsilon=arguments.epsilon,
        target_delta=arguments.delta,
        epochs=arguments.epochs,
        max_grad_norm=arguments.max_grad_norm,
        microbatch_size=arguments.microbatch_size,
    )
    steps = arguments.epochs * len(loader)
    facts = {"noise_multiplier": optimizer.noise_multiplier, "sample_rate": 1 / len(loader)}
    record = Record(arguments, metric, examples=len(loader.dataset), **facts)

    @torch.no_grad()
    def evaluate(step: int) -> None:
        model.eval()
        total, count = 0.0, 0
        for batch in data.DataLoader(held_out, arguments.microbatch_size):
            total += score(model, [x.to(DEVICE) for x in batch]).item() * len(batch[0])
            count += len(batch[0])
        record.add(step, engine.get_epsilon(arguments.delta), total / count)
        model.train()

    evaluate(0)
    batches = (batch for _ in range(arguments.epochs) for batch in loader)
    for step, batch in enumerate(record.progress(batches, steps, "training"), 1):
        optimizer.zero_grad()
        optimizer.backward(loss_fn, [x.to(DEVICE) for x in batch])
        optimizer.step()
        if step * _EVALUATIONS // steps > (step - 1) * _EVALUATIONS // steps:
            evaluate(step)
