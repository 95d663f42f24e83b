"""Mixtures of experts, against the loop. Our fallback and vmap's both warn, and so fail."""

import contextlib
import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.bridge.models import model_loss
from tests.bridge.support import loop_grads
from tests.per_sample.gpu_model import CountReads, GpuModel, use_gpu_branch
from tests.per_sample.support import (
    Function,
    assert_clipped_like,
    assert_factored_like,
    assert_like_the_loop,
    count_pieces,
    length,
    loss,
    text,
)
from torch_bridge import clipped_grad_sum, convert, factored_grads, per_sample_grads, verify
from torch_bridge._factors.rules import make_rule
from torch_bridge._per_sample.api import clip_and_sum
from torch_bridge._per_sample.layers.standard import Layers

EXPERTS, P, Q = 5, 24, 16
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
SIZES |= {"num_experts_per_tok": 2, "initializer_range": 0.2, "pad_token_id": 0}
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 6},  # Transposed weights, and biases.
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 16},  # A shared expert besides.
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 24},  # By a plain bmm.
}
FAMILIES["qwen2_moe"]["shared_expert_intermediate_size"] = 8


def mixture(family="mixtral", implementation=None, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], **options)
    chosen = {"experts_implementation": implementation} if implementation else {}
    return transformers.AutoModelForCausalLM.from_config(config, **chosen).eval()


def in_the_loop(loss_fn, model, batch):
    """The reference loop, in float32 because grouped_mm does not support float64."""
    grads = loop_grads(loss_fn, model, batch, torch.float32)
    return {name: x.double() for name, x in grads.items()}


def assert_all_like_the_loop(loss_fn, model, batch, expected, **options):
    assert_like_the_loop(loss_fn, model, batch, expected, **options)
    assert_factored_like(factored_grads(loss_fn, model, batch, **options), expected)


def three_axes(model):
    return [p for p in model.parameters() if p.ndim == 3 and p.requires_grad]


@pytest.mark.parametrize(
    ("family", "implementation"),
    [(x, y) for x in ("mixtral", "gpt_oss") for y in ("grouped_mm", "batched_mm", "eager")]
    + [("qwen2_moe", None), ("llama4_text", None)],
)
def test_transformers_experts_keep_their_factors(monkeypatch, family, implementation):
    model, batch = mixture(family, implementation), text()
    expected = in_the_loop(model_loss, model, batch)
    assert_all_like_the_loop(model_loss, convert(model), batch, expected)
    pieces = count_pieces(monkeypatch)
    clipped_grad_sum(model_loss, model, batch, max_grad_norm=1)
    assert [pieces[p] for p in three_axes(model)] == [0] * 4
    assert all(vars(x).get("config", model.config) is model.config for x in model.modules())


@pytest.mark.parametrize("masked", [False, True])
def test_the_routers_loss(masked):
    model, batch = mixture(output_router_logits=True, router_aux_loss_coef=5.0), text()
    if not masked:
        del batch["attention_mask"]
    expected = in_the_loop(model_loss, model, batch)
    assert_like_the_loop(model_loss, convert(model), batch, expected)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_checkpointing(implementation, reentrant):
    model, batch = mixture(implementation=implementation).train(), text()
    expected = in_the_loop(model_loss, model, batch)
    convert(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_like_the_loop(model_loss, model, batch, expected, microbatch_size=4)


FUSED = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    ("family", "implementation", "targets", "checkpointing"),
    [
        ("mixtral", "grouped_mm", {"target_modules": ["q_proj", "v_proj"]}, False),
        ("mixtral", "grouped_mm", {"target_modules": "all-linear"}, True),
        ("mixtral", "eager", FUSED, True),
        ("gpt_oss", "grouped_mm", FUSED, False),
        ("llama4_text", None, FUSED, False),
    ],
)
def test_lora_never_copies_the_experts(family, implementation, targets, checkpointing):
    class Shapes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if type(out) is torch.Tensor and out.ndim > 2 and sorted(out.shape[-2:]) == [32, 48]:
                assert out.untyped_storage().nbytes() <= 6 * 32 * 48 * 4
            return out

    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **targets)
    model, batch = peft.get_peft_model(mixture(family, implementation), config).train(), text()
    expected = in_the_loop(model_loss, model, batch)
    if checkpointing:
        model.gradient_checkpointing_enable()
    convert(model)
    assert_factored_like(factored_grads(model_loss, model, batch), expected)
    with Shapes():
        assert_like_the_loop(model_loss, model, batch, expected)


def test_two_forward_passes_through_lora_on_fused_weights():
    def preference(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch).loss
        return F.logsigmoid(model(**batch).loss - reference) + model(**batch).loss

    config = peft.LoraConfig(r=2, init_lora_weights=False, **FUSED)
    model, batch = peft.get_peft_model(mixture(), config), text()
    expected = in_the_loop(preference, model, batch)
    assert_like_the_loop(preference, convert(model), batch, expected)


def test_an_expert_with_one_token_gets_a_product_of_several_rows():
    """Otherwise the other examples' routing would decide which kernel rounds that token."""
    model, counts = Function(USES["grouped"], w=(EXPERTS, P, Q)), []

    class Counts(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten._grouped_mm:
                counts.extend(args[2].diff(prepend=args[2].new_zeros(1)).tolist())
            return func(*args, **kwargs or {})

    with Counts():
        per_sample_grads(loss, model, {"x": torch.zeros(1, 1, P)})
    assert counts == [4, 3, 3, 3, 3]


def test_verify_accepts_a_mixture_in_sixteen_bits():
    report = verify(model_loss, convert(mixture().bfloat16()), text())
    assert report.vectorised
    assert report.comparable
    assert not report.dense_parameters


def sorted_rows(x, experts):
    """Each row's expert is decided by its first number. Returns what grouped_mm takes."""
    ids, order = (x[:, 0].abs() * 2).long().clamp(max=experts - 1).sort()
    counts = torch.histc(ids.float(), experts, 0, experts - 1)
    return x[order], counts.cumsum(0, dtype=torch.int32)


def grouped(x, weights):
    rows, offsets = sorted_rows(x[0], EXPERTS)
    return F.grouped_mm(rows, weights, offs=offsets)


def ids_of(x):
    return (x[0, :, 0] * 2).long().clamp(-EXPERTS, EXPERTS - 1)


def changed_choice(m, x):
    chosen = m.w[ids_of(x)]
    chosen.mul_(2)
    return torch.bmm(x[0, :, None], chosen)


def without_grad(m, x):
    with torch.no_grad():
        target = grouped(x, m.w) + (x[0, :, None] @ m.w[ids_of(x)])[:, 0]
    return grouped(x, m.w) * target


def updated(m, x):
    return torch.baddbmm(m.w, m.w[:, :, :2] * x.mean(), m.w[:, :2], alpha=0.5)


USES = {
    "grouped": lambda m, x: grouped(x, m.w),
    "twice": lambda m, x: grouped(grouped(x, m.w).sin()[None], m.w.transpose(1, 2)),
    "derived": lambda m, x: grouped(x, m.w.cos()),
    "derived_and_transposed": lambda m, x: grouped(x[..., :Q], m.w.cos().mT),
    "also_in_a_penalty": lambda m, x: grouped(x, m.w) + m.w.square().mean(),
    "also_a_convolution": lambda m, x: (
        grouped(x, m.w).sin().mean() + F.conv1d(x[:, :1].mT * x[:, :1, :Q], m.w)
    ),
    "constant": lambda m, x: grouped(x * m.w[0, 0, 0], m.w.detach()),
    "chosen": lambda m, x: x[0, :, None] @ m.w[ids_of(x)],
    "chosen_and_transposed": lambda m, x: m.w[ids_of(x)].mT.bmm(x[0, :, :, None]),
    "chosen_for_einsum": lambda m, x: torch.einsum("tp,tpq->tq", x[0], m.w[ids_of(x)]),
    "chosen_and_changed": changed_choice,
    "every_expert": lambda m, x: torch.bmm(x.expand(EXPERTS, -1, -1), m.w),
    "without_grad": without_grad,
    "updated": lambda m, x: grouped(x, updated(m, x)),
    "updated_and_summed": lambda m, x: x @ updated(m, x).sum(0),
}


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("use", USES)
def test_every_use_of_fused_weights(device, use, tokens):
    """With 70 tokens the products are smaller than their factors."""
    model = Function(USES[use], w=(EXPERTS, P, Q)).to(device)
    batch = {"x": torch.randn(4, tokens, P, device=device)}
    expected = in_the_loop(loss, model, batch)
    assert_like_the_loop(loss, model, batch, expected)
    assert_factored_like(factored_grads(loss, model, batch, microbatch_size=3), expected)


@pytest.mark.parametrize(("tokens", "pieces"), [(20, 0), (35, 1)])
def test_the_smaller_form_is_kept(monkeypatch, tokens, pieces):
    model, found = Function(USES["grouped"], w=(EXPERTS, P, Q)), count_pieces(monkeypatch)
    clipped_grad_sum(loss, model, {"x": torch.randn(2, tokens, P)}, max_grad_norm=1)
    assert found[model.w] == pieces


@pytest.mark.parametrize("branch", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_bound_with_segments_of_many_lengths(monkeypatch, branch, dtype):
    monkeypatch.setattr("torch_bridge._factors.gradients._MOST_GROWTH", 0)
    model = Function(USES["grouped"], w=(EXPERTS, P, Q)).to(dtype)
    x = (torch.randn(4, 200, P) * torch.tensor([0.01, 0.5, 1, 3]).view(4, 1, 1)).to(dtype)
    each = factored_grads(loss, model, {"x": x})
    exact = {"w": torch.stack([each.weighted_sum(row)["w"] for row in torch.eye(4)]).double()}
    if branch == "gpu":
        use_gpu_branch(monkeypatch)
    with GpuModel() if branch == "gpu" else contextlib.nullcontext():
        found = clipped_grad_sum(loss, model, {"x": x}, max_grad_norm=0.1)
        alone = [clipped_grad_sum(loss, model, {"x": row[None]}, max_grad_norm=0.1) for row in x]
    assert_clipped_like(found, exact, 0.1, share=1e-4)
    assert all(0.0999 <= length(one.grads) <= 0.1 * (1 + 1e-6) for one in alone)


def test_all_layers_experts_cost_one_further_wait(monkeypatch):
    use_gpu_branch(monkeypatch)
    model = convert(mixture())
    with GpuModel() as whole, CountReads() as reads:
        clipped_grad_sum(model_loss, model, text(), max_grad_norm=1)
    assert whole.waits + reads.reads == 2


def test_an_example_that_is_not_finite_reaches_no_other():
    model, x, others = Function(USES["grouped"], w=(EXPERTS, P, Q)), torch.randn(4, 3, P), [0, 2, 3]
    expected = in_the_loop(loss, model, {"x": x[others]})
    x[1, :, 1] = torch.nan
    found = clipped_grad_sum(loss, model, {"x": x}, max_grad_norm=0.1)
    grads = factored_grads(loss, model, {"x": x})
    assert found.norms[1].isnan()
    assert_clipped_like(found._replace(norms=found.norms[others]), expected, 0.1)
    rows = expected["w"].flatten(1)
    torch.testing.assert_close(grads.gram()[others][:, others], (rows @ rows.T).float())
    assert grads.project(8)[others].isfinite().all()
    assert grads.dot({"w": model.w})[others].isfinite().all()


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_groups_of_examples_clipped_per_layer(microbatch_size):
    model, batch = Function(USES["grouped"], w=(EXPERTS, P, Q)), {"x": torch.randn(6, 3, P)}
    parts = in_the_loop(loss, model, batch)["w"].split([2, 1, 3])
    options = {"group_sizes": [2, 1, 3], "microbatch_size": microbatch_size}
    found = clip_and_sum(loss, model, batch, make_rule("per_layer", [0.1], ["w"]), **options)
    assert_clipped_like(found, {"w": torch.stack([x.mean(0) for x in parts])}, 0.1)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("expert", [-EXPERTS - 1, EXPERTS])
def test_an_expert_that_does_not_exist(expert):
    model = Function(lambda m, ids: torch.ones(2, 1, P) @ m.w[ids[0]], w=(EXPERTS, P, Q))
    with pytest.raises(IndexError):
        per_sample_grads(loss, model, {"x": torch.tensor([[0, 1], [expert, 2]])})


@pytest.mark.parametrize("settings", [(7, 0, 6), (7, 0, 7), (3, -1.5, 2.5), (256, 0, 255)])
def test_histc(settings):
    x = torch.cat([torch.randn(3, 300) * 3, torch.arange(-2.0, 298).expand(3, -1)], 1)
    grads = per_sample_grads(
        lambda m, x: m.w @ x.histc(*settings), Function(None, w=(settings[0],)), x
    )
    assert torch.equal(grads["w"], torch.stack([row.histc(*settings) for row in x]))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_no_factor_waits_for_the_garbage_collector(monkeypatch, implementation):
    config = peft.LoraConfig(r=2, **FUSED)
    model, made, start = (
        peft.get_peft_model(mixture(implementation=implementation), config),
        [],
        Layers.start_vmap,
    )
    model.requires_grad_(True)
    monkeypatch.setattr(Layers, "start_vmap", lambda x: made.append(weakref.ref(x)) or start(x))
    gc.disable()
    try:
        clipped_grad_sum(model_loss, convert(model), text(), max_grad_norm=1)
        assert [ref() for ref in made] == [None]
    finally:
        gc.enable()


def test_a_write_into_chosen_matrices_reaches_their_transpose_and_the_aux():
    def loss_fn(model, batch):
        transposed = (chosen := model.w[batch["ids"]]).mT
        chosen.mul_(2)
        return (batch["x"] @ transposed).sin().sum(), model.w[batch["ids"]]

    model = Function(None, w=(3, 4, 4))
    batch = {"x": torch.randn(3, 2, 4), "ids": torch.tensor([2, 0, 2])}
    found = factored_grads(loss_fn, model, batch, has_aux=True)
    assert_factored_like(found, loop_grads(lambda *args: loss_fn(*args)[0], model, batch))
    assert torch.equal(found.aux[:, 0], model.w[batch["ids"]])
