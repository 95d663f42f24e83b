"""The GPU code path of clipping: its accuracy, launches and syncs, also for long sequences."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.bridge.support import loop_grads
from tests.per_sample.gpu_model import CountReads, GpuModel, use_gpu_branch
from tests.per_sample.support import Function, assert_clipped_like, length, loss, weighted
from torch_bridge import clipped_grad_sum, convert, per_sample_grads
from torch_bridge._factors import gram_matrices, hardware
from torch_bridge._factors.clipping import ClippingAccumulator

ROUNDING = 1 + 1e-6
SIXTEEN_BITS = [torch.bfloat16, torch.float16]


@pytest.fixture
def gpu(device, monkeypatch):
    """A real GPU, or the CPU with the GPU's branch and tensor cores that truncate."""
    if device == "cuda":
        yield device
        return
    use_gpu_branch(monkeypatch)
    with GpuModel(truncate=True):
        yield device


@pytest.fixture
def never_exactly(monkeypatch):
    monkeypatch.delattr(ClippingAccumulator, "_add_exactly")


def gpt2(layers, dtype):
    sizes = {"n_embd": 64, "n_head": 2, "vocab_size": 90, "n_layer": layers}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return convert(transformers.GPT2LMHeadModel(config).to(dtype).eval())


def next_token_loss(model, tokens):
    logits = model(tokens, attention_mask=torch.ones_like(tokens)).logits
    return F.cross_entropy(logits[0, :-1].float(), tokens[0, 1:])


def count_clipping(monkeypatch, model, **options):
    """The counts of the whole call, and the kernels of its norms and sums alone."""
    kernels, add = [], ClippingAccumulator.add

    def counted(*args):
        start = whole.kernels
        norms = add(*args)
        kernels.append(whole.kernels - start)
        return norms

    with monkeypatch.context() as patch, GpuModel() as whole, CountReads() as reads:
        use_gpu_branch(patch)
        patch.setattr(ClippingAccumulator, "add", counted)
        tokens = torch.randint(90, (6, 8))
        clipped_grad_sum(next_token_loss, model, tokens, max_grad_norm=0.1, **options)
    return whole, whole.waits + reads.reads, kernels


@pytest.mark.parametrize("dtype", [torch.float32, *SIXTEEN_BITS])
@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
def test_one_wait_a_microbatch_and_no_more_operations_for_more_layers(monkeypatch, dtype, clipping):
    (_, waits, shallow), (whole, _, deep) = (
        count_clipping(monkeypatch, gpt2(layers, dtype), microbatch_size=3, clipping=clipping)
        for layers in (2, 6)
    )
    assert waits == 2
    assert shallow == deep
    assert max(deep) <= 400
    assert torch.float64 not in whole.products
    if dtype != torch.float32:  # Only the tied embedding's cross terms need float32.
        # By layer, the biases and gains of each of three widths take one vector-matrix product.
        assert whole.products[torch.float32] == 2 * (1 + 3 * (clipping == "per_layer"))


@pytest.mark.usefixtures("never_exactly")
@pytest.mark.parametrize("dtype", [torch.float32, *SIXTEEN_BITS])
def test_a_transformers_sum_is_that_of_its_per_sample_gradients(gpu, dtype):
    model, tokens = gpt2(2, dtype).to(gpu), torch.randint(12, (4, 8), device=gpu)
    if dtype != torch.float32:  # Otherwise per_sample_grads would round its results.
        model.float()
    with torch.autocast(gpu, dtype, enabled=dtype != torch.float32):
        each = per_sample_grads(next_token_loss, model, tokens)
        found = clipped_grad_sum(next_token_loss, model, tokens, max_grad_norm=0.1)
    share = 1e-5 if dtype == torch.float32 else 1e-4
    assert_clipped_like(found, {name: x.double() for name, x in each.items()}, 0.1, share)


def rows_of(kind, rows, width):
    if kind == "equal":
        return (1 + torch.rand(())).expand(1, rows, width)
    x = torch.randn(1, rows, width)
    if kind == "outlier":  # Every later term is truncated against the first.
        x = x.abs() * torch.where(torch.arange(width) == 0, 100, 0.03)
    return x


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("kind", ["equal", "outlier", "normal"])
@pytest.mark.parametrize("second", [1.0, -0.5, -0.9, -0.99])
@pytest.mark.parametrize("bound", [1e-9, 0.01])
def test_the_bound_holds_on_tensor_cores(gpu, dtype, kind, second, bound):
    model = nn.Linear(1100, 24, bias=False, device=gpu, dtype=dtype)
    x, g = rows_of(kind, 2, 1100), rows_of(kind, 2, 24)
    batch = {"x": torch.cat([x, x * second], 1), "g": torch.cat([g, g], 1)}
    batch = {name: x.to(gpu, dtype) for name, x in batch.items()}
    found = clipped_grad_sum(weighted, model, batch, max_grad_norm=bound)
    assert bound * (1 - 1e-3) <= length(found.grads) <= bound * ROUNDING
    exact = loop_grads(weighted, model, batch)["weight"][0]
    assert (found.grads["weight"] / bound - exact / exact.norm()).norm() <= 1e-3


@pytest.mark.parametrize("width", [5, 2048, 2049, 4096, 7000])
def test_the_gpus_strips_and_groups_give_the_exact_norm(monkeypatch, width):
    use_gpu_branch(monkeypatch)
    monkeypatch.setattr(hardware, "CPU", hardware.GPU._replace(gram_rows=4))
    left, right = (torch.randint(-3, 4, (2, 11, n)).float() for n in (width, 3))
    expected = (left.double().mT @ right.double()).square().sum((1, 2))
    assert torch.equal(gram_matrices.ghost_norms([(left, right)]).value, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_spoilt_example_leaves_the_others_of_a_stack(gpu, dtype):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).to(gpu, dtype)
    x = torch.randn(4, 2, 32, device=gpu, dtype=dtype)
    expected = clipped_grad_sum(loss, model, {"x": x[[0, 2, 3]]}, max_grad_norm=0.1)
    x[1, 0, 0] = torch.inf
    found = clipped_grad_sum(loss, model, {"x": x}, max_grad_norm=0.1)
    assert found.norms.isfinite().tolist() == [True, False, True, True]
    torch.testing.assert_close(found.grads, expected.grads)


@pytest.mark.usefixtures("never_exactly")
@pytest.mark.parametrize("branch", ["cpu", "gpu"])
@pytest.mark.parametrize("tokens", [700, 2000])
def test_long_sequences_keep_to_their_gram_matrices(monkeypatch, branch, tokens):
    """With a tied head, frequent tokens, padding, and activations that share a direction."""

    def text_loss(m, batch):
        hidden = m.layer(m.table(batch["x"]) + 2).tanh()
        return F.cross_entropy(F.linear(hidden, m.table.weight)[0], batch["y"][0])

    monkeypatch.setattr("torch_bridge._factors.gradients._MOST_GROWTH", 0)  # As in a wide model.
    model = Function(None, table=nn.Embedding(300, 128), layer=nn.Linear(128, 128))
    nn.init.normal_(model.table.weight, std=0.1)
    x, y = (300 * torch.rand(2, 2, tokens) ** 3).long()
    x[1, tokens // 2 :], y[1, tokens // 2 :] = 0, -100
    expected = loop_grads(text_loss, model, {"x": x, "y": y})
    if branch == "gpu":
        use_gpu_branch(monkeypatch)
    with GpuModel() if branch == "gpu" else contextlib.nullcontext():
        found = clipped_grad_sum(text_loss, model, {"x": x, "y": y}, max_grad_norm=0.01)
    assert_clipped_like(found, expected, 0.01, share=2e-5)


@pytest.mark.parametrize("remainder", [1e-4, 0.03, 0.3, 0.6])
@pytest.mark.parametrize("alignment", [0.0, 0.2, 30.0])
def test_long_sequences_that_cancel(monkeypatch, remainder, alignment):
    monkeypatch.setattr("torch_bridge._factors.gradients._MOST_GROWTH", 0)
    x, g = torch.full((1, 400, 128), 1.7), torch.randn(1, 400, 128) + alignment
    batch = {"x": torch.cat([x, x * (remainder - 1)], 1), "g": torch.cat([g, g.roll(1, 1)], 1)}
    found = clipped_grad_sum(weighted, nn.Linear(128, 128, bias=False), batch, max_grad_norm=0.01)
    assert 0.01 * (1 - 1e-4) <= length(found.grads) <= 0.01 * ROUNDING
