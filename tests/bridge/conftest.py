import pytest
import torch

from torch_bridge import _passes


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The back end of each fused call that the test has made so far."""
    made, program = [], _passes.fused_program

    def record(implementation, *arguments):
        made.append(implementation)
        return program(implementation, *arguments)

    monkeypatch.setattr(_passes, "fused_program", record)
    return made
