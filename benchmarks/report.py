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
    f"{'':76}{'ms':>8}{'GFLOP/s':>9}  {'share of':23}{'speed-up':20}{'MB':>17}{'peer MB':>17}  peer"
)


class Row(NamedTuple):
    """Our results on one benchmark case, against one peer."""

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
    # The least and the most, if the heap was measured more than once.
    megabytes_range: tuple[float, float] | None = None
    peer_megabytes_range: tuple[float, float] | None = None

    def __str__(self) -> str:
        ours = _heap(self.megabytes, self.megabytes_range)
        theirs = _heap(self.peer_megabytes, self.peer_megabytes_range)
        return (
            f"{self.case:18}{self.shape:58}{self.milliseconds:8.2f}{self.gflops:9.0f}  "
            f"{self.share or ''!s:23}{self.speed_up!s:20}{ours:>17}{theirs:>17}  {self.peer}"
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
        "geometric_means": {kind: _mean(x).median for kind, x in _best_by_kind(rows).items()},
        "rows": [row.as_json() for row in rows],
        "failures": [failure._asdict() for failure in failures],
    }
    write_whole(folder / "attention.json", json.dumps(record, indent=1) + "\n")


def summarise(rows: list[Row], setting: str, folder: Path) -> None:
    kinds = _best_by_kind(rows)
    print("\nGeometric means of the speed-up over the fastest peer, and of its quartiles")
    print(f"{'':18}{'named':>14}{'random':>14}{'all':>14}{'required':>10}{'':8}lowest")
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
    """Returns two lines. They say "short" if the named or the random shapes miss the target."""
    groups = [[x for x in rows if not x.random], [x for x in rows if x.random], rows]
    means = [_mean(x) if x else None for x in groups]
    medians = "".join((f"{x.median:.2f}" if x else "-").rjust(14) for x in means)
    quartiles = "".join((f"({x.low:.2f}-{x.high:.2f})" if x else "").rjust(14) for x in means)
    required = REQUIRED.get(kind)
    verdict = "short" if required and any(x.median < required for x in means if x) else ""
    lowest = min(rows, key=lambda row: row.speed_up.median)
    where = f"{lowest.speed_up} on {lowest.shape}"
    share = f", at {str(lowest.share).strip()}" if lowest.share else ""
    return f"{kind:18}{medians}{required or '-':>10} {verdict:7}{where}{share}\n{'':18}{quartiles}"


def _best_by_kind(rows: list[Row]) -> dict[str, list[Row]]:
    kinds: dict[str, list[Row]] = {}
    for row in against_the_best(rows):
        kinds.setdefault(row.case, []).append(row)
    return kinds


def _mean(rows: list[Row]) -> Ratio:
    """Returns the geometric means of the rows' medians and of their two quartiles."""
    return Ratio(*map(statistics.geometric_mean, zip(*(x.speed_up for x in rows), strict=True)))


def _heap(megabytes: float | None, extremes: tuple[float, float] | None) -> str:
    spread = f" ({extremes[0]:.0f}-{extremes[1]:.0f})" if extremes else ""
    return "-" if megabytes is None else f"{megabytes:.0f}{spread}"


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
