"""Gaussian noise as torch tensors."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from jaxattn._mechanisms import randomness
from torch_bridge._compat import twister


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype  # Never complex.
    device: torch.device


Gaussian = Callable[[TensorSpec, float], torch.Tensor]  # Draws a tensor of the given deviation.


class Randomness(randomness.Randomness):
    """Adds noise from torch's generators to the seeds and counters that both engines share."""

    def gaussian(self, *key: int) -> Gaussian:
        """Returns a source of Gaussian noise. The same key and calls give the same noise."""
        generators: dict[torch.device, torch.Generator] = {}

        def draw(spec: TensorSpec, deviation: float) -> torch.Tensor:
            if spec.device not in generators:
                sequence = self.sequence(*key, len(generators))
                generators[spec.device] = _torch_generator(sequence, spec.device)
            noise = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
            return noise.normal_(0, deviation, generator=generators[spec.device])

        return draw

    def gaussians(
        self, specs: Iterable[TensorSpec], deviation: float, *key: int
    ) -> Iterator[torch.Tensor]:
        """Yields what `gaussian(*key)` draws for each of `specs` in turn."""
        gaussian = self.gaussian(*key)
        return (gaussian(spec, deviation) for spec in specs)

    def check(self, devices: Iterable[torch.device]) -> None:
        """Raises early if `gaussian` would fail on these devices, once a step had been charged."""
        if not self.is_secure and any(x.type == "cpu" for x in devices):
            twister.require_known_layout()


def _torch_generator(sequence: np.random.SeedSequence, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(int(sequence.generate_state(1, np.uint64)[0]))
    if device.type == "cpu":
        # The CPU generator keeps only 32 bits of a seed, which could be guessed, or could repeat.
        twister.set_words(generator, sequence.generate_state(twister.WORDS))
    return generator
