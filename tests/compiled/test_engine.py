"""The privacy engine and `verify` on a compiled loss."""

import pytest
import torch
from torch import nn

import torch_bridge
from tests.compiled.support import compiled, fresh_batch, mlp
from tests.engine import runs
from tests.per_sample.support import loss
from torch_bridge import verify

# torch gives this warning while Inductor is imported.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")


def assert_same_run(found, expected):
    assert [ids for ids, _ in found] == [ids for ids, _ in expected]
    torch.testing.assert_close(*(torch.tensor([x for _, x in run]) for run in (found, expected)))


@pytest.mark.parametrize(
    "options",
    [{}, {"microbatch_size": 4}, {"group_by": [i // 3 for i in range(40)], "microbatch_size": 4}],
)
def test_it_trains_as_without_compile(options, python_runs):
    expected = runs.Run(verify=False, **options).train(12)
    python_runs.clear()
    assert_same_run(runs.Run(verify=False, **options).train(12, compiled(runs.loss)), expected)
    assert len(python_runs) == len(set(python_runs)) <= 4


def test_a_loss_scale_is_compiled_with_the_loss(python_runs):
    def train(loss_fn):
        run = runs.Run(microbatch_size=1)
        run.optimizer.loss_scale = 256.0
        record = run.train(1, loss_fn)
        python_runs.clear()
        return record + run.train(2, loss_fn)

    expected = train(runs.loss)
    assert_same_run(train(compiled(runs.loss)), expected)
    assert python_runs == []


@pytest.mark.slow
def test_a_sharded_model(shard, python_runs):
    def last_weights(loss_fn):
        run = runs.Run(model=shard(), microbatch_size=1)
        for batch in run.loader:
            python_runs.clear()
            run.optimizer.zero_grad()
            run.optimizer.backward(loss_fn, batch)
            run.optimizer.step()
        return [p.full_tensor() for p in run.model.parameters()]

    torch.testing.assert_close(last_weights(runs.loss), last_weights(compiled(runs.loss)))
    assert python_runs == []


def test_verify_checks_the_replay_with_dropout_off():
    model = nn.Sequential(nn.Dropout(0.5), mlp())
    report = verify(compiled(loss), model, fresh_batch())
    assert report.compiled
    assert report.comparable
    assert "route: compiled" in str(report)
    assert not verify(loss, model, fresh_batch()).compiled


def test_verify_keeps_the_tolerance_of_16_bits_when_it_has_nothing_to_trace():
    model = mlp()
    with torch.autocast("cpu"):
        first, second = (verify(compiled(loss), model, fresh_batch()) for _ in range(2))
    assert first.tolerance == second.tolerance == 0.1


def test_verify_says_why_a_loss_is_not_compiled():
    loss_fn = torch_bridge.compile(lambda m, b: m(b["x"])[b["x"][..., :3] > 0].sum(), "eager")
    report = verify(loss_fn, mlp(), fresh_batch())
    assert not report.compiled
    assert any("the loss is not compiled, because" in x for x in report.notes)


def faulty_backend(graph, inputs):
    def run(*args):
        losses, first, *others = graph(*args)
        return losses, 1.5 * first, *others

    return run


def test_the_first_batch_check_refuses_a_faulty_compiler():
    run = runs.Run()
    with pytest.raises(RuntimeError, match="The cause is the compilation"):
        run.train(1, torch_bridge.compile(runs.loss, faulty_backend))
    assert not run.engine.accountant.history


def test_the_first_batch_check_runs_the_program_that_training_does():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    runs.Run(microbatch_size=16).train(1, torch_bridge.compile(runs.loss, backend))
    assert len(graphs) == 1
