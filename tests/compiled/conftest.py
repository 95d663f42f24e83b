import pytest

from tests.bridge.conftest import calls, device, seeded
from tests.engine.conftest import shard
from torch_bridge._per_sample import vectorised

__all__ = ["calls", "device", "seeded", "shard"]


@pytest.fixture
def python_runs(monkeypatch):
    """The size of each microbatch for which the loss's Python has run, to be traced or not."""
    sizes, run = [], vectorised.run

    def counted(objective, examples, rows, *rest):
        sizes.append(len(rows) if isinstance(rows, list) else rows.stop - rows.start)
        return run(objective, examples, rows, *rest)

    # A trace would take this function for the user's, and its list for a side effect.
    counted = type(counted)(counted.__code__, vars(vectorised), closure=counted.__closure__)
    monkeypatch.setattr(vectorised, "run", counted)
    return sizes
