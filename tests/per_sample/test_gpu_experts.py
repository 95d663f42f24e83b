"""The GPU code path for experts: it is accurate, and more experts need no more launches."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.bridge.models import model_loss
from tests.per_sample.gpu_model import CountReads, GpuModel, use_gpu_branch
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    assert_like_the_loop,
    length,
    loss,
)
from tests.per_sample.test_experts import SIZES, in_the_loop, sorted_rows
from torch_bridge import clipped_grad_sum, convert, per_sample_grads
from torch_bridge._factors import hardware

P, Q = 24, 16


def by_grouped_mm(x, weights):
    rows, offsets = sorted_rows(x[0] * len(weights) / 5, len(weights))
    return F.grouped_mm(rows, weights, offs=offsets)


def by_index(x, weights):
    ids = (x[0, :, 0].abs() * len(weights) / 2.5).long().clamp(max=len(weights) - 1)
    return x[0, :, None] @ weights[ids]


USES = {
    "grouped": lambda m, x: by_grouped_mm(x * m.gain, m.w),
    "chosen": lambda m, x: by_index(x * m.gain, m.w),
    "derived": lambda m, x: by_grouped_mm(x * m.gain, m.w.cos()),  # Each example has its own.
    "transposed": lambda m, x: by_grouped_mm((x * m.gain)[..., :Q], m.w.cos().mT),
}


def experts(use, count):
    model = Function(USES[use], w=(count, P, Q), gain=(P,))
    torch.nn.init.ones_(model.gain)
    return model


def counted(monkeypatch, call):
    with monkeypatch.context() as patch, GpuModel() as model, CountReads() as reads:
        use_gpu_branch(patch)
        call()
    return model.kernels, model.waits + reads.reads


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
@pytest.mark.parametrize("form", ["factors", "formed"])
def test_a_mixtures_launches_do_not_grow_with_experts_or_examples(
    monkeypatch, implementation, form
):
    def count(experts, examples):
        config = transformers.MixtralConfig(
            **SIZES | {"num_hidden_layers": 1}, num_local_experts=experts
        )
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation=implementation
        )
        tokens = torch.randint(1, 50, (examples, 16))
        batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
        convert(model.eval().bfloat16())
        return counted(
            monkeypatch, lambda: clipped_grad_sum(model_loss, model, batch, max_grad_norm=1)
        )

    monkeypatch.setattr("torch_bridge._factors.gradients._MOST_GROWTH", 1e3 * (form == "formed"))
    (few, few_waits), (many, many_waits) = count(16, 2), count(64, 20)
    assert many <= few + 100  # Uneven routing takes a further round or two.
    assert many_waits == few_waits


def test_padding_does_not_multiply_the_slabs_of_the_norms(monkeypatch):
    """A real model's segments fill several tiles. These do so with a tile of their own size."""

    def count(number):
        model, batch = experts("grouped", number), {"x": torch.randn(16, 128, P)}
        return counted(monkeypatch, lambda: clipped_grad_sum(loss, model, batch, max_grad_norm=1))[
            0
        ]

    monkeypatch.setattr(hardware, "GPU", hardware.GPU._replace(max_tile_elements=1 << 20))
    monkeypatch.setattr("torch_bridge._factors.gradients._MOST_GROWTH", 0)
    assert count(64) <= count(16) + 100


@pytest.mark.parametrize("use", USES)
def test_no_product_has_a_group_for_each_expert_of_each_example(monkeypatch, use):
    """`GpuModel` refuses 1,024 groups, as CUDA does."""

    def count(number, examples):
        model, batch = experts(use, number), {"x": torch.randn(examples, 12, P)}
        return counted(monkeypatch, lambda: per_sample_grads(loss, model, batch))[0]

    assert count(64, 40) <= count(16, 2) + 40


@pytest.mark.parametrize("tokens", [5, 150])
@pytest.mark.parametrize("use", USES)
def test_uneven_routing_equals_the_loop(monkeypatch, use, tokens):
    """One example sends all its tokens to one expert, and so needs further rounds."""
    model, x = experts(use, 12), torch.randn(4, tokens, P)
    x[0, :, 0], x[1, : tokens // 2, 0] = 0, 1
    expected = in_the_loop(loss, model, {"x": x})
    use_gpu_branch(monkeypatch)
    with GpuModel():
        assert_like_the_loop(loss, model, {"x": x}, expected)
        x[2, :, 1:] = torch.nan
        spoilt = per_sample_grads(loss, model, {"x": x})["w"]
    torch.testing.assert_close(
        spoilt[[0, 1, 3]].double(), expected["w"][[0, 1, 3]], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_bound_holds_through_the_rounds_under_autocast(monkeypatch, dtype):
    def lowered(model, batch):
        with torch.autocast("cpu", dtype):
            return loss(model, batch)

    model, x = experts("chosen", 10), torch.randn(2, 40, P)
    x[:, :30, 0] = 0
    exact = in_the_loop(loss, model, {"x": x})
    use_gpu_branch(monkeypatch)
    with GpuModel(truncate=True):
        found = clipped_grad_sum(lowered, model, {"x": x}, max_grad_norm=0.1)
        alone = [clipped_grad_sum(lowered, model, {"x": row[None]}, max_grad_norm=0.1) for row in x]
    assert_clipped_like(found, exact, 0.1, share=8 * torch.finfo(dtype).eps)
    assert all(0.0999 <= length(one.grads) <= 0.1 * (1 + 1e-6) for one in alone)
