"""Random programs are traced on one batch, and then compared with the loop on another."""

import collections
import warnings

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import torch_bridge
from tests.proofs import programs
from tests.proofs.test_programs import SHARE, runs_plainly
from tests.proofs.trials import assert_close, by_plain_loop


def as_a_function(program, batch):
    """A program keeps its variables in globals, and writing those would be a side effect."""
    lines = [f"{name} = batch[{name!r}][0]" for name in batch] + program.lines
    terms = (
        f"v{i}.cos().sum()" if i % 3 == 2 else f"weighted_sum(v{i}.sin())"
        for i in range(program._variables)
    )
    scope = dict(vars(programs))
    exec("\n    ".join(["def loss(m, batch):", *lines, f"return {' + '.join(terms)}"]), scope)
    return scope["loss"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("backend", "trials"), [("eager", 60), ("aot_eager", 12)])
def test_a_replay_equals_the_loop(backend, trials, python_runs, pytestconfig):
    replayed = collections.Counter()

    @hypothesis.seed(pytestconfig.getoption("seed"))
    @hypothesis.settings(max_examples=trials, phases=["generate"])
    @hypothesis.given(programs.statements, st.integers(0, 9))
    def check(statements, data_seed):
        torch.manual_seed(data_seed)
        model, first, second = programs.Model(), *map(programs.batch_of, [programs.SIZE] * 2)
        program = programs.Program(statements, runs_plainly(model, first))
        hypothesis.note(repr(program))
        hypothesis.assume(runs_plainly(model, second)(program))
        loss_fn = torch_bridge.compile(as_a_function(program, first), backend)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch_bridge.per_sample_grads(loss_fn, model, first)
            python_runs.clear()
            found = torch_bridge.per_sample_grads(loss_fn, model, second)
        assert [str(x.message) for x in caught if "its replay" in str(x.message)] == []
        replayed[not python_runs] += 1
        for name, x in by_plain_loop(program, model, second).grads.items():
            assert_close(found[name], x, SHARE, name)

    check()
    assert replayed[True] > replayed.total() / 4, replayed
