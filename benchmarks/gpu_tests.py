"""The pytest plugin with which gpu_check.py runs the tests that are marked `gpu`.

A test is skipped if it needs a library that is not installed, or a dtype that the GPU's tensor
cores lack. A run that skips everything ends with a status that says so.
"""

import importlib.util
import re
from collections.abc import Generator
from typing import Any

import pytest
from supervisor import SKIPPED_STATUS


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--route", choices=["direct", "jax"], default="direct", help="JAXATTN_BRIDGE")
    parser.addoption("--rehearse", action="store_true", help="run one GPU test on the CPU")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    route = config.getoption("route")
    chosen = [x for x in items if x.get_closest_marker("gpu") and _route_of(x) == route]
    if config.getoption("rehearse"):
        on_the_cpu = {_on_the_cpu(x.nodeid) for x in chosen}
        twins = [x for x in items if x.nodeid in on_the_cpu and x not in chosen]
        chosen = (twins or chosen)[:1]
    items[:] = chosen


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if report.failed:
        _skip_if_a_library_is_missing(report, report.call.excinfo.value, collector)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
    report = yield
    if report.failed and call.excinfo:
        _skip_if_a_library_is_missing(report, call.excinfo.value, item)
        if "take only float16" in str(call.excinfo.value):
            _skip(report, item, "needs compute capability 8.0")
    return report


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:  # At once, because the run may be killed before its summary.
        print(f"\nFAILED {report.nodeid}", flush=True)


def pytest_sessionfinish(session: pytest.Session) -> None:
    terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
    fine = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    is_worker = hasattr(session.config, "workerinput")
    if fine and not is_worker and "skipped" in terminal.stats and "passed" not in terminal.stats:
        session.exitstatus = SKIPPED_STATUS


def _on_the_cpu(test: str) -> str:
    """Returns the name of the same test with the CPU among its parameters."""
    function, bracket, parameters = test.partition("[")
    return function + bracket + re.sub(r"\b(cuda|gpu)\b", "cpu", parameters)


def _route_of(item: Any) -> str:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "jax" if parameters.get("route") == "jax" else "direct"


def _skip_if_a_library_is_missing(report: Any, error: BaseException | None, node: Any) -> None:
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    library = (getattr(error, "name", None) or "").partition(".")[0]
    if library and not importlib.util.find_spec(library):
        _skip(report, node, f"needs {library}")


def _skip(report: Any, node: Any, reason: str) -> None:
    report.outcome, report.longrepr = "skipped", (str(node.path), 1, reason)
