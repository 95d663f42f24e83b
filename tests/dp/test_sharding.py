"""On a mesh, a step is that of one device, noise included, and its gradients stay sharded."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.clipping.support import flat
from tests.clipping.test_calls import compilations
from tests.clipping.test_sharding import mesh_of, put
from tests.dp.support import (
    ADAPTIVE,
    BANDED,
    BATCH_SIZE,
    BOUND,
    PARAMS,
    assert_sum,
    make_engine,
    noise_in,
    step,
    with_dropout,
)

KINDS = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
CASES = {
    "one axis": ({"noise": BANDED, **ADAPTIVE}, ("x", None)),
    "groups": ({"group_by": np.arange(40) % 13}, (None, "y")),
}


@pytest.mark.sampled(2)
@KINDS
@pytest.mark.parametrize("case", CASES)
def test_a_mesh_gives_one_devices_step(kind, case):
    (options, spec), mesh = CASES[case], mesh_of(kind, (2, 2))
    single, sharded = (make_engine(noise_multiplier=1.0, **options) for _ in range(2))
    params = PARAMS | {"w": put(PARAMS["w"], mesh, *spec)}
    for number in range(3):
        expected, expected_ids = single.noisy_grads(with_dropout, PARAMS, has_aux=True)
        context = jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext()
        with context, compilations() as compiled:
            grads, ids = sharded.noisy_grads(with_dropout, params, has_aux=True)
        assert_sum(grads, flat(expected) * BATCH_SIZE)
        assert (ids.tolist(), bool(compiled)) == (expected_ids.tolist(), number == 0)
        assert grads["w"].sharding == params["w"].sharding
        # After a jitted update every parameter is on the mesh, and may be described otherwise.
        respelled = spec[:1] if spec[1] is None else spec
        params = {"b": put(PARAMS["b"], mesh, None), "w": put(PARAMS["w"], mesh, *respelled)}


def test_secure_noise_is_whole_on_a_mesh():
    params = PARAMS | {"w": put(PARAMS["w"], mesh_of(AxisType.Auto, (2, 2)), "x", "y")}
    engine = make_engine(noise_multiplier=1.0, seed=None, secure_mode=True, batch_axes=("x", "y"))
    grads, ids = step(engine, params)
    noise = noise_in((grads, ids), BOUND)
    assert grads["w"].sharding == params["w"].sharding
    assert noise.std() == pytest.approx(1, abs=0.2)  # 5 standard errors
    assert len(np.unique(noise.round(4))) > 380  # No shard repeats another's.


@pytest.mark.slow
def test_gradients_are_on_the_parameters_device():
    device = jax.devices("cpu")[3]
    grads, _ = step(make_engine(), jax.device_put(PARAMS, device))
    assert [x.devices() for x in grads.values()] == [{device}] * 2
