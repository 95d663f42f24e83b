"""The native handlers refuse a malformed call, and never crash on one."""

import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn._backends import selection
from jaxattn._core.call import Call, Layout, run_pass
from jaxattn._core.operands import Options, Pass
from jaxattn._testing.cases import Case
from tests.native.support import ARGUMENTS, BACKWARD, FORWARD, execute, recorded_call
from tests.support import assert_within_tolerance

pytestmark = pytest.mark.usefixtures("on_cpu")
both_handlers = pytest.mark.parametrize("name", ["cpu", "cuda_emulator"])


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


DAMAGED_ATTRIBUTES = {
    "formats 1 to 2, got 3": lambda a: {"version": np.int64(3)},
    "'program' is missing": lambda a: {"version": np.int64(2), "program": "none"},
    "'scale' is missing or has the wrong type": lambda a: {"scale": "half"},
    "operands names 2 buffers": lambda a: {"operands": "query key"},
    "query is missing": lambda a: {"operands": a["operands"].replace("query ", "quarry ")},
    "value must be an argument": lambda a: {
        "operands": a["operands"].replace("value out", "out value")
    },
    "layouts must have": lambda a: {"layouts": a["layouts"][:-1]},
    "query starts outside its buffer": lambda a: {"layouts": changed(a["layouts"], 0, -1)},
    "query reaches outside its buffer": lambda a: {"layouts": changed(a["layouts"], 1, 2**62)},
    "query must have stride 1": lambda a: {"layouts": changed(a["layouts"], 4, 0)},
    "key reaches outside its buffer": lambda a: {"sizes": changed(a["sizes"], 1, 8)},
    "sizes must have 6 entries": lambda a: {"sizes": a["sizes"][:5]},
    "head dim must be from 1 to 512, got 600": lambda a: {"sizes": changed(a["sizes"], 4, 600)},
    "key heads must be from 1 to 4, got 0": lambda a: {"sizes": changed(a["sizes"], 3, 0)},
    "not a multiple of 3 key heads": lambda a: {"sizes": changed(a["sizes"], 3, 3)},
    "a batch axis must be from 1": lambda a: {"batch": np.array([2**40])},
    "window must have 2 entries": lambda a: {"window": a["window"][:1]},
    "seeds and a dropout_rate above 0 must be given": lambda a: {"dropout_rate": np.float64(0.5)},
    "dropout_rate must be from 0 to 1, got nan": lambda a: {"dropout_rate": np.float64("nan")},
}


@both_handlers
@pytest.mark.parametrize(("words", "damage"), DAMAGED_ATTRIBUTES.items(), ids=DAMAGED_ATTRIBUTES)
def test_a_damaged_attribute_is_refused(name, words, damage):
    *call, attributes = recorded_call(name, FORWARD)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        execute(*call, attributes | damage(attributes))


@both_handlers
@pytest.mark.parametrize(
    ("index", "buffer", "words"),
    [
        (1, FORWARD["key"].astype(np.float16), "key must be float32, got float16"),
        (0, FORWARD["query"].astype(np.int32), "query must be floating, got int32"),
        (2, FORWARD["value"].astype(np.int8), "value has a dtype that no kernel takes"),
        (2, FORWARD["value"][:, :6], "value reaches outside its buffer"),
        (2, FORWARD["value"][:0], "value starts outside its buffer"),
    ],
)
def test_a_wrong_buffer_is_refused(name, index, buffer, words):
    target, types, buffers, attributes = recorded_call(name, FORWARD)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        execute(target, types, changed(buffers, index, buffer), attributes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"signature": "backward float16 8 8"},
            "compiled for 'backward float16 8 8', but the call is 'backward float32 8 8'",
        ),
        ({"tiling": np.array([7, 16, 2**40])}, "query_grad_parts must be an aligned buffer"),
        ({"tiling": np.array([1, 1024, 1])}, "row_terms must be an aligned buffer"),  # Whole tiles.
        ({"tiling": np.array([0, 16, 16])}, "tiling must be three positive numbers"),
        ({"entries": "abort abort abort"}, "kernel abort was not compiled"),
        ({"launches": np.array([1, 33, 0] * 3)}, "whole warps"),
        ({"launches": np.array([2**31, 32, 0] * 3)}, "a launch must have 1 to 2147483647 blocks"),
    ],
)
def test_a_launch_that_does_not_fit_the_call_is_refused(changes, words):
    *call, attributes = recorded_call("cuda_emulator", BACKWARD)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        execute(*call, attributes | changes)


@both_handlers
def test_any_number_in_any_attribute_runs_or_is_refused(name):
    *call, attributes = recorded_call(name, BACKWARD)
    places = [
        (key, i)
        for key in ("batch", "sizes", "layouts", "window")
        for i in range(len(attributes[key]))
    ]
    numbers = st.integers(-2, 70) | st.sampled_from([2**30, 2**31, 2**32, 2**63 - 1, -(2**63)])
    outcomes = set()

    @settings(max_examples=120)
    @given(st.dictionaries(st.sampled_from(places), numbers, min_size=1, max_size=3))
    def check(changes):
        damaged = dict(attributes)
        for (key, i), number in changes.items():
            damaged[key] = changed(damaged[key], i, number)
        try:
            execute(*call, damaged)
            outcomes.add("ran")
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            outcomes.add("refused" if "jaxattn: " in str(error) else str(error))

    check()
    assert outcomes == {"ran", "refused"}


def test_a_stored_call_of_format_1_still_runs():
    """Exported programs hold calls like this one. Add a new format beside it; never edit it."""
    attributes = {
        "version": np.int64(1),
        "operands": "query key value out stats",
        "batch": np.array([2]),
        "sizes": np.array([5, 7, 4, 2, 8, 8]),
        "layouts": np.ravel(
            [
                [0, 160, 8, 32, 1],
                [0, 112, 8, 16, 1],
                [0, 112, 8, 16, 1],
                [0, 160, 8, 32, 1],
                [0, 40, 10, 2, 1],
            ]
        ),
        "window": np.array([2**40, 0]),
        "scale": np.float32(0.5),
        "softcap": np.float32(0),
        "dropout_rate": np.float64(0),
        "instruction_set": "",
    }
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(2, 5, 4, 8), (2, 4, 5, 2)]]
    out, _ = execute("jaxattn_cpu", types, FORWARD.values(), attributes)
    assert_within_tolerance({"out": out}, ARGUMENTS | {"scale": 0.5, "is_causal": True}, "cpu")


@both_handlers
def test_offsets_past_2_to_the_31(name):
    """The operands lie far apart in a mapping of which only a few pages are ever touched."""
    arguments = Case(queries=3, keys=5, heads=2, key_heads=2, dim=8, dtype="float16").arguments()
    memory = np.frombuffer(mmap.mmap(-1, 2 * (2**31 + 2**20), mmap.MAP_PRIVATE), np.float16)
    far = {
        "query": ((2**31, 64, 8, 1), 0),
        "key": ((512, 2**29, 8, 1), 1024),
        "value": ((512, 16, 2**31, 1), 4096),
    }
    layouts = {}
    for operand, (strides, offset) in far.items():
        x = arguments[operand]
        np.lib.stride_tricks.as_strided(memory[offset:], x.shape, [2 * s for s in strides])[...] = x
        layouts[operand] = Layout(x.shape, x.dtype, strides, offset)

    @jax.jit
    def both_passes(memory):
        step, kernel, buffers = (
            Pass(Options(8**-0.5)),
            selection.FUSED[name].run,
            dict.fromkeys(far, memory),
        )
        results = run_pass(kernel, step, buffers, layouts)
        out_grad = arguments["loss_weights"] * jnp.cos(results["out"])
        grads = run_pass(kernel, step, buffers | results | {"out_grad": out_grad}, layouts)
        return {"out": results["out"]} | {operand: grads[f"{operand}_grad"] for operand in far}

    assert_within_tolerance(
        both_passes(jax.dlpack.from_dlpack(memory, copy=False)), arguments, name
    )


def test_too_many_unlike_batch_axes_are_refused():
    query, key = (
        Layout.row_major(np.zeros((*batch, 1, 1, 1), np.float32))
        for batch in ([2, 1] * 4, [1, 2] * 4)
    )
    with pytest.raises(
        ValueError, match="at most 6 batch axes that are broadcast differently, got 8"
    ):
        Call(Options(1.0), {"query": query, "key": key, "value": key}, {}).attributes()
