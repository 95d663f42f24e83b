"""Derives a generator for each batch and for each step's noise, from one secret and a counter.

So a checkpoint needs only the counters. A saved generator state would reveal all the noise so far.
"""

import enum
import hashlib
import os
import warnings
from typing import Any

import numpy as np

from jaxattn._core.optional import require_installed

# A secret from the operating system is longer than this, except once in four billion times.
_MAX_USER_SEED_BITS = 96


class Purpose(enum.IntEnum):
    """The first number of a generator's key. Seeded runs depend on these values."""

    SAMPLING = 0
    NOISE = 1
    POOLS = 2
    CORRELATED_NOISE = 3
    UNCLIPPED_COUNT = 4
    RELEASE = 5
    LOSS_KEYS = 6


class Randomness:
    """Holds the secret and the counters. An unseeded secret is never copied or pickled.

    A copy, an unpickled object and a forked process each draw a new one, so that no two of them
    ever add the same noise.
    """

    is_secure = False
    turns = 0  # How many rows of BandMF's noise have been used or skipped. Old pickles lack it.

    def __init__(self, seed: int | None) -> None:
        if seed is not None and (type(seed) is not int or seed < 0):
            raise ValueError(f"seed must be None or an int of at least 0, got {seed!r}")
        self.is_seeded = seed is not None
        self.secret = self._new_secret() if seed is None else seed
        self.batches = 0  # Drawn so far.
        self.steps = 0  # The number of the current step, which the ledger advances.

    @property
    def secret(self) -> int:
        if self._process != os.getpid() and not self.is_seeded:
            self.secret = self._new_secret()
        return self._secret

    @secret.setter
    def secret(self, secret: int) -> None:
        self._secret, self._process = secret, os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if name not in ("_secret", "_process")}
        return state | {"secret": self.secret if self.is_seeded else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        secret = state.pop("secret")
        if "is_seeded" not in state:  # Earlier releases pickled even an unseeded engine's secret.
            state["is_seeded"] = secret.bit_length() <= _MAX_USER_SEED_BITS
            if not state["is_seeded"]:
                warnings.warn(
                    "this engine was pickled with its secret, so every load of it repeats the same "
                    "noise. For fresh noise, load its state_dict() into a new engine.",
                    stacklevel=2,
                )
        vars(self).update(state)
        self.secret = self._new_secret() if secret is None else secret

    def poisson_sample(self, number: int, count: int, rate: float) -> np.ndarray:
        """Returns batch `number`: sorted indices below `count`, each taken with chance `rate`."""
        generator = np.random.default_rng(self.sequence(Purpose.SAMPLING, number))
        # This equals a coin toss for each index, but takes time only in proportion to the batch.
        return np.sort(generator.choice(count, generator.binomial(count, rate), replace=False))

    def pools(self, count: int, bands: int) -> list[np.ndarray]:
        """Assigns each index to one of `bands` pools, independently. One band needs no pools."""
        if bands == 1:
            return []
        labels = self._pool_labels(count, bands)
        ends = np.cumsum(np.bincount(labels, minlength=bands))
        return np.split(np.argsort(labels, kind="stable"), ends[:-1])

    def sequence(self, *key: int) -> np.random.SeedSequence:
        """Returns the seed of the generator with this key, which begins with a `Purpose`."""
        return np.random.SeedSequence(self.secret, spawn_key=key)

    def hashed_words(self, count: int, *key: int) -> np.ndarray:
        """Returns `uint32[count]`, to seed generators whose keys are short enough to brute-force.

        Unlike with a `SeedSequence`, knowing some words reveals neither the others nor the secret.
        """
        name = ",".join(str(int(part)) for part in (self.secret, *key))
        return np.frombuffer(hashlib.shake_256(name.encode()).digest(4 * count), "<u4")

    def fingerprint(self, *settings: object) -> str:
        """Returns a one-way hash that tells whether a run has this secret and these settings."""
        return hashlib.sha256(repr((self.secret, settings)).encode()).hexdigest()[:32]

    def _new_secret(self) -> int:
        secret: Any = np.random.SeedSequence().entropy  # 128 bits from the system.
        return secret

    def _pool_labels(self, count: int, bands: int) -> np.ndarray:
        return np.random.default_rng(self.sequence(Purpose.POOLS)).integers(bands, size=count)


def check_secure_mode(seed: int | None, extra: str = "secure") -> None:
    """Call this before importing `SecureRandomness`."""
    if seed is not None:
        raise ValueError(
            "secure_mode=True cannot have a seed, because whoever knows the seed can subtract the "
            "noise; drop one of the two"
        )
    require_installed("cryptography", cause="secure_mode needs cryptography", extra=extra)
