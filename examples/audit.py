"""Audits a private training run with gradient canaries, and plots a lower bound on its epsilon.

A small transformer trains on scikit-learn's digits, which are those of Alpaydin and Kaynak. A coin
decides which canaries train beside them, and an attacker who sees only the weights guesses the
coins. The statistics are jax-privacy's. docs/audit.md explains the method.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from experiment import positive
from jax_privacy import auditing
from matplotlib.figure import Figure
from sklearn import datasets
from torch import nn
from torch.utils import data

import torch_bridge

DELTAS = (1e-5, 1e-2)  # The guarantee holds at every delta, and a large one is easier to measure.
SIGNIFICANCE = 0.05  # The chance that any bound of a run is above the true epsilon.
CLIP_NORM = 0.5  # Not 1, so that the audit notices if the noise is not scaled by it.
CANARY_NORM = 100 * CLIP_NORM
HELD_OUT, WIDTH = 360, 32

Batch = Sequence[torch.Tensor]  # Images, labels and canary numbers, which are -1 for real images.


class Bound(NamedTuple):
    """The engine's epsilon after a step, beside the lower bound that the attack measured."""

    step: int
    delta: float
    claimed: float
    measured: float
    accuracy: float


class Canaries(nn.Module):
    """Canary `i` owns one weight of an embedding and one of a linear layer.

    Those layers' gradient norms are found in different ways, and must be clipped together.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        self.table = nn.Embedding.from_pretrained(torch.zeros(side**2, 1), freeze=False)
        self.grid = nn.Linear(side, side, bias=False)
        nn.init.zeros_(self.grid.weight)

    def forward(self, numbers: torch.Tensor) -> torch.Tensor:
        """Returns a loss whose gradient has norm 1, and lies in each canary's own two weights."""
        positions = torch.arange(self.side)
        row, column = (
            (x[:, None] == positions).float() for x in (numbers // self.side, numbers % self.side)
        )
        return -(self.table(numbers)[:, 0] + (self.grid(column) * row).sum(1)) / math.sqrt(2)

    @torch.no_grad()
    def positions(self) -> torch.Tensor:
        """Returns the weights' component along each canary's direction of descent."""
        return (self.table.weight.double().flatten() + self.grid.weight.flatten()) / math.sqrt(2)


class Model(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.canaries = Canaries(side)
        self.classifier = nn.Sequential(
            nn.Linear(16, WIDTH),  # A token is two rows of the image.
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True),
            nn.Flatten(),
            nn.Linear(4 * WIDTH, 10),
        )


def loss_fn(model: Any, batch: Batch) -> torch.Tensor:
    images, labels, numbers = batch
    digit_loss = F.cross_entropy(model.classifier(images), labels, reduction="none")
    canary_loss = CANARY_NORM * model.canaries(numbers.clamp(min=0))
    return torch.where(numbers < 0, digit_loss, canary_loss).mean()


def make_data(members: torch.Tensor) -> tuple[data.TensorDataset, Batch]:
    """Returns a training set of digits and the canaries `members`, and a held-out batch."""
    digits = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = torch.tensor(digits.data[order] / 6 - 0.8, dtype=torch.float32).view(-1, 4, 16)
    labels = torch.tensor(digits.target[order])
    training = data.TensorDataset(
        torch.cat([images[HELD_OUT:], images.new_zeros(len(members), 4, 16)]),
        torch.cat([labels[HELD_OUT:], torch.zeros_like(members)]),
        torch.cat([torch.full_like(labels[HELD_OUT:], -1), members]),
    )
    return training, (images[:HELD_OUT], labels[:HELD_OUT])


def log_likelihood_ratio(moved: torch.Tensor, rate: float, noise: float) -> torch.Tensor:
    """The evidence of one step that a canary is in the data, if the engine does what it claims.

    In units of the clip norm, an absent canary's weights move by Gaussian noise. A present one's
    move by 1 more, in the steps that sample it.
    """
    if_sampled = (moved - 0.5) / noise**2 + math.log(rate)
    return torch.logaddexp(if_sampled, torch.tensor(-rate, dtype=moved.dtype).log1p())


def audit(arguments: argparse.Namespace) -> Iterator[Bound]:
    """Trains, and yields a bound for each delta after each epoch."""
    torch.seed() if arguments.seed is None else torch.manual_seed(arguments.seed)
    model = Model(math.isqrt(arguments.canaries))
    is_member = torch.rand(model.canaries.side**2) < 0.5
    training, held_out = make_data(is_member.nonzero()[:, 0])
    rate, noise = arguments.sample_rate, arguments.noise_multiplier
    # The engine divides by the expected batch size, which the canaries inflate, so the learning
    # rates are per example. They are set so that a sampled canary moves its weights by 1.
    batch_size = math.ceil(rate * len(training))
    groups = [
        {"params": model.canaries.parameters(), "lr": batch_size / CLIP_NORM},
        {"params": model.classifier.parameters(), "lr": batch_size * arguments.learning_rate},
    ]
    engine = torch_bridge.dp.PrivacyEngine(seed=arguments.seed)
    _, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(groups),
        data_loader=data.DataLoader(training, batch_size),
        sample_rate=rate,
        noise_multiplier=noise,
        max_grad_norm=CLIP_NORM,
        microbatch_size=2048,
    )

    scores = torch.zeros(len(is_member), dtype=torch.float64)
    for epoch in range(1, arguments.epochs + 1):
        for batch in loader:
            before = model.canaries.positions()
            optimizer.zero_grad()
            optimizer.backward(loss_fn, batch)
            optimizer.step()
            scores += log_likelihood_ratio(model.canaries.positions() - before, rate, noise)
        accuracy = (model.classifier(held_out[0]).argmax(1) == held_out[1]).float().mean().item()
        auditor = auditing.CanaryScoreAuditor(scores[is_member].numpy(), scores[~is_member].numpy())
        for delta in DELTAS:
            measured = auditor.epsilon_clopper_pearson(
                SIGNIFICANCE / (arguments.epochs * len(DELTAS)),
                delta,
                # Some canaries choose the attacker's threshold, and the others test it.
                threshold_strategy=auditing.Split(threshold_estimation_frac=0.3, seed=0),
            )
            step = epoch * len(loader)
            yield Bound(step, delta, engine.get_epsilon(delta), float(measured), accuracy)


def plot(bounds: list[Bound], path: Path) -> None:
    figure = Figure(figsize=(7, 3), layout="constrained")
    for axes, delta in zip(figure.subplots(1, len(DELTAS)), DELTAS, strict=True):
        steps, _, claimed, measured, _ = zip(*(x for x in bounds if x.delta == delta), strict=True)
        axes.plot(steps, claimed, "-", label="claimed by the engine")
        axes.plot(steps, measured, "o-", label="measured lower bound")
        axes.set(title=f"delta = {delta:g}", xlabel="step", ylabel="epsilon", ylim=0)
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Outlines of letters triple the size.
        figure.savefig(path, metadata={"Date": None})


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, positive(int)
    add("--canaries", type=count, default=160_000, help="rounded down to a square; train on half")
    add("--epochs", type=count, default=6, help="a bound is measured after each")
    add("--sample-rate", type=positive(float), default=0.1, help="each example's chance in a step")
    add("--noise-multiplier", type=positive(float), default=1.5, help="times the clip norm")
    add("--learning-rate", type=positive(float), default=0.015, help="for SGD, per example")
    add("--seed", type=int, help="repeats a run")
    add("--output", type=Path, default=Path("runs/audit"), help="folder for the record and plot")
    arguments = parser.parse_args(words)
    if arguments.canaries < 100:
        parser.error(f"--canaries must be at least 100, got {arguments.canaries}")
    if arguments.sample_rate > 1:
        parser.error(f"--sample-rate must be at most 1, got {arguments.sample_rate}")
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    """Returns 1 if the audit refutes the engine's claim, and otherwise 0."""
    arguments = parse_arguments(words)
    arguments.output.mkdir(parents=True, exist_ok=True)
    bounds = []
    for bound in audit(arguments):
        bounds.append(bound)
        print(
            f"step {bound.step}, delta {bound.delta:g}: epsilon is at least {bound.measured:.2f}, "
            f"and claimed to be at most {bound.claimed:.2f}; accuracy {bound.accuracy:.3f}"
        )
    record = {"settings": vars(arguments), "bounds": [bound._asdict() for bound in bounds]}
    (arguments.output / "record.json").write_text(json.dumps(record, indent=2, default=str) + "\n")
    plot(bounds, arguments.output / "plot.svg")
    is_refuted = any(bound.measured > bound.claimed for bound in bounds)
    print("The claim is REFUTED." if is_refuted else "No lower bound exceeds the claim.")
    return int(is_refuted)


if __name__ == "__main__":
    sys.exit(main())
