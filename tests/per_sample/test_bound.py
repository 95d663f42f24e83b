"""No example adds more than the clip norm, and each adds its own gradient."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from tests.bridge.support import loop_grads
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    count_pieces,
    length,
    loss,
    norms_of,
    weighted,
)
from torch_bridge import clipped_grad_sum, per_sample_grads, scaled_dot_product_attention
from torch_bridge._factors.clipping import ClippingAccumulator

WIDTH, WORDS = 16, 11
ROUNDING = 1 + 1e-6


def attend(query, *others, **options):
    is_the_oracle = query.dtype == torch.float64
    function = F.scaled_dot_product_attention if is_the_oracle else scaled_dot_product_attention
    return function(query, *others, **options)


# All draw on the same few parameters, so most models tie or reuse some.
BLOCKS = {
    "linear": lambda m, x: m.linear(x).tanh(),
    "weight": lambda m, x: x + x @ m.weight,
    "transposed": lambda m, x: (x @ m.linear.weight).sin(),
    "head": lambda m, x: x + F.linear(x, m.table.weight).softmax(-1) @ m.table.weight,
    "derived": lambda m, x: x @ m.weight.cos() / 4,
    "einsum": lambda m, x: torch.einsum("btd,ed->bte", x, m.linear.weight),
    "norm": lambda m, x: m.norm(x),
    "gain": lambda m, x: x * m.linear.bias + m.norm.weight,
    "positions": lambda m, x: x + m.table(torch.arange(x.shape[1]) % WORDS),
    "pool": lambda m, x: x.mean(1, keepdim=True),
    "conv": lambda m, x: m.conv(x.mT).mT,
    "attention": lambda m, x: x + attend(m.linear(x), x, x, is_causal=True),
}


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    blocks=st.lists(st.sampled_from(list(BLOCKS)), max_size=5),
    frozen=st.sets(st.sampled_from(["weight", "linear.weight", "linear.bias", "norm.weight"])),
    examples=st.integers(1, 4),
    tokens=st.sampled_from([1, 2, 3, 9]),
    microbatch_size=st.sampled_from([None, 3]),
    quantile=st.sampled_from([0.0, 0.5, 1.0]),
)
def test_composed_models(blocks, frozen, examples, tokens, microbatch_size, quantile):
    def forward(m, x):
        x = m.table(x)
        for name in blocks:
            x = BLOCKS[name](m, x)
        return x

    torch.manual_seed(len(blocks) + examples)
    model = Function(
        forward,
        table=nn.Embedding(WORDS, WIDTH),
        linear=nn.Linear(WIDTH, WIDTH),
        norm=nn.LayerNorm(WIDTH),
        conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
        weight=(WIDTH, WIDTH),
    )
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    batch = {"x": torch.randint(WORDS, (examples, tokens))}
    expected = loop_grads(loss, model, batch)
    bound = 0.9 * norms_of(expected).quantile(quantile).item()
    options = {"max_grad_norm": bound, "microbatch_size": microbatch_size}
    assert_clipped_like(clipped_grad_sum(loss, model, batch, **options), expected, bound)
    for x in batch["x"]:
        alone = clipped_grad_sum(loss, model, {"x": x[None]}, **options)
        assert length(alone.grads) <= bound * ROUNDING


@pytest.mark.parametrize("setting", ["highest", "medium"])
@pytest.mark.parametrize("remainder", [1e-7, 1e-5, 1e-3, 0.03, 0.1, 0.3])
def test_terms_that_cancel(device, setting, remainder):
    model = nn.Linear(200, 150, bias=False, device=device)
    x, g = (100 * torch.randn(6, 1, n, device=device) for n in (200, 150))
    near = x * (1 + remainder * torch.randn_like(x))
    batch = {"x": torch.cat([x, near], 1), "g": torch.cat([g, -g], 1)}
    torch.set_float32_matmul_precision(setting)
    try:
        for i in range(6):
            one = {name: x[i : i + 1] for name, x in batch.items()}
            found = clipped_grad_sum(weighted, model, one, max_grad_norm=1e-3)
            assert 1e-3 * (1 - 1e-4) <= length(found.grads) <= 1e-3 * ROUNDING
        assert torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("width", [300, 768, 4096, 150_528])
@pytest.mark.parametrize("second", [1.0, -0.5, -0.7, -0.9])
def test_wide_rows_of_equal_numbers_whose_rounding_is_biased(width, second):
    model, g = nn.Linear(width, 8, bias=False), torch.ones(1, 2, 8)
    for value in (0.1, 0.3, 0.7, 0.9, 1.1, 1.7):
        x = torch.tensor([[[value], [value * second]]]).repeat(1, 1, width)
        found = clipped_grad_sum(weighted, model, {"x": x, "g": g}, max_grad_norm=0.01)
        assert 0.01 * (1 - 1e-4) <= length(found.grads) <= 0.01 * ROUNDING


@pytest.mark.parametrize("rows", [1, 2, 9, 65])
@pytest.mark.parametrize("width", [128, 160, 512])
def test_both_factors_of_equal_numbers(rows, width):
    """A library adds in another order for each shape and processor."""
    model, generator = nn.Linear(width, width, bias=False), torch.Generator().manual_seed(0)
    for value in 1 + torch.rand(40, generator=generator):
        x = value.repeat(1, rows, width)
        found = clipped_grad_sum(weighted, model, {"x": x, "g": x}, max_grad_norm=0.01)
        assert 0.01 * (1 - 1e-4) <= length(found.grads) <= 0.01 * ROUNDING


@pytest.mark.parametrize("other_use", ["pool", "linear", "transposed", "einsum"])
@pytest.mark.parametrize("poisoned", [[], [3], [0, 1, 4]])
def test_a_product_that_is_formed_in_pieces(monkeypatch, other_use, poisoned):
    monkeypatch.setattr("torch_bridge._factors.gradients._LEAST_PIECE", 1)
    model = Function(
        lambda m, x: m.linear(BLOCKS[other_use](m, x) + x), linear=nn.Linear(WIDTH, WIDTH)
    )
    x, others = torch.randn(5, 7, WIDTH), [i for i in range(5) if i not in poisoned]
    x[poisoned] = torch.nan
    pieces = count_pieces(monkeypatch)
    found = clipped_grad_sum(loss, model, {"x": x}, max_grad_norm=0.1)
    assert pieces[model.linear.weight] == 3
    assert found.norms[poisoned].isnan().all()
    expected = loop_grads(loss, model, {"x": x[others]})
    assert_clipped_like(found._replace(norms=found.norms[others]), expected, 0.1)


def test_a_table_in_pieces_keeps_the_rows_of_its_embedding(monkeypatch):
    monkeypatch.setattr("torch_bridge._factors.gradients._LEAST_PIECE", 1)
    model = Function(lambda m, x: BLOCKS["head"](m, m.table(x)), table=nn.Embedding(WORDS, WIDTH))
    batch = {"x": torch.randint(WORDS, (5, 7))}
    found = clipped_grad_sum(loss, model, batch, max_grad_norm=0.1)
    assert_clipped_like(found, loop_grads(loss, model, batch), 0.1)


def test_a_zero_gradient_is_never_formed(monkeypatch):
    monkeypatch.delattr(ClippingAccumulator, "_add_exactly")
    batch = {"x": torch.randn(3, 2, 30), "g": torch.randn(3, 2, 20) * torch.arange(3).view(3, 1, 1)}
    found = clipped_grad_sum(weighted, nn.Linear(30, 20, bias=False), batch, max_grad_norm=1)
    assert (found.norms == 0).tolist() == [True, False, False]


def test_an_embedding_that_cancels_its_tied_head():
    def both(model, batch):
        head = F.linear(batch["h"], model.weight)[..., 3].sum()
        return head - (model(batch["x"]) * batch["h"] * (1 + 1e-5)).sum()

    batch = {"x": torch.full((1, 1), 3), "h": 1e4 * torch.randn(1, 1, 40)}
    found = clipped_grad_sum(both, nn.Embedding(30, 40), batch, max_grad_norm=1e-3)
    assert length(found.grads) == pytest.approx(1e-3, rel=1e-6)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize(
    ("x", "g"), [(1e12, 1e12), (1e-24, 1e18), (1e25, 1e-25), (1e-14, 1e-14), (1e-21, 1e5)]
)
def test_squares_that_leave_float32s_range(rows, x, g):
    model = nn.Linear(20, 30, bias=False)
    batch = {"x": torch.randn(3, rows, 20), "g": torch.randn(3, rows, 30)}
    batch["x"][1] *= x
    batch["g"][1] *= g
    bound = min(x * g, 1)
    found = clipped_grad_sum(weighted, model, batch, max_grad_norm=bound)
    assert_clipped_like(found, loop_grads(weighted, model, batch), bound)


def test_the_norm_of_a_large_gradient():
    model = Function(lambda m, x: m.w * x, w=(4_000_000,))
    found = clipped_grad_sum(lambda m, x: m(x).sum(), model, torch.tensor([0.1]), max_grad_norm=1)
    assert found.norms.item() == pytest.approx(200, rel=1e-6)


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("size", [1e-4, 300])
def test_float16_gradients_have_their_true_norms(device, rows, size):
    model = nn.Linear(64, 64, device=device, dtype=torch.float16)
    x = torch.eye(64, device=device)[None, :rows].half()
    batch = {"x": x, "g": torch.full_like(x, size)}
    found = clipped_grad_sum(weighted, model, batch, max_grad_norm=1e-4)
    assert found.grads["weight"].dtype == found.norms.dtype == torch.float32
    assert_clipped_like(found, loop_grads(weighted, model, batch), 1e-4)


def test_a_long_bfloat16_sequence_keeps_the_bound_and_is_rounded_only_once(device):
    model = nn.Linear(40, 24, bias=False, device=device, dtype=torch.bfloat16)
    x, g = (torch.randn(1, 3000, n, device=device).bfloat16() + 1 for n in (40, 24))
    found = clipped_grad_sum(weighted, model, {"x": x, "g": g}, max_grad_norm=0.01)
    assert 0.01 * (1 - 1e-4) <= length(found.grads) <= 0.01 * ROUNDING
    exact = g[0].double().T @ x[0].double()
    unclipped = found.grads["weight"].double() * found.norms / 0.01
    torch.testing.assert_close(unclipped, exact, rtol=2**-8, atol=0)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("route", ["vmap", "loop"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_example_that_is_not_finite_adds_zero(route, poison):
    def forward(m, batch):
        x = m.table(batch["x"]) * batch["scale"]
        if route == "loop":
            x.sum().item()
        return BLOCKS["head"](m, m.norm(BLOCKS["attention"](m, x))).sin().sum()

    parts = {"linear": nn.Linear(WIDTH, WIDTH), "norm": nn.LayerNorm(WIDTH)}
    model = Function(None, table=nn.Embedding(WORDS, WIDTH), **parts)
    batch = {"x": torch.randint(WORDS, (4, 2)), "scale": torch.tensor([1, 2, poison, 3])}
    found, others = clipped_grad_sum(forward, model, batch, max_grad_norm=1), [0, 1, 3]
    assert not found.norms[2].isfinite()
    expected = loop_grads(forward, model, {name: x[others] for name, x in batch.items()})
    assert_clipped_like(found._replace(norms=found.norms[others]), expected, 1)

    poisoned = per_sample_grads(forward, model, batch)
    for name, x in per_sample_grads(
        forward, model, batch | {"scale": torch.arange(1.0, 5).clamp(max=3)}
    ).items():
        assert torch.equal(poisoned[name][others], x[others])
