"""With `torch_compile`, a trainer replays its loss, and makes the same updates."""

import pytest
import torch

from tests.compiled.conftest import python_runs
from tests.frameworks import preferences, sft, trainers
from tests.frameworks.preferences import PrivateDPO, PrivateReward, adapted, scorer
from tests.frameworks.trainers import assert_matches_loop, llama, weights
from torch_bridge import dp
from torch_bridge.dp._trainer import losses

__all__ = ["python_runs"]
pytestmark = pytest.mark.filterwarnings("ignore:This sequence already has </s>")
# All stacks have one shape, and microbatches of one or two examples.
COMPILED = {"torch_compile_backend": "eager", "max_steps": 4}


def assert_replayed(run, python_runs):
    microbatches = sum(-(-len(part) // 2) for step in run.batches.parts for part in step)
    assert 0 < len(python_runs) <= 2 < microbatches / 2


def test_the_trainer(tmp_path, python_runs):
    private, parts = {"noise_multiplier": 0.0}, {"eval_dataset": trainers.examples(2)}
    run = trainers.trainer(tmp_path, private=private, parts=parts, **COMPILED)
    run.evaluate()
    run.train()
    assert_replayed(run, python_runs)
    assert_matches_loop(run, llama())
    assert run.model_wrapped is run.model
    assert run.args.torch_compile_backend == "eager"


@pytest.mark.slow
def test_sft_with_its_defaults_and_the_first_batchs_check(tmp_path):
    (run := sft.trainer(tmp_path, lora=True, private={"verify": True}, **COMPILED)).train()
    assert_matches_loop(run, llama(lora=True), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "models", "changes"),
    [
        (PrivateDPO, preferences.with_reference, {"sync_ref_model": True}),
        (PrivateDPO, preferences.with_reference, {"use_weighting": True, "ld_alpha": 0.5}),
        (PrivateDPO, preferences.with_reference, {"precompute_ref_log_probs": True}),
        (PrivateDPO, adapted(), {"activation_checkpointing": True}),
        (PrivateDPO, lambda: {"model": llama(lora=True)}, {}),
        (PrivateReward, scorer, {}),
    ],
)
def test_pairs(tmp_path, python_runs, kind, models, changes):
    changes = changes | ({"ref_model_sync_steps": 1} if "sync_ref_model" in changes else {})
    run = preferences.assert_matches_loop(tmp_path, kind, models, **COMPILED | changes)
    assert_replayed(run, python_runs)


@pytest.mark.slow
def test_a_loss_that_reads_the_step_does_not_go_stale(tmp_path):
    class WarmingUp(dp.PrivateTrainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options) * self.state.global_step / 99

    def trained(**changes):
        (run := trainers.trainer(tmp_path, WarmingUp, **changes)).train()
        return weights(run.model)

    torch.testing.assert_close(trained(**COMPILED), trained(max_steps=4))


@pytest.mark.slow
def test_a_loss_that_cannot_be_compiled_trains_with_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="compile") as caught:
        preferences.assert_matches_loop(tmp_path, loss_type="sft", **COMPILED)
    assert len([x for x in caught if "compile" in str(x.message)]) == 1


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"torch_compile": True}, {"backend": "inductor", "mode": None}),
        ({"torch_compile_mode": "max-autotune"}, {"backend": "inductor", "mode": "max-autotune"}),
    ],
)
def test_the_settings_reach_compile(tmp_path, monkeypatch, changes, expected):
    calls = []
    monkeypatch.setattr(losses, "compile_loss", lambda f, **options: calls.append(options) or f)
    trainers.trainer(tmp_path, max_steps=1, **changes).train()
    assert calls == [expected]
