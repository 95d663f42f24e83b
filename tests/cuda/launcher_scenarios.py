"""The shipped launcher against the fake CUDA driver. test_launcher.py runs this file alone,
because the fake must not be loaded into a process that other tests share."""

import ctypes
import dataclasses
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn._backends.cuda import gpu
from tests.native.support import recorded_call
from tests.support import ROOT

X = jnp.ones((2, 150, 3, 64), jnp.bfloat16)
FORWARD = {"query": X, "key": X, "value": X}
BACKWARD = FORWARD | {"out": X, "stats": jnp.ones((2, 3, 150, 2)), "out_grad": X}
CALLS = {"forward": recorded_call("cuda", FORWARD), "backward": recorded_call("cuda", BACKWARD)}
BACKWARD_ENTRIES = ["attention_row_terms", "attention_backward", "attention_query_grad"]

driver = ctypes.CDLL(os.environ["FAKE_DRIVER"])
driver.fake_take_events.restype = ctypes.c_char_p
driver.fake_set_handlers(
    gpu.register().jaxattn_cuda_initialize, gpu.register().jaxattn_cuda_execute
)
jax.ffi.register_ffi_target(gpu.TARGET, jax.ffi.pycapsule(driver.fake_handler), platform="cpu")


@pytest.fixture(autouse=True)
def new_contexts():
    driver.fake_replace_context(0)
    driver.fake_replace_context(1)
    yield
    assert b"unbalanced" not in driver.fake_take_events()


def launch(direction, stream=0, initialize=True, failing="", **changes):
    _, types, buffers, attributes = CALLS[direction]
    driver.fake_prepare(stream, initialize, failing.encode())
    call = jax.jit(lambda *x: jax.ffi.ffi_call(gpu.TARGET, types)(*x, **attributes | changes))
    jax.block_until_ready(call(*buffers))
    return take_events()


def take_events():
    return [line.split() for line in driver.fake_take_events().decode().splitlines()]


def kinds(events):
    return [event[0] for event in events]


def test_the_launches_are_the_plans():
    launches = [event[2:] for event in launch("backward") if event[0] == "launch"]
    planned = CALLS["backward"][3]["launches"].reshape(3, 3)
    assert planned[1, 2] > 48 * 1024  # So the limit had to be raised.
    assert [name for name, *_ in launches] == BACKWARD_ENTRIES
    assert [list(map(int, numbers)) for _, *numbers in launches] == [
        [*row, 150, X.unsafe_buffer_pointer()] for row in planned
    ]


@pytest.mark.parametrize("initialize", [True, False])
def test_each_context_loads_a_module_once(initialize):
    """After `initialize`, the fake driver acts as if a graph were being captured."""
    first, second = (launch("forward", stream, initialize) for stream in (0, 1))
    assert kinds(first) == kinds(second) == ["load", "limit", "launch"]
    assert first[0][1] != second[0][1]
    for stream, earlier in ((0, first), (1, second), (0, first)):
        assert launch("forward", stream, initialize) == earlier[-1:]
    assert kinds(launch("backward", 1, initialize)) == ["load", *["limit"] * 3, *["launch"] * 3]


def test_a_new_context_at_an_old_address_loads_again():
    launch("forward")
    driver.fake_replace_context(0)
    assert kinds(launch("forward")) == ["load", "limit", "launch"]


@pytest.mark.parametrize(
    "function",
    [
        "cuStreamGetCtx",
        "cuCtxGetId",
        "cuCtxPushCurrent_v2",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncSetAttribute",
        "cuLaunchKernel",
    ],
)
def test_a_driver_error_is_returned_and_not_remembered(function):
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError),
        match=f"{function} failed: CUDA_ERROR_OUT_OF_MEMORY",
    ):
        launch("forward", failing=function)
    assert kinds(launch("forward"))[-1] == "launch"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"image": CALLS["forward"][3]["image"][:1000]}, "image is damaged"),
        ({"image": b""}, "image is damaged"),
        ({"entries": "attention_sideways"}, "cuModuleGetFunction failed: 500"),
        ({"launches": np.array([1, 128, 200_000])}, "cuFuncSetAttribute failed"),
        ({"sizes": np.array([151, 150, 3, 3, 64, 64])}, "query reaches outside its buffer"),
    ],
    ids=["cut", "empty", "entry", "shared", "sizes"],
)
def test_a_bad_call_launches_nothing(changes, words):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        launch("forward", **changes)
    assert b"launch" not in driver.fake_take_events()


def test_the_first_releases_stored_calls_are_launched():
    stored = jax.export.deserialize(
        bytearray((ROOT / "tests/stored/format_1/cuda.jax").read_bytes())
    )
    driver.fake_prepare(0, True, b"")
    inputs = [np.zeros(x.shape, x.dtype) for x in stored.in_avals]
    jax.block_until_ready(dataclasses.replace(stored, platforms=("cpu",)).call(*inputs))
    entries = " ".join(re.findall(r'entries = "([\w ]+)"', stored.mlir_module())).split()
    assert entries[:4] == ["attention_forward", *BACKWARD_ENTRIES]
    assert [event[2] for event in take_events() if event[0] == "launch"] == entries


@pytest.mark.parametrize("handler", ["jaxattn_cuda_initialize", "jaxattn_cuda_execute"])
def test_xla_may_capture_the_launches_in_a_graph(handler):
    driver.fake_allows_capture.restype = ctypes.c_bool
    assert driver.fake_allows_capture(gpu.register()[handler])
