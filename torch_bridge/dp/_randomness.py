"""Each batch and each step's noise has a generator of its own, from one secret and a count.

So a checkpoint needs only the counts. A generator's state would give away all the noise so far.
"""

import enum
import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from torch_bridge._compat import twister


class Purpose(enum.IntEnum):
    """The first number of a generator's key. Seeded runs depend on these values."""

    SAMPLING = 0
    NOISE = 1
    POOLS = 2
    CORRELATED_NOISE = 3
    UNCLIPPED_COUNT = 4
    RELEASE = 5


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # A real one.
    device: torch.device


Gaussian = Callable[[TensorSpec, float], torch.Tensor]  # Draws a tensor of the given deviation.


class Randomness:
    is_secure = False
    turns = 0  # The steps that BandMF has taken or passed over. The first release had none.

    def __init__(self, seed: int | None) -> None:
        if seed is not None and (type(seed) is not int or seed < 0):
            raise ValueError(f"seed must be None or an int of at least 0, got {seed!r}")
        self.secret = np.random.SeedSequence(seed).entropy  # For None, 128 bits from the system.
        self.batches = 0  # Drawn so far.
        self.steps = 0  # The number of the current step, which the ledger advances.

    def poisson_sample(self, number: int, count: int, rate: float) -> np.ndarray:
        """Returns batch `number`: sorted indices below `count`, each taken with chance `rate`."""
        generator = np.random.default_rng(self._sequence(Purpose.SAMPLING, number))
        # This has the distribution of a coin for each index, at the cost of the batch alone.
        return np.sort(generator.choice(count, generator.binomial(count, rate), replace=False))

    def pools(self, count: int, bands: int) -> list[np.ndarray]:
        """Deals each index into one of `bands` pools, independently. One band needs no pools."""
        if bands == 1:
            return []
        labels = self._pool_labels(count, bands)
        return np.split(np.argsort(labels, kind="stable"), _ends(labels, bands)[:-1])

    def gaussian(self, *key: int) -> Gaussian:
        """Returns a source of Gaussian noise. The same key and calls give the same noise."""
        generators: dict[torch.device, torch.Generator] = {}

        def draw(spec: TensorSpec, deviation: float) -> torch.Tensor:
            if spec.device not in generators:
                sequence = self._sequence(*key, len(generators))
                generators[spec.device] = _torch_generator(sequence, spec.device)
            noise = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
            return noise.normal_(0, deviation, generator=generators[spec.device])

        return draw

    def check(self, devices: Iterable[torch.device]) -> None:
        """Raises now if `gaussian` would raise on these devices, after the step was charged."""
        if not self.is_secure and any(x.type == "cpu" for x in devices):
            twister.require_known_layout()

    def fingerprint(self, *settings: object) -> str:
        """Returns a one-way hash that tells whether a run has this secret and these settings."""
        return hashlib.sha256(repr((self.secret, settings)).encode()).hexdigest()[:32]

    def _pool_labels(self, count: int, bands: int) -> np.ndarray:
        return np.random.default_rng(self._sequence(Purpose.POOLS)).integers(bands, size=count)

    def _sequence(self, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.secret, spawn_key=key)


def _ends(labels: np.ndarray, bands: int) -> np.ndarray:
    return np.cumsum(np.bincount(labels, minlength=bands))


def _torch_generator(sequence: np.random.SeedSequence, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(int(sequence.generate_state(1, np.uint64)[0]))
    if device.type == "cpu":
        # Here a seed counts for 32 bits: few enough to try them all, and to repeat in a long run.
        twister.set_words(generator, sequence.generate_state(twister.WORDS))
    return generator
