import pytest

pytest.importorskip("dp_accounting")


@pytest.fixture(autouse=True)
def always_on_cpu(on_cpu):
    """The tolerances leave no room for the TF32 products that a loss gets on a GPU."""


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """These tests share a few programs, which the suite's own fixture would compile each time."""
