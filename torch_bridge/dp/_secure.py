"""`secure_mode`: sampling and noise from AES-256 in counter mode, by the `cryptography` package."""

import concurrent.futures
import hmac
import itertools
import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from torch_bridge.dp._randomness import Gaussian, Purpose, Randomness, TensorSpec

_DRAWS = 4  # As in Opacus, each value is a sum of this many (arXiv:2107.10138, section 5.1).
# Values per chunk. A CPU's chunk stays in its cache, and a GPU's must be worth the kernel launches.
_CPU_CHUNK, _GPU_CHUNK = 2**16, 2**20
_ZEROS = memoryview(bytes(2**17))  # Encrypting zeros gives the key stream itself.


class SecureRandomness(Randomness):
    """Each batch and each step has its own AES key, derived from the secret by HMAC-SHA256."""

    is_secure = True

    def __init__(self) -> None:
        super().__init__(secrets.randbits(256))

    def poisson_sample(self, number: int, count: int, rate: float) -> np.ndarray:
        if rate == 1:
            return np.arange(count)
        threshold = np.uint64(rate * 2**64)  # Rounded down, so the true rate is never higher.
        coins = self._words(count, Purpose.SAMPLING, number)
        return np.concatenate([start + np.flatnonzero(x < threshold) for start, x in coins])

    def gaussian(self, *key: int) -> Gaussian:
        aes_key, nonces = self._aes_key(*key), itertools.count()

        def draw(spec: TensorSpec, deviation: float) -> torch.Tensor:
            noise = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
            chunks = noise.view(-1).split(_CPU_CHUNK if noise.is_cpu else _GPU_CHUNK)
            jobs = [(chunk, deviation, aes_key, next(nonces)) for chunk in chunks]
            threads = min(torch.get_num_threads(), len(jobs))
            # A GPU's kernels must be launched from this thread, on its current stream.
            if threads == 1 or not noise.is_cpu:
                for job in jobs:
                    _fill_with_gaussian(*job)
                return noise
            with concurrent.futures.ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda job: _fill_with_gaussian(*job), jobs))
            return noise

        return draw

    def _pool_labels(self, count: int, bands: int) -> np.ndarray:
        labels = [x % np.uint64(bands) for _, x in self._words(count, Purpose.POOLS)]
        return np.concatenate(labels).astype(np.int64)

    def _words(self, count: int, *key: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `count` random 64-bit words in chunks, each with the index of its first word."""
        aes_key = self._aes_key(*key)
        for start in range(0, count, _CPU_CHUNK):
            words = np.empty(min(_CPU_CHUNK, count - start), np.uint64)
            _fill_with_bits(words, aes_key, nonce=start)
            yield start, words

    def _aes_key(self, *key: int) -> bytes:
        name = ",".join(str(int(part)) for part in key)
        return hmac.digest(str(self.secret).encode(), name.encode(), "sha256")


def _fill_with_bits(array: np.ndarray, key: bytes, nonce: int) -> None:
    """The nonce takes the high half of the counter block, so no two nonces share a block."""
    cipher = Cipher(algorithms.AES(key), modes.CTR((nonce << 64).to_bytes(16))).encryptor()
    target = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(target), len(_ZEROS)):
        piece = target[start : start + len(_ZEROS)]
        cipher.update_into(_ZEROS[: len(piece)], piece)


def _fill_with_gaussian(chunk: torch.Tensor, deviation: float, key: bytes, nonce: int) -> None:
    """Fills a vector with sums of `_DRAWS` Box-Muller draws, computed on the vector's device.

    The two draws of one Box-Muller pair go to different elements, one in each half of the vector.
    """
    kind = torch.int64 if chunk.dtype == torch.float64 else torch.int32
    pairs, limit = (len(chunk) + 1) // 2, -float(torch.iinfo(kind).min)
    words = torch.empty((2, _DRAWS, pairs), dtype=kind, device="cpu", pin_memory=chunk.is_cuda)
    _fill_with_bits(words.numpy(), key, nonce)
    xp: Any
    out: Any
    if chunk.is_cpu:  # NumPy's logarithm and sine are vectorised for more CPUs than torch's.
        xp, out = np, chunk.numpy()
        radii, angles = words.numpy().astype(out.dtype)
    else:
        xp, out = torch, chunk
        radii, angles = words.to(chunk.device, non_blocking=chunk.is_cuda).to(chunk.dtype)
    # This uniform number in (0, 1] is finest near 0, where it decides the tails.
    xp.abs(radii, out=radii)
    radii += 0.5
    radii *= 1 / limit
    xp.log(radii, out=radii)
    radii *= -2 / _DRAWS
    xp.sqrt(radii, out=radii)
    angles *= math.pi / limit
    for half, wave in ((out[:pairs], xp.cos), (out[pairs:], xp.sin)):
        draws = wave(angles)
        draws *= radii
        xp.sum(draws[:, : len(half)], 0, out=half)
    out *= deviation
