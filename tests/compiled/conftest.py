import pytest

from tests.bridge.conftest import calls, device, seeded
from tests.engine.conftest import shard
from torch_bridge._per_sample import vectorised

__all__ = ["calls", "device", "seeded", "shard"]


@pytest.fixture
def python_runs(monkeypatch):
    """Lists the size of each microbatch on which the loss's Python ran, rather than a replay."""
    sizes, run = [], vectorised.run

    def counted(objective, examples, rows, *rest):
        sizes.append(len(rows) if isinstance(rows, list) else rows.stop - rows.start)
        return run(objective, examples, rows, *rest)

    # With this file's globals, a trace would treat it as user code, and `sizes` as a side effect.
    counted = type(counted)(counted.__code__, vars(vectorised), closure=counted.__closure__)
    monkeypatch.setattr(vectorised, "run", counted)
    return sizes
