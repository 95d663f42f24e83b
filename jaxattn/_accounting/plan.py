"""`python -m jaxattn plan`: the noise that a target epsilon needs, or the epsilon of some noise."""

import argparse
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxattn._accounting.accountant import NAMES, Accountant
from jaxattn._accounting.calibration import least_noise
from jaxattn._accounting.report import rounded_up
from jaxattn._accounting.target import warn_of_a_large_delta
from jaxattn._core.optional import require_installed
from jaxattn._core.options import check_count, check_delta, check_positive

_BATCH_SIZES, _EPOCHS = (64, 256, 1024, 4096), (1, 3, 10)
_HEADINGS = (
    "batch size",
    "  steps",
    "epochs",
    "noise multiplier",
    "epsilon",
    "noise on the mean",
)


class Row(NamedTuple):
    batch_size: int
    steps: int
    epochs: float
    noise_multiplier: float
    epsilon: float
    noise_on_mean: float  # The noise's standard deviation in each coordinate of the mean gradient.
    accountant: str
    length: str  # As the user gave it, such as "3 epochs".


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--examples", "--dataset-size", type=int, required=True, help="the data set's size")
    add("--delta", type=float, required=True)
    budget = parser.add_mutually_exclusive_group(required=True).add_argument
    budget("--epsilon", type=float, help="find the least noise for this epsilon")
    budget("--noise-multiplier", type=float, help="find the epsilon of this noise")
    add("--batch-sizes", type=int, nargs="+", help="default: 64 256 1024 4096")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=float, nargs="+", default=_EPOCHS, help="default: 1 3 10")
    length("--steps", type=int, nargs="+")
    add("--max-grad-norm", type=float, default=1.0, help="the clip norm (default: 1)")
    add("--accountant", choices=NAMES, default="pld", help="default: pld")
    add("--plot", type=Path, help="save a plot in this file, such as plan.png or plan.svg")


def run(options: argparse.Namespace) -> None:
    """Prints each row as soon as it is known, because calibration takes seconds."""
    _check(options)
    accountant = Accountant(options.accountant)
    print(
        f"DP-SGD with Poisson sampling on {options.examples:,} examples, at delta "
        f'{options.delta:g}, by the "{options.accountant}" accountant.\n\n' + "  ".join(_HEADINGS)
    )
    rows = []
    for row in _rows(options, accountant):
        print(_formatted(row), "*" * (row.accountant != options.accountant), sep="", flush=True)
        rows.append(row)
    print(
        "\nThe noise on the mean is its standard deviation in each coordinate of the mean gradient:"
        f"\nthe noise multiplier times the clip norm of {options.max_grad_norm:g}, over the batch "
        "size."
    )
    if any(row.accountant != options.accountant for row in rows):
        print('* From "rdp", because the tighter accountant is unreliable at so small a delta.')
    if options.plot:
        _plot(rows, options)
        print(f"Saved {options.plot}")


def _check(options: argparse.Namespace) -> None:
    check_count("--examples", options.examples)
    check_delta("--delta", options.delta)
    for name in ("epsilon", "noise_multiplier", "max_grad_norm"):
        if (value := getattr(options, name)) is not None:
            check_positive(f"--{name.replace('_', '-')}", value)
    for length in options.steps or options.epochs:
        check_positive("--steps" if options.steps else "--epochs", length)
    for size in options.batch_sizes or ():
        if check_count("--batch-sizes", size) > options.examples:
            raise ValueError(f"a batch size of {size:,} exceeds the {options.examples:,} examples")
    if path := options.plot:
        require_installed("matplotlib", cause="--plot needs Matplotlib", extra="dp")
        from matplotlib.backend_bases import FigureCanvasBase

        if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot needs a suffix such as .png, .svg or .pdf, got {path}")
        if not path.parent.is_dir():
            raise ValueError(f"cannot save the plot, because there is no folder {path.parent}")
    warn_of_a_large_delta("--delta", options.delta, options.examples, stacklevel=1)


def _rows(options: argparse.Namespace, accountant: Accountant) -> Iterator[Row]:
    examples, delta = options.examples, options.delta
    sizes = options.batch_sizes or sorted({min(size, examples) for size in _BATCH_SIZES})
    for size, length in itertools.product(sizes, options.steps or options.epochs):
        rate = size / examples
        # The trainers and data loaders round an epoch up to whole batches.
        steps = length if options.steps else math.ceil(length * math.ceil(examples / size))
        noise = options.noise_multiplier
        if noise is None:
            # Epsilon is computed for the rounded multiplier, which is the one that users will copy.
            least = least_noise(accountant.bound_of, options.epsilon, delta, rate, steps)
            noise = rounded_up(least, digits=4)
        epsilon, name = accountant.bound_of([(noise, rate, steps)], delta)
        label = f"{length:g} {'step' if options.steps else 'epoch'}{'s' * (length != 1)}"
        on_mean = noise * options.max_grad_norm / size
        yield Row(size, steps, steps * rate, noise, epsilon, on_mean, name, label)


def _formatted(row: Row) -> str:
    cells = (
        f"{row.batch_size:,}",
        f"{row.steps:,}",
        f"{row.epochs:.3g}",
        f"{row.noise_multiplier:g}",
        f"{rounded_up(row.epsilon, digits=3):g}",
        f"{row.noise_on_mean:.2e}",
    )
    return "  ".join(x.rjust(len(heading)) for x, heading in zip(cells, _HEADINGS, strict=True))


def _plot(rows: Sequence[Row], options: argparse.Namespace) -> None:
    """Plots the noise or epsilon against the batch size, with a line for each training length."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for length in dict.fromkeys(row.length for row in rows):
        line = sorted(row for row in rows if row.length == length)
        heights = [row.noise_on_mean if options.epsilon else row.epsilon for row in line]
        axes.plot([row.batch_size for row in line], heights, marker="o", label=length)
    if options.epsilon:
        given = f"epsilon {options.epsilon:g}"
        axes.set(yscale="log", ylabel="noise on the mean gradient")
    else:
        given = f"noise multiplier {options.noise_multiplier:g}"
        axes.set(ylabel="epsilon")
    title = f"{options.examples:,} examples, {given}, delta {options.delta:g}"
    axes.set(xscale="log", xlabel="batch size", title=title)
    sizes = sorted({row.batch_size for row in rows})
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xticks([], minor=True)
    axes.legend()
    figure.savefig(options.plot)
