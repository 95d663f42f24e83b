"""The attention benchmark's results, as a table, as JSON and as a plot."""

import importlib.util
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from measure import Ratio

HEADER = f"{'':50}{'ms':>8}{'GFLOP/s':>9}  {'speed-up':20}{'MB':>6}{'peer MB':>8}  peer"


class Row(NamedTuple):
    contest: str
    shape: str
    peer: str
    rounds: int
    milliseconds: float
    gflops: float
    speed_up: Ratio
    megabytes: float | None
    peer_megabytes: float | None

    def __str__(self) -> str:
        ours, theirs = ("-" if x is None else f"{x:.0f}" for x in self[-2:])
        return (
            f"{self.contest:20}{self.shape:30}{self.milliseconds:8.2f}{self.gflops:9.0f}  "
            f"{self.speed_up!s:20}{ours:>6}{theirs:>8}  {self.peer}"
        )


def against_the_best(rows: list[Row]) -> list[Row]:
    """One row for each contest and shape."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.contest, row.shape), []).append(row)
    return [min(group, key=lambda row: row.speed_up.median) for group in groups.values()]


def write(rows: list[Row], setting: str, folder: Path) -> None:
    contests: dict[str, list[Row]] = {}
    for row in against_the_best(rows):
        contests.setdefault(row.contest, []).append(row)
    means = {}
    print("\nAgainst the fastest peer")
    for title, found in contests.items():
        means[title] = statistics.geometric_mean(row.speed_up.median for row in found)
        lost = ", ".join(row.shape for row in found if row.speed_up.median < 1) or "no shape"
        print(f"  {title:20}geometric mean {means[title]:5.2f}; under 1 on {lost}")
    folder.mkdir(parents=True, exist_ok=True)
    listed = [row._asdict() | {"speed_up": row.speed_up._asdict()} for row in rows]
    record = {"setting": setting, "geometric_means": means, "rows": listed}
    (folder / "attention.json").write_text(json.dumps(record, indent=1) + "\n")
    if importlib.util.find_spec("matplotlib"):  # A GPU machine may have no way to install it.
        _plot(contests, setting, folder / "attention.png")
    print(f"written to {folder}")


def _plot(contests: dict[str, list[Row]], setting: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for found in contests.values() for row in found]
    figure = Figure(figsize=(8, 1.2 + 0.17 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for i, row in enumerate(rows):
        median, low, high = row.speed_up
        colour = f"C{list(contests).index(row.contest) % 10}"
        axes.errorbar(median, i, xerr=[[median - low], [high - median]], fmt="o", color=colour)
    axes.set_yticks(range(len(rows)), [f"{row.contest}: {row.shape}" for row in rows], fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(ylim=(len(rows), -1), xlabel="speed-up over the fastest peer, with quartiles")
    axes.set_title(setting, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=130)
