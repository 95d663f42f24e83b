"""Builds the libraries, runs the GPU's tests and benchmarks in a fixed time, and writes one report.

It changes no environment and needs no network. What needs a missing library or tool is skipped, and
named in the report, which is rewritten as the run goes. The logs go in one archive beside it.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import gpu_report
import supervisor
from supervisor import Phase, Step

ROOT = Path(__file__).resolve().parents[1]
MINUTES = 9
# Only our fallback warnings fail a test here, since other library versions may have other warnings.
FALLBACK_WARNINGS = ".*(falls back to|one example at a time)"

# tests/compiled/test_compilers.py is left out, because Inductor takes minutes.
_CLIPPING_TESTS = ["tests/per_sample", "tests/proofs", "tests/compiled/test_replay.py"]
_ENGINE_TESTS = [
    f"tests/engine/test_{name}.py" for name in ("devices", "secure_mode", "distributed", "sharding")
]
_GOALS = "replayed"  # The prefix of the attention benchmark's cases that have speed goals.
_FUNCTIONS = "flex"  # The prefix of those with score and mask functions.


def plan(options: argparse.Namespace, results: Path) -> list[Phase]:
    """Returns the phases, most important first. Each benchmark runs alone on the GPU."""
    python, rehearse = sys.executable, ["--rehearse"] * options.rehearse
    device = "cpu" if options.rehearse else "cuda"
    check = [python, "-m", "jaxattn", "check", f"--implementation={device}"]
    generator = ["-GNinja"] if shutil.which("ninja") else []
    configure = ["cmake", "-B", options.build, *generator, f"-DPython_EXECUTABLE={python}"]
    build = ["cmake", "--build", options.build, "--target=install", "--parallel", os.cpu_count()]

    def benchmark(name: str, *flags: object) -> list[object]:
        return [python, f"benchmarks/{name}.py", f"--device={device}", *rehearse, *flags]

    def attention(only: str, output: Path) -> list[object]:
        return benchmark("attention", "--rounds=7", f"--only={only}", f"--output={output}")

    devices = [python, "-c", f"import jax; print(jax.devices({device!r})[0].device_kind)"]
    setup = [
        Step("JAX sees the device", devices, essential=True),
        Step("configure", [*configure, f"-DCMAKE_INSTALL_PREFIX={ROOT}"], essential=True),
        Step("nvidia-smi", ["nvidia-smi"]),
    ]
    private = benchmark("private_step", f"--output={results}")
    bridge = [python, "benchmarks/bridge.py", f"--device={device}", "--route=direct"]
    goals, functions = (
        attention(f"^{_GOALS}", results),
        attention(f"^{_FUNCTIONS}", results / "flex"),
    )
    others = attention(f"^(?!{_GOALS}|{_FUNCTIONS})", results / "more")
    return [
        Phase(20, setup),
        Phase(50, [Step("build", build, essential=True)]),
        Phase(45, [Step("check", check), Step("info", [python, "-m", "jaxattn", "info"])]),
        Phase(200, [*tests(rehearse), *sanitizers(device)]),
        Phase(60, [Step("private step's speed", private, ("torch", "transformers"))]),
        Phase(70, [Step("attention's speed", goals, ("torch",))]),
        Phase(30, [Step("both families' speed", benchmark("gpu_families", f"--output={results}"))]),
        Phase(30, [Step("bridge's cost", bridge, ("torch",))]),
        Phase(
            15, [Step("score and mask functions' speed", functions, ("torch",), open_ended=True)]
        ),
        Phase(10, [Step("more of attention's speed", others, ("torch",), open_ended=True)]),
    ]


def tests(flags: list[str]) -> list[Step]:
    def step(title: str, share: float, paths: list[str], *libraries: str, **variables: str) -> Step:
        """`share` is its fraction of the cores. Each process takes about 1 GB of the GPU."""
        command = [sys.executable, "-m", "pytest", "-p", "gpu_tests", *flags, *paths]
        command += ["-q", "-rs", "--tb=short", "-o", f"filterwarnings=error:{FALLBACK_WARNINGS}"]
        command += ["-p", "no:cacheprovider", "--continue-on-collection-errors", "--exhaustive"]
        workers = int(share * min(16, os.cpu_count() or 1))
        if workers > 1 and importlib.util.find_spec("xdist"):
            command += ["-p", "xdist", f"-n{workers}"]
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "JAXATTN_BRIDGE": "direct"}
        return Step(title, command, ("pytest", "hypothesis", *libraries), environment | variables)

    through_jax = ["tests/bridge", "--route=jax"]
    return [
        step("JAX attention", 0.4, ["tests/attention", "tests/cuda", "tests/native"]),
        step("torch attention, direct", 0.25, ["tests/bridge"], "torch"),
        step("torch attention, through JAX", 0.2, through_jax, "torch", JAXATTN_BRIDGE="jax"),
        step("torch clipping", 0.2, _CLIPPING_TESTS, "torch"),
        step("JAX clipping", 0.15, ["tests/clipping"]),
        step("engine", 0, _ENGINE_TESTS, "torch", "opacus"),
    ]


def sanitizers(device: str) -> list[Step]:
    command = [sys.executable, "benchmarks/gpu_sanitizer.py", f"--device={device}"]
    return [
        Step(
            f"compute-sanitizer {tool}{suffix}", [*command, f"--tool={tool}", f"--family={family}"]
        )
        for family, suffix in (("portable", ""), ("hopper", ", hopper kernels"))
        for tool in ("memcheck", "racecheck", "synccheck")
    ]


def parse(argv: list[str] | None) -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--build", type=path, default=ROOT / "build/gpu", help="CMake's folder")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="scales all time limits")
    parser.add_argument("--only", default="", help="a pattern for the steps' titles")
    parser.add_argument("--wheels", type=path, help="a folder with Opacus' wheel, for this run")
    parser.add_argument("--rehearse", action="store_true", help="a tiny run on the CPU")
    return parser.parse_args(argv)


def prepare_environment() -> None:
    """The steps run in the checkout, with the tools of this Python and of a CUDA toolkit."""
    os.chdir(ROOT)
    for name, folders in {
        "PATH": [Path(sys.executable).parent, os.environ.get("PATH"), "/usr/local/cuda/bin"],
        "PYTHONPATH": [ROOT, ROOT / "benchmarks", os.environ.get("PYTHONPATH")],
    }.items():
        os.environ[name] = os.pathsep.join(str(folder) for folder in folders if folder)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Processes share the GPU.


def install_opacus(wheels: Path, target: Path) -> None:
    """Installs Opacus alone, for this run's steps. All that it needs comes with torch and jax."""
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--no-cache-dir"]
    command += ["--no-index", f"--find-links={wheels}", "--only-binary=:all:", "--no-deps"]
    if subprocess.run([*command, f"--target={target}", "opacus"]).returncode:
        sys.exit(
            f"pip could not install Opacus from {wheels}. On a machine with a network, fill that "
            "folder with: pip download --no-deps --dest FOLDER opacus"
        )
    sys.path.insert(0, str(target))  # The supervisor looks for each step's libraries.
    os.environ["PYTHONPATH"] = f"{target}{os.pathsep}{os.environ['PYTHONPATH']}"


def run(options: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether nothing failed. `scratch` is a folder for temporary files."""
    results = scratch / "results"
    phases = [
        Phase(
            seconds * options.minutes / MINUTES,
            [x for x in steps if re.search(options.only, x.title)],
        )
        for seconds, steps in plan(options, results)
    ]
    if not any(phase.steps for phase in phases):
        sys.exit(f"no step matches {options.only!r}")
    if options.wheels:
        install_opacus(options.wheels, scratch / "libraries")
    title = "Rehearsal of the GPU check, on the CPU" if options.rehearse else "GPU check"
    report = gpu_report.Report(title, options.report, results)
    print(f"The report is {report.path}, and the logs are in {report.archive}.", flush=True)
    try:
        jobs = supervisor.run(phases, results, report.update)
    finally:
        report.write_archive()
    print(f"\n{gpu_report.summary(title, jobs, results)}")
    return gpu_report.passed(jobs)


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    if not options.minutes > 0:
        sys.exit(f"--minutes must be above 0, got {options.minutes}")
    prepare_environment()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Then the steps are stopped too.
        signal.signal(number, lambda *_: sys.exit(f"stopped; so far: {options.report}"))
    with tempfile.TemporaryDirectory(prefix="jaxattn-gpu-check-") as scratch:
        return 0 if run(options, Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
