"""The work, the shares and the spreads that the benchmarks print. Nothing is timed."""

import function_steps
import limits
import pytest
import report
import shapes
import torch
from measure import Ratio


@pytest.mark.parametrize("shape", shapes.FUNCTIONS, ids=lambda shape: shape.name)
def test_only_the_scores_that_a_mask_function_leaves_count_as_work(shape):
    shape = shape.but(batch=3, queries=50, heads=2, dim=8)
    tensors = function_steps._tensors(shape, "cpu")
    _, mask_mod = function_steps._functions(shape, tensors)
    mask = mask_mod(*function_steps._positions(tensors)) if mask_mod else torch.tensor(True)
    half_the_diagonal = 3 * 2 * 50 / 2 if shape.causal else 0
    scores = mask.expand(3, 2, 50, 50).sum().item() - half_the_diagonal
    assert shape.flops == 14 * 8 * scores


@pytest.mark.parametrize("window", [1, 20, 50, 80])
def test_only_the_scores_within_a_window_count_as_work(window):
    shape = shapes.Shape("", 3, 50, 2, 8, causal=True, window=window, forward_only=True)
    scores = torch.ones(3, 2, 50, 50).tril().triu(1 - window).sum().item() - 3 * 2 * 50 / 2
    assert shape.flops == 4 * 8 * scores


@pytest.mark.parametrize(("flops", "bytes_moved", "limit"), [(100, 1, "peak"), (1, 10, "memory")])
def test_a_share_is_of_the_best_turn_and_has_quartiles(flops, bytes_moved, limit):
    measured = limits.Limits(flops_per_second=[50, 100], bytes_per_second=[10, 4])
    assert str(measured.share(flops, bytes_moved, [4, 1, 2])) == f" 50% (38-75) {limit}"


def test_the_means_and_the_heap_are_printed_with_their_spread(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(report, "_plot", lambda *_: None)
    rows = [
        report.Row("plain", str(x), False, "peer", 3, 1, 1, None, x, 40, 36, (39, 43), (35, 37))
        for x in (Ratio(2, 1, 3), Ratio(8, 4, 12))
    ]
    assert str(rows[0]).split()[-5:] == ["40", "(39-43)", "36", "(35-37)", "peer"]
    report.summarise(rows, "", tmp_path)
    means, quartiles = (x.split() for x in capsys.readouterr().out.splitlines()[3:5])
    assert (means[:4], quartiles) == (["plain", "4.00", "-", "4.00"], ["(2.00-6.00)"] * 2)
