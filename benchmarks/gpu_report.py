"""Writes gpu_check.py's results: a report in Markdown, and an archive of logs and JSON files."""

import io
import json
import re
import statistics
import zipfile
from pathlib import Path
from typing import NamedTuple

from measure import write_whole
from supervisor import Job, Verdict

# What the benchmarks write.
RECORDS = ("attention.json", "private_step.json", "families.json", "flex/attention.json")
_PYTEST_SKIP_LINE = re.compile(r"^SKIPPED \[\d+\] (\S+?\.py)\S*: (.*)$", re.MULTILINE)
_OUTPUT_LINES = 200  # The report keeps this many lines from the end of each step's output.


class Report:
    """Rewrites the report and the archive as the run goes, atomically, in case it is killed."""

    def __init__(self, title: str, path: Path, results: Path) -> None:
        self.path, self.archive = path, path.with_name(f"{path.stem}-files.zip")
        self._title, self._results = title, results
        self._text = ""
        self._verdicts: list[Verdict] = []

    def update(self, jobs: list[Job]) -> None:
        self._text = summary(self._title, jobs, self._results) + outputs(jobs)
        verdicts = [job.verdict for job in jobs]
        if verdicts != self._verdicts:  # Compressing more often would disturb a benchmark.
            self._verdicts = verdicts
            self.write_archive()
        write_whole(self.path, self._text)

    def write_archive(self) -> None:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(self.path.name, self._text)
            for file in sorted(self._results.rglob("*")):
                if file.suffix in (".log", ".json", ".png"):
                    archive.write(file, file.relative_to(self._results))
        write_whole(self.archive, content.getvalue())


class Goal(NamedTuple):
    title: str
    target: float
    higher_is_better: bool
    ratios: dict[str, float]  # By shape.

    def row(self) -> str:
        bound = "at least" if self.higher_is_better else "at most"
        cells = "- | 0 | - | not measured"
        if self.ratios:
            sign = 1 if self.higher_is_better else -1
            mean = statistics.geometric_mean(self.ratios.values())
            worst = min(self.ratios, key=lambda shape: sign * self.ratios[shape])
            verdict = "met" if sign * mean >= sign * self.target else "MISSED"
            cells = (
                f"{mean:.2f} | {len(self.ratios)} | {self.ratios[worst]:.2f} on {worst} | {verdict}"
            )
        return f"| {self.title} | {bound} {self.target} | {cells} |"


def goals(folder: Path) -> list[Goal]:
    paths = [folder / name for name in RECORDS]
    records = [json.loads(x.read_text() if x.exists() else "{}") for x in paths]
    attention, steps, families, functions = records
    timed = attention.get("rows", []) + functions.get("rows", [])

    def speed_ups(case: str, peer: str = "") -> dict[str, float]:
        """Returns each shape's speed-up over the fastest peer that has `peer` in its name."""
        rows = [x for x in timed if x["case"] == case and peer in x["peer"]]
        rows.sort(key=lambda row: -row["speed_up"]["median"])  # A shape's last row counts.
        return {row["shape"]: row["speed_up"]["median"] for row in rows}

    flash, cudnn = speed_ups("replayed", "flash"), speed_ups("replayed", "cuDNN")
    mapped = speed_ups("replayed vmap")
    scores, masks = (
        {shape: 1 / x for shape, x in speed_ups(f"flex {kind}_mod").items()}
        for kind in ("score", "mask")
    )
    private, compiled = (
        {shape: x[name]["ratio"]["median"] for shape, x in steps.items()}
        for name in ("clipped_grad_sum", "compiled")
    )
    large = {x: private.pop(x) for x in steps if x.endswith("large vocabulary")}
    return [
        Goal("Speed of bfloat16 attention, over torch's FlashAttention-2", 0.9, True, flash),
        Goal("The same, over cuDNN", 0.5, True, cudnn),
        Goal("The same under `vmap(grad)`, over the faster of the two", 1.5, True, mapped),
        Goal("Time of a private bfloat16 GPT-2 step, over an ordinary one", 1.4, False, private),
        Goal("The same with a large vocabulary", 1.1, False, large),
        Goal("The same with a compiled loss", 1.1, False, compiled),
        Goal("Speed of the Hopper kernels, over the portable ones", 1.0, True, families),
        Goal("Time with a `score_mod`, over our plain attention", 1.6, False, scores),
        Goal("Time with a `mask_mod`, over our built-in option", 1.4, False, masks),
        Goal("Speed with either, over compiled FlexAttention", 0.9, True, speed_ups("flex")),
    ]


def passed(jobs: list[Job]) -> bool:
    return all(job.verdict in (Verdict.PASSED, Verdict.SKIPPED) for job in jobs)


def summary(title: str, jobs: list[Job], folder: Path) -> str:
    verdicts = [job.verdict for job in jobs]
    counts = ", ".join(f"{verdicts.count(x)} {x}" for x in Verdict if x in verdicts)
    lines = [f"# {title}", "", f"Steps: {counts}.", "", "| Step | Result | Seconds |"]
    lines += ["|---|---|---|"]
    for job in jobs:
        result = f"{job.verdict}: {job.detail}" if job.detail else job.verdict
        lines.append(f"| {job.step.title} | {result} | {job.seconds:.0f} |")
    lines += ["", "## Speed goals", ""]
    lines += ["| Ratio | Goal | Geometric mean | Shapes | Worst | Result |", "|---" * 6 + "|"]
    lines += [goal.row() for goal in goals(folder)]
    lines += ["", "## Skipped", "", *(_skipped(jobs) or ["Nothing."])]
    return "\n".join(lines) + "\n"


def outputs(jobs: list[Job]) -> str:
    lines = []
    for job in jobs:
        if last := job.output().splitlines()[-_OUTPUT_LINES:]:
            lines += ["", f"## {job.step.title}", "", "```", *last, "```"]
    return "\n".join(lines) + "\n"


def _skipped(jobs: list[Job]) -> list[str]:
    lines = []
    for job in jobs:
        files: dict[str, set[str]] = {}
        for path, reason in _PYTEST_SKIP_LINE.findall(job.output()):
            reason = re.sub(r"could not import '(\w+).*", r"needs \1", reason)
            files.setdefault(reason, set()).add(Path(path).name)
        reasons = [f"{reason} ({', '.join(sorted(x))})" for reason, x in files.items()]
        if job.verdict == Verdict.SKIPPED and not reasons:
            reasons = [job.detail]
        lines += [f"- {job.step.title}: {reason}" for reason in reasons]
    return lines
