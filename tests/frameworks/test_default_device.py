"""The frameworks' private runs are the same when tensors default to another device."""

import pytest
import torch
import trl

from tests.engine.planting import rewrite
from tests.engine.runs import default_device
from tests.frameworks import sft, trainers
from tests.frameworks.loops import Accelerated, assert_matches_bare


def on_the_cpu(function):
    def call(*arguments):
        with torch.device("cpu"):
            return function(*arguments)

    return call


@pytest.mark.parametrize("make", [trainers.trainer, sft.trainer])
def test_a_trainer(tmp_path, monkeypatch, make):
    # TRL moves a count to the default device.
    rewrite(
        monkeypatch, trl.SFTTrainer, "compute_loss", "(num_tokens)", "(num_tokens, device='cpu')"
    )

    def train(device):
        private = {"noise_multiplier": 1.0, "log_training_loss": True}
        run = make(tmp_path, private=private, max_steps=2, bf16=False)
        run.data_collator = on_the_cpu(run.data_collator)
        # Accelerate makes a generator on the default device, and "meta" has none.
        run.get_train_dataloader = on_the_cpu(run.get_train_dataloader)
        with default_device(device):
            loss = run.train().training_loss
        return loss, trainers.weights(run.model).tolist()

    assert train("meta") == train("cpu")


def test_accelerates_parts():
    run = Accelerated(prepare_first=False, accumulation=2)
    with default_device("meta"):
        result = run.train(6)
    assert_matches_bare(result, 3)
