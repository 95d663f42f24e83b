"""Lightning's manual optimization takes the bare engine's steps."""

import os
import sys
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from tests.engine.runs import loss
from tests.frameworks.loops import Manual, assert_matches_bare, fit


@pytest.mark.parametrize("whole", [False, True])
def test_manual_optimization(whole):
    assert_matches_bare(fit(Manual(whole=whole), 7), 7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(dtype):
    def note(_, __, output):
        seen.add((output.dtype, module.trainer.optimizers[0].loss_scale))

    module, seen = Manual(), set()
    module.network[0].register_forward_hook(note)
    plugin = MixedPrecision("16-mixed" if dtype == torch.float16 else "bf16-mixed", "cpu")
    assert_matches_bare(fit(module, 5, plugins=plugin), 5, tolerance=0.01)
    assert seen == {(dtype, 2**16 if dtype == torch.float16 else None)}


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual optimization")
@pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists")
@pytest.mark.parametrize("step", [3, 5])  # An epoch has five steps.
def test_a_checkpoint_restores_the_budget_and_continues_exactly(tmp_path, step):
    def saving():
        saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=step)
        return {"enable_checkpointing": True, "callbacks": saver}

    fit(Manual(), step, **saving())
    assert_matches_bare(fit(Manual(), 8, tmp_path / "saved.ckpt", **saving()), 8)


def test_automatic_optimization_is_refused_with_the_cure():
    class Automatic(Manual):
        def training_step(self, batch):
            return loss(self, batch)

    (module := Automatic()).automatic_optimization = True
    with pytest.raises(ValueError, match=r"Set self\.automatic_optimization = False"):
        fit(module, 1)
    assert not module.engine.accountant.history


def test_manual_backward_is_refused():
    class Ordinary(Manual):
        def training_step(self, batch):
            self.manual_backward(loss(self, batch))
            self.optimizers().step()

    with pytest.raises(RuntimeError, match=r"call optimizer\.backward"):
        fit(module := Ordinary(), 1)
    assert not module.engine.accountant.history


@pytest.mark.filterwarnings("ignore:.*have no logger configured")
@pytest.mark.parametrize("options", [{"prog_bar": True}, {"on_epoch": True, "batch_size": 1}])
def test_logging_within_the_loss_names_has_aux(options):
    def logging(model, batch):
        module.log("loss", value := loss(model, batch), **options)
        return value

    module = Manual(logging)
    with pytest.raises(RuntimeError, match=r"such as self\.log.*has_aux=True"):
        fit(module, 5)


@pytest.mark.slow
def test_spawned_processes_are_refused_because_their_budget_would_be_lost(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    module = Manual()
    before = module.network[0].weight.clone()
    with (
        mock.patch.dict(os.environ),  # Lightning leaves its port there.
        pytest.raises(Exception, match=r'budget would stay in the child .* use strategy="ddp"'),
    ):
        fit(module, 2, strategy="ddp_spawn", devices=1, use_distributed_sampler=False)
    assert torch.equal(module.network[0].weight, before)
