"""Detects a loss's random draws and rewinds them, so that a check changes no seeded run."""

from collections.abc import Iterable

import torch

from torch_bridge._per_sample.objective import Objective

# How often a result must repeat before chance is ruled out. Two runs with the same distribution
# would then disagree every time in fewer than one of 30,000 cases.
REPEATS = 8


class RandomState:
    """A snapshot of the torch, NumPy and Python generators that a loss may draw from."""

    def __init__(self, objective: Objective) -> None:
        self._host = objective.host_generators()
        self._generators = _default_generators({p.device for p in objective.model.parameters()})
        self._generators += objective.torch_generators()
        self._states = [generator.get_state() for generator in self._generators]

    def was_used(self) -> bool:
        states = (generator.get_state() for generator in self._generators)
        return bool(self._host.used()) or not all(map(torch.equal, states, self._states))

    def rewind(self) -> None:
        self._host.rewind()
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)


def _default_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """Returns the default generator of the CPU, and of each GPU among `devices`."""
    gpus = [torch.cuda.default_generators[x.index] for x in devices if x.type == "cuda"]
    return [torch.default_generator, *gpus]
