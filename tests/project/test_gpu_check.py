"""The GPU check: rehearsed with the CPU in the GPU's place, and stopped in every way."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import types
import zipfile

import gpu_check
import gpu_report
import gpu_sanitizer
import pytest
import supervisor
import torch
from supervisor import Phase, Step

import torch_bridge
from jaxattn._backends import selection
from jaxattn._backends.cuda import specs
from tests.support import ROOT, run_python

SCRIPT = ROOT / "benchmarks/gpu_check.py"
OPTIONAL = "opacus jax_privacy xdist flax equinox transformers diffusers peft matplotlib sklearn"
SANITIZERS = [f"compute-sanitizer {tool}" for tool in ("memcheck", "racecheck", "synccheck")]


def table(report, heading):
    """The rows of the table under a heading, by their first cell."""
    section = report.partition(heading)[2].partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line[:2] == "| "]
    return {first: rest for first, *rest in rows[1:]}


def results_in(report):
    return {title: cells[0] for title, cells in table(report, "Steps: ").items()}


def rehearse(folder, *flags, **environment):
    """Builds in the folder of `make build`, where there is nothing left to do."""
    flags = ["--rehearse", "--minutes=60", f"--build={ROOT}/build/native", *flags]
    path = folder / "report.md"
    ran = run_python(SCRIPT, f"--report={path}", *flags, cwd=folder, check=False, **environment)
    assert ran.returncode == 0, ran.stderr + path.read_text()
    return path.read_text()


@pytest.mark.slow
def test_a_rehearsal_without_the_optional_libraries(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    report = rehearse(tmp_path, "--only=^(?!compute-sanitizer)", PYTHONPATH=str(tmp_path))
    results = results_in(report)
    assert results.pop("nvidia-smi") in ("passed", "skipped: needs nvidia-smi")
    assert results.pop("engine") == "skipped: needs opacus"
    assert results.pop("private step's speed") == "skipped: needs transformers"
    assert set(results.values()) == {"passed"}
    assert len(results) == 15
    assert "- engine: needs opacus\n" in report
    assert re.search(
        r"^- torch attention, direct: needs transformers .*test_models.py", report, re.M
    )
    measured = [cells[-1] != "not measured" for cells in table(report, "## Speed goals").values()]
    # A CPU has no cuDNN, and FlexAttention has no backward pass there.
    assert measured == [True, False, True, False, False, False, True, True, True, False]
    assert {x.name for x in tmp_path.glob("report*")} == {"report.md", "report-files.zip"}
    with zipfile.ZipFile(tmp_path / "report-files.zip") as archive:
        assert archive.read("report.md").decode() == report
        assert {"attention.json", "families.json", "jax-clipping.log"} < {*archive.namelist()}


def path_with_tool(folder, name, script):
    """Returns a PATH on which `name` is this shell script."""
    (tool := folder / name).write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.slow
def test_a_rehearsal_of_the_steps_that_need_them(tmp_path):
    only = "--only=engine|private step|compute-sanitizer"
    report = rehearse(
        tmp_path, only, PATH=path_with_tool(tmp_path, "compute-sanitizer", 'echo "$@"')
    )
    steps = [
        *SANITIZERS,
        *(f"{x}, hopper kernels" for x in SANITIZERS),
        "engine",
        "private step's speed",
    ]
    assert results_in(report) == dict.fromkeys(steps, "passed")
    assert report.count(f" {sys.executable} -m jaxattn check --implementation=cpu\n") == 6
    assert re.search(r"vmap\(grad\) +\d", report)
    assert list(table(report, "## Speed goals").values())[3][-1] in ("met", "MISSED")


@pytest.mark.parametrize(
    ("script", "family", "status", "reason"),
    [
        ("true", "portable", 0, None),
        ('case "$*" in *=cuda) echo "Device not supported"; exit 1; esac', "portable", 1, None),
        ('case "$*" in *=cuda) echo "skipped: so it says"; exit 77; esac', "portable", 1, None),
        ("exit 1", "portable", 77, "compute-sanitizer fails here even without our kernels"),
        ("true", "hopper", 77, "needs compute capability 9.0"),
    ],
)
def test_a_sanitizer_is_skipped_only_before_our_kernels_run(
    tmp_path, monkeypatch, capsys, script, family, status, reason
):
    monkeypatch.setenv("PATH", path_with_tool(tmp_path, "compute-sanitizer", script))
    monkeypatch.setattr(specs, "installed_spec", lambda: specs.GpuSpec(80))
    assert gpu_sanitizer.main([f"--family={family}"]) == status
    assert capsys.readouterr().out == (f"skipped: {reason}\n" if reason else "")


def test_opacus_comes_from_a_wheel_and_is_gone_afterwards(tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    flags = [f"--report={tmp_path}/report.md", "--only=nvidia-smi", f"--wheels={wheels}"]
    ran = run_python(SCRIPT, *flags, check=False)
    assert ran.returncode == 1
    assert f"could not install Opacus from {wheels}" in ran.stderr

    with zipfile.ZipFile(wheels / "opacus-99-py3-none-any.whl", "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: opacus\nVersion: 99\nRequires-Dist: torch\n"
        wheel.writestr("opacus/__init__.py", "print('the wheel is in', __file__)")
        wheel.writestr("opacus-99.dist-info/METADATA", metadata)
        wheel.writestr("opacus-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("opacus-99.dist-info/RECORD", "")
    script = f"{sys.executable} -c 'import opacus'"
    run_python(SCRIPT, *flags, PATH=path_with_tool(tmp_path, "nvidia-smi", script))
    (installed,) = re.findall(r"the wheel is in (.*)", (tmp_path / "report.md").read_text())
    assert not installed.startswith(sys.prefix)
    assert not os.path.exists(installed)


@pytest.mark.slow
def test_it_runs_every_gpu_test_but_those_of_the_compilers():
    listed = run_python("-m", "pytest", "--collect-only", "-q", "-m", "gpu", "tests", cwd=ROOT)
    files = set(re.findall(r"^(tests/\S+\.py)::", listed.stdout, re.MULTILINE))
    paths = tuple(x for job in gpu_check.tests([]) for x in job.command if x.startswith("tests/"))
    assert {x for x in files if not x.startswith(paths)} == {"tests/compiled/test_compilers.py"}


def test_the_limits_add_up_to_less_than_its_minutes():
    limits = [phase.seconds for phase in gpu_check.plan(gpu_check.parse([]), ROOT)]
    assert sum(limits) + 2 * supervisor.GRACE_SECONDS <= 60 * gpu_check.MINUTES


def test_our_fallbacks_match_the_warnings_that_fail_a_test(fresh):
    model = torch.nn.Linear(1, 1)
    with pytest.warns(UserWarning, match=gpu_check.FALLBACK_WARNINGS):
        selection.warn_once_of_fallback(selection.Choice("xla", "no kernels"))
    with pytest.warns(UserWarning, match=gpu_check.FALLBACK_WARNINGS):
        torch_bridge.per_sample_grads(
            lambda m, x: m(x).sum() * x.numpy().sum().item(), model, torch.rand(2, 1)
        )


def step(title, code, **options):
    return Step(title, [sys.executable, "-c", code], **options)


def test_each_way_for_a_step_to_end(tmp_path):
    slow = "import time; print('so far'); time.sleep(600)"
    quick = [
        step("fine", "print('all well')"),
        step("wrong", "exit(3)"),
        step("empty", f"exit({supervisor.SKIPPED_STATUS})"),
        step("unsupported", f"print('skipped: no device'); exit({supervisor.SKIPPED_STATUS})"),
        step("misleading", "exit('skipped: not supported')"),
        step("no library", "", libraries=("json", "no_such_library")),
        Step("no tool", ["no-such-tool"]),
    ]
    late = [Phase(0, [step("slow", slow), step("open", slow, open_ended=True)])]
    last = [Phase(0, [step("vital", "exit(1)", essential=True)]), Phase(600, [step("next", "")])]
    jobs = supervisor.run([*late, Phase(600, quick), *last], tmp_path, lambda _: None)
    assert results_in(gpu_report.summary("Test", jobs, tmp_path)) == {
        "slow": "FAILED: the time ran out",
        "open": "skipped: the time ran out",
        "fine": "passed",
        "wrong": "FAILED: status 3",
        "empty": "skipped: none of its tests can run here",
        "unsupported": "skipped: no device",
        "misleading": "FAILED: status 1",
        "no library": "skipped: needs no_such_library",
        "no tool": "skipped: needs no-such-tool",
        "vital": "FAILED: status 1",
        "next": "not run",
    }
    assert "## fine\n\n```\nall well\n```" in gpu_report.outputs(jobs)
    assert [gpu_report.passed([job]) for job in jobs] == [0, 1, 1, 0, 1, 1, 0, 1, 1, 0, 0]


def test_a_slow_essential_step_shortens_the_others_in_proportion(tmp_path, monkeypatch):
    clock, deadlines = [0], []

    def run_phase(jobs, deadline, watch):
        deadlines.append(deadline)
        clock[0] += int(jobs[0].step.title)

    monkeypatch.setattr(supervisor, "_run_phase", run_phase)
    monkeypatch.setattr(supervisor, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    steps = [step("60", "", essential=True), step("0", ""), step("1", ""), step("2", "")]
    supervisor.run([*map(Phase, (20, 20, 40, 20), ([x] for x in steps))], tmp_path, lambda _: None)
    assert deadlines == pytest.approx([100, 70, 60 + 40 * 2 / 3, 100])


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_the_report_survives_a_kill(tmp_path, stop):
    tools = path_with_tool(tmp_path, "nvidia-smi", 'echo "pid $$"; exec sleep 600')
    path, environment = tmp_path / "report.md", {"PATH": tools, "TMPDIR": str(tmp_path)}
    command = [sys.executable, SCRIPT, f"--report={path}", "--only=nvidia-smi|info", "--minutes=60"]
    with subprocess.Popen(command, env=os.environ | environment) as script:
        while not (path.exists() and (found := re.search(r"pid (\d+)", path.read_text()))):
            assert script.poll() is None
            time.sleep(0.1)
        script.send_signal(stop)
    if stop == signal.SIGKILL:
        os.kill(int(found[1]), stop)  # The script had no chance to stop its step.
    else:
        assert not os.path.exists(f"/proc/{found[1]}")
    assert results_in(path.read_text()) == {"nvidia-smi": "unfinished", "info": "not run"}
    assert found[0] in path.read_text()
    with zipfile.ZipFile(tmp_path / "report-files.zip") as archive:
        assert archive.namelist() == ["report.md", "nvidia-smi.log"]


def test_the_goals_stand_beside_what_was_measured(tmp_path):
    def row(case, shape, peer, ratio):
        return {"case": case, "shape": shape, "peer": peer, "speed_up": {"median": ratio}}

    rows = [
        row("replayed", "a", "torch flash", 0.5),
        row("replayed", "a", "torch cuDNN", 0.25),
        row("replayed", "b", "torch flash", 2),
        row("bridge, bfloat16", "c", "torch flash, contiguous", 9),
        row("replayed vmap", "a", "torch cuDNN", 1),
        row("replayed vmap", "a", "torch flash", 9),
    ]
    private = {
        shape: {"clipped_grad_sum": {"ratio": {"median": x}}, "compiled": {"ratio": {"median": y}}}
        for shape, x, y in [("a", 1, 0.5), ("b", 4, 2), ("c, large vocabulary", 1.2, 1)]
    }
    functions = [row("flex score_mod", "a", "plain", 0.5), row("flex", "b", "FlexAttention", 3)]
    records = [{"rows": rows}, private, {"a": 2}, {"rows": functions}]
    (tmp_path / "flex").mkdir()
    for name, record in zip(gpu_report.RECORDS, records, strict=True):
        (tmp_path / name).write_text(json.dumps(record))
    assert list(table(gpu_report.summary("Test", [], tmp_path), "## Speed goals").values()) == [
        ["at least 0.9", "1.00", "2", "0.50 on a", "met"],
        ["at least 0.5", "0.25", "1", "0.25 on a", "MISSED"],
        ["at least 1.5", "1.00", "1", "1.00 on a", "MISSED"],
        ["at most 1.4", "2.00", "2", "4.00 on b", "MISSED"],
        ["at most 1.1", "1.20", "1", "1.20 on c, large vocabulary", "MISSED"],
        ["at most 1.1", "1.00", "3", "2.00 on b", "met"],
        ["at least 1.0", "2.00", "1", "2.00 on a", "met"],
        ["at most 1.6", "2.00", "1", "2.00 on a", "MISSED"],
        ["at most 1.4", "-", "0", "-", "not measured"],
        ["at least 0.9", "3.00", "1", "3.00 on b", "met"],
    ]
