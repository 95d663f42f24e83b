"""One of two processes: `python -m tests.dp.processes NUMBER PORT FILE`. It pickles its results."""

import copy
import os
import pickle
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxattn.dp._devices import Devices
from tests.dp.support import (
    ADAPTIVE,
    BANDED,
    DATA,
    PARAMS,
    compile_quickly,
    make_engine,
    run,
    step,
    with_dropout,
)

OPTIONS = {"noise_multiplier": 1.0, "noise": BANDED, **ADAPTIVE}


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return "not refused"


def shared_key(devices):
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, ("x",)), jax.P())
    return jax.random.key_data(Devices(everywhere).replicate(jax.random.key(5)))


def results(number):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    sharding, w = jax.NamedSharding(mesh, jax.P("x", "y")), PARAMS["w"]
    params = PARAMS | {"w": jax.make_array_from_callback(w.shape, sharding, w.__getitem__)}
    engine, gather = (
        make_engine(**OPTIONS),
        jax.jit(lambda x: x, out_shardings=sharding.update(spec=jax.P())),
    )
    sharded = [engine.noisy_grads(with_dropout, params, has_aux=True) for _ in range(3)]
    found = {
        "keeps sharding": sharded[0][0]["w"].sharding == sharding,
        "sharded": [(gather(grads), ids) for grads, ids in sharded],
        "keys": [shared_key(jax.devices()[::order]) for order in (1, -1)],
        "state": engine.state_dict(),
        "local": run(make_engine(**OPTIONS), 3),
    }
    unseeded = make_engine(seed=None, noise_multiplier=1.0)
    secure = make_engine(seed=None, noise_multiplier=1.0, secure_mode=True)
    found["unseeded"] = [
        step(unseeded),
        step(copy.deepcopy(unseeded)),
        step(unseeded),
        step(secure),
    ]

    rolled = jax.tree.map(lambda x: np.roll(x, number, 0), DATA)
    examples = [{"id": i, "x": x} for i, x in enumerate(DATA["x"])]
    shuffled, resumed, started = make_engine(examples), make_engine(**OPTIONS), make_engine()
    if number:
        examples.reverse()
        resumed.load_state_dict(engine.state_dict())
    found["refusals"] = {
        "noise_multiplier": refusal(lambda: make_engine(noise_multiplier=1.0 + number)),
        "seed": refusal(lambda: make_engine(seed=number or None)),
        "examples or their order": refusal(lambda: make_engine(rolled)),
        "examples or their order,": refusal(lambda: step(shuffled)),
        "budget or position": refusal(lambda: step(resumed)),
        "parameters' values": refusal(lambda: step(started, PARAMS | {"w": w + number})),
        "call": refusal(lambda: step(started) if number else make_engine()),
    }
    found["steps of refused engines"] = shuffled.steps_taken + started.steps_taken
    return jax.device_get(found)


if __name__ == "__main__":
    number, port, file = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    compile_quickly(pytest.MonkeyPatch())
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    try:
        Path(file).write_bytes(pickle.dumps(results(int(number))))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An ordinary exit would wait for the other process.
