"""Losses with data-dependent branches and shapes. A fallback would warn, and so fail a test."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.bridge.support import loop_grads
from tests.per_sample.support import Function, assert_like_the_loop, loss, plain, two_layers
from torch_bridge import clipped_grad_sum, per_sample_grads, verify

# Each row has two or three flags, at places of its own.
MASKS = torch.tensor([[1, 0, 1, 0], [0, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 1], [0, 1, 0, 1]]).bool()


def assigned(h, index, value):
    h = h.clone()
    h[index] = value
    return h


def cube(h):
    return h[:, :4, None] * h[0, 2:]


def added_to(h, n):
    h = h.clone()
    h[n] += h[0]
    h[n, 1:] *= 2
    return h


# Each takes an activation [4, 6], a mask [4], and the mask's sum as a tensor.
DEPENDING_ON_DATA = {
    "if": lambda h, mask, n: h.sin() if mask[0] else h.cos(),
    "nested_if": lambda h, mask, n: h * (2 if mask[0] else 3 if mask[1] else 4),
    "if_on_activation": lambda h, mask, n: h if h[0, 0] > h[1, 1] else -2 * h,
    "item": lambda h, mask, n: h * n.item(),
    "int_and_float": lambda h, mask, n: h * int(n) + float(mask.any()),
    "tolist": lambda h, mask, n: h * sum(mask[2:].tolist(), 1),
    "range": lambda h, mask, n: sum(h[i] for i in range(n)),
    "slice": lambda h, mask, n: h[:n, n:],
    "boolean_index": lambda h, mask, n: h[mask],
    "inner_boolean_index": lambda h, mask, n: h.T[None, 1:, mask],
    "two_axes": lambda h, mask, n: h[:, :4][mask[:, None] & mask],
    "nonzero": lambda h, mask, n: h[mask.nonzero()[:, 0]],
    "nonzero_as_tuple": lambda h, mask, n: h[torch.nonzero(mask, as_tuple=True)],
    "where": lambda h, mask, n: h[torch.where(mask)[0]],
    "masked_select": lambda h, mask, n: h.masked_select(mask[:, None]),
    "assign_rows": lambda h, mask, n: assigned(h, mask, h[mask].flip(0).sin()),
    "assign_one_row": lambda h, mask, n: assigned(h, mask, h[0] * 2),
    "assign_number": lambda h, mask, n: assigned(h, h > 0, 0.5),
    "assign_columns": lambda h, mask, n: assigned(h.T, (slice(None), mask), 0.5),
    "masked_scatter": lambda h, mask, n: h.masked_scatter(mask[:, None], h.flip(0).sin()),
    "masked_scatter_": lambda h, mask, n: h.exp().add(1).masked_scatter_(h > 0, h.sin()),
    "length": lambda h, mask, n: h * len(h[mask]),
    "row_of_chosen": lambda h, mask, n: h[mask][1],
    "chosen_in_place": lambda h, mask, n: h[mask].mul_(2),
    "chosen_as_list": lambda h, mask, n: h * len(h[mask].isnan().tolist()),
    "view": lambda h, mask, n: h.view(n, -1).cumsum(1),
    "narrow": lambda h, mask, n: h.narrow(0, n, 1),
    "allclose": lambda h, mask, n: h * (1 + torch.allclose(n / 2, torch.ones(()))),
    "split": lambda h, mask, n: h.split([n, 4 - n])[0],
    "arange": lambda h, mask, n: h[torch.arange(n)],
    "pad": lambda h, mask, n: F.pad(h, (0, n), value=1).cumsum(1),
    "repeat_interleave": lambda h, mask, n: h.repeat_interleave(mask + 1, dim=0),
    "unique": lambda h, mask, n: h[(mask * n).unique()],
    "one_hot": lambda h, mask, n: F.one_hot(mask.long()).to(h).T @ h,
    "equal": lambda h, mask, n: h * (1 + torch.equal(mask[2], mask[3])),
    "in": lambda h, mask, n: h * (1 + (3 in n[None])),
}


def with_mask(function):
    def loss_fn(model, batch):
        mask = batch["mask"][0]
        return (function(model(batch["x"])[0], mask, mask.sum()) + 0.3).sin().sum()

    return loss_fn


def masked_batch():
    return {"x": torch.randn(5, 4, 3), "mask": MASKS}


@pytest.mark.parametrize("name", DEPENDING_ON_DATA)
def test_groups_that_agree_run_by_themselves(name):
    assert_like_the_loop(with_mask(DEPENDING_ON_DATA[name]), nn.Linear(3, 6), masked_batch())


def written(make, write):
    def function(h, mask, n):
        out = make()
        alias = [out]
        write(out, h)
        return alias[0].to(h) * h[0, 0]

    return function


WITHOUT_A_RULE = {
    "setitem": written(lambda: torch.ones(5, 6), lambda out, h: out.__setitem__(slice(1, 5), h)),
    "add": written(lambda: torch.ones(4, 6), torch.Tensor.__iadd__),
    "through_a_view": written(lambda: torch.ones(6, 5).T, lambda out, h: out.__setitem__(0, h[1])),
    "into_a_view": written(lambda: torch.ones(6, 5), lambda out, h: out[:, 1:].copy_(h.T)),
    "scatter": written(
        lambda: torch.ones(4, 6), lambda out, h: out.scatter_(1, h.argmax(1, True), 3.0)
    ),
    "assign_after_slice": lambda h, mask, n: assigned(h, (..., h[0].argsort()[:4]), h[:, 2:].sin()),
    "assign_around_slice": lambda h, mask, n: assigned(
        h.view(2, 6, 2), ([0, 1], slice(5), [1, 0]), h[:2, :5].sin()
    ),
    "assign_by_tuples": lambda h, mask, n: assigned(
        h[:, :5].repeat(5, 1).view(4, 5, 5),
        ((0, 1, 2, 3, 0), slice(5), np.arange(5)),
        h[0, :5].outer(h[1, :5]),
    ),
    "integer_before_indices": lambda h, mask, n: cube(h)[n, :, mask.long()].cumsum(1),
    "integer_before_a_mask": lambda h, mask, n: cube(h)[None, n, ..., mask].sin().mean(1).sum(),
    "assign_by_integer_and_indices": lambda h, mask, n: assigned(
        cube(h), (n, slice(None), torch.arange(4)), h[:, 2:].sin()
    ),
    "shared_mask_beside_indices": lambda h, mask, n: cube(h)[torch.eye(4).bool(), mask.long()],
    "assign_one_value_around_slice": lambda h, mask, n: assigned(
        cube(h), ([1, 3, 0, 2], slice(None), None, [0, 1, 3, 2]), h[0, 0]
    ).cumsum(0),
    "assign_number_around_slice": lambda h, mask, n: assigned(cube(h), ([1], ..., n[None]), 0.5),
    "assign_after_true": lambda h, mask, n: assigned(h[:, :4], (True, ..., [2, 0, 1, 3]), h[:, 2:]),
    "add_at_an_integer": lambda h, mask, n: added_to(h, n),
    "channels_last": lambda h, mask, n: (
        h.view(2, 3, 2, 2)
        .contiguous(memory_format=torch.channels_last)
        .permute(0, 2, 3, 1)
        .view(-1)
        .cumsum(0)
    ),
    "group_norm": lambda h, mask, n: F.group_norm(h.view(1, 2, 3, 4).permute(0, 3, 1, 2), 2),
    "kl_div": lambda h, mask, n: F.kl_div(h.log_softmax(1), h.softmax(0), reduction="batchmean"),
    "kl_div_of_logs": lambda h, mask, n: F.kl_div(h, h.sin(), reduction="none", log_target=True),
    "data": lambda h, mask, n: h * h.data,
    "mean_of_chosen": lambda h, mask, n: h[mask].float().view(-1).tanh().mean().to(h),
    "loss_of_chosen": lambda h, mask, n: F.cross_entropy(h[mask], h.argmin(1)[mask]),
    "chosen_twice": lambda h, mask, n: (y := h[mask])[y > -0.5].sum(),
    "clamp_": lambda h, mask, n: (h * 2).clamp_(-0.5, 0.5),
    "addcmul_": lambda h, mask, n: (h * 2).addcmul_(h.sin(), h),
    "tril_": lambda h, mask, n: (h * 2).tril_(),
    "masked_fill": lambda h, mask, n: h.masked_fill(mask[:, None], h[0, 0]),
    "masked_fill_": lambda h, mask, n: (h * 2).masked_fill_(mask[:, None], h[0, 0]),
    "weight_norm": lambda h, mask, n: torch._weight_norm(h, h[:, :1], 0),
    "whole_weight_norm": lambda h, mask, n: torch._weight_norm(h, h[0, 0], -1),
    "global_pool": lambda h, mask, n: F.adaptive_avg_pool1d(h.T, 1),
    "isin": lambda h, mask, n: h * torch.isin(mask * n, torch.tensor([2, 3]), invert=True)[:, None],
    "attention": lambda h, mask, n: F.scaled_dot_product_attention(
        *[h.view(2, 1, 4, 3)] * 2, torch.eye(4, 3).to(h).expand(2, 1, 4, 3), mask[None]
    ),
}


@pytest.mark.parametrize("name", WITHOUT_A_RULE)
def test_what_vmap_has_no_rule_for_runs_once_for_all_examples(name):
    def counted(*args):
        runs.append(None)
        return WITHOUT_A_RULE[name](*args)

    model, batch, runs = nn.Linear(3, 6), masked_batch(), []
    expected = loop_grads(with_mask(WITHOUT_A_RULE[name]), model, batch)
    assert_like_the_loop(with_mask(counted), model, batch, expected)
    assert len(runs) == 2


@pytest.mark.parametrize("name", ["if", "boolean_index", "unique", "setitem"])
def test_within_a_checkpoint_after_dropout(name):
    def block(h, mask, n):
        return (DEPENDING_ON_DATA | WITHOUT_A_RULE)[name](h.sin(), mask, n).sin()

    def recomputed(h, mask, n):
        return checkpoint(block, h + 0 * F.dropout(h), mask, n, use_reentrant=False)

    model, batch = nn.Linear(3, 6), masked_batch()
    expected = loop_grads(with_mask(block), model, batch)
    assert_like_the_loop(with_mask(recomputed), model, batch, expected)


def test_a_layer_on_chosen_rows():
    def loss_fn(model, batch):
        return model.second(model.first(batch["x"])[batch["mask"]]).sin().mean()

    batch = {"x": torch.randn(5, 4, 4), "mask": MASKS}
    assert_like_the_loop(loss_fn, two_layers(plain), batch)


def test_examples_that_agree_run_once_and_others_keep_their_order():
    def loss_fn(model, batch):
        runs.append(None)
        return loss(model, batch) * (2 if batch["flag"] else 1), batch["x"][0]

    model, x = two_layers(plain), torch.randn(5, 4)
    for flags, expected_runs in [(torch.ones(5), 1), (MASKS[:, 0], 3)]:
        runs, batch = [], {"x": x, "flag": flags}
        found, aux = clipped_grad_sum(loss_fn, model, batch, max_grad_norm=1, has_aux=True)
        assert (len(runs), aux.tolist()) == (expected_runs, x.tolist())
        torch.testing.assert_close(found.losses, (model(x) + 0.3).sin().sum(1) * (1 + flags))
    assert verify(loss_fn, model, batch, has_aux=True).vectorised


def test_the_activations_of_a_microbatch_that_is_split_are_freed_at_once():
    def function(h, mask, n):
        alive.extend(storage() is not None for storage in storages)
        storages.append(weakref.ref(torch.func.debug_unwrap(h).untyped_storage()))
        return h * len(h[mask])

    storages, alive = [], []
    gc.disable()
    try:
        per_sample_grads(with_mask(function), nn.Linear(3, 6), masked_batch())
    finally:
        gc.enable()
    assert alive == [False] * 3


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # torch 2.11 says so once.
def test_groups_of_sparse_inputs():
    def loss_fn(model, batch):
        return loss(model, batch) * (2 if batch["flag"] else 1)

    model, batch = nn.Linear(4, 3), {"x": torch.randn(5, 4) * MASKS, "flag": MASKS[:, 0]}
    expected = loop_grads(loss_fn, model, batch)
    assert_like_the_loop(loss_fn, model, batch | {"x": batch["x"].to_sparse()}, expected)


def test_a_loss_that_catches_every_error_still_gets_its_own_branch():
    def forgiving(h, mask, n):
        with contextlib.suppress(Exception):
            return h * int(n)
        return h

    assert_like_the_loop(with_mask(forgiving), nn.Linear(3, 6), masked_batch())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h, n: h * int(n + 1), "it reads a tensor into Python.*values differ"),
        (lambda h, n: h * len(h[torch.arange(8) <= n]), "a shape depends on data and differs"),
        (lambda h, n: h * next(i + 1 for i in range(8) if n == i), "data-dependent control flow"),
    ],
)
def test_examples_that_all_differ_take_the_loop(function, reason):
    def loss_fn(model, batch):
        return function(model(batch["x"])[0], batch["n"][0]).sin().sum()

    batch = {"x": torch.randn(8, 3), "n": torch.arange(8)}
    with pytest.warns(UserWarning, match=f"{reason}.*at test_branches.py"):
        assert_like_the_loop(loss_fn, nn.Linear(3, 8), batch)


def test_a_nan_that_changes_one_examples_branch_stays_in_that_example():
    model = two_layers(lambda m, x: plain(m, x) * (3 if x.isnan().any() else 1))
    x = torch.randn(5, 4)
    before = per_sample_grads(loss, model, {"x": x})
    x[0, 1] = torch.nan
    for name, grads in per_sample_grads(loss, model, {"x": x}).items():
        assert grads[0].isnan().any()
        torch.testing.assert_close(grads[1:], before[name][1:], rtol=1e-5, atol=1e-6)


def overwritten(x):
    flags = x[0] > 9
    flags[:1].logical_or_(torch.rand(1) < 0.2)
    return flags.any()


RANDOM_CONDITIONS = {
    "layerdrop": lambda x: torch.rand(()) < 0.2,
    "dropout": lambda x: F.dropout(x[0, 0], 0.2) == 0,
    "like_an_input": lambda x: torch.randint_like(x[0, 0].long(), 5) == 0,
    "written_into_a_mask": overwritten,
    "own_generator": lambda x: torch.rand((), generator=GENERATOR) < 0.2,
}
GENERATOR = torch.Generator()


@pytest.mark.parametrize("name", RANDOM_CONDITIONS)
def test_a_random_branch_takes_the_loop_even_if_the_examples_agree(name):
    """Rerunning the examples that disagree would bias the branch towards its likelier outcome."""
    GENERATOR.manual_seed(0)
    for _ in range(6):
        model = two_layers(lambda m, x: plain(m, x) * (0 if RANDOM_CONDITIONS[name](x) else 1))
        with pytest.warns(UserWarning, match="branches on a value that may be random"):
            per_sample_grads(loss, model, {"x": torch.ones(2, 4)})


@pytest.mark.parametrize(
    "choose",
    [
        lambda x, coins: x[coins],
        lambda x, coins: x[coins.nonzero()[:, 0]],
        lambda x, coins: x.repeat_interleave(coins.long()),
        lambda x, coins: x.topk(coins.sum()).values,
    ],
)
def test_a_random_choice_among_chosen_rows_takes_the_loop(choose):
    def function(h, mask, n):
        chosen = h[mask, 0]
        return choose(chosen, torch.rand_like(chosen) < 0.8).mul_(2)

    with pytest.warns(UserWarning, match="branches on a value that may be random"):
        per_sample_grads(with_mask(function), nn.Linear(3, 6), masked_batch())


@pytest.mark.parametrize(
    "function",
    [
        lambda h, mask, n: (y := h * 2, y[n][1:].zero_())[0],
        lambda h, mask, n: ((y := h * 2)[n], y.mul_(3))[0],
        lambda h, mask, n: (y := torch.ones(4, 6), y[n, :2].zero_())[0] * h,
    ],
)
def test_an_index_by_the_examples_integer_gives_a_view(function):
    with pytest.warns(UserWarning, match="may or may not share its memory"):
        assert_like_the_loop(with_mask(function), nn.Linear(3, 6), masked_batch())


def test_a_list_that_torch_reads_as_a_tuple_takes_the_loop():
    function = with_mask(lambda h, mask, n: assigned(h, [n, 1], 0))
    with pytest.warns(UserWarning, match="non-tuple sequence|list of indices for several axes"):
        assert_like_the_loop(function, nn.Linear(3, 6), masked_batch())


def test_layerdrop_at_rate_zero_stays_vectorised():
    model = two_layers(lambda m, x: x if torch.rand([]) < 0.0 else plain(m, x))
    assert_like_the_loop(loss, model, {"x": torch.randn(3, 4)})


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.empty(3).normal_(), lambda: torch.distributions.Normal(0, 1).rsample((3,))],
)
def test_each_example_gets_its_own_in_place_draws(draw):
    model = Function(lambda m, x: m.w * draw() + 0 * x, w=(3,))
    grads = per_sample_grads(lambda m, x: m(x).sum(), model, torch.zeros(4, 3))
    assert len(grads["w"].unique()) == 12


@pytest.mark.parametrize("kind", ["tensor", "numpy"])
def test_a_write_into_the_callers_tensor_takes_the_loop_and_lands(kind):
    def summing(model, batch):
        (total if kind == "tensor" else torch.from_numpy(total)).add_(batch["x"][0])
        return loss(model, batch)

    total = torch.zeros(4) if kind == "tensor" else np.zeros(4, np.float32)
    x = torch.randn(3, 4)
    with pytest.warns(UserWarning, match="into a tensor that all examples share"):
        per_sample_grads(summing, two_layers(plain), {"x": x})
    torch.testing.assert_close(torch.as_tensor(total), x.sum(0))


def test_a_write_that_an_earlier_view_must_see_takes_the_loop():
    def function(h, mask, n):
        out = torch.zeros(4, 6, dtype=h.dtype)
        row = out[1]
        out += h
        return row

    with pytest.warns(UserWarning, match="into a tensor that all examples share"):
        assert_like_the_loop(with_mask(function), nn.Linear(3, 6), masked_batch())
