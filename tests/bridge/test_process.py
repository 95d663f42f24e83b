"""Attention in a real training process: threads, forks, memory and JAX's start-up."""

import concurrent.futures
import functools
import gc
import sys
import weakref

import jax
import pytest
import torch
from torch._C._dynamo import eval_frame

from jaxattn._backends import selection
from tests.bridge.attention import ours, results
from tests.support import run_python
from torch_bridge._attention import process, through_jax


@pytest.mark.usefixtures("route")
def test_threads_get_their_own_results(device):
    inputs = [[torch.randn(2, 3, 20 + i % 3, 16, device=device)] * 3 for i in range(24)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        concurrently = list(pool.map(lambda x: results(ours, x), inputs))
    torch.testing.assert_close(concurrently, [results(ours, x) for x in inputs], rtol=0, atol=0)


def test_old_shapes_programs_are_released(monkeypatch):
    monkeypatch.setenv("JAXATTN_BRIDGE", "jax")
    backend, kept = jax.devices("cpu")[0].client, 8
    assert through_jax.program_for.cache_info().maxsize
    smaller = functools.lru_cache(kept)(through_jax.program_for.__wrapped__)
    monkeypatch.setattr(through_jax, "program_for", smaller)
    gc.collect()
    before = len(backend.live_executables())
    for length in range(1, 3 * kept):
        x = torch.ones(1, length, 4)
        ours(x, x, x)
    gc.collect()
    assert kept // 2 < len(backend.live_executables()) - before <= kept


@pytest.mark.usefixtures("route")
def test_a_call_keeps_no_tensor_alive():
    x = torch.randn(2, 9, 8)
    storage = weakref.ref(x.untyped_storage())
    results(ours, [x] * 3)
    del x
    ours(*[torch.ones(1, 1, 1)] * 3)  # JAX lets go of buffers during its next call.
    gc.collect()
    assert storage() is None


LOADER = """
import torch, torch_bridge
weight = torch.eye(8, requires_grad=True)
loader = torch.utils.data.DataLoader(torch.ones(8, 5, 8), batch_size=2, num_workers=2)
for epoch in range(2):  # The second forks its workers after JAX has started.
    for x in loader:
        torch_bridge.scaled_dot_product_attention(x, x, x @ weight).sum().backward()
print(weight.grad.mean().round().item())
"""


@pytest.mark.slow
def test_training_with_dataloader_workers():
    assert run_python("-c", LOADER, JAXATTN_BRIDGE="jax").stdout.strip() == "80.0"


@pytest.mark.parametrize(
    ("chosen", "expected"), [({}, "false"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".2"}, "None")]
)
@pytest.mark.slow
def test_jax_preallocates_only_if_the_user_chose_so(monkeypatch, chosen, expected):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    code = "import os, torch_bridge; print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    assert run_python("-c", code, **chosen).stdout.strip() == expected


@pytest.mark.parametrize(
    ("distributed", "chosen", "expected"),
    [(True, "all", "3"), (True, "0,3", "0,3"), (False, "all", "all")],
)
def test_in_a_distributed_run_jax_sees_only_the_ranks_gpu(
    monkeypatch, distributed, chosen, expected
):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: distributed)
    before = jax.config.values["jax_cuda_visible_devices"]
    jax.config.update("jax_cuda_visible_devices", chosen)
    try:
        process._restrict_jax_to_gpu(3)
        assert jax.config.values["jax_cuda_visible_devices"] == expected
    finally:
        jax.config.update("jax_cuda_visible_devices", before)


def test_xla_out_of_memory_raises_torchs_error():
    # 300 TB. With powers of two of this size, the compiler of jax 0.12 divides by zero.
    query, value = torch.zeros(5_000_000, 1, 1, 1), torch.zeros(1, 1, 1, 15_000_001)
    with pytest.raises(torch.OutOfMemoryError, match="XLA ran out of memory"):
        torch.func.vmap(lambda q: ours(q, q, value[0], implementation="xla"))(query)


def test_a_self_check_that_lacks_memory_is_tried_again(monkeypatch):
    def choose(*arguments, errors=[MemoryError()], original=selection.choose):  # noqa: B006, B008
        if errors:
            raise errors.pop()
        return original(*arguments)

    monkeypatch.setattr(selection, "choose", choose)
    x = torch.ones(1, 2, 3)
    assert torch.equal(ours(x, x, x), x)


@pytest.mark.filterwarnings("ignore")
def test_dynamo_never_traces_the_self_check(monkeypatch):
    def choose(*arguments, original=selection.choose):
        traced.append(eval_frame.get_eval_frame_callback())
        return original(*arguments)

    @torch.compiler.disable(recursive=False)  # As after a graph break within vmap.
    def attend(x):
        return ours(x, x, x)

    traced = []
    monkeypatch.setattr(selection, "choose", choose)
    torch.compile(lambda x: attend(x) + 1, backend="eager")(torch.ones(1, 2, 3))
    assert traced == [None]


WITHOUT_JAX = """
import multiprocessing, os, time, torch, torch_bridge
from jax._src import xla_bridge

def gradient(x, **options):
    out = torch_bridge.scaled_dot_product_attention(x, x, x, **options)
    return torch.autograd.grad(out, x, out)[0].detach().numpy()

def threads():
    time.sleep(0.3)  # A probe's thread is listed for a moment after it has been joined.
    return len(os.listdir("/proc/self/task"))

def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode

torch.set_num_threads(1)
x = torch.randn(1, 6, 256, 16, requires_grad=True)  # Too small for torch's own threads.
before, expected = threads(), gradient(x)
gradient(x[:0])
torch.func.vmap(torch_bridge.scaled_dot_product_attention)(x, x, x).sum().backward()
print("one thread:", threads() - before)
torch.set_num_threads(3)
before = threads()
print("three threads:", (gradient(x) == expected).all(), threads() - before)
before = threads()
torch.ones(2**22).sin()
print("torch adds:", threads() - before)
print("JAX started:", bool(xla_bridge._backends))

def child():
    print("child:", (gradient(x) == expected).all(), flush=True)
    try:
        gradient(x, implementation="xla")
    except RuntimeError as error:
        print(error, flush=True)

import jax.numpy
jax.numpy.ones(3).sum().block_until_ready()
print("exit:", in_child(child))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_direct_route_uses_torchs_threads_needs_no_jax_and_survives_a_fork():
    lines = run_python("-u", "-c", WITHOUT_JAX, JAXATTN_BRIDGE="").stdout.splitlines()
    assert "cannot run in a forked child" in lines.pop(-2)
    assert lines == [
        "one thread: 0",
        "three threads: True 2",
        "torch adds: 0",
        "JAX started: False",
        "child: True",
        "exit: 0",
    ]
