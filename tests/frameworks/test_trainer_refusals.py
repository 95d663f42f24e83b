"""What PrivateTrainer cannot account for is refused by name, before any budget is spent."""

import dataclasses

import pytest
import torch
import transformers
from accelerate.utils import DistributedType
from torch.utils import data
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from tests.frameworks import trainers
from tests.frameworks.trainers import TOKENIZER, examples, llama, trainer, weights
from torch_bridge import dp

COLLATOR = transformers.DataCollatorForSeq2Seq(TOKENIZER)
PADDING_FREE = DataCollatorForLanguageModeling(0, padding_free=True)


def assert_refused(run, words):
    with pytest.raises(ValueError, match=words):
        run.train()
    assert not run.privacy_engine.accountant.history
    assert torch.equal(weights(run.model), weights(llama()))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("auto_find_batch_size", True),
        ("train_sampling_strategy", "group_by_length"),
        ("train_sampling_strategy", "batch_rebalance"),
        ("optim", "galore_adamw_layerwise"),
        ("optim", "adalomo"),
        ("debug", "underflow_overflow"),
        ("include_num_input_tokens_seen", "all"),
        ("skip_memory_metrics", False),
    ],
)
def test_a_setting(tmp_path, name, value):
    with pytest.raises(ValueError, match=f"cannot honour {name}="):
        trainer(tmp_path, **{name: value})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda run: setattr(run.args, "deepspeed", "zero.json"), "cannot honour deepspeed="),
        (lambda run: setattr(run.args, "fsdp", True), "cannot honour fsdp="),
        (lambda run: setattr(run.args, "_n_gpu", 2), "nn.DataParallel"),
        (
            lambda run: setattr(run.accelerator.state, "distributed_type", DistributedType.FSDP),
            "Accelerate's FSDP",
        ),
    ],
)
def test_what_needs_several_gpus_to_set_up(tmp_path, change, words):
    change(run := trainer(tmp_path))
    assert_refused(run, words)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(examples())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"parts": {"train_dataset": Stream()}}, "an IterableDataset"),
        ({"parts": {"data_collator": PADDING_FREE}}, "padding-free"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
    ],
)
def test_data_that_cannot_be_sampled_by_example(tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        trainer(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"parts": {"data_collator": lambda rows: COLLATOR(2 * rows)}},
            "one row for each example",
        ),
        ({"per_device_train_batch_size": 12}, "is 24, but must be at most the 22 examples"),
        ({"private": {"group_by": "user"}}, "group_by names 'user'"),
        ({"private": {"microbatch_size": 0}}, "microbatch_size"),
    ],
)
def test_batches_that_cannot_be_made(tmp_path, options, words):
    assert_refused(trainer(tmp_path, **options), words)


def test_a_subclass_that_samples_otherwise(tmp_path):
    class Weighted(dp.PrivateTrainer):
        def _get_train_sampler(self, dataset):
            return data.WeightedRandomSampler(range(22), 22)

    class Larger(dp.PrivateTrainer):
        def get_train_dataloader(self):
            return data.DataLoader(self.train_dataset, 5, collate_fn=self.data_collator)

    assert_refused(trainer(tmp_path, Weighted), "WeightedRandomSampler")
    assert_refused(trainer(tmp_path, Larger), "gives batches of 5")


def test_a_subclass_that_runs_an_ordinary_backward_pass(tmp_path):
    class Ordinary(dp.PrivateTrainer):
        training_step = transformers.Trainer.training_step

    run = trainer(tmp_path, Ordinary, gradient_accumulation_steps=1, per_device_train_batch_size=9)
    with pytest.raises(RuntimeError, match="a gradient that was not clipped"):
        run.train()
    assert torch.equal(weights(run.model), weights(llama()))


def test_base_classes_that_would_be_bypassed():
    class OwnStep(transformers.Trainer):
        def training_step(self, *arguments): ...

    with pytest.raises(TypeError, match="list PrivateTrainerMixin first"):
        type("Backwards", (transformers.Trainer, dp.PrivateTrainerMixin), {})
    with pytest.raises(TypeError, match=r"cannot honour OwnStep\.training_step"):
        type("Lost", (dp.PrivateTrainerMixin, OwnStep), {})


def test_hyperparameter_search(tmp_path):
    with pytest.raises(NotImplementedError, match="every trial spends budget"):
        trainer(tmp_path).hyperparameter_search()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target_epsilon": 1.0}, "got both"),
        ({"noise_multiplier": None}, "got neither"),
        ({"noise_multiplier": -1.0}, "noise_multiplier"),
        ({"target_delta": 1.0}, "target_delta must be below 1"),
    ],
)
def test_privacy_arguments(changes, words):
    with pytest.raises(ValueError, match=words):
        dataclasses.replace(trainers.privacy(), **changes)


def test_printing_the_privacy_arguments_hides_the_seed():
    assert "123456" not in repr(trainers.privacy(seed=123456))
