"""Two processes that each hold a shard of the model make the same update as one."""

import concurrent.futures

import pytest
import torch

from tests.support import run_python

pytest.importorskip("peft")  # Not on every GPU machine.
pytest.importorskip("opacus")

from tests.engine import sharded_ranks
from tests.engine.sharded_ranks import CASES, Training


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_two_shards(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    backend, script = "nccl" if device == "cuda" else "gloo", sharded_ranks.__file__
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: run_python(script, rank, tmp_path, backend), range(2)))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    sizes = set(zip(first["sizes"], second["sizes"], strict=True))
    assert {(a > 0) + (b > 0) for a, b in sizes} == {0, 1, 2}  # Both ranks are empty, one, or none.

    start, alone = Training({}, device).weights(), {}
    for name, case in CASES.items():
        alone[name] = Training(case, device).steps(6).weights()
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
        if name != "bfloat16":
            torch.testing.assert_close(first[name], alone[name], rtol=0, atol=1e-6)
    gap, rounding = (distance(x, alone["plain"]) for x in (first["bfloat16"], alone["bfloat16"]))
    assert rounding / 4 < gap < 4 * rounding < distance(start, alone["plain"]) / 4

    resumed = Training({}, device)
    resumed.engine.load_checkpoint(**resumed.checkpoint(tmp_path / "checkpoint"))
    for weights in (first["resumed"], resumed.steps(3).weights(), first["errors"]["weights"]):
        torch.testing.assert_close(weights, alone["plain"], rtol=0, atol=1e-6)
    assert first["spent"] == second["spent"] == [(0.05, 1 / 6, 6)]

    whole = sum(p.numel() for p in resumed.model.parameters())
    for kind in ("parameters", "gradients", "momenta"):
        assert first["shares"][kind] + second["shares"][kind] == whole
        assert first["shares"][kind] < 0.51 * whole
    assert first["shares"]["layers"] == second["shares"]["layers"] == 2

    assert second["errors"]["loss"] == "a mistake in the loss"
    assert first["errors"]["loss"] == (
        "backward raised on rank 1, so it stops on all ranks; that rank's error gives the cause"
    )
    assert "take the parameter from the model" in first["errors"]["shard"]
    assert "cannot honour group_by on a sharded model" in first["errors"]["groups"]
    assert "store/x" in first["errors"]["save"]
    assert "rank 0 could not write" in second["errors"]["save"]


def distance(one, other):
    return torch.stack([(x - other[name]).norm() for name, x in one.items()]).norm()
