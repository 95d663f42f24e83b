"""The probes of private names: their fallbacks, their errors, and that all pass on this torch."""

import concurrent.futures
import gc
import importlib
import operator
import pkgutil
import sys
import threading

import pytest
import torch
from torch.autograd import forward_ad

import torch_bridge._compat
from tests.support import run_python
from torch_bridge._compat import jax_runtime, native
from torch_bridge._compat.probes import Probe, UnsupportedVersionError, expect, find, probe


def failing():
    return probe("its spelling")(lambda: expect(False, "a word is gone\nand more"))


def test_a_failure_is_one_line_with_the_version_and_the_cure():
    message = (
        f"torch {torch.__version__} has changed its spelling (a word is gone); upgrade jaxattn, or "
        "install an earlier torch"
    )
    broken = failing()
    for use in (broken.require, broken.function(abs), lambda: broken.names("math").pi):
        with pytest.raises(UnsupportedVersionError) as raised:
            use()
        assert str(raised.value) == broken.failure() == message
    assert probe("another thing")(broken.require).failure() == message


def test_a_function_falls_back_before_and_after_the_check():
    function = failing().function(operator.neg, otherwise=abs)
    assert [function(2), function(2)] == [2, 2]


def test_a_name_that_is_gone_fails_its_probe_even_if_the_check_does_not_call_it():
    untried = probe("a name")(lambda: None)
    function = untried.function("torch._gone", otherwise=abs)
    assert not untried.holds
    assert function(-2) == 2
    with pytest.raises(UnsupportedVersionError, match=r"has changed torch\._gone \(it is gone\)"):
        find("torch._gone")()


def test_after_the_first_use_no_python_code_of_the_probe_runs():
    sound = probe("nothing")(lambda: None)
    function, names, frames = sound.function("operator.neg"), sound.names("math"), []
    expected = function(1), names.pi, sound.holds
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    found = function(1), names.pi, sound.holds
    sys.setprofile(None)
    assert (found, frames) == (expected, [])


def test_threads_that_ask_together_share_one_check():
    runs, together = [], threading.Barrier(4)
    shared = probe("nothing")(lambda: runs.append(None))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: (together.wait(), shared.holds)[1], range(4)))
    assert (answers, len(runs)) == ([True] * 4, 1)


def all_probes():
    for module in pkgutil.iter_modules(torch_bridge._compat.__path__, "torch_bridge._compat."):
        importlib.import_module(module.name)
    return [x for x in gc.get_objects() if type(x) is Probe]


def first_use_in_an_unusual_state():
    def within(x):
        failures.extend(filter(None, (x.failure() for x in probes)))
        return x

    probes, failures = all_probes(), []
    assert len(probes) > 20
    assert not any("holds" in vars(x) for x in probes), "a probe ran at import"
    torch.set_default_dtype(torch.bfloat16)
    generator = torch.get_rng_state()
    with (
        torch.device("meta"),
        torch.autocast("cpu"),
        forward_ad.dual_level(),
        torch.inference_mode(),
    ):
        torch.vmap(within)(torch.ones(2))
    assert failures == []
    assert torch.get_rng_state().equal(generator)


def test_every_probe_holds_on_this_torch_whatever_state_its_first_use_finds():
    """A failed probe may only cost speed, so no other test would have to notice it."""
    run_python("-c", f"import {__name__} as tests; tests.first_use_in_an_unusual_state()")
    assert native.parallel_for() is not None
    assert isinstance(jax_runtime.has_started(), bool)


class Stream:
    def __init__(self, device):
        self.cuda_stream = 7

    def __enter__(self):
        self.outer, Stream.current = Stream.current, self

    def __exit__(self, *_):
        Stream.current = self.outer


@pytest.mark.parametrize("private", ["right", "wrong", "gone"])
def test_the_private_stream_handle_is_used_only_if_it_follows_the_current_stream(
    monkeypatch, private
):
    """torch.cuda is a stand-in here."""
    public_calls, current = [], Stream(0)
    current.cuda_stream = 5
    monkeypatch.setattr(Stream, "current", current, raising=False)
    monkeypatch.setattr(native, "_stream_readers", {})
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda x: public_calls.append(x) or current)
    read = {"right": lambda _: Stream.current.cuda_stream, "wrong": lambda _: 0}.get(private)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", read, raising=False)
    assert native.current_stream(0) == 5
    assert bool(public_calls) == (private != "right")


FORKING = """
import os, jax, torch, torch_bridge
from jax._src import xla_bridge
del xla_bridge._backends
x = torch.ones(1, 2, 3, 4)
if not os.fork():
    assert torch_bridge.scaled_dot_product_attention(x, x, x).equal(x)
    torch_bridge.scaled_dot_product_attention(x, x, x, implementation="xla")
os.wait()
"""


@pytest.mark.slow
def test_a_forked_child_that_cannot_tell_whether_jax_has_started_does_not_use_it():
    last_line = run_python("-c", FORKING).stderr.splitlines()[-1]
    assert f"UnsupportedVersionError: jax {sys.modules['jax'].__version__} has changed" in last_line
