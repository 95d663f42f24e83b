"""Two real processes under `jax.distributed`, each with two devices."""

import concurrent.futures
import pickle
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.clipping.support import flat
from tests.dp.processes import OPTIONS
from tests.dp.support import (
    BATCH_SIZE,
    PARAMS,
    assert_sum,
    make_engine,
    noise_in,
    run,
    with_dropout,
)
from tests.support import ROOT


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    command = [sys.executable, "-m", "tests.dp.processes"]
    children = [subprocess.Popen([*command, x, str(port), folder / x], cwd=ROOT) for x in "01"]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            exits = [pool.submit(child.wait) for child in children]
            for done in concurrent.futures.as_completed(exits, timeout=300):
                assert done.result() == 0
        finally:  # If one has failed, the other would wait for it.
            for child in children:
                child.kill()
    return [pickle.loads((folder / x).read_bytes()) for x in "01"]


def test_they_make_one_processs_update_with_one_steps_noise(both):
    """One test, since the processes would otherwise be started by each of several workers."""
    engine = make_engine(**OPTIONS)
    expected = [engine.noisy_grads(with_dropout, PARAMS, has_aux=True) for _ in range(3)]
    expected += run(make_engine(**OPTIONS), 3)
    for found in both:
        for (grads, ids), (alone, its_ids) in zip(
            found["sharded"] + found["local"], expected, strict=True
        ):
            assert_sum(grads, flat(alone) * BATCH_SIZE)
            assert ids.tolist() == its_ids.tolist()
        assert found["keeps sharding"]
        assert np.array_equal(found["keys"], [[0, 5]] * 2)  # Whatever the order of the devices.
        assert found["state"] == engine.state_dict()

    # Without a seed they share a secret, and a copy shares a new one.
    np.testing.assert_array_equal(*(flat(found["unseeded"]) for found in both))
    noise = [noise_in(result) for result in both[0]["unseeded"]]
    np.testing.assert_allclose(np.std(noise, axis=1), 1, atol=0.2)  # 5 standard errors
    np.testing.assert_allclose(np.corrcoef(noise), np.eye(4), atol=0.3)

    for found in both:
        for name, message in found["refusals"].items():
            assert f"processes 0 and 1 disagree about the {name}" in message
        assert found["steps of refused engines"] == 0
