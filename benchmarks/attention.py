"""Times our attention against torch's and JAX's own, on the GPU if there is one.

A peer is an implementation that we compare with. In each round, ours and the peers take one turn
each, so that noise affects them equally. A speed-up is the median over the rounds of a peer's time
divided by ours, with its quartiles. A peer that raises, or disagrees with us, gets a row that says
so. On a CPU, each row also gives our share of the processor's measured peak or of its memory
bandwidth, whichever share is larger.
"""

import argparse
import functools
import platform
import re
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import benchmark_cases
import jax
import limits
import numpy as np
import report
import torch
from benchmark_cases import BenchmarkCase
from measure import Ratio, peak_allocated_megabytes, raised, seconds, take_turns
from steps import Step

from jaxattn._backends import cpu

OURS = "jaxattn"
_PAUSE = 0.02  # Seconds between turns, for the last contender's threads to stop spinning.
_TURN_SECONDS = 0.01  # On a CPU, a turn repeats a faster call for about this long.
_GPU_CALLS = 5  # The calls of one turn on a GPU.


def as_numpy(x: Any) -> Any:
    return x.float().cpu().numpy() if torch.is_tensor(x) else np.asarray(x, np.float32)


def disagreement(case: BenchmarkCase, found: Any, expected: Any) -> str | None:
    for a, b in zip(map(as_numpy, found), expected, strict=True):
        size, limit = np.linalg.norm(b), 1e-4 if case.shape.dtype == "float32" else 2e-2
        gap = np.linalg.norm(a - b)
        if case.shape.dropout:
            # The masks differ, so only the norms are compared. Without dropout they are 5% smaller.
            gap, limit = abs(np.linalg.norm(a) - size), 1.5e-2
        if not gap <= limit * size:
            return f"disagrees with jaxattn by {gap / size:.1e} of the norm"
    return None


def agreeing_steps(
    case: BenchmarkCase, faults: dict[str, str], first_call: Callable[[str, Step], Any]
) -> dict[str, Step]:
    """Returns our step and those of the peers that agree with it. The others go in `faults`."""
    steps, compared = {OURS: case.ours()}, 0
    expected = [as_numpy(x) for x in first_call(OURS, steps[OURS])]
    for name, make in case.peers.items():
        try:
            found = first_call(name, step := make())
            fault = disagreement(case, found, expected) if case.same_results else None
            compared += 1
        except Exception as error:
            fault = raised(error)
        if fault:
            faults[name] = fault
        else:
            steps[name] = step
    if compared and len(steps) == 1:
        faults[OURS] = "agrees with no peer"
    return steps


def repeated(step: Step, calls: int, device: str) -> None:
    """Makes the calls, and waits for them. On a GPU they queue, as they do in training."""
    if device == "cuda":
        jax.block_until_ready([step() for _ in range(calls)])
        torch.cuda.synchronize()
        return
    for _ in range(calls):
        first, *_rest = step()
        if isinstance(first, jax.Array):
            first.block_until_ready()
        del first, _rest  # Frees the results before the next call allocates its own.


def peak_heap(step: Step) -> float:
    return peak_allocated_megabytes(lambda: jax.block_until_ready(step()))


def run(
    case: BenchmarkCase, options: argparse.Namespace, faults: dict[str, str]
) -> list[report.Row]:
    device, shape = options.device, case.shape
    peaks: dict[str, list[float]] = {}  # Of the heap, in megabytes.
    first_seconds: dict[str, float] = {}

    def first_call(name: str, step: Step) -> Any:
        results: list[Any] = []

        def call() -> None:
            first_seconds[name] = seconds(lambda: results.extend(jax.block_until_ready(step())))

        if device == "cpu" and platform.libc_ver()[0] == "glibc":
            peaks[name] = [peak_allocated_megabytes(call)]
        else:
            call()
        return results

    def turn(name: str, step: Step) -> None:
        try:
            if name not in faults:
                repeated(step, calls, device)
        except Exception as error:  # Several calls in flight may need too much memory.
            faults[name] = raised(error)

    steps = agreeing_steps(case, faults, first_call)
    turns = {name: functools.partial(turn, name, step) for name, step in steps.items()}
    calls, pause, share = _GPU_CALLS, 0.0, None
    if device == "cpu":
        # A tiny call is repeated, so that a turn does not time only the waking of threads.
        calls, pause = 1, _PAUSE
        calls = int(np.clip(_TURN_SECONDS / seconds(turns[OURS]), 1, 100))
    else:
        take_turns(turns, rounds=1)  # The allocator grows to hold the calls in flight.
    round_seconds = sum(first_seconds[name] + pause for name in steps) + 2 * _TURN_SECONDS
    rounds = options.rounds or int(np.clip(options.seconds / round_seconds, 3, 41))
    times = take_turns(turns, rounds, pause)
    ours = times.pop(OURS)
    duration = statistics.median(ours) / calls
    if device == "cpu":
        share = limits.measure(torch.get_num_threads()).share(
            shape.flops, shape.bytes_moved, [x / calls for x in ours]
        )
    for name in peaks.keys() - faults.keys():
        peaks[name] += [peak_heap(steps[name]) for _ in range(options.heap_rounds - 1)]
    medians = {name: statistics.median(x) for name, x in peaks.items()}
    ranges = {name: (min(x), max(x)) for name, x in peaks.items() if len(x) > 1}
    return [
        report.Row(
            case=case.kind,
            shape=str(shape),
            random=shape.random,
            peer=name,
            rounds=rounds,
            milliseconds=1e3 * duration,
            gflops=shape.flops / duration / 1e9,
            share=share,
            speed_up=Ratio.of(theirs, ours),
            megabytes=medians.get(OURS),
            peer_megabytes=medians.get(name),
            megabytes_range=ranges.get(OURS),
            peer_megabytes_range=ranges.get(name),
        )
        for name, theirs in times.items()
        if not faults.keys() & {name, OURS}
    ]


def describe_cpu() -> str:
    threads = torch.get_num_threads()
    return f"{threads} {platform.machine()} cores, {cpu.probe()}, {limits.measure(threads)}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--seconds", type=float, default=0.75, help="time to spend on each case")
    parser.add_argument("--rounds", type=int, help="rounds for each case, in place of --seconds")
    parser.add_argument("--heap-rounds", type=int, default=1, help="2 or more give the MB a range")
    parser.add_argument("--only", default="", help="a regular expression for 'kind shape'")
    parser.add_argument("--random", type=int, default=4, help="random shapes of each kind (CPU)")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random shapes")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's cases at tiny sizes")
    options = parser.parse_args(argv)
    if options.random < 0 or options.seed < 0:
        parser.error("--random and --seed must not be negative")
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    if options.heap_rounds < 1:
        parser.error("--heap-rounds must be at least 1")
    on_gpu = options.device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else describe_cpu()
    setting = f"{hardware}; jax {jax.__version__}, torch {torch.__version__}"
    print(setting, report.HEADER, sep="\n", flush=True)
    if on_gpu or options.rehearse:
        offered = benchmark_cases.on_gpu(options.device, tiny=options.rehearse)
    else:
        offered = benchmark_cases.on_cpu(options.seed, options.random)
    chosen = [x for x in offered if re.search(options.only, f"{x.kind} {x.shape}")]
    if not chosen:
        parser.error(f"no benchmark case matches {options.only!r}")
    rows: list[report.Row] = []
    failures: list[report.Failure] = []
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # Peers' slow paths.
        jax.default_matmul_precision("highest"),  # As torch's default is.
        jax.default_device(jax.devices(options.device)[0]),
    ):
        for case in chosen:
            faults: dict[str, str] = {}
            try:
                found = run(case, options, faults)
            except Exception as error:
                found, faults[OURS] = [], raised(error)
            failed = [report.Failure(case.kind, str(case.shape), *x) for x in faults.items()]
            shown = found if on_gpu else report.against_the_best(found)
            print(*shown, *failed, sep="\n", flush=True)
            rows, failures = rows + found, failures + failed
            report.write_record(rows, failures, setting, options.output)  # The time may run out.
    report.summarise(rows, setting, options.output)
    return int(any(failure.contender == OURS for failure in failures))


if __name__ == "__main__":
    sys.exit(main())
