"""The attention benchmark's results, as a table, as JSON and as a plot."""

import importlib.util
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmark_cases import REQUIRED, SPARE_MEGABYTES
from limits import Share
from measure import Ratio, write_whole

HEADER = (
    f"{'':76}{'ms':>8}{'GFLOP/s':>9}  {'share of':13}{'speed-up':20}{'MB':>6}{'peer MB':>8}  peer"
)


class Row(NamedTuple):
    case: str  # The kind of benchmark case.
    shape: str
    random: bool
    peer: str
    rounds: int
    milliseconds: float
    gflops: float
    share: Share | None
    speed_up: Ratio
    megabytes: float | None
    peer_megabytes: float | None

    def __str__(self) -> str:
        ours, theirs = ("-" if x is None else f"{x:.0f}" for x in self[-2:])
        return (
            f"{self.case:18}{self.shape:58}{self.milliseconds:8.2f}{self.gflops:9.0f}  "
            f"{self.share or ''!s:13}{self.speed_up!s:20}{ours:>6}{theirs:>8}  {self.peer}"
        )

    def as_json(self) -> dict[str, Any]:
        share = self.share._asdict() if self.share else None
        return self._asdict() | {"speed_up": self.speed_up._asdict(), "share": share}


class Failure(NamedTuple):
    case: str
    shape: str
    contender: str
    fault: str

    def __str__(self) -> str:
        return f"{self.case:18}{self.shape:58}{self.contender} {self.fault}"


def against_the_best(rows: list[Row]) -> list[Row]:
    """Returns, for each benchmark case, the row of its fastest peer."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.case, row.shape), []).append(row)
    return [min(group, key=lambda row: row.speed_up.median) for group in groups.values()]


def write_record(rows: list[Row], failures: list[Failure], setting: str, folder: Path) -> None:
    record = {
        "setting": setting,
        "geometric_means": {kind: _mean(x) for kind, x in _best_by_kind(rows).items()},
        "rows": [row.as_json() for row in rows],
        "failures": [failure._asdict() for failure in failures],
    }
    write_whole(folder / "attention.json", json.dumps(record, indent=1) + "\n")


def summarise(rows: list[Row], setting: str, folder: Path) -> None:
    kinds = _best_by_kind(rows)
    print("\nGeometric means of the speed-up over the fastest peer")
    print(f"{'':18}{'named':>8}{'random':>8}{'all':>8}{'required':>10}{'':8}lowest")
    for kind, found in kinds.items():
        print(_summary(kind, found))
    for kind, spare in SPARE_MEGABYTES.items():
        measured = [x for x in kinds.get(kind, []) if x.megabytes is not None]
        if extra := {x.shape: (x.megabytes or 0) - (x.peer_megabytes or 0) for x in measured}:
            shape = max(extra, key=extra.__getitem__)
            verdict = "over" if extra[shape] > spare else "within"
            print(f"{kind} takes {extra[shape]:+.0f} MB on {shape}: {verdict} the {spare} allowed")
    if rows and importlib.util.find_spec("matplotlib"):  # A GPU machine may not have it.
        _plot(kinds, setting, folder / "attention.png")
    print(f"written to {folder}")


def _summary(kind: str, rows: list[Row]) -> str:
    """Returns one line, which says "short" if the named or the random shapes miss the target."""
    groups = [[x for x in rows if not x.random], [x for x in rows if x.random], rows]
    means = "".join(f"{_mean(x):8.2f}" if x else f"{'-':>8}" for x in groups)
    required = REQUIRED.get(kind)
    verdict = "short" if required and any(_mean(x) < required for x in groups if x) else ""
    lowest = min(rows, key=lambda row: row.speed_up.median)
    where = f"{lowest.speed_up} on {lowest.shape}"
    share = f", at {str(lowest.share).strip()}" if lowest.share else ""
    return f"{kind:18}{means}{required or '-':>10} {verdict:7}{where}{share}"


def _best_by_kind(rows: list[Row]) -> dict[str, list[Row]]:
    kinds: dict[str, list[Row]] = {}
    for row in against_the_best(rows):
        kinds.setdefault(row.case, []).append(row)
    return kinds


def _mean(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speed_up.median for row in rows)


def _plot(kinds: dict[str, list[Row]], setting: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for found in kinds.values() for row in found]
    figure = Figure(figsize=(10, 1.2 + 0.17 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for i, row in enumerate(rows):
        median, low, high = row.speed_up
        colour = f"C{list(kinds).index(row.case) % 10}"
        axes.errorbar(median, i, xerr=[[median - low], [high - median]], fmt="o", color=colour)
    axes.set_yticks(range(len(rows)), [f"{row.case}: {row.shape}" for row in rows], fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(ylim=(len(rows), -1), xlabel="speed-up over the fastest peer, with quartiles")
    axes.set_title(setting, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=130)
