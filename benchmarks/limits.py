"""The processor's peak arithmetic and memory bandwidth, measured, and a call's share of them."""

import concurrent.futures
import ctypes
import functools
import os
import platform
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measure import Ratio, seconds

_FLOPS = 2 * 10**9  # Of one thread's turn.
_BYTES = 2**29  # Far more than any cache holds.
_TURNS = 7


class Share(NamedTuple):
    """A call's rate as a fraction of a limit: the median over the rounds, and its quartiles."""

    fraction: float
    of: str  # "peak" or "memory".
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.fraction:4.0%} ({100 * self.low:.0f}-{100 * self.high:.0f}) {self.of}"


class Limits(NamedTuple):
    """The rates that each turn of the measurement reached. The best of them is the limit."""

    flops_per_second: list[float]
    bytes_per_second: list[float]

    def share(self, flops: float, bytes_moved: float, durations: list[float]) -> Share:
        """Returns the share of the nearer limit. Operands that stay in a cache can exceed 100%."""
        least_seconds, limit = max(
            (flops / max(self.flops_per_second), "peak"),
            (bytes_moved / max(self.bytes_per_second), "memory"),
        )
        median, low, high = Ratio.of([least_seconds] * len(durations), durations)
        return Share(median, limit, low, high)

    def __str__(self) -> str:
        gflops, gigabytes = (f"{max(x) / 1e9:.0f} (worst turn {min(x) / 1e9:.0f})" for x in self)
        return f"peak {gflops} GFLOP/s, memory {gigabytes} GB/s"


@functools.cache
def measure(threads: int) -> Limits:
    """Runs each loop in limits.cc a few times, on all threads at once.

    Arithmetic is timed in each thread's CPU time. On the wall clock, a moment in which two threads
    share a core would halve the peak. All cores share the memory, so it needs the wall clock.
    """
    loops = _compile()
    parts = np.array_split(np.ones(_BYTES, np.uint8), threads)

    def flops_per_second(_: Any) -> float:
        start = time.thread_time()
        loops.multiply_add(ctypes.c_int64(_FLOPS), ctypes.c_float(0.5))
        return _FLOPS / (time.thread_time() - start)

    def read(part: Any) -> None:
        loops.read_memory(ctypes.c_void_p(part.ctypes.data), ctypes.c_int64(part.size))

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        arithmetic = [sum(pool.map(flops_per_second, parts)) for _ in range(_TURNS)]
        memory = [_BYTES / seconds(lambda: list(pool.map(read, parts))) for _ in range(_TURNS)]
    return Limits(arithmetic, memory)


def _compile() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".cc")
    target = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-std=c++17", "-O2", "-ffp-contract=fast", target, "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        command = [os.environ.get("CXX", "c++"), *flags, f"-I{source.parents[1]}", str(source)]
        subprocess.run([*command, "-o", library], check=True)
        return ctypes.CDLL(library)
