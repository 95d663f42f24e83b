"""The work, the shares and the spreads that the benchmarks print. Nothing is timed."""

import function_steps
import pytest
import shapes
import torch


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
