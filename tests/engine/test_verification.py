"""The engine checks the gradients on its first batch."""

import concurrent.futures
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from tests.engine import checking_ranks
from tests.engine.runs import Run, examples, loss, no_gradient
from tests.per_sample.faults import scale_our_gradient, spoil_the_loop
from tests.support import run_python
from torch_bridge._attention import autograd
from torch_bridge._per_sample.verify import verification

pytest.importorskip("opacus")  # Not on every GPU machine.


def encoder_run(**options):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.2, batch_first=True)
    return Run(model=model, **options)


def encoder_loss(model, batch):
    return model(batch["x"][:, :, None] * batch["x"][:, None]).sin().sum()


def test_it_leaves_a_seeded_run_as_it_was():
    def run(verify):
        random.seed(0), np.random.seed(0)
        record = encoder_run(verify=verify).train(3, encoder_loss)
        return record, torch.rand(1).item(), random.random(), np.random.rand()

    assert run(verify=True) == run(verify=False)


@pytest.mark.parametrize("verify", [True, False])
def test_it_runs_once_on_the_first_batch_with_examples(verify):
    run = Run(loader=data.DataLoader(examples(), 1), verify=verify)
    batches = list(run.loader)
    empty, full = ([b for b in batches if bool(len(b["x"])) == wanted] for wanted in (False, True))

    def calls_for(batch):
        calls = []
        run.optimizer.backward(lambda *x: calls.append(x) or loss(*x), batch)
        return len(calls)

    assert calls_for(empty[0]) == 0
    assert (calls_for(full[0]) > 1) == verify
    assert calls_for(full[1]) == 1


def test_a_wrong_gradient_raises_before_any_budget_is_spent(monkeypatch):
    def wrong_for_keys(step, operands, run=autograd.run):
        if step.order == 0:
            key = operands["key"]
            operands = operands | {"key": 2 * key - key.detach()}
        return run(step, operands)

    monkeypatch.setattr(autograd, "run", wrong_for_keys)
    run = encoder_run()
    before = run.weights()
    for _ in range(2):  # Trying again does not get past it.
        with pytest.raises(RuntimeError, match=r"differ from those of a plain loop.*convert=False"):
            run.train(1, encoder_loss)
    with pytest.raises(RuntimeError, match="no clipped gradients"):
        run.optimizer.step()
    assert torch.equal(run.weights(), before)
    assert run.engine.get_epsilon(1e-5) == 0
    assert encoder_run(verify=False).train(1, encoder_loss)


def test_a_large_model_is_checked_too(monkeypatch):
    monkeypatch.setattr(verification, "MOST_ELEMENTS", 10)
    assert Run().train(1)
    run = Run()
    scale_our_gradient(monkeypatch, run.model[0].weight, lambda: 1.1)
    with pytest.raises(RuntimeError, match=r"The gradient of 0\.weight differs"):
        run.train(1)


def exhausting(times):
    def loss_fn(model, batch):
        if next(calls) < times:
            raise torch.OutOfMemoryError
        return loss(model, batch)

    calls = itertools.count()
    return loss_fn


def test_too_little_memory_for_the_full_check_leaves_the_cheaper_one(monkeypatch):
    assert Run().train(1, exhausting(1))
    run = Run()
    scale_our_gradient(monkeypatch, run.model[0].weight, lambda: 1.1)
    with pytest.raises(RuntimeError, match="differ from those of a plain loop"):
        run.train(1, exhausting(1))


def test_a_skipped_check_says_so_and_waits_for_another_microbatch_size(monkeypatch):
    run = Run()
    scale_our_gradient(monkeypatch, run.model[0].weight, lambda: 1.1)
    with pytest.warns(UserWarning, match="was skipped, because .* ran out of memory"):
        run.train(2, exhausting(2))
    run.optimizer.microbatch_size = 2
    with pytest.raises(RuntimeError, match="differ from those of a plain loop"):
        run.train(1)


@pytest.mark.parametrize(
    ("loss_fn", "words"),
    [
        (lambda m, b: loss(m, b) * torch.rand(()), "not be checked, because the loss is random"),
        (lambda m, b: loss(m, b) * torch.nan, "not be checked, because the loop's own gradient"),
        (lambda m, b: loss(m, b) + checking_ranks.cox(m, b), "the term of the loss at checking_r"),
        (lambda m, b: 0 * m(b["x"].view(6)).sum(), "could not be run on several together"),
    ],
)
def test_what_the_check_could_not_settle_is_said_once(loss_fn, words):
    run = Run()
    with pytest.warns(UserWarning, match=words) as caught:
        run.train(3, loss_fn)
    assert len(caught) == 1


def test_a_wrong_loop_stops_no_run(monkeypatch):
    spoil_the_loop(monkeypatch)
    with pytest.warns(UserWarning, match="the plain loop is wrong for this model"):
        assert Run().train(2) == Run(verify=False).train(2)


def test_a_batch_without_a_gradient_does_not_use_up_the_check(monkeypatch):
    run = Run()
    run.train(2, no_gradient)
    scale_our_gradient(monkeypatch, run.model[0].weight, lambda: 1.1)
    with pytest.raises(RuntimeError, match="differ from those of a plain loop"):
        run.train(1)


@pytest.mark.parametrize("batch_size", [1, 10])
def test_a_loss_that_compares_examples_spends_no_budget(batch_size):
    run = Run(loader=data.DataLoader(examples(), batch_size))
    batch = next(x for x in run.loader if len(x["x"]) == 1 or batch_size > 1)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"a Cox loss.*would be noise alone"):
            run.step(batch, checking_ranks.cox)
    assert run.engine.get_epsilon(1e-5) == 0


def test_without_the_check_such_a_loss_gets_a_warning_before_the_step():
    run = Run(verify=False)
    with pytest.warns(UserWarning, match=r"a Cox loss.*would be noise alone"):
        run.optimizer.backward(checking_ranks.cox, next(iter(run.loader)))
    run.optimizer.step()


@pytest.mark.slow
def test_a_refusal_on_one_rank_stops_both(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: run_python(checking_ranks.__file__, rank, tmp_path), range(2)))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for kind, words in {"replicated": "check raised on rank 1", "sharded": "on rank 1"}.items():
        for case in ("first is empty", "first passes"):
            assert words in first[kind, case]["error"]
            assert "a Cox loss" in second[kind, case]["error"]
            assert first[kind, case]["epsilon"] == second[kind, case]["epsilon"] == 0
        for results in (first, second):
            assert results[kind, "later"]["error"] is None
            assert results[kind, "later"]["epsilon"] > 0
            assert results[kind, "padding"]["history"] == [
                (1, 1 / 5, first[kind, "padding"]["steps"])
            ]
        assert words in first[kind, "padding"]["error"]
        assert "when collate_fn pads it" in second[kind, "padding"]["error"]
    assert "the plain loop is wrong" in first["overruled"]
