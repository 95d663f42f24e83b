"""Two processes make the same update as one."""

import concurrent.futures

import pytest
import torch

from tests.engine import ranks
from tests.support import run_python

pytest.importorskip("opacus")  # Not on every GPU machine.


def test_two_ranks(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    backend = "nccl" if device == "cuda" else "gloo"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: run_python(ranks.__file__, rank, tmp_path, backend), range(2)))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    alone = ranks.train(0, seed=0, device=device)
    # A rank takes the ids of its parity. Some batches reach no rank, some one, and some both.
    assert {len({i % 2 for i in ids}) for ids in alone["batches"]} == {0, 1, 2}

    for run in ("seeded", "wrapped"):
        shares = zip(first[run]["batches"], second[run]["batches"], strict=True)
        assert [sorted(a + b) for a, b in shares] == alone["batches"]
        torch.testing.assert_close(first[run]["weight"], alone["weight"], rtol=0, atol=1e-6)
    for run in ("seeded", "wrapped", "unseeded"):
        assert first[run]["weight"] == second[run]["weight"]
        assert first[run]["expanded"] == second[run]["expanded"] == alone["expanded"]
        assert first[run]["spent"] == second[run]["spent"] == [(1, 1 / 12, 12)]
    for a, b in zip(first["unseeded"]["batches"], second["unseeded"]["batches"], strict=True):
        assert {i % 2 for i in a} <= {0}
        assert {i % 2 for i in b} <= {1}
    for run in ("mechanisms", "secure"):
        assert first[run] == second[run]
    alone = ranks.train_with_mechanisms(device)
    assert first["mechanisms"]["numbers"] == pytest.approx(alone["numbers"], abs=1e-4)
    assert first["mechanisms"]["spent"] == first["secure"]["spent"] == alone["spent"]
    assert first["refusal"] == "every rank needs the same number of batches, got [12, 8]"
    assert second["refusal"] == first["refusal"]

    assert first["data"] == second["data"]
    verdicts = first["data"]
    assert verdicts.pop("same") == "accepted"
    assert verdicts.pop("all random").startswith("UserWarning: cannot check that all ranks hold")
    for verdict in verdicts.values():
        assert verdict.startswith("ValueError: every rank needs the same examples")
