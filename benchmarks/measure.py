"""The measurements of time and memory that all the benchmarks share."""

import ctypes
import gc
import random
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple


class Ratio(NamedTuple):
    """A ratio of two times: its median over the rounds, and its lower and upper quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, times: list[float], baseline: list[float]) -> "Ratio":
        ratios = [t / b for t, b in zip(times, baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return cls(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


def seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def raised(error: Exception) -> str:
    """Describes a contender's exception in one cell of a table."""
    first_line = str(error).strip().partition("\n")[0]
    return f"raises {type(error).__name__}: {first_line[:160]}"


def take_turns(
    steps: Mapping[str, Callable[[], Any]], rounds: int, pause: float = 0
) -> dict[str, list[float]]:
    """Times the steps in a new order each round, so that no step always follows the same one."""
    order, shuffler = list(steps), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            time.sleep(pause)
            times[name].append(seconds(steps[name]))
    return times


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces a file atomically, so that a killed run leaves the earlier results intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.replace(path)


def resident_megabytes(field: str = "VmRSS") -> float:
    """Returns the process's resident size, on Linux. The field VmHWM is its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def peak_megabytes(step: Callable[[], Any]) -> float:
    """Returns how far the process rises above its present size during a step."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Reuse of freed memory would not show in the size.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_megabytes()
    step()
    return resident_megabytes("VmHWM") - before


class _MallocInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def peak_allocated_megabytes(step: Callable[[], Any]) -> float:
    """Returns the peak of a step's heap, by sampling glibc's counts.

    Below 100 MB this is more precise than the process's size, which includes freed memory.
    """
    info, done = ctypes.CDLL(None).mallinfo2, threading.Event()
    info.restype = _MallocInfo

    def allocated() -> int:
        counts = info().counts
        return counts[4] + counts[7]  # Mapped, and in use within the arenas.

    def watch() -> None:
        while not done.wait(1e-3):
            samples.append(allocated())

    gc.collect()  # JAX frees what it lent to torch at its next call or collection.
    samples = [allocated()]
    (watcher := threading.Thread(target=watch)).start()
    try:
        results = step()
        samples.append(allocated())
        del results
    finally:
        done.set()
        watcher.join()
    return (max(samples) - samples[0]) / 1e6
