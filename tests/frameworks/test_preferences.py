"""The mixin on TRL's DPOTrainer and RewardTrainer, where an example is a pair."""

import importlib
import json

import datasets
import peft
import pytest
import torch
import transformers
import trl

from tests.engine.planting import refused_with_version, rewrite
from tests.frameworks import preferences
from tests.frameworks.preferences import (
    PrivateDPO,
    PrivateReward,
    adapted,
    assert_matches_loop,
    moved,
    pairs,
    scorer,
    with_reference,
)
from tests.frameworks.trainers import llama, weights
from torch_bridge import dp

pytestmark = pytest.mark.filterwarnings("ignore:This sequence already has </s>")
KINDS = pytest.mark.parametrize(
    ("kind", "models"), [(PrivateDPO, with_reference), (PrivateReward, scorer)]
)
LOSSES = [
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop", "sft", "udpo"),
]


def test_dpo_with_its_defaults_and_a_new_adapter(tmp_path):
    defaults = {"bf16": None, "activation_checkpointing": None}
    run = assert_matches_loop(tmp_path, PrivateDPO, adapted(), {"verify": True}, 0.1, **defaults)
    assert run.args.bf16
    assert run.model.is_activation_checkpointing


def test_all_losses_at_once_with_weights_for_losses_pairs_and_tokens(tmp_path):
    options = {"loss_weights": [0.1 if x in ("ipo", "sppo_hard") else 1 + len(x) for x in LOSSES]}
    options |= {"use_weighting": True, "ld_alpha": 0.3, "label_smoothing": 0.1, "beta": 0.4}
    assert_matches_loop(tmp_path, private={"verify": True}, loss_type=LOSSES, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss(tmp_path, name):
    assert_matches_loop(tmp_path, loss_type=name, label_smoothing=0.1, discopop_tau=0.2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The `'keep_end'` truncation mode is deprecated")
@pytest.mark.parametrize(
    "changes",
    [
        {"f_divergence_type": "forward_kl"},
        {"f_divergence_type": "js_divergence"},
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3},
        {"max_length": 5},
        {"max_length": 9, "truncation_mode": "keep_end"},
        {"pad_to_multiple_of": 20},
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5},
        {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 5, "ld_alpha": 0.5},
        {"activation_checkpointing": True},
        {"dataloader_num_workers": 1},
    ],
    ids=lambda changes: "+".join(f"{name}={x}" for name, x in changes.items()),
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_option_of_dpo(tmp_path, changes):
    assert_matches_loop(tmp_path, **changes)


def saved(folder):
    llama().save_pretrained(folder / "model")
    return {"model": str(folder / "model")}


def experts():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 384}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    return {"model": model, "ref_model": moved(model)}


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return {"model": llama(), "peft_config": config}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "changes"),
    [
        pytest.param(lambda _: {"model": llama(lora=True)}, {}, id="a copy of a trained adapter"),
        pytest.param(lambda _: adapted(init_lora_weights="pissa")(), {}, id="PiSSA"),
        pytest.param(lambda _: adapted()() | {"ref_model": moved(llama())}, {}, id="both"),
        pytest.param(lambda _: adapted()(), {"precompute_ref_log_probs": True}, id="precomputed"),
        pytest.param(lambda _: {"model": llama()}, {"precompute_ref_log_probs": True}, id="none"),
        pytest.param(saved, {}, id="loaded again"),
        pytest.param(lambda _: experts(), {"router_aux_loss_coef": 0.5}, id="experts"),
        pytest.param(lambda _: prompt_tuned(), {}, id="prompt tuning"),
    ],
)
def test_a_kind_of_reference(tmp_path, models, changes):
    assert_matches_loop(tmp_path, models=lambda: models(tmp_path), **changes)


@pytest.mark.slow
@pytest.mark.parametrize("has_adapter", [False, True])
def test_dpo_never_forms_a_large_heads_logits(tmp_path, has_adapter):
    def models():
        config = llama().config
        config.vocab_size, config.tie_word_embeddings = 20_000, True
        model = transformers.LlamaForCausalLM(config)
        other = {"peft_config": peft.LoraConfig()} if has_adapter else {"ref_model": moved(model)}
        return {"model": model} | other

    options = {"models": models, "use_weighting": True, "max_steps": 1}
    assert_matches_loop(tmp_path, **options)
    run = preferences.trainer(tmp_path, pad_to_multiple_of=256, **options)
    with torch.profiler.profile(profile_memory=True) as profile:
        run.train()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 4 * 256 * 20_000  # The logits of one text.


@pytest.mark.parametrize(
    "changes", [{}, {"precompute_ref_log_probs": True}, {"activation_checkpointing": True}]
)
def test_half_of_an_adapter_stays_frozen(tmp_path, changes):
    model = llama(lora=True)
    frozen = [p.requires_grad_(False) for name, p in model.named_parameters() if "lora_A" in name]

    def models():
        return {"model": model, "eval_dataset": pairs(2)}

    changes = changes | {"eval_strategy": "steps", "eval_steps": 1}
    run = preferences.trainer(tmp_path, PrivateDPO, models, {"verify": True}, **changes)
    before = [p.clone() for p in model.parameters()]
    run.train()
    assert not any(p.requires_grad for p in frozen)
    now = zip(model.named_parameters(), before, strict=True)
    assert {name.split(".", 7)[-1] for (name, p), x in now if not p.equal(x)} == {
        "lora_B.default.weight"
    }


def test_a_reward_model_with_margins_and_centring(tmp_path):
    def models():
        return scorer() | {"train_dataset": pairs(margin=lambda i: i / 4)}

    options = {"center_rewards_coefficient": 0.3, "activation_checkpointing": True}
    assert_matches_loop(tmp_path, PrivateReward, models, {"verify": True}, **options)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"bf16": True, "share": 0.1}, {"pad_to_multiple_of": 20}])
def test_a_reward_model_with_an_adapter(tmp_path, changes):
    def models():
        return scorer() | {"peft_config": peft.LoraConfig(task_type="SEQ_CLS")}

    assert_matches_loop(tmp_path, PrivateReward, models, **changes)


@KINDS
def test_pairs_run_together_and_only_held_out_pairs_are_logged(tmp_path, kind, models):
    def parts():
        data = {"train_dataset": pairs(user=lambda i: i // 2), "eval_dataset": pairs(2)}
        return models() | data

    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    private = {"noise_multiplier": 1.0, "group_by": "user"}
    (run := preferences.trainer(tmp_path, kind, parts, private, **saving)).train()
    assert run.privacy_engine.accountant.history == [(1, 4 / 6, 2)]
    assert max(len(part) for step in run.batches.parts for part in step) >= 2
    state = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    names = {name for entry in state["log_history"] for name in entry}
    assert {n for n in names if "eval_" not in n} == {"epoch", "epsilon", "learning_rate", "step"}
    assert names & {"eval_rewards/margins", "eval_margin"}
    assert not any(entry.get("eval_num_tokens") for entry in state["log_history"])
    assert state["total_flos"] == state["num_input_tokens_seen"] == 0
    assert not run._metrics["train"]


def with_rope(kind):
    """Beyond 16 tokens, either kind changes the positions of all rows. "dynamic" remembers that."""
    config = llama().config
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 10.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
        rope |= {"original_max_position_embeddings": 16}
    config.rope_parameters, config.max_position_embeddings = rope, 64 if kind == "longrope" else 16
    torch.manual_seed(0)
    return config


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("kind", "rope", "changes"),
    [
        (PrivateDPO, "longrope", {"precompute_ref_log_probs": True}),
        (PrivateDPO, "dynamic", {"precompute_ref_log_probs": True}),
        (PrivateDPO, "longrope", {}),
        (PrivateDPO, "dynamic", {}),
        (PrivateReward, "longrope", {}),
    ],
)
def test_one_long_pair_moves_a_step_by_at_most_the_clip_norm(tmp_path, kind, rope, changes):
    """The others are not clipped, so a change in their reference values would show."""
    long = {"prompt": "L", "chosen": "abc" * 20, "rejected": "d"}
    rows = [x | {"chosen": x["chosen"] + "z" * 15 * (i % 2)} for i, x in enumerate(pairs(4))]

    def clipped_sum(rows, stock_first=False):
        def models():
            config, data = with_rope(rope), {"train_dataset": dataset}
            if kind is PrivateReward:
                config.num_labels = 1
                return data | {"model": transformers.LlamaForSequenceClassification(config)}
            model = transformers.LlamaForCausalLM(config)
            return data | {"model": model, "ref_model": moved(model)}

        dataset = datasets.Dataset.from_list(rows)
        options = {"per_device_train_batch_size": len(rows), "gradient_accumulation_steps": 1}
        options |= {"max_steps": 1, "learning_rate": float(len(rows))} | changes
        if stock_first:  # It leaves its reference values, from batches, in the data set's cache.
            preferences.stock(tmp_path, kind, models, **options)
        run = preferences.trainer(tmp_path, kind, models, {"max_grad_norm": bound}, **options)
        before = weights(run.model)
        run.train()
        return before - weights(run.model)

    bound = 1e3
    alone, others = clipped_sum([long]), clipped_sum(rows)
    together = clipped_sum([long, *rows], stock_first=True)
    assert (together - others - alone).norm() <= 1e-4 * together.norm()
    bound = alone.norm().item() / 10
    moved_by = clipped_sum([long, *rows]) - clipped_sum(rows)
    assert moved_by.norm() == pytest.approx(bound, rel=1e-3)


def test_dropout_in_the_precomputation_is_secret_and_leaves_no_trace(tmp_path):
    def precomputed(count, seed):
        def models():
            return {
                "model": llama(dropout=0.5),
                "train_dataset": pairs(count, nonce=lambda _: seed),
            }

        options = {"precompute_ref_log_probs": True, "disable_dropout": False}
        run = preferences.trainer(tmp_path, models=models, private={"seed": seed}, **options)
        return run.train_dataset[0]["ref_chosen_logps"], torch.get_rng_state()

    (value, state), (other_value, other_state) = precomputed(2, seed=1), precomputed(3, seed=2)
    assert value != other_value
    assert torch.equal(state, other_state)


@pytest.mark.slow
def test_a_resumed_run_continues_bit_for_bit(tmp_path):
    def make():
        saving = {"save_strategy": "steps", "save_steps": 1, "disable_dropout": False}
        private = {"noise_multiplier": 1.0}
        models = adapted(lora_dropout=0.3)
        return preferences.trainer(tmp_path, PrivateDPO, models, private, **saving)

    (run := make()).train()
    (resumed := make()).train(str(tmp_path / "checkpoint-1"))
    assert torch.equal(weights(resumed.model), weights(run.model))


@pytest.mark.slow
def test_a_subclass_reads_the_heads_statistics_and_its_own_fields(tmp_path):
    class Confident(trl.DPOTrainer):
        def _compute_loss(self, model, inputs, return_outputs):
            scale, names = inputs.pop("extra")["scale"], inputs.pop("names")
            labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
            found = model(inputs["input_ids"], labels=labels, fused_lm_head=True)
            weight = (found.mean_logits + found.is_top1).sum() + len(inputs["input_ids"])
            assert names == ["chosen", "rejected"]
            own = scale * weight * found.entropy.sum()
            return super()._compute_loss(model, inputs, return_outputs) + own

    def collate(rows):
        batch = trl.trainer.dpo_trainer.DataCollatorForPreference(0)(rows)
        scale = torch.tensor(len(rows[0]["prompt_ids"]) / 9)
        return batch | {"extra": {"scale": scale}, "names": ["chosen", "rejected"]}

    kind = type("Mine", (dp.PrivateTrainerMixin, Confident), {})
    with pytest.warns(UserWarning, match="one example at a time"):
        assert_matches_loop(tmp_path, kind, lambda: with_reference() | {"data_collator": collate})


@pytest.mark.slow
def test_a_subclass_whose_loss_compares_pairs_is_told_so(tmp_path):
    class InBatch(PrivateReward):
        def compute_loss(self, model, inputs, **options):
            chosen, _ = model(**inputs).logits[:, 0].chunk(2)
            return (self.accelerator.gather(chosen.detach()).mean() - chosen).square().mean()

    run = preferences.trainer(tmp_path, InBatch, scorer, {"verify": True}, pad_to_multiple_of=16)
    with pytest.raises(RuntimeError, match="compares the examples of a batch"):
        run.train()
    assert not run.privacy_engine.accountant.history


@pytest.mark.slow
def test_a_subclass_that_calls_trls_loss_stays_vectorised_and_may_gather(tmp_path):
    class Centred(trl.RewardTrainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
            return loss * self.accelerator.gather(outputs.logits).exp().mean()

    assert_matches_loop(tmp_path, type("Mine", (dp.PrivateTrainerMixin, Centred), {}), scorer)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        (PrivateDPO, {"loss_type": ["sigmoid", "aot"]}, "loss_type=.*aot mixes examples"),
        (PrivateDPO, {"loss_type": "aot_unpaired"}, "aot_unpaired mixes examples"),
        (PrivateDPO, {"loss_type": "new"}, "new is not known to keep pairs apart"),
        (PrivateDPO, {"padding_free": True}, "cannot honour padding_free=True"),
        (PrivateDPO, {"activation_offloading": True}, "cannot honour activation_offloading=True"),
        (PrivateReward, {"activation_offloading": True}, "cannot honour activation_offloading"),
        (PrivateReward, {"private": {"group_by": range(12)}}, "RewardTrainer may drop or reorder"),
    ],
)
def test_what_is_refused(tmp_path, kind, changes, words):
    models = with_reference if kind is PrivateDPO else scorer
    with pytest.raises(ValueError, match=words):
        preferences.trainer(tmp_path, kind, models, **changes).train()


@pytest.mark.filterwarnings("ignore:.*trl.experimental")
@pytest.mark.parametrize(
    ("module", "name", "words"),
    [
        ("trl", "KTOTrainer", "mixes examples: .* estimated from the other examples' completions"),
        ("trl.experimental.orpo", "ORPOTrainer", "use SFTTrainer, DPOTrainer, RewardTrainer"),
        ("trl.experimental.gkd", "GKDTrainer", "its loss may mix examples"),
    ],
)
def test_trls_other_trainers_are_refused(module, name, words):
    base = getattr(importlib.import_module(module), name)
    with pytest.raises(TypeError, match=f"cannot make {name} private, because .*{words}"):
        type("Private", (dp.PrivateTrainerMixin, base), {})


def test_a_release_that_precomputes_past_our_override(tmp_path, monkeypatch):
    initialise = trl.DPOTrainer.__init__

    def bypassing(self, *args, **kwargs):
        self._precompute_ref_logps = trl.DPOTrainer._precompute_ref_logps.__get__(self)
        initialise(self, *args, **kwargs)

    monkeypatch.setattr(trl.DPOTrainer, "__init__", bypassing)
    with refused_with_version("trl", "did not call _precompute_ref_logps"):
        preferences.trainer(tmp_path, precompute_ref_log_probs=True)


def test_a_release_whose_loss_uses_a_statistic_that_we_skip(tmp_path, monkeypatch):
    changed = "loss = outputs.entropy.mean() * 0.1"
    rewrite(monkeypatch, trl.DPOTrainer, "_compute_loss", "loss = 0.0", changed)
    with refused_with_version("trl", "computes with a statistic that it only logged"):
        (run := preferences.trainer(tmp_path)).train()
    assert not run.privacy_engine.accountant.history
