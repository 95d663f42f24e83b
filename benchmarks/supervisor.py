"""Runs groups of commands with time limits, and reports their progress to a callback."""

import contextlib
import dataclasses
import enum
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

SKIPPED_STATUS = 77  # The exit status of a command that could check nothing, as in Automake.
GRACE_SECONDS = 5
_POLL_SECONDS = 0.5
_REASON = re.compile(r"^skipped: (.*)$", re.MULTILINE)


class Step(NamedTuple):
    """A command to run."""

    title: str
    command: Sequence[object]
    libraries: tuple[str, ...] = ()  # It is skipped without one of these, or without its program.
    environment: Mapping[str, str] = {}
    essential: bool = False  # Nothing later can work without it, so it may take all the time.
    open_ended: bool = False  # It uses whatever time is left, so running out is no failure.


class Phase(NamedTuple):
    """Steps that run at once. Time that a phase does not use goes to the next.

    If an essential step overruns, the later phases shrink in proportion.
    """

    seconds: float
    steps: list[Step]


class Verdict(enum.StrEnum):
    NOT_RUN = "not run"
    RUNNING = "unfinished"
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "FAILED"


@dataclasses.dataclass
class Job:
    """A step's log file and its result so far."""

    step: Step
    log: Path
    verdict: Verdict = Verdict.NOT_RUN
    detail: str = ""
    seconds: float = 0

    def output(self) -> str:
        return self.log.read_text("utf-8", "replace") if self.log.exists() else ""


def run(plan: list[Phase], folder: Path, watch: Callable[[list[Job]], None]) -> list[Job]:
    """Writes each step's output to a file in `folder`. Commands run in the current directory."""
    phases = [[Job(step, folder / _log_name(step)) for step in phase.steps] for phase in plan]
    jobs = [job for phase in phases for job in phase]
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        job.log.unlink(missing_ok=True)
    later = sum(phase.seconds for phase in plan)
    end = time.monotonic() + later
    try:
        for phase, its_jobs in zip(plan, phases, strict=True):
            share, later = phase.seconds / later, later - phase.seconds
            deadline = end - min(later, (1 - share) * (end - time.monotonic()))
            if any(step.essential for step in phase.steps):
                deadline = end
            _run_phase(its_jobs, deadline, lambda: watch(jobs))
            if any(job.step.essential and job.verdict == Verdict.FAILED for job in its_jobs):
                break
    finally:
        watch(jobs)
    return jobs


def skip(reason: str) -> int:
    """For a step that cannot run here: prints why, and returns the status to exit with."""
    print(f"skipped: {reason}", flush=True)
    return SKIPPED_STATUS


def _log_name(step: Step) -> str:
    return re.sub(r"\W+", "-", step.title.lower()) + ".log"


def _run_phase(jobs: list[Job], deadline: float, watch: Callable[[], None]) -> None:
    start, running = time.monotonic(), []
    try:
        for job in jobs:
            if process := _start(job):
                running.append((job, process))
        while running and time.monotonic() < deadline:
            watch()
            time.sleep(_POLL_SECONDS)
            for job, process in running:
                job.seconds = time.monotonic() - start
                if process.poll() is not None:
                    _judge(job, process.returncode)
                    print(f"{job.step.title}: {job.verdict} ({job.seconds:.0f} s)", flush=True)
            running = [(job, process) for job, process in running if process.returncode is None]
        for job, _ in running:
            job.verdict = Verdict.SKIPPED if job.step.open_ended else Verdict.FAILED
            job.detail = "the time ran out"
    finally:
        _stop([process for _, process in running])


def _start(job: Job) -> subprocess.Popen[bytes] | None:
    command = [str(word) for word in job.step.command]
    missing = [name for name in job.step.libraries if not importlib.util.find_spec(name)]
    if missing := missing + [name for name in command[:1] if not shutil.which(name)]:
        job.verdict, job.detail = Verdict.SKIPPED, f"needs {' and '.join(missing)}"
        return None
    job.verdict = Verdict.RUNNING
    with job.log.open("wb") as log:
        return subprocess.Popen(
            command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **job.step.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )


def _judge(job: Job, status: int) -> None:
    """The exit status alone decides the verdict."""
    if status == 0:
        job.verdict = Verdict.PASSED
    elif status == SKIPPED_STATUS:
        reasons = _REASON.findall(job.output()) or ["none of its tests can run here"]
        job.verdict, job.detail = Verdict.SKIPPED, reasons[-1]
    else:
        job.verdict, job.detail = Verdict.FAILED, f"status {status}"


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Interrupts first, so that pytest still prints its failures."""
    for stop in (signal.SIGINT, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, stop)
        end = time.monotonic() + GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, end - time.monotonic()))
