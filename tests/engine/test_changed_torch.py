"""A torch release that changes what the engine relies on raises, and spends no budget."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.utils import data

from tests.engine.planting import refused_with_version
from tests.engine.runs import Run, loss
from torch_bridge._compat import collate, dispatch, twister

pytest.importorskip("opacus")  # Not on every GPU machine.


@pytest.fixture
def probe_again(monkeypatch):
    """Makes a module's probe run again, and afterwards gives it back its true outcome."""

    def forget(module, name, private_module=None):
        old = getattr(module, name)
        monkeypatch.setattr(module, name, new := type(old)(old._check, old._subject, old._library))
        if private_module:
            monkeypatch.setattr(module, "_torch", new.names(private_module))

    return forget


def test_only_sparse_examples_need_the_private_collate_rules(monkeypatch, probe_again):
    expected = Run().train(2)
    probe_again(collate, "_rules", "torch.utils.data._utils.collate")
    monkeypatch.delattr("torch.utils.data._utils.collate.collate_tensor_fn")
    assert Run().train(2) == expected
    sparse = Run(loader=data.DataLoader([torch.ones(6).to_sparse()] * 4, 4))
    with refused_with_version("torch", "the rules of default_collate"):
        next(iter(sparse.loader))


def test_a_generator_whose_state_has_moved(monkeypatch, probe_again):
    class Shifted(torch.Generator):
        def get_state(self):
            return super().get_state().roll(8)

    probe_again(twister, "_layout")
    monkeypatch.setattr(torch, "Generator", Shifted)
    with refused_with_version("torch", "the state of its CPU generator"):
        Run()
    assert len(Run(seed=None, secure=True).train(1)) == 1


@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_grad_scaler_without_one_of_its_methods(monkeypatch, scales_loss):
    monkeypatch.delattr(torch.amp.GradScaler, "unscale_")
    run, scaler = Run(), torch.amp.GradScaler("cpu")
    run.train(1)  # A program without a scaler is not affected.
    scaled = (lambda *x: scaler.scale(loss(*x))) if scales_loss else loss
    run.optimizer.step = functools.partial(scaler.step, run.optimizer)
    with refused_with_version("torch", r"GradScaler\.unscale_ \(it is gone"):
        run.train(1, scaled)
    assert run.engine.accountant.history == [(1, 0.25, 1)]


def test_a_grad_scaler_that_skips_the_step(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "_maybe_opt_step", lambda *_: None)
    run = Run()
    run.optimizer.backward(loss, next(iter(run.loader)))
    with refused_with_version("torch", "skipped a step"):
        torch.amp.GradScaler("cpu").step(run.optimizer)


@pytest.mark.parametrize("name", ["_mp_policy", "_auto_reshard_after_forward"])
def test_a_renamed_part_of_fsdps_state(shard, name):
    state = (model := shard())._get_fsdp_state()
    state._lazy_init()
    delattr(state, name)
    with refused_with_version("torch", rf"{name} \(it is gone"):
        Run(model=model)


@pytest.mark.parametrize("table", ["_forward_pre_hooks", "_forward_hooks"])
def test_a_hook_of_fsdps_that_is_not_recognised(shard, table):
    hooks = getattr(model := shard(), table)
    ((key, hook),) = hooks.items()
    hooks[key] = lambda *arguments: hook(*arguments)
    with refused_with_version("torch", f"the hooks of fully_shard .*{table} has 0"):
        Run(model=model)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
def test_fsdp_that_gathers_outside_its_hooks_is_refused(shard):
    def forward(self, x):
        (x,), _ = self._get_fsdp_state()._pre_forward(self, (x,), {})
        return nn.Sequential.forward(self, x)

    model = shard()
    model.forward = types.MethodType(forward, model)
    run = Run(model=model, verify=False)
    with refused_with_version("torch", "it gathered parameters during optimizer.backward"):
        run.optimizer.backward(loss, next(iter(run.loader)))
    assert not run.engine.accountant.history


def test_fsdp_gathers_for_itself_again_after_backward(shard):
    run, expected = Run(model=shard()), Run()
    for each in (run, expected):
        each.optimizer.backward(loss, next(iter(each.loader)))
        each.optimizer.step()
    with torch.no_grad():
        torch.testing.assert_close(run.model(torch.ones(6)), expected.model(torch.ones(6)))


def test_dispatch_modes_that_cannot_be_suspended(shard, monkeypatch, probe_again):
    model = shard()
    probe_again(dispatch, "SUSPENSION", "torch.utils._python_dispatch")
    monkeypatch.setattr("torch.utils._python_dispatch._disable_current_modes", torch.no_grad)
    with refused_with_version("torch", "how dispatch modes are suspended"):
        Run(model=model)


@pytest.mark.skipif(
    not hasattr(fsdp.MixedPrecisionPolicy, "param_dtype_override_fn"), reason="a later torch's"
)
def test_a_policy_may_leave_some_parameters_in_their_own_dtype(shard):
    def dtypes_loss(model, batch):
        seen.update({name: p.dtype for name, p in model[0].named_parameters()})
        return sum((p.float() * batch["x"][0, 0]).sum() for p in model.parameters())

    def only_biases(p):
        return torch.float32 if p.ndim == 1 else None

    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=only_biases)
    run, seen = Run(model=shard(mp_policy=policy)), {}
    run.optimizer.backward(dtypes_loss, next(iter(run.loader)))
    assert seen == {"weight": torch.bfloat16, "bias": torch.float32}
