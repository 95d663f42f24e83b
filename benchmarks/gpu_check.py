"""Runs everything that needs a GPU within a fixed time, and writes one report."""

import argparse
import concurrent.futures
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GRACE_SECONDS = 5
REPORT_LINES = 250  # Of each step's output.


class Step(NamedTuple):
    title: str
    command: list[str]
    seconds: float
    environment: tuple[tuple[str, str], ...] = ()


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


def phases() -> list[list[Step]]:
    """The steps of a phase run at once. The limits leave the build a minute of the eight."""
    python = sys.executable
    check = [python, "-m", "jaxattn", "check", "--implementation", "cuda"]
    workers = min(12, os.cpu_count() or 1)
    # Other versions' deprecation warnings are not what this run is about.
    tests = [
        python,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-q",
        f"-n{workers}",
        "--tb=short",
        "-o",
        "filterwarnings=",
    ]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    flags = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=attention_"]
    # XLA's own allocator would hide an overrun inside its pool.
    unpooled = (
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
        ("XLA_FLAGS", "--xla_gpu_autotune_level=0"),
    )
    sanitized = [
        Step(
            f"compute-sanitizer {tool}", [sanitizer, "--tool", tool, *flags, *check], 230, unpooled
        )
        for tool in ("memcheck", "racecheck", "synccheck")
    ]
    return [
        [
            Step("card", ["nvidia-smi"], 60),
            Step("info", [python, "-m", "jaxattn", "info"], 60),
            Step("check", check, 60),
        ],
        [Step("tests", tests, 230), *sanitized],
        [
            Step(
                "benchmark", [python, "benchmarks/attention.py", "--device=cuda", "--rounds=7"], 115
            )
        ],
    ]


def run(step: Step) -> Outcome:
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    start = time.monotonic()
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment | dict(step.environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return Outcome(step.title, "FAILED to start", 0, str(error))
    try:
        output, _ = process.communicate(timeout=step.seconds)
        verdict = f"FAILED with status {process.returncode}" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        # Interrupted, pytest still prints its failures. The children hold the pipe too.
        for stop in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(GRACE_SECONDS)
        output, _ = process.communicate()
        verdict = "FAILED to finish in time"
    return Outcome(step.title, verdict, time.monotonic() - start, output)


def report(outcomes: list[Outcome]) -> str:
    lines = ["# GPU check", "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {o.title} | {o.verdict} | {o.seconds:.0f} |" for o in outcomes]
    for outcome in outcomes:
        lines += [
            "",
            f"## {outcome.title}",
            "",
            "```",
            *outcome.output.splitlines()[-REPORT_LINES:],
            "```",
        ]
    return "\n".join(lines) + "\n"


def run_all(plan: list[list[Step]], path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    for phase in plan:
        with concurrent.futures.ThreadPoolExecutor(len(phase)) as pool:
            for outcome in pool.map(run, phase):
                print(f"{outcome.title}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
                outcomes.append(outcome)
                path.write_text(report(outcomes))
        if any("cuda: missing" in outcome.output for outcome in outcomes):
            print("the cuda back end is missing, so nothing else was run")
            break
    print(f"report: {path}")
    return all(outcome.verdict == "passed" for outcome in outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, required=True)
    sys.exit(0 if run_all(phases(), parser.parse_args().report) else 1)
