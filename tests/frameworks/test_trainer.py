"""PrivateTrainer's steps, against a loop over single examples."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.frameworks import trainers
from tests.frameworks.trainers import assert_matches_loop, examples, llama, trainer, weights
from tests.support import run_python
from torch_bridge import dp

NO_NOISE = {"noise_multiplier": 0.0}


def checkpointing(reentrant):
    options = {"use_reentrant": reentrant}
    return {"activation_checkpointing": True, "activation_checkpointing_kwargs": options}


@pytest.mark.parametrize(
    ("lora", "changes", "share"),
    [
        (False, {}, 1e-4),
        (False, {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 4}, 1e-4),
        (True, checkpointing(False), 1e-4),
        (True, checkpointing(True), 1e-4),
        (True, {"bf16": True, **checkpointing(False)}, 0.05),
    ],
)
def test_each_step_is_the_clipped_sum_over_the_expected_batch_size(tmp_path, lora, changes, share):
    private = NO_NOISE | {"verify": True}
    run = trainer(tmp_path, model=llama(lora), private=private, **changes)
    run.train()
    assert len(set(map(len, run.batches.ids()))) > 1
    assert_matches_loop(run, llama(lora), share)
    assert run.state.log_history[-1]["epsilon"] == math.inf


def test_float16_scales_a_loss_whose_gradients_would_underflow(tmp_path):
    def tiny_loss(logits, labels):
        return 1e-6 * trainers.mean_token_loss(logits, labels)

    run = trainer(
        tmp_path,
        private=NO_NOISE | {"max_grad_norm": 1e-6 * trainers.CLIP_NORM},
        parts={"compute_loss_func": lambda out, labels, **_: tiny_loss(out.logits, labels)},
        fp16=True,
        learning_rate=0.5e6,
    )
    run.accelerator.native_amp = True  # Accelerate turns float16 autocast on only for a GPU.
    dtypes = set()
    run.model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype))
    run.train()
    assert dtypes == {torch.float16}
    assert_matches_loop(run, llama(), 0.01)


def test_label_smoothing(tmp_path):
    run = trainer(tmp_path, private=NO_NOISE, label_smoothing_factor=0.3)
    run.train()
    loss = functools.partial(trainers.mean_token_loss, smoothing=0.3)
    assert_matches_loop(run, llama(), loss=loss)


def test_compute_loss_func_is_given_the_examples_own_count(tmp_path):
    def small_loss(outputs, labels, num_items_in_batch):  # It is too small to be clipped.
        total = F.cross_entropy(outputs.logits[0, :-1], labels[0, 1:], reduction="sum")
        return 0.05 * total / num_items_in_batch

    run = trainer(tmp_path, private=NO_NOISE, parts={"compute_loss_func": small_loss})
    run.train()
    assert_matches_loop(run, llama(), loss=lambda *x: 0.05 * trainers.mean_token_loss(*x))


def test_a_subclass_computes_the_loss_but_cannot_log_it(tmp_path):
    class Squared(dp.PrivateTrainer):
        def compute_loss(self, model, inputs, **options):
            self.log({"own_loss": 1.0})
            return 0.01 * super().compute_loss(model, inputs, **options) ** 2

    run = trainer(tmp_path, Squared, private=NO_NOISE)
    with pytest.warns(UserWarning, match=r"\['own_loss'\] are not logged"):
        run.train()
    assert not any("own_loss" in entry for entry in run.state.log_history)
    assert_matches_loop(run, llama(), loss=lambda *x: 0.01 * trainers.mean_token_loss(*x) ** 2)


@pytest.mark.parametrize("by_name", [True, False])
def test_groups_are_sampled_and_clipped_whole(tmp_path, by_name):
    data = [x | {"user": f"user {i % 9}"} for i, x in enumerate(examples())]
    group_by = "user" if by_name else [x["user"] for x in data]
    run = trainer(
        tmp_path, private=NO_NOISE | {"group_by": group_by}, parts={"train_dataset": data}
    )
    run.train()
    assert run.privacy_engine.accountant.history == [(0, 4 / 9, 3)]
    for ids in run.batches.ids():
        assert ids == [i for i in range(22) if i % 9 in {j % 9 for j in ids}]
    assert_matches_loop(run, llama(), group=lambda i: i % 9)


def test_every_batch_gets_one_step_of_noise_even_an_empty_one(tmp_path):
    class Updates(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            seen.append(weights(model))

    seen = [weights(llama())]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    run = trainer(tmp_path, max_steps=-1, num_train_epochs=1.5, **sizes)
    run.add_callback(Updates())
    run.train()
    assert run.privacy_engine.accountant.history == [(1, 2 / 22, 17)]
    assert (run.state.global_step, len(seen)) == (17, 18)
    assert {len(parts) for parts in run.batches.parts} == {2}
    empty = run.batches.ids().index([])
    deviation = (seen[empty + 1] - seen[empty]).std()
    assert deviation == pytest.approx(0.5 * trainers.CLIP_NORM / 2, rel=0.03)


def test_the_target_is_met_and_only_epsilon_is_logged(tmp_path):
    run = trainer(
        tmp_path,
        private={"target_epsilon": 3.0, "accountant": "prv"},
        parts={"eval_dataset": examples(5)},
        eval_strategy="steps",
        eval_steps=2,
    )
    result = run.train()
    epsilons = [entry["epsilon"] for entry in run.state.log_history]
    assert epsilons == sorted(epsilons)
    assert 2.98 <= epsilons[-1] == result.metrics["epsilon"] <= 3
    assert epsilons[-1] == run.privacy_engine.get_epsilon(1e-3)
    names = {name for entry in [*run.state.log_history, result.metrics] for name in entry}
    timing = {"train_runtime", "train_samples_per_second", "train_steps_per_second"}
    public = {"epoch", "step", "epsilon", "learning_rate", *timing}
    assert {name for name in names if not name.startswith("eval_")} == public
    assert "eval_loss" in names
    assert math.isnan(result.training_loss)
    assert run.state.total_flos == 0


def test_the_training_loss_is_logged_if_asked_for(tmp_path):
    run = trainer(tmp_path, private={"log_training_loss": True}, max_steps=1)
    result, model, data = run.train(), llama(), examples()
    rows = [{n: torch.tensor([x]) for n, x in data[i].items()} for i in run.batches.ids()[0]]
    expected = sum(model(**row).loss.item() for row in rows) / len(rows)
    assert run.state.log_history[0]["loss"] == pytest.approx(expected)
    assert result.training_loss == result.metrics["train_loss"] == pytest.approx(expected)
    assert run.state.total_flos > 0


def test_another_max_grad_norm_in_the_training_arguments_clips_the_noisy_gradient(tmp_path):
    run = trainer(tmp_path, max_grad_norm=0.3, max_steps=1)
    run.train()
    assert (weights(run.model) - weights(llama())).norm() == pytest.approx(0.5 * 0.3, rel=1e-4)


def test_only_the_privacy_seed_repeats_a_run(tmp_path):
    def result(secret, **changes):
        run = trainer(tmp_path, model=llama(dropout=0.3), private={"seed": secret}, **changes)
        run.train()
        return run.batches.ids(), weights(run.model).tolist()

    assert result(1) == result(1, seed=3, data_seed=4)
    assert result(None)[0] != result(None)[0]


@pytest.mark.parametrize(
    "private",
    [
        {"clipping": "automatic"},
        {"clipping": "per_layer"},
        {"secure_mode": True, "seed": None},
        {"microbatch_size": 1},
    ],
)
def test_the_engines_options_reach_it(tmp_path, monkeypatch, private):
    given, make_private = {}, dp.PrivacyEngine.make_private

    def spy(engine, **options):
        given.update(options, secure_mode=engine.secure_mode, seed=None)
        return make_private(engine, **options)

    monkeypatch.setattr(dp.PrivacyEngine, "make_private", spy)
    run = trainer(tmp_path, private=private, max_steps=1)
    run.train()
    assert private.items() <= given.items()
    assert run.privacy_engine.accountant.history == [(1, 4 / 22, 1)]


@pytest.mark.slow
def test_the_engine_needs_no_framework():
    code = (
        "import sys; sys.modules.update(transformers=None, accelerate=None, lightning=None)\n"
        "from torch_bridge.dp import *\n"
        "PrivacyArguments(max_grad_norm=1, target_delta=1e-5, target_epsilon=1)\n"
        "from torch_bridge.dp import PrivateTrainer"
    )
    assert "PrivateTrainer needs transformers" in run_python("-c", code, check=False).stderr
