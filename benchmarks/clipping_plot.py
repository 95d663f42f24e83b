"""The clipping benchmark's plot, which the README shows."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from measure import Ratio

_COLOURS = {"jaxattn": "#1f6fd0", "Opacus, its faster mode": "#e08a1e"}


def plot_costs(ratios: dict[str, dict[str, Ratio]], path: Path) -> None:
    """Draws two bars for each model: our time, and Opacus', over that of an ordinary step.

    Opacus must have been tried on every model, because a missing ratio is drawn as a failure.
    """
    figure = Figure(figsize=(7, 1.2 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for row, found in enumerate(ratios.values()):
        opacus = min((x for name, x in found.items() if name.startswith("Opacus")), default=None)
        bars = zip(_COLOURS.items(), (-0.2, 0.2), (found["clipped_grad_sum"], opacus), strict=True)
        for (label, colour), offset, ratio in bars:
            width, text = (ratio.median, f"{ratio.median:.2f}") if ratio else (0, "fails")
            bar = axes.barh(row + offset, width, 0.38, color=colour, label=None if row else label)
            axes.bar_label(bar, [text], padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(ratios)), list(ratios), fontsize=8)
    axes.set(xlabel="Time of a clipped sum, over that of an ordinary step", xmargin=0.08)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
