"""No patch or hook of the engine's outlives the object that needs it."""

import concurrent.futures
import functools
import gc
import inspect
import weakref

import pytest
import torch
from torch.amp import GradScaler
from torch.utils import data

import torch_bridge
from tests.engine.runs import Run, examples, loss

pytest.importorskip("opacus")  # Not on every GPU machine.

NAMES = ("scale", "unscale_", "step")


def methods():
    return [vars(GradScaler)[name] for name in NAMES]


@pytest.fixture
def torchs_own(monkeypatch):
    """Gives torch's own methods, and a patch that other tests' optimizers do not keep alive."""
    from torch_bridge.dp._mechanisms import loss_scaling

    gc.collect()
    for name in NAMES:
        monkeypatch.setattr(GradScaler, name, inspect.unwrap(vars(GradScaler)[name]))
    patch = loss_scaling._PATCH
    monkeypatch.setattr(loss_scaling, "_PATCH", type(patch)(patch._interceptors))
    gc.disable()  # The patch must end with the last reference, and not at some later collection.
    yield methods()
    gc.enable()


def scaled_steps(run):
    scaler = GradScaler("cpu")
    for batch in run.loader:
        run.optimizer.backward(lambda *x: scaler.scale(loss(*x)), batch)
        scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()
    return run.weights()


def assert_scaling_changes_nothing(run):
    (expected := Run(max_grad_norm=100, noise_multiplier=0)).train(4)
    torch.testing.assert_close(scaled_steps(run), expected.weights(), rtol=0, atol=1e-6)


def unclipped():
    """A scale that was not taken out would show in the weights."""
    return Run(max_grad_norm=100, noise_multiplier=0, verify=False)


def test_the_scalers_patch_ends_with_the_last_optimizer(torchs_own):
    first, second = unclipped(), unclipped()
    first.optimizer.backward(loss, next(iter(first.loader)))  # It is dropped before its step.
    del first
    assert_scaling_changes_nothing(second)
    assert not set(methods()) & set(torchs_own)
    del second.optimizer
    assert methods() == torchs_own
    assert_scaling_changes_nothing(unclipped())
    assert methods() == torchs_own


def test_optimizers_that_come_and_go_in_several_threads(torchs_own):
    def come_and_go(_):
        for _ in range(10):
            engine, model = torch_bridge.dp.PrivacyEngine(), torch.nn.Linear(6, 3)
            _, optimizer, loader = engine.make_private(
                module=model,
                optimizer=torch.optim.SGD(model.parameters(), lr=1),
                data_loader=data.DataLoader(examples(2), 2),
                noise_multiplier=1,
                max_grad_norm=1,
                verify=False,
            )
            optimizer.backward(loss, next(iter(loader)))
            GradScaler("cpu").step(optimizer)  # Without the patch, this raises.
            del optimizer
        return engine.accountant.history

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(come_and_go, range(3))) == [[(1, 1, 1)]] * 3
    assert methods() == torchs_own


def patch_as_another_library(calls):
    def counting(method):
        @functools.wraps(method)
        def wrapper(*args, **kwargs):
            calls.append(method.__name__)
            return method(*args, **kwargs)

        return wrapper

    found = methods()
    for name, method in zip(NAMES, found, strict=True):
        setattr(GradScaler, name, counting(method))
    return lambda: [setattr(GradScaler, n, x) for n, x in zip(NAMES, found, strict=True)]


def test_a_library_that_patches_after_us_keeps_its_patch(torchs_own):
    run, calls = unclipped(), []
    undo = patch_as_another_library(calls)
    theirs = methods()
    assert_scaling_changes_nothing(run)
    assert calls.count("step") == 4
    del run
    assert methods() == theirs
    undo()  # This uncovers our first wrappers, which leave at the next call.
    assert GradScaler("cpu", 4.0).scale(torch.ones(())) == 4
    assert methods() == torchs_own


def test_a_library_that_patched_before_us_may_restore_what_it_found(torchs_own):
    undo = patch_as_another_library([])
    run = unclipped()
    undo()
    assert_scaling_changes_nothing(run)
    del run
    assert methods() == torchs_own


def test_a_patched_scaler_still_compiles(torchs_own):
    run, scaler = Run(), GradScaler("cpu", 4.0)
    scaler.scale(torch.ones(()))
    assert torch.compile(lambda x: scaler.scale(x) + 1, backend="eager")(torch.ones(())) == 5
    del run


def test_a_dropped_engine_does_not_swallow_a_loaded_budget():
    (trained := Run()).train(3)
    dropped = Run()
    model, plain = dropped.model, dropped.optimizer.original_optimizer
    loader = weakref.ref(dropped.loader)
    del dropped
    assert loader() is None
    assert not plain._optimizer_load_state_dict_post_hooks
    plain.load_state_dict(trained.optimizer.state_dict())
    (fresh := Run()).make_private_again(module=model, optimizer=plain)
    assert fresh.engine.accountant.history == [(1, 0.25, 3)]
