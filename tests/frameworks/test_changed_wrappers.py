"""A release of Accelerate or Lightning that bypasses one of our hooks raises, before any step."""

import inspect

import accelerate
import lightning
import pytest
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.utils import data

from tests.engine.planting import refused_with_version, rewrite
from tests.engine.runs import Run, examples, loss
from tests.frameworks import loops, trainers
from tests.frameworks.loops import Accelerated, Manual, assert_matches_bare, fit

MARK = "_is_accelerate_prepared"


@pytest.mark.parametrize("method", ["prepare_optimizer", "prepare_data_loader"])
def test_a_prepare_that_would_wrap_our_objects(monkeypatch, method):
    rewrite(monkeypatch, Accelerator, method, MARK, "_is_ready")
    run = Run()
    run.train(1)  # A program without an Accelerator is not affected.
    part = run.optimizer if method == "prepare_optimizer" else run.loader
    with refused_with_version("accelerate", f"{method} recognises a prepared object"):
        Accelerator(cpu=True).prepare(part)


def test_a_wrapper_that_reads_nothing_until_it_steps(monkeypatch):
    rewrite(monkeypatch, Accelerator, "prepare_optimizer", MARK, "_is_ready")
    run = Run()
    run.optimizer.backward(loss, next(iter(run.loader)))
    wrapper = Accelerator(cpu=True, device_placement=False).prepare(run.optimizer)
    with refused_with_version("accelerate", "recognises a prepared object"):
        wrapper.step()
    assert not run.engine.accountant.history


def test_a_model_that_the_trainer_would_wrap_again(tmp_path, monkeypatch):
    rewrite(monkeypatch, Accelerator, "prepare_model", MARK, "_is_ready")
    with refused_with_version("accelerate", rf"{MARK} \(it is gone"):
        trainers.trainer(tmp_path).train()


def prepared_parts():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    return accelerator.prepare(*loops.model_and_optimizer(), data.DataLoader(examples(), 4))


@pytest.mark.parametrize("name", ["optimizer", "scaler"])
def test_a_prepared_optimizer_with_a_renamed_attribute(name):
    model, optimizer, loader = prepared_parts()
    vars(optimizer)["renamed"] = vars(optimizer).pop(name)
    with refused_with_version("accelerate", rf"AcceleratedOptimizer\.{name} \(it is gone"):
        loops.make_private(loops.new_engine(), model, optimizer, loader)


def test_a_prepared_optimizer_that_would_save_no_budget(monkeypatch):
    model, optimizer, loader = prepared_parts()
    monkeypatch.setattr(AcceleratedOptimizer, "state_dict", optimizer.optimizer.state_dict)
    with refused_with_version("accelerate", "does not save its .optimizer"):
        loops.make_private(loops.new_engine(), model, optimizer, loader)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (accelerate.data_loader.DataLoaderShard, "total_batch_size"),
        (accelerate.data_loader, "BatchSamplerShard"),
        (accelerate.state.GradientState, "num_steps"),
        (accelerate.state, "is_initialized"),
    ],
)
def test_a_name_of_accelerates_that_is_gone(monkeypatch, owner, name):
    parts = prepared_parts()
    monkeypatch.delattr(owner, name)
    with refused_with_version("accelerate", rf"{name} \(it is gone"):
        loops.make_private(loops.new_engine(), *parts)


def test_a_renamed_parallelism_config_is_not_taken_for_none():
    run = Accelerated(prepare_first=False)
    del run.accelerator.state.parallelism_config
    with refused_with_version("accelerate", r"parallelism_config \(it is gone"):
        run.train(1)


def rename_in_lightning(monkeypatch, old, new):
    for method in ("__init__", "step", "_to_lightning_optimizer", "__getattr__"):
        if f".{old}" in inspect.getsource(getattr(LightningOptimizer, method)):
            rewrite(monkeypatch, LightningOptimizer, method, f".{old}", f".{new}")


@pytest.mark.parametrize("change", ["renamed strategy", "no subclass"])
def test_a_lightning_wrapper_that_goes_around_our_checks(monkeypatch, change):
    if change == "no subclass":
        rewrite(monkeypatch, LightningOptimizer, "__init__", "self.__class__ = ", "")
    else:
        rename_in_lightning(monkeypatch, "_strategy", "_plan")
    with refused_with_version("lightning", "settings were not checked"):
        fit(module := Manual(), 1)
    assert not module.engine.accountant.history


def test_writes_reach_the_optimizer_whatever_the_wrapper_calls_it(monkeypatch):
    class Louder(Manual):
        def on_train_start(self):
            self.optimizers().noise_multiplier = 3.0

    rename_in_lightning(monkeypatch, "_optimizer", "_inner")
    assert fit(Louder(), 2)["history"] == [(3, loops.RATE, 2)]


def test_an_optimizer_that_lightning_does_not_hold_is_left_alone():
    class OwnLoop(Manual):
        def on_train_start(self):
            self.result = loops.bare(2)

    fit(module := OwnLoop(), 1)
    assert_matches_bare(module.result, 2)


def test_a_renamed_setting_of_lightnings_trainer():
    module, trainer = Manual(), lightning.Trainer(accelerator="cpu", strategy="ddp", logger=False)
    trainer.strategy.connect(module)
    module.trainer = trainer
    del trainer._accelerator_connector.use_distributed_sampler
    with refused_with_version("lightning", r"use_distributed_sampler \(it is gone"):
        trainer.strategy.optimizers = [module.configure_optimizers()]
