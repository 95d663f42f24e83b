"""A loss that cannot be compiled runs uncompiled, with one warning that gives the cause."""

import cProfile
import itertools
import os
import pathlib
import random
import sys
import time
import types
from random import Random

import numpy as np
import pytest
import torch
from torch import nn

import torch_bridge
from tests.compiled.support import assert_right, compiled, fresh_batch, mlp
from tests.engine import runs
from tests.per_sample.support import loss
from torch_bridge import clipped_grad_sum, factored_grads, per_sample_grads, verify
from torch_bridge._per_sample.compiled import cache


def times(factor):
    return lambda model, batch: (model(batch["x"]) * factor(batch)).sin().sum()


def counting():
    state = types.SimpleNamespace(calls=0)

    def factor(batch):
        state.calls += 1
        return state.calls

    return factor


def averaging():
    state = types.SimpleNamespace(mean=torch.ones(()))

    def factor(batch):
        state.mean = state.mean * 0.9
        return state.mean

    return factor


def logging():
    log = []
    return lambda batch: log.append(None) or len(log)


def seeding(batch):
    torch.manual_seed(3)
    return torch.rand(())


def forking(batch):
    with torch.random.fork_rng([]):
        return torch.rand(())


def holding(make, read):
    def factor():
        held = make()
        return lambda batch: read(held)

    return factor


def just(factor):
    return lambda: factor


# Each makes a function of the batch, which may have a state. The batch has one example.
CAUSES = {
    "counter": (counting, "it changes state.calls, which a replay would not"),
    "average": (averaging, "it changes state.mean"),
    "list": (logging, "it changes log"),
    "write": (
        holding(lambda: torch.ones(()), lambda x: x.add_(1) + 0),
        "a tensor that outlives it",
    ),
    "iterator": (holding(lambda: itertools.count(1), next), "held, an object of type count"),
    "generator": (
        holding(lambda: torch.Generator().manual_seed(1), lambda x: torch.rand((), generator=x)),
        "a generator of its own",
    ),
    "Python's generator": (just(lambda _: random.random()), "random"),
    "NumPy's generator": (just(lambda _: np.random.rand()), "NumPy's global generator|RandomState"),
    "clock": (just(lambda _: 1 + (time.time() < 0)), "it calls time, whose result could change"),
    "new generator": (just(lambda _: 1 + (np.random.default_rng().random() < 0)), "getrandbits"),
    "Python's new generator": (just(lambda _: 1 + (Random().random() < 0)), "it calls Random"),
    "file": (just(lambda _: len(pathlib.Path(__file__).read_bytes()) % 7), "Path.read_bytes"),
    "folder": (just(lambda _: 1 + os.path.exists(__file__)), "it calls exists"),
    "environment": (just(lambda _: 1 + ("A_SCALE" in dict(os.environ))), "__iter__"),
    "seed": (just(seeding), "seeds or rewinds a random generator"),
    "fork": (just(forking), "seeds or rewinds a random generator"),
    "random branch": (just(lambda _: 2 if torch.rand(()) < 0.5 else 3), "may be random"),
    "item": (just(lambda b: b["x"].sum().item()), r"value of an example.*\(at test_refusals.py"),
    "integer": (just(lambda b: int((b["x"] > 0).sum())), "reads a value of an example"),
    "tolist": (just(lambda b: sum((b["x"] > 0).flatten().tolist())), "a value of an example"),
    "mask": (just(lambda b: b["x"][b["x"] > 0].mean()), "a value of an example|a shape depends"),
    "unique": (just(lambda b: b["x"].round().unique().mean()), "a shape depends on a tensor's"),
    "split": (
        just(lambda b: b["x"].flatten().tensor_split((b["x"] > 0).sum()[None])[0].sum()),
        "tensor_split reads a tensor's values without an operator",
    ),
    "constructor": (
        holding(lambda: torch.ones(()), lambda x: torch.tensor([x, x]).sum()),
        "tensor reads a tensor's values without an operator",
    ),
    "legacy constructor": (
        holding(lambda: torch.ones(()), lambda x: torch.FloatTensor([x, x]).sum()),
        "__float__ reads a tensor's values without an operator",
    ),
    "new": (
        holding(lambda: torch.ones(()), lambda x: x.new([x, x]).sum()),
        "new reads a tensor's values without an operator",
    ),
    "legacy constructor on an example": (
        just(lambda b: torch.LongTensor([(b["x"] > 0).sum()]).sum()),
        "a value of an example|no operator",
    ),
    "numpy": (holding(lambda: torch.ones(2), lambda x: x.numpy().sum()), "it calls numpy"),
    "unseen tensor": (
        just(lambda _: torch.frombuffer(bytearray(b"\2"), dtype=torch.uint8)),
        "a tensor that no operator has made",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_it_runs_as_without_compile_and_warns_once(name):
    make, words = CAUSES[name]
    model, batches = mlp(), [fresh_batch(1) for _ in range(4)]

    def run(loss_fn):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        return [per_sample_grads(loss_fn, model, batch) for batch in batches]

    expected = run(times(make()))
    with pytest.warns(
        UserWarning, match=f"the loss is not compiled, because .*({words})"
    ) as caught:
        found = run(torch_bridge.compile(times(make()), backend="eager"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [x.filename for x in caught] == [__file__]


def test_a_refused_trace_on_a_padded_microbatch_still_serves():
    loss_fn = torch_bridge.compile(times(lambda b: b["x"][b["x"] > 0].mean()), backend="eager")
    with pytest.warns(UserWarning, match="not compiled"):
        assert_right(loss_fn, mlp(), fresh_batch(3))


def test_fullgraph_raises_instead():
    with pytest.raises(RuntimeError, match=r"cannot honour fullgraph=True: .*value of an example"):
        per_sample_grads(compiled(times(lambda b: b["x"].sum().item())), mlp(), fresh_batch(1))


def test_a_cache_that_the_first_run_fills_is_no_side_effect(python_runs):
    table, model = {}, mlp()
    loss_fn = compiled(times(lambda _: table.setdefault("scale", torch.tensor(1.5))))
    for _ in range(4):
        assert_right(loss_fn, model)
    assert len(python_runs) == 2


def test_a_number_that_keeps_changing_is_named(python_runs):
    schedule, model = types.SimpleNamespace(), mlp()
    loss_fn = torch_bridge.compile(times(lambda _: schedule.weight), backend="eager")
    for schedule.weight in range(1, cache.MOST_TRACES + 1):
        assert_right(loss_fn, model)
    schedule.weight = 0.5
    with pytest.warns(UserWarning, match=r"schedule\.weight keeps changing.*in a tensor"):
        assert_right(loss_fn, model)
    schedule.weight = 0.25
    assert_right(loss_fn, model)
    schedule.weight, before = 2, len(python_runs)
    assert_right(loss_fn, model)
    assert len(python_runs) == before


def test_too_many_shapes(monkeypatch):
    monkeypatch.setattr(cache, "MOST_SIGNATURES", 2)
    model, loss_fn = mlp(), torch_bridge.compile(loss, backend="eager")
    for length in (2, 3):
        assert_right(loss_fn, model, fresh_batch(length=length))
    with pytest.warns(UserWarning, match="shapes; pad the examples to a few lengths"):
        assert_right(loss_fn, model, fresh_batch(length=4))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # torch 2.11 says so once.
def test_a_sparse_batch():
    model, x = nn.Linear(4, 3), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="not compiled, because its batch has a sparse tensor"):
        found = per_sample_grads(torch_bridge.compile(loss, "eager"), model, {"x": x.to_sparse()})
    torch.testing.assert_close(found, per_sample_grads(loss, model, {"x": x}))


def test_a_bad_index_raises_as_without_compile():
    model, tokens = nn.Embedding(5, 3), torch.tensor([[0], [1]])
    per_sample_grads(compiled(loss), model, {"x": tokens})
    with pytest.raises(IndexError):
        per_sample_grads(compiled(loss), model, {"x": tokens + 4})


def test_a_write_into_a_parameter_is_still_refused():
    def loss_fn(model, batch):
        model[1].weight.data.clamp_(max=2)
        return loss(model, batch)

    model = mlp()
    assert_right(compiled(loss_fn), model)
    model[1].weight.data.fill_(3)
    with pytest.raises(ValueError, match=r"changes the parameter 1\.weight"):
        per_sample_grads(compiled(loss_fn), model, fresh_batch())
    assert (model[1].weight == 3).all()


def test_a_kernel_that_no_mode_sees_is_found_by_the_first_replay():
    def unseen(batch):
        factor = torch.zeros(())
        with torch.utils._python_dispatch._disable_current_modes():
            factor.add_(2)
        return factor

    with pytest.warns(UserWarning, match="its replay gives other results"):
        assert_right(torch_bridge.compile(times(unseen), backend="eager"), mlp())


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # While Inductor is imported.
def test_a_backend_that_fails_leaves_the_eager_replay(python_runs):
    def backend(graph, inputs):
        raise OSError("no compiler")

    model, loss_fn = mlp(), torch_bridge.compile(loss, backend)
    with pytest.warns(UserWarning, match='as with backend="eager", because.*no compiler'):
        assert_right(loss_fn, model)
    assert_right(loss_fn, model)
    assert len(python_runs) == 1


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cProfile leaves the profiling hook free")
def test_a_running_profiler_is_left_alone():
    with cProfile.Profile() as profile:
        with pytest.warns(UserWarning, match="a profiler is running"):
            assert_right(torch_bridge.compile(loss, backend="eager"), mlp())
        assert sys.getprofile() is profile


def test_a_compiled_loss_within_another():
    inner = compiled(loss)
    with pytest.warns(UserWarning, match="another loss calls it; compile the outermost"):
        assert_right(lambda model, batch: 2 * inner(model, batch), mlp())


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"loss_fn": 3}, TypeError, "loss_fn must be callable"),
        ({"dynamic": True}, ValueError, "cannot honour dynamic=True"),
        ({"backend": "eager", "mode": "max-autotune"}, ValueError, "cannot honour mode"),
        ({"backend": "missing"}, RuntimeError, "Invalid backend"),
        ({"speed": "high"}, TypeError, "speed"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        torch_bridge.compile(**{"loss_fn": loss} | arguments)


def by_torch(x):
    return torch.compile(x, backend="eager")


def by_its_own_method(model):
    model[0].compile(backend="eager")
    return model


@pytest.mark.parametrize(
    ("wrap_loss", "wrap_model"),
    [(by_torch, lambda x: x), (lambda x: x, by_torch), (lambda x: x, by_its_own_method)],
)
def test_torch_compile_around_the_loss_or_the_model(wrap_loss, wrap_model):
    model, batch = mlp(), fresh_batch()
    expected = per_sample_grads(loss, model, batch)
    model = wrap_model(model)
    with pytest.warns(UserWarning, match=r"use loss_fn = torch_bridge\.compile") as caught:
        found = [per_sample_grads(wrap_loss(loss), model, batch) for _ in range(2)][1]
    torch.testing.assert_close(list(found.values()), list(expected.values()))
    assert len(caught) == 1
    found = per_sample_grads(compiled(wrap_loss(loss)), model, batch)
    torch.testing.assert_close(list(found.values()), list(expected.values()))


@pytest.mark.parametrize(
    "function",
    [
        lambda model, batch: clipped_grad_sum(loss, model, batch, max_grad_norm=1).grads,
        lambda model, batch: per_sample_grads(loss, model, batch),
        lambda model, batch: factored_grads(loss, model, batch).norms(),
        lambda model, batch: verify(loss, model, batch).error,
    ],
)
@pytest.mark.sampled(2)
def test_torch_compile_around_one_of_our_functions(function):
    model, batch = mlp(), fresh_batch()
    with pytest.warns(UserWarning, match=r"torch_bridge\.compile") as caught:
        found = [by_torch(function)(model, batch) for _ in range(2)][1]
    torch.testing.assert_close(found, function(model, batch))
    assert len(caught) == 1


def test_torch_compile_around_a_private_step():
    def train(wrap):
        run = runs.Run()

        @wrap
        def step(batch):
            run.optimizer.zero_grad()
            losses = run.optimizer.backward(runs.loss, batch)
            run.optimizer.step()
            return losses.mean()

        for batch in run.loader:
            step(batch)
        return run.weights(), run.engine.accountant.history

    with pytest.warns(UserWarning, match=r"torch_bridge\.compile") as caught:
        found = train(by_torch)
    torch.testing.assert_close(found, train(lambda x: x), rtol=0, atol=0)
    assert len(caught) == 1
