"""Secure noise is made on all of the host's threads, and does not depend on how many there are."""

import itertools
import threading

import numpy as np
import pytest
import torch

pytest.importorskip("opacus")  # Not on every GPU machine.
pytest.importorskip("cryptography")

from jaxattn._mechanisms import secure
from torch_bridge.dp import _secure
from torch_bridge.dp._randomness import TensorSpec

CHUNK = 1000
SHAPES = [(3, 1201), (), (0, 2), (7,), (CHUNK,), (2, CHUNK)]


@pytest.fixture(params=["cpu", "gpu"])
def branch(request, monkeypatch):
    monkeypatch.setattr(_secure, f"_{request.param.upper()}_CHUNK", CHUNK)
    monkeypatch.setattr(_secure, "_PIECE", 4096)
    monkeypatch.setattr(torch.Tensor, "is_cpu", request.param == "cpu")
    return request.param


def specs_of(shapes, dtype=torch.float32):
    return [TensorSpec(shape, dtype, torch.device("cpu")) for shape in shapes]


def on_one_thread(specs, key, xp):
    """Each chunk takes the next nonce, and that nonce's stream from its start."""
    nonces = itertools.count()
    for spec in specs:
        noise = torch.empty(spec.shape, dtype=spec.dtype)
        for chunk in noise.view(-1).split(CHUNK):
            words = np.empty((2, secure.DRAWS, (len(chunk) + 1) // 2), f"i{chunk.itemsize}")
            secure.fill_with_bits(words, key, next(nonces))
            words = words.astype(chunk.numpy().dtype)
            secure.box_muller(xp, xp.asarray(words), xp.asarray(chunk), 2.0)
        yield noise


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_has_the_bits_of_one_thread(monkeypatch, branch, dtype, threads):
    monkeypatch.setattr(secure, "host_threads", lambda: threads)
    randomness, specs = _secure.SecureRandomness(), specs_of(SHAPES, dtype)
    expected = list(
        on_one_thread(specs, randomness.aes_key(1, 2), np if branch == "cpu" else torch)
    )
    gaussian = randomness.gaussian(1, 2)
    # Each tensor must be whole when it is handed over, and not just in the end.
    together = [x.clone() for x in randomness.gaussians(specs, 2.0, 1, 2)]
    for found in (together, [gaussian(spec, 2.0) for spec in specs]):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("branch")
@pytest.mark.parametrize("shapes", [[(5,)] * 12, [(6 * CHUNK,)]], ids=["small", "large"])
def test_every_thread_works_at_once(monkeypatch, shapes):
    """No fill goes on until six are running, though torch has one thread, as under torchrun."""
    barrier, fill = threading.Barrier(6, timeout=60), secure.fill_with_bits

    def fill_together(*args):
        barrier.wait()
        fill(*args)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(secure, "host_threads", lambda: 6)
    monkeypatch.setattr(secure, "fill_with_bits", fill_together)
    assert all(x.all() for x in _secure.SecureRandomness().gaussians(specs_of(shapes), 1.0, 1))


@pytest.mark.usefixtures("branch")
def test_the_threads_work_only_a_little_ahead_and_then_end(monkeypatch):
    monkeypatch.setattr(secure, "host_threads", lambda: 3)
    before, specs = set(threading.enumerate()), iter(specs_of([(5,)] * 50))
    draws = _secure.SecureRandomness().gaussians(specs, 1.0, 1)
    next(draws)
    assert len(list(specs)) == 50 - 7
    draws.close()
    assert set(threading.enumerate()) <= before
