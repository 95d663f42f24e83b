"""Gives dropout and collators secret random numbers, apart from the global generators.

Trainer saves the global generators' seed and states, and the number of draws between the two would
reveal the batch sizes. Also, with known dropout masks, adding one example would change the others'
gradients, because they would move to rows with other masks.
"""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

_STREAM_TAG = 0x64726F70  # Separates these streams from the engine's, which has the same seed.


class SecretGenerators:
    """Derives seeds from a secret that is never saved: the user's `seed`, or else OS entropy."""

    def __init__(self, seed: int | None) -> None:
        self._secret = np.random.SeedSequence(None if seed is None else [seed, _STREAM_TAG])

    def _seed_for(self, *key: int) -> int:
        sequence = np.random.SeedSequence(self._secret.entropy, spawn_key=key)
        return int(sequence.generate_state(1, np.uint64)[0])

    @contextlib.contextmanager
    def as_global(self, *key: int) -> Iterator[None]:
        """Seeds Python, NumPy and torch from the secret and `key`, and restores them afterwards."""
        python_state, numpy_state = random.getstate(), np.random.get_state()
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        devices = range(torch.accelerator.device_count() if accelerator else 0)
        with torch.random.fork_rng(
            devices, device_type=accelerator.type if accelerator else "cuda"
        ):
            try:
                random.seed(self._seed_for(*key, 0))
                np.random.seed(divmod(self._seed_for(*key, 1), 2**32))
                torch.manual_seed(self._seed_for(*key, 2))
                yield
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)
