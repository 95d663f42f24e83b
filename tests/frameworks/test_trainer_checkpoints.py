"""What PrivateTrainer's checkpoints hold, and how a run resumes from them."""

import re
import zipfile

import pytest
import torch
import transformers

from tests.frameworks.trainers import TOKENIZER, examples, llama, trainer, weights
from torch_bridge import dp

SAVING = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01}


class ShuffledLabels(transformers.DataCollatorForSeq2Seq):
    """Draws random numbers, as the collator for masked language models does."""

    def __call__(self, rows):
        batch = super().__call__(rows)
        batch["labels"][:, 3] = torch.randint(3, 60, (len(rows),))
        return batch


def test_a_seeded_run_resumes_exactly(tmp_path):
    def make():
        return trainer(
            tmp_path,
            model=llama(lora=True, dropout=0.2),
            private={"target_epsilon": 4.0},
            parts={"data_collator": ShuffledLabels(TOKENIZER)},
            **SAVING | {"max_steps": 8, "lr_scheduler_type": "linear"},
        )

    (whole := make()).train()
    for step in (4, 6, 8):  # An epoch has six steps.
        (resumed := make()).train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.batches.ids() == whole.batches.ids()[step:]
        assert torch.equal(weights(resumed.model), weights(whole.model))
        assert resumed.privacy_engine.accountant.history == whole.privacy_engine.accountant.history
        assert resumed.state.log_history[-1]["epsilon"] == whole.state.log_history[-1]["epsilon"]
    base = sum(p.nbytes for p in llama().parameters())
    tensors = ("adapter_model.safetensors", "optimizer.pt", "privacy_state.pt")
    assert sum((tmp_path / "checkpoint-8" / name).stat().st_size for name in tensors) < base / 2
    assert not (tmp_path / "checkpoint-8/model.safetensors").exists()


ADAPTIVE = {
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "max_clipbound": 10.0,
    "min_clipbound": 0.01,
    "unclipped_num_std": 2.0,
}


@pytest.mark.parametrize(
    "private",
    [
        {"clipping": "adaptive", "clipping_options": ADAPTIVE},
        {"noise": dp.BandMF(2, coefficients=(1, 0.5))},
    ],
)
def test_a_mechanism_with_a_state_resumes_exactly(tmp_path, private):
    (whole := trainer(tmp_path, private=private, **SAVING | {"save_steps": 1})).train()
    (resumed := trainer(tmp_path, private=private, **SAVING)).train(f"{tmp_path}/checkpoint-1")
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert resumed.state.log_history[-1]["epsilon"] == whole.state.log_history[-1]["epsilon"]
    (plain := trainer(tmp_path, **SAVING)).train()
    assert not torch.allclose(weights(plain.model), weights(whole.model))


@pytest.mark.parametrize("changes", [{"save_only_model": True}, {"ignore_data_skip": True}])
def test_the_budget_resumes_with_any_settings(tmp_path, changes):
    trainer(tmp_path, max_steps=2, **SAVING | changes).train()
    (resumed := trainer(tmp_path, max_steps=3, **SAVING | changes)).train(True)
    assert resumed.privacy_engine.accountant.history == [(1, 4 / 22, 3)]


def test_neither_the_best_model_nor_another_call_of_train_refunds_anything(tmp_path):
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    changes = SAVING | evaluation | {"optim": "sgd", "learning_rate": 3.0, "max_steps": 4}
    (run := trainer(tmp_path, parts={"eval_dataset": examples(5)}, **changes)).train()
    assert run.state.best_model_checkpoint.endswith("checkpoint-2")
    run.save_model(tmp_path / "final")
    (reader := trainer(tmp_path)).privacy_engine.load_state_dict(
        torch.load(tmp_path / "final/privacy_state.pt")
    )
    assert reader.privacy_engine.accountant.history == [(1, 4 / 22, 4)]
    run.train(str(tmp_path / "checkpoint-2"))
    assert run.privacy_engine.accountant.history == [(1, 4 / 22, 6)]
    assert run.batches.ids()[4:] != run.batches.ids()[2:4]


def test_a_checkpoint_without_a_budget_is_refused_before_it_is_loaded(tmp_path):
    trainer(tmp_path, max_steps=2, **SAVING).train()
    (tmp_path / "checkpoint-2/privacy_state.pt").unlink()
    run = trainer(tmp_path, **SAVING)
    with pytest.raises(ValueError, match=r"has no privacy_state\.pt, so its budget is unknown"):
        run.train(True)
    assert torch.equal(weights(run.model), weights(llama()))


def test_only_the_noisy_tensors_depend_on_the_seed_and_the_batches(tmp_path):
    def contents(seed):
        parts = {"data_collator": ShuffledLabels(TOKENIZER)}
        changes = SAVING | {"max_steps": 2}
        run = trainer(tmp_path, None, llama(dropout=0.2), {"seed": seed}, parts, **changes)
        run.train()
        files = {path.name: read(path) for path in (tmp_path / "checkpoint-2").iterdir()}
        return sum(map(len, run.batches.ids())), files

    def read(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:  # torch's files; each has a random identifier.
            names = [name for name in archive.namelist() if "serialization_id" not in name]
            return [archive.read(name) for name in names]

    (size, first), (other_size, second) = contents(1), contents(2)
    assert size != other_size
    assert {"rng_state.pth", "training_args.bin", "trainer_state.json"} <= first.keys()
    assert {name for name in first if first[name] != second[name]} == {
        "model.safetensors",
        "optimizer.pt",
        "privacy_state.pt",
    }
    for name in ("optimizer.pt", "privacy_state.pt"):  # All but the tensors and the run's name.
        one, other = (re.sub(rb"[0-9a-f]{16}-0", b"", x[name][0]) for x in (first, second))
        assert one == other
