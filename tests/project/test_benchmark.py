"""The attention benchmark compares like with like. No time is asserted."""

import json

import attention
import contests
import pytest
import steps
from shapes import Shape

TINY = Shape("tiny", 3, 24, 4, 16, keys=40, key_heads=2, causal=True, padded=True)


@pytest.fixture(autouse=True)
def tiny(monkeypatch, lenient_promotion):
    monkeypatch.setattr(contests, "SHAPES", [TINY.but(causal=False)])
    monkeypatch.setattr(attention, "_PAUSE", 0)


def test_it_writes_a_table_a_record_and_a_plot(tmp_path, capsys):
    only = "--only=^(flash|vmap|bias|jax.nn) "
    attention.main(["--device=cpu", "--rounds=2", only, f"--output={tmp_path}"])
    assert "refuses" not in capsys.readouterr().out
    record = json.loads((tmp_path / "attention.json").read_text())
    assert list(record["geometric_means"]) == ["flash", "vmap", "bias", "jax.nn"]
    assert len(record["rows"]) == 2 + 3 + 1 + 1
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("ours", [TINY.but(padded=False), TINY.but(dropout=0.1)])
def test_a_peer_that_computes_something_else_stops_it(ours):
    other = ours.but(causal=False) if not ours.dropout else ours.but(dropout=0.0)
    peers = {"peer": lambda: steps.in_torch(other, "cpu")}
    contest = contests.Contest("test", ours, lambda: steps.in_torch(ours, "cpu"), peers)
    with pytest.raises(SystemExit, match="peer disagrees with jaxattn"):
        attention.agreeing_steps(contest)
