"""What a script that was written for Opacus does around its training loop."""

import difflib
import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils import data

from tests.engine.runs import Run, examples, in_parts, loss, saved
from tests.support import ROOT

pytest.importorskip("opacus")  # Not on every GPU machine.


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("batch_size", "workers"), [(10, 0), (2, 0), (10, 1)])
@pytest.mark.parametrize("zero_first", [True, False])
def test_batch_memory_manager_takes_the_same_steps(batch_size, workers, zero_first):
    run = Run(loader=data.DataLoader(examples(), batch_size, num_workers=workers))
    expected = Run(loader=data.DataLoader(examples(), batch_size))
    expected.train(2 * len(expected.loader))
    parts = in_parts(run, 3)
    for batch in itertools.chain(parts, parts):
        assert len(batch["x"]) <= 3
        if zero_first:
            run.optimizer.zero_grad()
        run.optimizer.backward(loss, batch)
        run.optimizer.step()
        if not zero_first:
            run.optimizer.zero_grad()
    torch.testing.assert_close(run.weights(), expected.weights())
    assert run.engine.state_dict() == expected.engine.state_dict()
    assert len(parts) == 14  # Opacus' estimate.


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_was_left_half_way_is_dropped(workers):
    run = Run(loader=data.DataLoader(examples(), 10, num_workers=workers), noise_multiplier=0)
    assert not run.step(next(iter(in_parts(run, 3)))).any()
    batch = next(iter(run.loader))
    expected = Run(noise_multiplier=0).optimizer
    expected.backward(loss, batch)
    sums = torch.cat([x.flatten() for x in expected._accumulator.pending.sums.values()])
    torch.testing.assert_close(run.step(batch), sums / 10)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_in_parts_resumes_exactly_though_workers_fetch_ahead():
    def start():
        return Run(loader=data.DataLoader(examples(), 2, num_workers=1, prefetch_factor=20))

    first, second, expected = start(), start(), Run(loader=data.DataLoader(examples(), 2))
    expected.train(20)
    for batch in in_parts(first, 2):
        first.step(batch)
        if first.engine.accountant.history == [(1.0, 0.05, 5)]:
            break
    second.engine.load_checkpoint(path=saved(first), **second.parts())
    for batch in in_parts(second, 2):
        second.step(batch)
    torch.testing.assert_close(second.weights(), expected.weights())


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew", "no_op"])
def test_a_grad_sample_mode_changes_nothing(mode):
    assert Run(grad_sample_mode=mode, criterion=nn.MSELoss()).train(1) == Run().train(1)


@pytest.mark.parametrize("given", [None, nn.CrossEntropyLoss()])
def test_the_ghost_mode_also_returns_the_criterion(given):
    run = Run()
    _, run.optimizer, criterion, run.loader = run.engine.make_private(
        **run.parts(),
        data_loader=run.loader,
        noise_multiplier=1.0,
        max_grad_norm=0.5,
        grad_sample_mode="ghost",
        **({"criterion": given} if given else {}),
    )
    assert given is None or criterion is given
    assert run.train(1, lambda model, b: criterion(model(b["x"]), b["y"])) == Run().train(1)


def test_the_guide_gives_the_true_number_of_changed_lines():
    page = (ROOT / "docs" / "from-opacus.md").read_text()
    theirs, ours = (
        x.splitlines() for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1:3]
    )
    marks = [line[0] for line in difflib.ndiff(theirs, ours) if line[1:].strip()]
    assert f"replaces **{marks.count('-')} lines** with **{marks.count('+')}**" in page
