import pytest

from tests.dp.support import compile_quickly

pytest.importorskip("dp_accounting")


@pytest.fixture(autouse=True)
def quickly_on_cpu(on_cpu, monkeypatch):
    """The tolerances leave no room for the TF32 products that a loss gets on a GPU."""
    compile_quickly(monkeypatch)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """These tests share a few programs, which the suite's own fixture would compile each time."""
