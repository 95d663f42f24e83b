"""Ctrl-C at every line in turn of the engine's `backward`, `step`, saving and loading."""

import contextlib
import copy
import gc
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.utils import data

import torch_bridge
from tests.engine.runs import ADAPTIVE, Run, examples, in_parts, loss, no_gradient, saved

pytest.importorskip("opacus")  # Not on every GPU machine.

TRACED = ("torch_bridge/dp/", "jaxattn/_accounting/", "opacus/accountants/", "opacus/optimizers/")
ROWS = examples(12)


def interrupted_runs(prepare, action):
    """Yields what `prepare` made, after `action` on it was interrupted at its nth line."""
    for nth in itertools.count():
        state, lines = prepare(), itertools.count()

        def trace(frame, event, _, nth=nth, lines=lines):
            if event == "line" and next(lines) == nth:
                raise KeyboardInterrupt
            return trace if any(part in frame.f_code.co_filename for part in TRACED) else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            action(state)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        yield state
    assert next(lines) == nth > 20, "an interrupt was swallowed, or too little was traced"


def small_run(steps=0, accountant="rdp", verify=False, **options):
    torch.manual_seed(0)
    run = Run(0, nn.Linear(6, 3), data.DataLoader(ROWS, 6), accountant, verify=verify, **options)
    run.train(steps)
    return run


def spent(run):
    return sum(count for _, _, count in run.engine.accountant.history)


def test_an_interrupted_backward_adds_nothing():
    def prepare():
        run = small_run()
        batch = next(iter(run.loader))
        run.optimizer.backward(loss, {name: x[:2] for name, x in batch.items()})
        return run, {name: x[2:] for name, x in batch.items()}

    def second_part(state):
        state[0].optimizer.backward(loss, state[1])

    second_part(expected := prepare())
    expected[0].optimizer.step()
    for run, part in interrupted_runs(prepare, second_part):
        with pytest.raises(RuntimeError, match="This step has 2 examples"):
            run.optimizer.step()
        run.optimizer.backward(loss, part)
        run.optimizer.step()
        assert torch.equal(run.weights(), expected[0].weights())
        assert spent(run) == 1


@pytest.mark.slow
def test_no_step_follows_an_interrupted_first_backward():
    def prepare():
        run = small_run(verify=True)
        return run, next(iter(run.loader))

    for run, _ in interrupted_runs(prepare, lambda x: x[0].optimizer.backward(loss, x[1])):
        with pytest.raises(RuntimeError, match="no clipped gradients"):
            run.optimizer.step()


def step_again(run, _):
    run.optimizer.step()


def backward_again(run, batch):
    run.optimizer.backward(loss, batch)
    run.optimizer.step()


@pytest.mark.parametrize(
    ("accountant", "retry"), [("prv", step_again), ("rdp", backward_again), ("gdp", Run.step)]
)
@pytest.mark.filterwarnings("ignore:GDP accounting")
@pytest.mark.sampled(2)
def test_an_interrupted_step_and_its_retry_are_one_step_at_most(accountant, retry):
    def prepare():
        run = small_run(1, accountant)
        run.optimizer.zero_grad()
        run.optimizer.backward(loss, batch := next(iter(run.loader)))
        return run, batch

    expected, _ = prepare()
    before = expected.weights()
    expected.optimizer.step()
    noisy = [p.grad for p in expected.model.parameters()]

    def assert_accounted_for(run):
        stepped = not torch.equal(run.weights(), before)
        assert not stepped or torch.equal(run.weights(), expected.weights())
        for p, grad in zip(run.model.parameters(), noisy, strict=True):
            if p.grad is not None and p.grad.any():
                stepped = True
                assert torch.equal(p.grad, grad)
        assert spent(run) in ((2,) if stepped else (1, 2))
        run.engine._ledger.parse(run.engine._ledger.state_dict())  # A checkpoint would load.

    for run, batch in interrupted_runs(prepare, lambda state: state[0].optimizer.step()):
        assert_accounted_for(run)
        with contextlib.suppress(RuntimeError):
            retry(run, batch)
        assert_accounted_for(run)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # A `with` is cut.
def test_an_interrupted_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    run, path = small_run(1), tmp_path / "run.pt"
    old = saved(run).getvalue()
    run.train(1)
    new = saved(run).getvalue()

    def save(_):
        run.engine.save_checkpoint(path=path, **run.parts())

    assert {path.read_bytes() for _ in interrupted_runs(lambda: path.write_bytes(old), save)} == {
        old,
        new,
    }
    gc.collect()
    save(None)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("way", ["checkpoint", "optimizer"])
@pytest.mark.sampled(2)
def test_an_interrupted_load_leaves_the_budget_as_spent_as_the_weights(tmp_path, way):
    trained = small_run(5)
    trained.engine.save_checkpoint(path=tmp_path / "run.pt", **trained.parts())
    state, untrained = trained.optimizer.state_dict(), small_run().weights()
    weights = {name: x.clone() for name, x in trained.model.state_dict().items()}
    expected = trained.train(1)

    def load(run):
        if way == "checkpoint":
            run.engine.load_checkpoint(path=tmp_path / "run.pt", **run.parts())
        else:
            run.optimizer.load_state_dict(state)
            run.model.load_state_dict(weights)

    for run in interrupted_runs(small_run, load):
        assert spent(run) in ((0, 5) if torch.equal(run.weights(), untrained) else (5,))
        load(run)
        assert run.train(1) == expected
        assert spent(run) == 6


def banded_run(steps=0):
    """Adaptive clipping and BandMF: the two mechanisms that keep a state."""
    return small_run(steps, noise=torch_bridge.dp.BandMF(2, coefficients=[2, 1]), **ADAPTIVE)


@pytest.mark.slow
def test_an_interrupted_backward_leaves_an_unfinished_group_as_it_was():
    def prepare():
        torch.manual_seed(0)
        run = Run(
            0, nn.Linear(6, 3), data.DataLoader(ROWS[:4], 4), group_by=[0, 0, 1, 1], verify=False
        )
        run.optimizer.loss_scale, parts = 4, iter(in_parts(run, 3))
        batch = data.default_collate(ROWS[:4])
        next(parts), next(parts)
        run.step({name: x[:3] for name, x in batch.items()})
        return run, {name: x[3:] for name, x in batch.items()}

    expected, rest = prepare()
    expected.step(rest)
    for run, rest in interrupted_runs(prepare, lambda x: x[0].optimizer.backward(loss, x[1])):
        run.optimizer.backward(loss, rest)
        run.optimizer.step()
        assert torch.equal(run.weights(), expected.weights())


@pytest.mark.slow
def test_an_interrupted_banded_step_is_paid_for_and_never_repeats_its_noise():
    def prepare():
        run = banded_run()
        run.optimizer.backward(no_gradient, next(batches := iter(run.loader)))
        return run, batches, run.weights()

    def noise_of(run, batch):
        bound = run.optimizer.max_grad_norm
        return run.step(batch, no_gradient) / bound

    whole = banded_run()
    rows = [noise_of(whole, batch) for batch in whole.loader]
    for run, batches, before in interrupted_runs(prepare, lambda state: state[0].optimizer.step()):
        with contextlib.suppress(RuntimeError):
            run.optimizer.step()
        stepped = not torch.equal(run.weights(), before)
        assert spent(run) in ((1,) if stepped else (0, 1))
        noise = noise_of(run, next(batches))
        assert not torch.allclose(noise, rows[0], atol=1e-5)
        # The second step continues the first one's round, or else begins a round of its own.
        if torch.allclose(noise, rows[1], atol=1e-5):
            assert spent(run) == 1
        else:
            assert not stepped
            assert spent(run) in (1, 2)


def test_an_interrupted_load_of_a_mechanisms_state_can_be_repeated():
    trained = banded_run(3)
    state, weights = trained.engine.state_dict(), copy.deepcopy(trained.model.state_dict())
    expected = trained.train(1)
    for run in interrupted_runs(banded_run, lambda run: run.engine.load_state_dict(state)):
        run.engine.load_state_dict(state)
        run.model.load_state_dict(weights)
        assert run.train(1) == expected
        assert spent(run) == 2


def test_an_interrupted_release_lowers_no_budget():
    def release(run):
        return run.optimizer.release_mean(run.optimizer.norms, bounds=(0, 9), noise_multiplier=1)

    paid = [(pytest.approx(0.5**0.5), 0.5, 1)]
    for run in interrupted_runs(lambda: small_run(1), release):
        assert run.engine.accountant.history in ([(1, 0.5, 1)], paid)
