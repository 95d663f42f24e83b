"""`secure_mode`: sampling and noise from AES-256 in counter mode, by the `cryptography` package."""

import hmac
import math
import os
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from jaxattn._mechanisms.randomness import Purpose, Randomness

DRAWS = 4  # As in Opacus, each value is a sum of this many (arXiv:2107.10138, section 5.1).
CHUNK = 2**16  # Values at a time, which stay in a CPU's cache.
_ZEROS = memoryview(bytes(2**21))  # Encrypting zeros gives the key stream itself.
_BLOCK = 16  # The bytes of one AES block.


class SecureRandomness(Randomness):
    """Each batch and each step has its own AES key, derived from the secret by HMAC-SHA256."""

    is_secure = True

    def __init__(self) -> None:
        super().__init__(None)

    def poisson_sample(self, number: int, count: int, rate: float) -> np.ndarray:
        if rate == 1:
            return np.arange(count)
        threshold = np.uint64(rate * 2**64)  # Rounded down, so the true rate is never higher.
        coins = self._words(count, Purpose.SAMPLING, number)
        return np.concatenate([start + np.flatnonzero(x < threshold) for start, x in coins])

    def _new_secret(self) -> int:
        return secrets.randbits(256)

    def _pool_labels(self, count: int, bands: int) -> np.ndarray:
        labels = [x % np.uint64(bands) for _, x in self._words(count, Purpose.POOLS)]
        return np.concatenate(labels).astype(np.int64)

    def _words(self, count: int, *key: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `count` random 64-bit words in chunks, each with the index of its first word."""
        aes_key = self.aes_key(*key)
        for start in range(0, count, CHUNK):
            words = np.empty(min(CHUNK, count - start), np.uint64)
            fill_with_bits(words, aes_key, nonce=start)
            yield start, words

    def aes_key(self, *key: int) -> bytes:
        name = ",".join(str(int(part)) for part in key)
        return hmac.digest(str(self.secret).encode(), name.encode(), "sha256")


def host_threads() -> int:
    """The CPUs that this process may use. torch's own count will not do: torchrun sets it to 1."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def fill_with_bits(array: np.ndarray, key: bytes, nonce: int, offset: int = 0) -> None:
    """Fills `array` with a nonce's stream, from the byte at `offset` on.

    The nonce takes the high half of the counter block, so no two nonces share a block.
    """
    assert not offset % _BLOCK
    counter = (nonce << 64 | offset // _BLOCK).to_bytes(_BLOCK)
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
    target = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(target), len(_ZEROS)):
        piece = target[start : start + len(_ZEROS)]
        cipher.update_into(_ZEROS[: len(piece)], piece)


def fill_with_gaussian(out: np.ndarray, deviation: float, key: bytes, nonce: int) -> None:
    """Fills a vector of float32 or float64. Each call with one key needs its own nonce."""
    words = np.empty((2, DRAWS, (len(out) + 1) // 2), f"i{out.itemsize}")
    fill_with_bits(words, key, nonce)
    box_muller(np, words.astype(out.dtype), out, deviation)


def box_muller(xp: Any, words: Any, out: Any, deviation: float) -> None:
    """Fills `out` with sums of `DRAWS` Gaussian draws, in NumPy or in torch.

    `words` holds random signed integers as wide as `out`'s dtype, converted to it, with the shape
    `[2, DRAWS, pairs]`. The two draws of a pair go to different elements, one in each half.
    """
    (radii, angles), pairs, limit = words, words.shape[-1], 2.0 ** (8 * out.itemsize - 1)
    # This uniform number in (0, 1] is finest near 0, where it decides the tails.
    xp.abs(radii, out=radii)
    radii += 0.5
    radii *= 1 / limit
    xp.log(radii, out=radii)
    radii *= -2 / DRAWS
    xp.sqrt(radii, out=radii)
    angles *= math.pi / limit
    for half, wave in ((out[:pairs], xp.cos), (out[pairs:], xp.sin)):
        draws = wave(angles)
        draws *= radii
        xp.sum(draws[:, : len(half)], 0, out=half)
    out *= deviation
