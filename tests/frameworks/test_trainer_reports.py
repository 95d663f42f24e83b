"""What a trainer says of its guarantee, its noisy loss, and earlier stages' budgets."""

import json

import pytest
import torch
import transformers

from tests.frameworks import sft, trainers
from tests.frameworks.trainers import examples, llama, trainer
from torch_bridge import dp

SAVING = {"save_strategy": "steps", "save_steps": 2}
NOISY_LOSS = {"noisy_loss_bounds": (0, 10)}


def report_in(folder):
    return json.loads((folder / "privacy_report.json").read_text())


@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_the_report_lies_beside_the_weights_that_it_is_for(tmp_path, accountant):
    (run := trainer(tmp_path, private={"accountant": accountant}, **SAVING)).train()
    run.save_model(tmp_path / "final")
    epsilons = [x["epsilon"] for x in run.state.log_history]
    for folder, steps in (("checkpoint-2", 2), ("final", 3)):
        report = report_in(tmp_path / folder)
        assert (report["steps"], report["epsilon"]) == (steps, epsilons[steps - 1])
        assert (report["accountant"], report["delta"]) == (accountant, 1e-3)
        assert (report["sample_rate"], report["max_grad_norm"]) == (4 / 22, trainers.CLIP_NORM)


@pytest.mark.parametrize("kind", ["transformers", "adapter", "trl"])
def test_the_model_card_has_the_report_of_the_latest_weights(tmp_path, kind):
    def assert_up_to_date():
        card = (tmp_path / "README.md").read_text()
        assert card.count("## Differential privacy") == 1
        assert str(run.privacy_engine.report(1e-3)) in card
        assert "Framework versions" in card

    if kind == "trl":
        run = sft.trainer(tmp_path, private={"noise_multiplier": 1.0}, bf16=False)
    else:
        evaluation = {"eval_strategy": "steps", "parts": {"eval_dataset": examples(3)}}
        run = trainer(tmp_path, model=llama(lora=kind == "adapter"), max_steps=1, **evaluation)
    run.train()
    run.save_model()
    run.create_model_card(model_name="tiny")
    assert_up_to_date()
    run.train()
    run.save_model()
    assert_up_to_date()


@pytest.mark.filterwarnings("ignore:Optimal order is the smallest alpha")
def test_the_noisy_loss_is_near_the_mean_loss_and_is_charged(tmp_path):
    private = {"noisy_loss_bounds": (0, 10), "noisy_loss_ratio": 1e-3}
    run = trainer(tmp_path, private=private, max_steps=4, logging_steps=2, learning_rate=0.0)
    result, model, data = run.train(), llama(), examples()
    losses = [model(**{n: torch.tensor([x]) for n, x in row.items()}).loss.item() for row in data]
    means = torch.tensor([sum(losses[i] for i in ids) / len(ids) for ids in run.batches.ids()])
    logged = [x["loss"] for x in run.state.log_history[:2]]
    assert logged == pytest.approx(means.view(2, 2).mean(1).tolist(), abs=0.02)
    assert logged != pytest.approx(means.view(2, 2).mean(1).tolist(), abs=1e-5)
    assert result.training_loss == result.metrics["train_loss"] == pytest.approx(sum(logged) / 2)
    assert "total_flos" not in result.metrics
    assert run.privacy_engine.accountant.history == [(pytest.approx(1e-3, rel=1e-5), 4 / 22, 4)]


@pytest.mark.parametrize("noise", [None, dp.BandMF(2, coefficients=(1, 0.5))])
def test_the_target_includes_the_noisy_loss_also_in_a_resumed_run(tmp_path, noise):
    def make(**private):
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 6}
        private |= {"target_epsilon": 2.0, "noise": noise}
        return trainer(tmp_path, private=private, **SAVING | sizes)

    (plain := make()).train()
    epsilon = (run := make(**NOISY_LOSS)).train().metrics["epsilon"]
    assert [] in run.batches.ids()
    assert epsilon == pytest.approx(plain.state.log_history[-1]["epsilon"], rel=1e-6)
    assert 1.98 < epsilon <= 2
    ratio = run.optimizer.noise_multiplier / plain.optimizer.noise_multiplier
    assert ratio == pytest.approx((1 + 1 / 25) ** 0.5)
    (resumed := make(**NOISY_LOSS)).train(str(tmp_path / "checkpoint-2"))
    assert resumed.state.log_history[:6] == run.state.log_history[:6]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"noisy_loss_bounds": (3, 1)}, "noisy_loss_bounds must be two finite numbers"),
        ({"noisy_loss_ratio": 0}, "noisy_loss_ratio"),
        ({"log_training_loss": True}, "with log_training_loss=True"),
        ({"noise_multiplier": 0.0}, "with noise_multiplier=0"),
        ({"accountant": "gdp"}, 'with accountant="gdp"'),
    ],
)
def test_a_noisy_loss_that_cannot_be_accounted_for(changes, words):
    with pytest.raises(ValueError, match=words):
        trainers.privacy(**NOISY_LOSS | changes)


@pytest.fixture
def first_stage(tmp_path):
    (run := trainer(tmp_path / "first", max_steps=2, private={"seed": None})).train()
    run.save_model()
    return tmp_path / "first"


def test_a_second_stage_is_warned_of_the_first_budget_until_it_counts_it(tmp_path, first_stage):
    def second():
        model = transformers.AutoModelForCausalLM.from_pretrained(first_stage)
        return trainer(tmp_path / "second", model=model, max_steps=1)

    with pytest.warns(UserWarning, match="the model was loaded from .*first, whose") as caught:
        (run := second()).train()
    run.save_model(tmp_path / "uncounted")
    assert len(caught) == 1
    assert "earlier private training" in report_in(tmp_path / "uncounted")["statement"]

    (run := second()).privacy_engine.load_state_dict(torch.load(first_stage / "privacy_state.pt"))
    run.train()
    run.save_model(first_stage)
    assert report_in(first_stage)["history"] == [[1, 4 / 22, 3]]
    assert "earlier private training" not in report_in(first_stage)["statement"]


def test_a_budget_is_not_overwritten_in_silence(tmp_path, first_stage):
    with pytest.warns(UserWarning, match="this trainer writes to .*first, whose privacy_state"):
        trainer(first_stage, max_steps=1, private={"accountant": "pld"}).train()
    with pytest.warns(UserWarning, match="this trainer writes to .*first, whose privacy_state"):
        trainer(tmp_path / "other").save_model(first_stage)


def test_a_trainer_that_has_not_trained_claims_no_guarantee(tmp_path):
    (tmp_path / "privacy_state.pt").write_text("version 1")
    with pytest.warns(UserWarning, match="this trainer writes to"):
        trainer(tmp_path).save_model()
    assert report_in(tmp_path)["statement"].startswith("No step has been counted")


def test_a_step_that_logs_and_saves_computes_epsilon_once(tmp_path, monkeypatch):
    run = trainer(tmp_path, save_strategy="steps", save_steps=1)
    ledger, histories = run.privacy_engine._ledger, []
    bound_of = ledger.bound_of
    monkeypatch.setattr(ledger, "bound_of", lambda *x: histories.append(x[0]) or bound_of(*x))
    run.train()
    run.save_model()
    assert [steps for [(_, _, steps)] in histories] == [1, 2, 3]
