"""A call leaves torch and the process as it found them, and hides no error behind the loop."""

import argparse
import concurrent.futures
import contextlib
import functools
import gc
import random
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame

from tests.per_sample.support import assert_like_the_loop, loss, plain, two_layers
from torch_bridge import clipped_grad_sum, per_sample_grads, verify
from torch_bridge._compat import functorch
from torch_bridge._factors.gradients import Gradients

BATCH = {"x": torch.linspace(-1, 1, 12).view(3, 4)}


def process_state():
    return (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        functorch.transform_depth(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.cuda.matmul.fp32_precision,
        id(eval_frame._stance),
        signal.getsignal(signal.SIGINT),
        gc.get_threshold(),
    )


@pytest.fixture
def reduced_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def interrupt_at(step, function):
    """Calls `function`, and raises KeyboardInterrupt at its `step`-th distinct line, if any."""
    seen = set()

    def trace(frame, event, _):
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            if len(seen) == step:
                raise KeyboardInterrupt
        return trace

    def trace_chosen_files(frame, *_):
        names = ("_per_sample", "_factors", "_compat", "_cleanup", "contextlib", "overrides")
        return trace if any(name in frame.f_code.co_filename for name in names) else None

    sys.settrace(trace_chosen_files)
    try:
        function()
    finally:
        sys.settrace(None)
    assert len(seen) < step, "the interrupt was swallowed"


def counting(m, x):
    m.count += 1
    m.last = x
    if m.loops:
        m.first(x).register_hook(torch.neg)
    return nn.functional.relu(plain(m, x))


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.usefixtures("reduced_precision")
@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.sampled(2)
def test_an_interrupt_at_any_line_propagates_and_leaves_nothing_behind(loops):
    model, batch = two_layers(counting), {"x": BATCH["x"][:2]}
    model.loops = loops
    model.register_buffer("count", count := torch.zeros(()))
    model.first.bias.grad = grad = torch.ones(6)

    def call():
        return clipped_grad_sum(loss, model, batch, max_grad_norm=1)

    with torch.no_grad(), torch.autocast("cpu"):
        expected, before = call(), process_state()
        for step in range(1, 10_000):
            try:
                interrupt_at(step, call)
            except KeyboardInterrupt:
                pass
            else:
                break
            assert process_state() == before, step
            assert (model.count is count, count, hasattr(model, "last")) == (True, 0, False)
            assert [p.grad for p in model.parameters()] == [None, grad, None, None]
        gc.collect()
        assert step > 400
        assert process_state() == before
        torch.testing.assert_close(call(), expected, rtol=0, atol=0)


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("afterwards", [None, RuntimeError])
def test_a_ctrl_c_that_is_swallowed_on_its_way_still_propagates(afterwards):
    def forward(m, x):
        calls.append(1)
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if afterwards:
                raise afterwards from None
        return plain(m, x)

    calls, before = [], process_state()
    with pytest.raises(KeyboardInterrupt):
        per_sample_grads(loss, two_layers(forward), BATCH, microbatch_size=1)
    assert (len(calls), process_state()) == (1, before)


@pytest.mark.usefixtures("reduced_precision")
def test_threads_that_overlap_leave_no_setting_changed():
    barrier, before = threading.Barrier(4, timeout=60), process_state()

    def forward(m, x):
        barrier.wait()
        return plain(m, x)

    def train(model):
        return [clipped_grad_sum(loss, model, BATCH, max_grad_norm=1).norms for _ in range(10)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        norms = list(pool.map(train, [two_layers(forward) for _ in range(4)]))
    assert process_state() == before
    assert all(torch.equal(x, own[0]) for own in norms for x in own)


# Without a GPU, a CUDA build of torch 2.11 crashes later if the first thread to compile has ended.
LASTING_THREAD = concurrent.futures.ThreadPoolExecutor(1)


def test_another_thread_still_compiles_during_a_call():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def compile_and_run():
        torch.compile(lambda y: y.sin(), backend=backend)(BATCH["x"] + 1)

    def forward(m, x):
        LASTING_THREAD.submit(compile_and_run).result()
        return plain(m, torch.compile(lambda y: y.cos(), backend=backend)(x))

    clipped_grad_sum(loss, two_layers(forward), {"x": torch.ones(2, 4)}, max_grad_norm=1)
    assert ["sin" in str(graph.graph) for graph in graphs] == [True]


@pytest.mark.parametrize("rows", [1, 10_000])
@pytest.mark.parametrize("fails", [False, True])
def test_a_call_frees_its_activations_without_the_garbage_collector(rows, fails):
    def forward(m, x):
        hidden = m.first(x).tanh()
        storages.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        out = m.second(hidden)
        if fails:
            raise MemoryError
        return out

    storages = []
    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            clipped_grad_sum(
                loss, two_layers(forward), {"x": torch.ones(2, rows, 4)}, max_grad_norm=1
            )
        assert [storage() for storage in storages] == [None]
    finally:
        gc.enable()


def test_a_bug_of_ours_is_raised(monkeypatch):
    monkeypatch.setattr(Gradients, "add_product", lambda *_: [][0])
    with pytest.raises(IndexError):
        per_sample_grads(loss, two_layers(plain), BATCH)


def fail(error):
    raise error


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: fail(torch.OutOfMemoryError()),
        lambda: fail(RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")),
        lambda: fail(MemoryError()),
    ],
)
def test_lack_of_memory_is_raised(exhaust):
    calls = []
    with pytest.raises((RuntimeError, MemoryError)):
        per_sample_grads(lambda *_: calls.append(1) or exhaust(), two_layers(plain), BATCH)
    assert calls == [1]


def test_the_loop_takes_over_while_the_caller_handles_a_lack_of_memory():
    model = two_layers(lambda m, x: plain(m, x) * x.exp().sum().item())
    try:
        raise MemoryError
    except MemoryError:
        with pytest.warns(UserWarning, match="one example at a time"):
            assert_like_the_loop(loss, model, BATCH)


RANDOM = np.random.default_rng(0)


def closing_over(generator):
    return lambda m, b: loss(m, b) * generator.uniform(1, 9)


def draw():
    return RANDOM.random()


class DrawingLoss(nn.Module):
    def forward(self, model, batch):
        return loss(model, batch) * draw()


class LossObject:
    def __init__(self):
        self.args, self.generator = argparse.Namespace(), random.Random(0)

    def __call__(self, model, batch):
        return loss(model, batch) * self.generator.random()


LOSSES = {
    "Python's, in the loss": LossObject(),
    "Python's, in a partial": functools.partial(LossObject().__call__),
    "NumPy's global": lambda m, b: loss(m, b) * np.random.choice(1000),
    "Python's global": lambda m, b: loss(m, b) * random.random(),
    "NumPy's, in a global variable": lambda m, b: loss(m, b) * RANDOM.random(),
    "NumPy's, in a helper": lambda m, b: loss(m, b) * draw(),
    "NumPy's, in nested code": lambda m, b: sum(loss(m, b) * RANDOM.random() for _ in range(2)),
    "NumPy's, behind an argument of its name": lambda m, b, RANDOM=None: loss(m, b) * draw(),
    "NumPy's, in a loss that is a layer": DrawingLoss(),
    "NumPy's, in the model": lambda m, b: loss(m, b) * m.first.generator.rand(),
    "Python's, in a closure": closing_over(random.Random(0)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_example_gets_its_own_draw_from_other_libraries(name):
    model = two_layers(plain)
    model.first.generator = np.random.RandomState(0)
    with pytest.warns(UserWarning, match=r"draws from .*generator.*; draw with torch"):
        found = clipped_grad_sum(LOSSES[name], model, {"x": torch.ones(6, 4)}, max_grad_norm=1)
    assert len(found.losses.unique()) >= 5


def test_a_generator_that_the_loss_does_not_name_is_left_to_its_thread():
    drawn = []
    model = two_layers(plain)
    # The hook stands in for a thread that draws while the loss runs.
    model.first.register_forward_hook(lambda *_: drawn.append(RANDOM.random()))
    assert verify(loss, model, BATCH).why_not_vectorised is None
    assert len(set(drawn)) == len(drawn) > 1


def test_a_generator_without_a_state_is_left_alone():
    class Secure(random.SystemRandom):
        pass

    secure = Secure()
    assert_like_the_loop(lambda m, b: secure and loss(m, b), two_layers(plain), BATCH)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_seeded_generator_is_rewound_unless_another_thread_may_share_it(monkeypatch, threads):
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    np.random.seed(1)
    found = clipped_grad_sum(
        lambda m, b: 0 * loss(m, b) + np.random.rand(), two_layers(plain), BATCH, max_grad_norm=1
    )
    np.random.seed(1)
    np.testing.assert_allclose(found.losses, np.random.rand(2 + threads)[-3:], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*one example at a time")
@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda m, b: loss(m, BATCH), "ignores its example"),
        (lambda m, b: loss(m, {"x": torch.ones(len(b["x"]), 4)}), "ignores its example"),
        (
            lambda m, b: (m(b["x"]) * BATCH["x"].to("cpu", copy=True).mean()).sum(),
            "reads the whole batch",
        ),
    ],
)
def test_a_loss_that_does_not_keep_to_its_example(mistake, words, loops):
    model = two_layers(plain)
    if loops:
        model.first.bias.register_hook(torch.neg)
    with pytest.warns(UserWarning, match=f"the loss {words}"):
        clipped_grad_sum(mistake, model, BATCH, max_grad_norm=1)


def test_taking_only_the_batchs_dtype_gets_no_warning():
    found = clipped_grad_sum(
        lambda m, b: loss(m, b).type_as(BATCH["x"]), two_layers(plain), BATCH, max_grad_norm=1
    )
    assert len(found.losses.unique()) == 3


@pytest.mark.parametrize(("own", "during"), [(0, 0), (700, 10_000), (50_000, 50_000)])
def test_a_step_only_ever_makes_garbage_collection_rarer(request, own, during):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(own)
    seen = []

    def noting_loss(model, batch):
        seen.append(gc.get_threshold()[0])
        return loss(model, batch)

    clipped_grad_sum(noting_loss, nn.Linear(4, 2), BATCH, max_grad_norm=1)
    assert (seen, gc.get_threshold()[0]) == ([during], own)


def test_only_the_first_microbatch_runs_with_fewer_collections():
    usual, seen = gc.get_threshold()[0], []

    def noting_loss(model, batch):
        seen.append(gc.get_threshold()[0])
        return loss(model, batch)

    model, batch = nn.Linear(4, 2), {"x": torch.randn(6, 4)}
    clipped_grad_sum(noting_loss, model, batch, max_grad_norm=1, microbatch_size=2)
    assert seen == [10_000, usual, usual]


def test_a_cycle_that_the_caller_holds_during_a_step_is_collected_later():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(100)))
    step = functools.partial(clipped_grad_sum, loss, model, BATCH, max_grad_norm=1)
    step()  # A first call makes many objects.
    gc.collect()
    cycle = [torch.ones(1)]
    cycle.append(cycle)
    reference = weakref.ref(cycle[0])
    for _ in range(12):
        step(microbatch_size=2)
        cycle = None
    assert reference() is None


def test_a_generators_state_may_be_of_any_type():
    class FromNumpy(random.Random):
        source = np.random.RandomState(0)
        random, getstate, setstate = source.rand, source.get_state, source.set_state

    model = two_layers(plain)
    model.generator = FromNumpy()
    assert_like_the_loop(loss, model, BATCH)
    with pytest.warns(UserWarning, match="draws from a generator that the model holds"):
        per_sample_grads(lambda m, b: loss(m, b) * m.generator.random(), model, BATCH)
