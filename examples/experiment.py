"""What the private-training examples share: their flags, progress bar, JSON record and plot."""

import argparse
import json
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from matplotlib.figure import Figure
from tqdm import tqdm

T = TypeVar("T")


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return value

    return number


def argument_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser of the flags that all experiments share. Each sets its own defaults."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--epsilon", type=positive(float), default=8.0, help="the budget for the whole run")
    add("--delta", type=positive(float), default=1e-5, help="keep it under 1 / examples")
    add("--epochs", type=positive(int), help="passes over the data, in expectation")
    add("--batch-size", type=positive(int), help="the expected size of a Poisson batch")
    add("--microbatch-size", type=positive(int), help="examples in memory at once")
    add("--learning-rate", type=positive(float), help="for Adam")
    add("--max-grad-norm", type=positive(float), default=1.0, help="the clip norm")
    add("--seed", type=int, help="repeats a run; whoever knows it can remove the noise")
    add("--output", type=Path, default=Path("runs", name), help="folder for the record and plot")
    return parser


class Record:
    """Records a held-out metric against epsilon, and rewrites the JSON and plot at every point."""

    def __init__(self, arguments: argparse.Namespace, metric: str, **facts: Any) -> None:
        self._folder, self._metric, self._start = arguments.output, metric, time.monotonic()
        self._folder.mkdir(parents=True, exist_ok=True)
        settings = vars(arguments) | facts
        settings["seeded"] = settings.pop("seed") is not None  # The seed itself must stay secret.
        self._settings = settings
        self.points: list[dict[str, Any]] = []

    def progress(self, batches: Iterable[T], total: int, description: str) -> Iterable[T]:
        return tqdm(batches, description, total, leave=False, unit="step")

    def add(self, step: int, epsilon: float | None, value: float) -> None:
        """A run without privacy has no `epsilon`, and is plotted against its steps."""
        seconds = round(time.monotonic() - self._start)
        point = {"step": step, "epsilon": epsilon, self._metric: value, "seconds": seconds}
        self.points.append(point)
        spent = "no privacy" if epsilon is None else f"epsilon {epsilon:.2f}"
        tqdm.write(f"step {step}: {spent}, {self._metric} {value:.3f} ({seconds} s)")
        record = {"settings": self._settings, "points": self.points}
        (self._folder / "record.json").write_text(json.dumps(record, indent=2, default=str) + "\n")
        self._plot("step" if epsilon is None else "epsilon")

    def _plot(self, x: str) -> None:
        figure = Figure(figsize=(5, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.plot(*([point[key] for point in self.points] for key in (x, self._metric)), "o-")
        axes.set(
            xlabel=x if x == "step" else f"epsilon, at delta {self._settings['delta']:g}",
            ylabel=f"held-out {self._metric}",
        )
        axes.grid(alpha=0.3)
        figure.savefig(self._folder / "plot.png", dpi=150)
