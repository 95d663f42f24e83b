"""Every method of `factored_grads`, against the loop's gradients."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.bridge.models import MODELS, model_loss
from tests.bridge.support import loop_grads
from tests.per_sample.gpu_model import GpuModel, use_gpu_branch
from tests.per_sample.layer_cases import CASES, tied, tokens
from tests.per_sample.support import (
    Function,
    assert_factored_like,
    flattened,
    loss,
    projected,
    text,
    weighted,
)
from torch_bridge import clipped_grad_sum, convert, factored_grads, per_sample_grads
from torch_bridge._factors import hardware
from torch_bridge._factors.rules import make_rule


def results(grads, direction):
    return [grads.norms(), grads.dot(direction), grads.project(16), grads.gram()]


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_layer(device, name):
    make_model, make_input, _ = CASES[name]
    model, batch = make_model().to(device), {"x": make_input().to(device)}
    expected = loop_grads(loss, model, batch)
    if "attention" in name:
        convert(model)
    for size in (None, 2):
        assert_factored_like(factored_grads(loss, model, batch, microbatch_size=size), expected)


@pytest.mark.parametrize("name", ["gpt2", "t5", "lora"])
def test_transformers(name):
    model, batch = MODELS[name]().eval(), text()
    expected = loop_grads(model_loss, model, batch)
    assert_factored_like(factored_grads(model_loss, convert(model), batch), expected)


@pytest.mark.parametrize("branch", ["cpu", "gpu"])
@pytest.mark.parametrize("length", [1, 3, 40])
@pytest.mark.parametrize("name", ["tied", "table", "layers"])
def test_work_that_is_cut_into_small_pieces(monkeypatch, branch, length, name):
    """One token takes the Gram matrix from pairs of rows, and more take it from tiles."""
    monkeypatch.setattr("torch_bridge._factors.gradients._MOST_GROWTH", 0)
    table = nn.Embedding(30, 24)
    layers = nn.Sequential(table, nn.Linear(24, 70), nn.Tanh(), nn.Linear(70, 9))
    model = {"tied": tied(), "table": table, "layers": layers}[name]
    batch = {"x": torch.randint(20, (7, length))}
    expected = loop_grads(loss, model, batch)
    small = {
        "max_stack_elements": 100,
        "gram_rows": 2,
        "max_tile_elements": 400,
        "is_gpu": branch == "gpu",
    }
    monkeypatch.setattr(hardware, "CPU", hardware.CPU._replace(**small))
    assert_factored_like(factored_grads(loss, model, batch), expected)


@pytest.mark.parametrize("branch", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_lose_nothing_after_the_backward_pass(monkeypatch, branch, dtype):
    model, batch = tied(), {"x": tokens()}
    model.append(nn.Linear(30, 40))
    if branch == "gpu":
        use_gpu_branch(monkeypatch)
    with GpuModel() if branch == "gpu" else contextlib.nullcontext(), torch.autocast("cpu", dtype):
        each = {name: x.double() for name, x in per_sample_grads(loss, model, batch).items()}
        assert_factored_like(factored_grads(loss, model, batch), each, share=3e-5)


def test_the_loop_gives_the_same_results():
    model, batch = tied(), {"x": tokens()}
    expected = loop_grads(loss, model, batch)
    model[0].weight.register_hook(lambda grad: grad)
    with pytest.warns(UserWarning, match="factored_grads runs one example at a time"):
        assert_factored_like(factored_grads(loss, model, batch), expected)


def test_sparse_inputs():
    model, x = nn.Linear(50, 6), torch.randn(4, 3, 50) * (torch.rand(4, 3, 50) < 0.1)
    expected = loop_grads(loss, model, {"x": x})
    for size in (None, 3):
        grads = factored_grads(loss, model, {"x": x.to_sparse()}, microbatch_size=size)
        assert_factored_like(grads, expected)


def test_complex_parameters_count_as_pairs_of_real_numbers():
    def power(model, x):
        return model(x).abs().square().sum()

    model, x = nn.Linear(5, 4, dtype=torch.cfloat), torch.randn(3, 2, 5, dtype=torch.cfloat)
    each = {name: x.cdouble() for name, x in per_sample_grads(power, model, x).items()}
    assert_factored_like(factored_grads(power, model, x), each)


def test_projections_keep_inner_products_about_as_well_as_a_gaussian_one():
    """Gradients of rank one are the worst case of a sketch that factors."""
    model, dim = nn.Linear(90, 70, bias=False), 128
    batch = {"x": torch.randn(6, 1, 90) + 1, "g": torch.randn(6, 1, 70) + 1}
    grads = factored_grads(weighted, model, batch)
    gram, norms = grads.gram(), grads.norms()
    projections = torch.stack([grads.project(dim, seed) for seed in range(300)])
    errors = (projections @ projections.mT - gram) / norms.outer(norms)
    gaussian = (1 + (gram / norms.outer(norms)).square()) / dim
    assert (errors.mean(0).abs() < 4 * (gaussian / 300).sqrt()).all()
    assert errors.var(0).mean() < 1.2 * gaussian.mean()


def test_a_seed_is_the_same_projection_in_every_release():
    grads = {"w": torch.arange(12.0).view(1, 3, 4)}
    assert projected(grads, 5, seed=1).round().tolist() == [[-6, -9, 16, -18, 17]]


def test_no_method_holds_examples_times_parameters():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor):
                self.size = max(self.size, out.untyped_storage().nbytes() // 4)
            return out

    model = Function(lambda m, x: F.linear(m.e(x).tanh(), m.e.weight), e=nn.Embedding(4000, 256))
    with Largest() as largest:
        grads = factored_grads(loss, model, {"x": torch.randint(4000, (32, 2))})
        results(grads, grads.weighted_sum(torch.ones(32)))
    assert largest.size <= 32 * model.e.weight.numel() / 7


@pytest.mark.parametrize("name", ["tied_module", "padding", "applied_twice", "conv2d"])
def test_an_example_that_is_not_finite_spoils_only_its_own_results(name):
    def scaled(model, batch):
        return loss(model, batch) * batch["scale"].sum()

    model, x, others = CASES[name][0](), CASES[name][1](), [0, 1, 3, 4]
    direction = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    clean, spoilt = (
        factored_grads(scaled, model, {"x": x, "scale": torch.tensor([1, 2, scale, 3, 4])})
        for scale in (1.0, torch.nan)
    )
    for a, b in zip(results(clean, direction), results(spoilt, direction), strict=True):
        columns = others if a.shape == (5, 5) else ...
        assert torch.equal(a[others][:, columns], b[others][:, columns])
        assert b[2].isnan().all()
    weights = [1.0, -2, 0, 3, 1]
    torch.testing.assert_close(spoilt.weighted_sum(weights), clean.weighted_sum(weights))


@pytest.mark.parametrize("examples", [1, 3])
def test_results_outlast_other_calls_and_a_change_of_the_model(examples):
    model = Function(lambda m, x: m.layer(m.queries) * x, queries=(2, 30), layer=nn.Linear(30, 40))
    grads = factored_grads(loss, model, {"x": torch.randn(examples, 40)})
    direction = grads.weighted_sum(torch.ones(examples))
    first = results(grads, direction)
    for x in (*model.parameters(), *grads.weighted_sum(torch.ones(examples)).values()):
        x.detach().zero_()
    with torch.autocast("cpu"), torch.inference_mode():
        assert all(map(torch.equal, results(grads, direction), first))


def test_the_norm_of_terms_that_cancel():
    model, x, g = nn.Linear(200, 150), 100 * torch.randn(3, 1, 200), torch.randn(3, 1, 150)
    batch = {"x": torch.cat([x, x + torch.randn_like(x)], 1), "g": torch.cat([g, -g], 1)}
    grads, exact = factored_grads(weighted, model, batch), loop_grads(weighted, model, batch)
    for norms in (grads.norms(), grads.norms(per_parameter=True)["weight"]):
        torch.testing.assert_close(norms.double(), flattened(exact).norm(dim=1), rtol=1e-5, atol=0)


def cancelling(length):
    """Returns a batch in which the gradients of examples 1 and 3 are 1e-5 of their terms."""
    x, g = torch.randn(5, length, 200), torch.randn(5, length, 150)
    other_x, other_g = torch.randn_like(x), torch.randn_like(g)
    other_x[1::2], other_g[1::2] = x[1::2] + 1e-5 * other_x[1::2], -g[1::2]
    return {"x": torch.cat([x, other_x], 1), "g": torch.cat([g, other_g], 1)}


@pytest.mark.parametrize("branch", ["cpu", "gpu"])
@pytest.mark.parametrize("length", [1, 20])
def test_every_result_of_terms_that_cancel(monkeypatch, branch, length):
    """One pair of tokens takes the Gram matrix from pairs of rows, and more take it from tiles."""
    model, batch = nn.Linear(200, 150, bias=False), cancelling(length)
    if branch == "gpu":
        use_gpu_branch(monkeypatch)
    grads, exact = factored_grads(weighted, model, batch), loop_grads(weighted, model, batch)
    direction, flat = torch.randn(150, 200), flattened(exact)
    norms = flat.norm(dim=1)
    assert norms[1::2].max() < 1e-4 * norms[::2].min()

    def assert_within(found, expected, size):
        assert ((found - expected).abs() <= 1e-5 * size).all()

    assert_within(grads.norms(), norms, norms)
    assert_within(grads.gram(), flat @ flat.T, norms.outer(norms))
    assert torch.equal(grads.gram(), grads.gram().T)
    assert_within(grads.dot({"weight": direction}), flat @ direction.double().flatten(), norms)
    assert_within(grads.project(16), projected(exact, 16), norms[:, None])


@pytest.mark.parametrize("name", ["tied_module", "padding", "applied_twice", "conv2d"])
def test_the_float64_route_reads_every_kind_of_layer(monkeypatch, name):
    monkeypatch.setattr("torch_bridge._factors.factored.GradientBlocks.max_error", 0)
    model, batch = CASES[name][0](), {"x": CASES[name][1]()}
    assert_factored_like(factored_grads(loss, model, batch), loop_grads(loss, model, batch))


def test_the_float64_route_reads_experts(monkeypatch):
    monkeypatch.setattr("torch_bridge._factors.factored.GradientBlocks.max_error", 0)
    model = Function(lambda m, x: x[0, :, None].bmm(m.w[(x[0, :, 0] > 0).long()]), w=(3, 20, 30))
    batch = {"x": torch.randn(4, 3, 20)}
    grads = factored_grads(loss, model, batch)
    assert [type(block).__name__ for block in grads._factored.blocks] == ["ExpertBlock"]
    assert_factored_like(grads, loop_grads(loss, model, batch))


@pytest.mark.parametrize("name", ["tied_module", "conv2d"])
def test_the_default_device_is_never_used(monkeypatch, name):
    """Here it is `meta`, which has no values. A low `max_error` also runs the fallbacks."""
    model, batch = CASES[name][0](), {"x": CASES[name][1]()}
    direction = {name: torch.randn_like(p) for name, p in model.named_parameters()}

    def run():
        grads = factored_grads(loss, model, batch, microbatch_size=2)
        sums = [
            clipped_grad_sum(loss, model, batch, max_grad_norm=1.0, clipping=rule).grads
            for rule in ("flat", "per_layer")
        ]
        chosen = make_rule(lambda norm: 1 / (1 + norm), 1.0, []).exact_weights(grads.norms())
        total = grads.weighted_sum([1.0, 0, 2, 3, 4])
        return *results(grads, direction), grads.norms(True), total, sums, chosen

    for max_error in (1000, 1e-9):
        monkeypatch.setattr("torch_bridge._factors.factored.GradientBlocks.max_error", max_error)
        expected = run()
        with torch.device("meta"):
            found = run()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("examples", [0, 3])
def test_no_examples_or_no_gradients(examples):
    model = nn.Linear(2, 4)
    grads = factored_grads(lambda _, x: x.sum(), model, torch.ones(examples, 2))
    found = results(grads, dict(model.named_parameters()))
    assert [x.shape for x in found] == [(examples,), (examples,), (examples, 16), (examples,) * 2]
    assert not any(x.any() for x in found)
    assert grads.norms(per_parameter=True)["bias"].tolist() == [0] * examples
    assert torch.equal(grads.weighted_sum([1] * examples)["weight"], torch.zeros(4, 2))


def test_losses_and_aux():
    model, x = nn.Linear(2, 4), torch.randn(5, 2)
    grads = factored_grads(lambda m, x: (m(x).sum(), {"out": m(x)[0]}), model, x, has_aux=True)
    torch.testing.assert_close(grads.aux, {"out": model(x)})
    torch.testing.assert_close(grads.losses, model(x).sum(1))
    assert factored_grads(lambda m, x: m(x).sum(), model, x).aux is None


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: g.dot([torch.ones(4, 2)]), TypeError, "must be a mapping"),
        (lambda g: g.dot({}), ValueError, "lacks 'weight'"),
        (lambda g: g.dot({"weight": torch.ones(4, 2), "b": 0}), ValueError, "also has 'b'"),
        (lambda g: g.dot({"weight": None}), TypeError, "must be a tensor, got NoneType"),
        (lambda g: g.dot({"weight": torch.ones(2, 4)}), ValueError, r"\(4, 2\), got \(2, 4\)"),
        (lambda g: g.project(0), ValueError, "dim must be at least 1"),
        (lambda g: g.project(4, seed=0.5), TypeError, "seed must be an integer"),
        (lambda g: g.weighted_sum([1, 2]), ValueError, r"shape \(3,\)"),
    ],
)
def test_bad_arguments(call, error, words):
    grads = factored_grads(lambda m, x: m(x).sum(), nn.Linear(2, 4, bias=False), torch.ones(3, 2))
    with pytest.raises(error, match=words):
        call(grads)
