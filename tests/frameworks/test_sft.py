"""The mixin on TRL's SFTTrainer."""

import copy
import functools
import json

import datasets
import peft
import pytest
import torch
import transformers
import trl

from tests.frameworks import sft, trainers
from tests.frameworks.trainers import assert_matches_loop, llama
from torch_bridge import clipped_grad_sum, dp
from torch_bridge._compat.functorch import transform_depth
from torch_bridge.dp._trainer import fused_head
from torch_bridge.dp._trainer.losses import example_loss


def dft_loss(logits, labels):
    losses = torch.nn.functional.cross_entropy(logits[0, 1:-1], labels[0, 2:], reduction="none")
    return (losses * (-losses.detach()).exp()).mean()


def test_its_defaults_of_bfloat16_and_checkpointing(tmp_path):
    (run := sft.trainer(tmp_path, lora=True, private={"verify": True})).train()
    assert run.args.bf16
    assert run.model.is_activation_checkpointing
    assert_matches_loop(run, llama(lora=True), 0.05)


def test_the_first_batchs_check_leaves_large_logits_to_trls_head(tmp_path, monkeypatch):
    monkeypatch.setattr(fused_head, "_MOST_LOGITS", 0)
    run, outside_vmap = sft.trainer(tmp_path, lora=True, private={"verify": True}), []
    head = run.model.get_output_embeddings()
    hook = head.register_forward_hook(lambda *_: outside_vmap.append(not transform_depth()))
    run.train()
    hook.remove()
    assert set(outside_vmap) == {False}
    assert_matches_loop(run, llama(lora=True), 0.05)


@pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
@pytest.mark.parametrize(
    ("changes", "loss"),
    [
        ({}, trainers.mean_token_loss),
        ({"loss_type": "dft"}, dft_loss),
        (
            {"label_smoothing_factor": 0.2},
            functools.partial(trainers.mean_token_loss, smoothing=0.2),
        ),
    ],
)
def test_its_losses(tmp_path, changes, loss):
    (run := sft.trainer(tmp_path, bf16=False, **changes)).train()
    assert_matches_loop(run, llama(), loss=loss)


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 384}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    config = transformers.MixtralConfig(**sizes, **heads, router_aux_loss_coef=0.5)
    return transformers.MixtralForCausalLM(config)


def glm4_moe():
    """It has no load-balancing loss of its own, but TRL's head computes one."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 384}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 0}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return transformers.Glm4MoeForCausalLM(transformers.Glm4MoeConfig(**sizes | heads | experts))


def granite_without_experts():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "shared_intermediate_size": 8, "vocab_size": 384}
    layers = {"num_hidden_layers": 1, "layer_types": ["attention"], "num_local_experts": 0}
    heads = {"num_attention_heads": 2, "mamba_n_heads": 2, "num_experts_per_tok": 0}
    config = transformers.GraniteMoeHybridConfig(**sizes | layers | heads)
    return transformers.GraniteMoeHybridForCausalLM(config)


@pytest.mark.parametrize("make_model", [glm4_moe, granite_without_experts])
def test_a_model_without_a_load_balancing_loss_gets_that_of_trls_head(tmp_path, make_model):
    settings = {"bf16": False, "max_steps": 1, "router_aux_loss_coef": 0.5}
    parts, private = {"model": make_model()}, {"log_training_loss": True, "verify": True}
    result = (run := sft.trainer(tmp_path, private=private, parts=parts, **settings)).train()
    trl.trainer.utils.add_fused_lm_head(model := make_model())
    options = {"fused_lm_head": True, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    data = sft.dataset().with_format("torch")
    losses = [model(**data[[i]], **options).loss for i in run.batches.ids()[0]]
    assert result.training_loss == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
    grads = [torch.autograd.grad(x, list(model.parameters())) for x in losses]
    grads = [torch.cat([x.flatten() for x in each]) for each in grads]
    expected = 0.5 / 4 * sum(x * min(1, trainers.CLIP_NORM / x.norm()) for x in grads)
    change = trainers.weights(model) - trainers.weights(run.model)
    assert (change - expected).norm() <= 1e-4 * expected.norm()


def test_each_example_has_its_own_load_balancing_loss(tmp_path):
    model = mixtral()
    private, parts = {"log_training_loss": True}, {"model": copy.deepcopy(model)}
    run = sft.trainer(tmp_path, private=private, parts=parts, bf16=False, max_steps=1)
    result, data = run.train(), sft.dataset().with_format("torch")
    losses = [model(**data[[i]], output_router_logits=True).loss for i in run.batches.ids()[0]]
    assert result.training_loss == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize(
    "options_for",
    [
        pytest.param(lambda x: {"output_router_logits": True}, id="the config's router weight"),
        pytest.param(
            lambda x: {"output_router_logits": True, "router_aux_loss_coef": 3.0},
            id="the call's router weight",
        ),
        pytest.param(lambda x: {"labels": None, "shift_labels": x}, id="shifted labels"),
        pytest.param(lambda x: {"support_ids": torch.stack([x, x + 1], -1)}, id="support"),
        pytest.param(lambda x: {"score_ids": x[..., None] + 1}, id="scores"),
    ],
)
def test_a_subclass_gets_what_trls_head_gives_for_its_options(tmp_path, options_for):
    def loss_fn(model, batch):
        ids = batch["input_ids"]
        outputs = model(ids, **{"labels": ids} | options_for(ids), fused_lm_head=True)
        scores = outputs.score_log_probs
        return outputs.loss + (0 if scores is None else scores.mean())

    class Own(sft.PrivateSFT):
        def compute_loss(self, model, inputs, **options):
            return loss_fn(model, inputs)

    parts = {"model": mixtral()}
    run = sft.trainer(tmp_path, Own, parts=parts, bf16=False, router_aux_loss_coef=0.1)
    run.current_gradient_accumulation_steps = 1  # Trainer sets this in its loop.
    batch = {"input_ids": torch.randint(3, 60, (2, 5), generator=torch.Generator().manual_seed(0))}
    expected = [loss_fn(run.model, {"input_ids": x[None]}) for x in batch["input_ids"]]
    grads = [torch.autograd.grad(x, list(run.model.parameters())) for x in expected]
    private_loss = example_loss(run)
    clipped = clipped_grad_sum(private_loss, run.model, batch, max_grad_norm=1)
    torch.testing.assert_close(clipped.losses, torch.stack(expected))
    norms = torch.stack([torch.nn.utils.get_total_norm(x) for x in grads])
    torch.testing.assert_close(clipped.norms, norms, rtol=1e-4, atol=0)
    outside_vmap = private_loss(run.model, {"input_ids": batch["input_ids"][:1]})
    torch.testing.assert_close(outside_vmap, expected[0])


def test_a_subclass_reads_the_fused_heads_outputs(tmp_path):
    class Confident(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **options):
            outputs = model(**inputs, fused_lm_head=True)
            self._metrics["train"]["own"].append(1.0)
            return outputs.loss + outputs.entropy.sum()

    def loss(logits, labels):
        entropy = torch.distributions.Categorical(logits=logits[0, 1:-1]).entropy()
        return trainers.mean_token_loss(logits, labels) + entropy.sum()

    (
        run := sft.trainer(
            tmp_path, type("Mine", (dp.PrivateTrainerMixin, Confident), {}), bf16=False
        )
    ).train()
    assert_matches_loop(run, llama(), loss=loss)
    assert not any("own" in entry for entry in run.state.log_history)


@pytest.mark.filterwarnings("ignore:This sequence already has </s>")
def test_text_with_an_adapter_logs_trls_metrics_only_for_held_out_data(tmp_path):
    rows = [{"prompt": f"{i}+1=", "completion": str(i + 1), "user": i // 2} for i in range(20)]
    texts = datasets.Dataset.from_list(rows)
    parts = {"train_dataset": texts, "eval_dataset": texts, "peft_config": peft.LoraConfig()}
    saving = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    private = {"noise_multiplier": 1.0, "group_by": "user"}
    (run := sft.trainer(tmp_path, private=private, parts=parts, **saving)).train()
    assert run.privacy_engine.accountant.history == [(1, 4 / 10, 3)]
    state = json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())
    names = {name for entry in state["log_history"] for name in entry}
    assert {n for n in names if "eval_" not in n} == {"epoch", "epsilon", "learning_rate", "step"}
    assert {"eval_entropy", "eval_mean_token_accuracy"} <= names
    assert not any(entry.get("eval_num_tokens") for entry in state["log_history"])
    assert state["total_flos"] == state["num_input_tokens_seen"] == 0


@pytest.mark.parametrize("name", ["packing", "padding_free", "activation_offloading"])
def test_settings_that_it_refuses(tmp_path, name):
    with pytest.raises(ValueError, match=f"cannot honour {name}=True"):
        sft.trainer(tmp_path, **{name: True})


def test_data_that_it_refuses(tmp_path):
    packed = trl.pack_dataset(sft.dataset(), 16)
    with pytest.raises(ValueError, match="a packed train_dataset"):
        sft.trainer(tmp_path, parts={"train_dataset": packed})
    with pytest.raises(ValueError, match="group_by must be the name of a column"):
        sft.trainer(tmp_path, private={"group_by": list(range(22))}).train()
