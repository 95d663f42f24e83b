"""A release of transformers or TRL that bypasses one of our hooks raises, before any step."""

import pytest
import torch
import transformers
import trl
from transformers import Trainer

from tests.engine.planting import refused_with_version, rewrite
from tests.frameworks import sft, trainers
from tests.frameworks.trainers import llama, weights
from torch_bridge import dp


def trainer(folder, **changes):
    del (run := trainers.trainer(folder, **changes)).training_step  # The helper's own wrapper.
    return run


def assert_refused(run, library, words, *arguments):
    with refused_with_version(library, words):
        run.train(*arguments)
    assert not run.privacy_engine.accountant.history
    assert torch.equal(weights(run.model), weights(llama()))


PRIVATE_METHODS = ["_prepare_for_training", "_clip_grad_norm", "_get_grad_norm"]
PRIVATE_METHODS += ["_load_from_checkpoint", "_prepare_inputs"]


@pytest.mark.parametrize("name", [*PRIVATE_METHODS, "get_batch_samples"])
def test_a_method_that_is_gone(tmp_path, monkeypatch, name):
    monkeypatch.delattr(Trainer, name)
    with refused_with_version("transformers", rf"Trainer\.{name} \(it is gone"):
        trainer(tmp_path)


@pytest.mark.parametrize("name", PRIVATE_METHODS)
def test_a_method_with_other_parameters(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Trainer, name, lambda self, context: None)
    with refused_with_version("transformers", rf"Trainer\.{name} \(it takes \(context\)"):
        trainer(tmp_path)


def test_a_method_that_a_third_library_has_wrapped_still_works(tmp_path, monkeypatch):
    log = Trainer.log
    monkeypatch.setattr(Trainer, "log", lambda self, *args, **kwargs: log(self, *args, **kwargs))
    assert trainer(tmp_path, max_steps=1).train().metrics["epsilon"] > 0


def bypass(monkeypatch, caller, name):
    """Trainer keeps the method, but no longer looks for an override of it."""
    rewrite(monkeypatch, Trainer, caller, f"self.{name}(", f"Trainer.{name}(self, ")


@pytest.mark.parametrize(
    ("caller", "name"),
    [
        ("_inner_training_loop", "set_initial_training_values"),
        ("_inner_training_loop", "_prepare_for_training"),
        ("_run_epoch", "get_batch_samples"),
        ("_run_epoch", "training_step"),
        ("_run_epoch", "floating_point_ops"),
        ("_run_epoch", "_clip_grad_norm"),
        ("_run_epoch", "_get_grad_norm"),
    ],
)
def test_an_override_that_is_not_called(tmp_path, monkeypatch, caller, name):
    bypass(monkeypatch, caller, name)
    run = trainer(tmp_path, per_device_train_batch_size=9, gradient_accumulation_steps=1)
    assert_refused(run, "transformers", f"did not call {name}")


def test_a_resume_that_would_forget_the_budget(tmp_path, monkeypatch):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    trainer(tmp_path, max_steps=1, **saving).train()
    bypass(monkeypatch, "train", "_load_from_checkpoint")
    with refused_with_version("transformers", "did not call _load_from_checkpoint"):
        (run := trainer(tmp_path)).train(str(tmp_path / "checkpoint-1"))
    assert not run.privacy_engine.accountant.history


@pytest.mark.parametrize(
    ("caller", "name"), [("_save_checkpoint", "save_model"), ("_maybe_log_save_evaluate", "log")]
)
def test_a_checkpoint_or_a_log_without_the_budget(tmp_path, monkeypatch, caller, name):
    bypass(monkeypatch, caller, name)
    with refused_with_version("transformers", f"did not call {name}"):
        (run := trainer(tmp_path, save_strategy="steps", save_steps=1)).train()
    assert run.state.global_step == 1


def test_a_loop_that_calls_neither_overrides_nor_callbacks(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_inner_training_loop", lambda *_, **__: None)
    assert_refused(trainer(tmp_path), "transformers", "did not call _prepare_for_training")


def test_a_preparation_that_makes_its_own_optimizer(tmp_path, monkeypatch):
    fresh = "self.optimizer = None; self.create_optimizer()"
    rewrite(monkeypatch, Trainer, "_prepare_for_training", "self.create_optimizer()", fresh)
    assert_refused(trainer(tmp_path), "transformers", "replaced the private optimizer")


def test_a_replaced_attribute_that_is_gone(tmp_path, monkeypatch):
    name = "current_gradient_accumulation_steps"
    rewrite(monkeypatch, Trainer, "_run_epoch", name, "parts")
    assert_refused(trainer(tmp_path), "transformers", rf"{name} \(it is gone")


def test_a_helper_that_is_gone(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.trainer_pt_utils, "find_batch_size")
    assert_refused(trainer(tmp_path), "transformers", r"find_batch_size \(it is gone")


def test_a_users_override_need_not_call_ours(tmp_path):
    class Mine(dp.PrivateTrainer):
        def floating_point_ops(self, inputs):
            return 0

    (run := trainer(tmp_path, kind=Mine, max_steps=1)).train()
    assert run.privacy_engine.accountant.history == [(1, 4 / 22, 1)]


def test_training_leaves_no_callback_or_hook_behind(tmp_path):
    run = sft.trainer(tmp_path, max_steps=1, max_grad_norm=2.0, bf16=False)
    callbacks, forward = list(run.callback_handler.callbacks), run.model.forward
    run.train()
    assert run.callback_handler.callbacks == callbacks
    assert run.model.forward == forward
    assert "gather_for_metrics" not in vars(run.accelerator)
    assert not run.optimizer.original_optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize("name", ["_metrics", "_total_train_tokens"])
def test_an_attribute_of_trls_that_is_renamed(tmp_path, name):
    run = sft.trainer(tmp_path, bf16=False)
    vars(run)["renamed"] = vars(run).pop(name)
    assert_refused(run, "trl", rf"{name} \(it is gone")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("self._metrics[", "self.other_metrics[", "keeps its metrics elsewhere"),
        (
            "self.accelerator.gather_for_metrics",
            "(lambda _: torch.ones(1))",
            "use gather_for_metrics",
        ),
        (
            "outputs = model(**inputs, fused_lm_head=True)",
            "outputs = self.head(model, inputs)",
            "use fused_lm_head",
        ),
    ],
)
def test_a_loss_of_trls_that_goes_around_what_we_replace(tmp_path, monkeypatch, old, new, words):
    def head(model, inputs):
        scores = model(**inputs).logits[..., 0]
        fields = {"log_probs": scores, "entropy": scores, "is_top1": scores > 0}
        return trl.trainer.utils.FusedCausalLMOutput(**fields, label_mask=scores.isfinite())

    rewrite(monkeypatch, trl.SFTTrainer, "compute_loss", old, new)
    run = sft.trainer(tmp_path, bf16=False)
    run.other_metrics, run.head = run._metrics, head
    assert_refused(run, "trl", words)
