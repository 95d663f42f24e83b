"""The kinds of noise. Each accounts for a step, and then draws that step's noise."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jaxattn._accounting.mechanism_state import Segment
from jaxattn._mechanisms.band_mf import BandMF
from jaxattn._mechanisms.randomness import Purpose
from jaxattn._mechanisms.sampling import Sampling
from torch_bridge.dp._accounting.ledger import Ledger
from torch_bridge.dp._distributed import ranks
from torch_bridge.dp._mechanisms.clipping import trainable_parameters
from torch_bridge.dp._randomness import TensorSpec

NoiseFn = Callable[[Callable[[], torch.Tensor]], torch.Tensor]
Specs = dict[str, TensorSpec]  # By the parameter's name.


class IndependentNoise:
    """The Gaussian noise of DP-SGD."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._randomness = ledger, ledger.randomness

    def check(self) -> None:
        """Raises if a step could not be accounted for."""

    def account(self, multiplier: float, rate: float, turn: int, specs: Specs) -> None:
        self._ledger.spend(multiplier, rate)

    def draw(self, specs: Specs, deviation: float) -> Iterator[torch.Tensor]:
        """Yields the noise of the step just accounted for, one parameter's at a time."""
        key = Purpose.NOISE, self._randomness.steps
        return self._randomness.gaussians(specs.values(), deviation, *key)


class FunctionNoise(IndependentNoise):
    """A researcher's own noise, made from the engine's standard normal draws."""

    def __init__(self, ledger: Ledger, function: NoiseFn, device: torch.device) -> None:
        super().__init__(ledger)
        self._function = function
        self.check()
        generator = torch.Generator(device)
        self._apply(lambda: torch.randn(2, 3, generator=generator, device=device), (2, 3))

    def check(self) -> None:
        if not self._ledger.has_custom_accountant():
            raise ValueError(
                "Opacus' accountants assume Gaussian noise; with a noise function, first set "
                "engine.accountant to an accountant of your own"
            )

    def draw(self, specs: Specs, deviation: float) -> Iterator[torch.Tensor]:
        gaussian = self._randomness.gaussian(Purpose.NOISE, self._randomness.steps)
        for spec in specs.values():
            yield self._apply(functools.partial(gaussian, spec, 1.0), spec.shape) * deviation

    def _apply(self, normal: Callable[[], torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
        noise = self._function(normal)
        if not isinstance(noise, torch.Tensor) or noise.shape != shape:
            actual = tuple(noise.shape) if isinstance(noise, torch.Tensor) else type(noise).__name__
            raise ValueError(
                f"the noise function must return a tensor of normal()'s shape {tuple(shape)}, got "
                f"{actual}"
            )
        return noise


class BandedNoise(IndependentNoise):
    """BandMF's noise: row t of `C^-1 z`, by forward substitution.

    The earlier rows would let anyone subtract noise, so they are never saved. They are only a
    cache, which is computed again from the secret after a resume or an interrupt.
    """

    def __init__(self, ledger: Ledger, strategy: Sequence[float], sampling: Sampling) -> None:
        super().__init__(ledger)
        self._strategy, self._pooled = strategy, (sampling.units, sampling.summary()["group_by"])
        self._earlier: dict[str, collections.deque[torch.Tensor]] = {}  # The newest row first.
        self._ready_for: tuple[Segment, int] | None = None
        self._multipliers: set[float] = set()  # The first two.

    def account(self, multiplier: float, rate: float, turn: int, specs: Specs) -> None:
        if len(self._multipliers) < 2:
            self._multipliers.add(multiplier)
            if len(self._multipliers) == 2:
                warnings.warn(
                    "the noise multiplier has changed under BandMF. Each change starts the "
                    f"correlated noise again and is charged as {len(self._strategy)} steps, so a "
                    "scheduler makes it worse than independent noise. Keep noise_multiplier "
                    "constant, or pass noise=None.",
                    stacklevel=5,
                )
        layout = [(name, spec.shape, spec.dtype, spec.device.type) for name, spec in specs.items()]
        settings = self._strategy, self._pooled, multiplier, rate, layout
        fingerprint = self._randomness.fingerprint(*settings)
        self._ledger.spend_turn(multiplier, rate, turn, len(self._strategy), fingerprint)

    def draw(self, specs: Specs, deviation: float) -> Iterator[torch.Tensor]:
        segment, turn = self._ledger.mechanism.segment, self._randomness.turns - 1
        assert segment
        ready_for, self._ready_for = self._ready_for, None
        if not ready_for or ready_for[0] != segment or ready_for[1] > turn:
            ready_for = segment, segment.first_turn
            self._earlier = {n: collections.deque(maxlen=len(self._strategy) - 1) for n in specs}
        for missed in range(ready_for[1], turn):
            collections.deque(self._row(specs, segment, missed), maxlen=0)
        for noise in self._row(specs, segment, turn):
            yield noise * deviation
        self._ready_for = segment, turn + 1

    def _row(self, specs: Specs, segment: Segment, turn: int) -> Iterator[torch.Tensor]:
        key = Purpose.CORRELATED_NOISE, segment.first_step, turn
        diagonal, *below = self._strategy
        draws = self._randomness.gaussians(specs.values(), 1 / abs(diagonal), *key)
        for name, noise in zip(specs, draws, strict=True):
            for coefficient, earlier in zip(below, self._earlier[name], strict=False):
                noise.sub_(earlier, alpha=coefficient / diagonal)
            self._earlier[name].appendleft(noise)
            yield noise


def bands_of(noise: Any) -> int:
    """Checks `make_private`'s `noise`, and returns its number of bands."""
    if isinstance(noise, type) or not (
        noise is None or isinstance(noise, BandMF) or callable(noise)
    ):
        raise TypeError(f"noise must be None, dp.BandMF(bands=...) or a function, got {noise!r}")
    return noise.bands if isinstance(noise, BandMF) else 1


def make_noise(
    noise: BandMF | NoiseFn | None, sampling: Sampling, ledger: Ledger, module: torch.nn.Module
) -> IndependentNoise:
    if callable(noise):
        first = next(iter(trainable_parameters(module).values()))
        return FunctionNoise(ledger, noise, first.device)
    if noise is None or noise.bands == 1:
        return IndependentNoise(ledger)
    # All ranks take the first one's strategy, so that they agree on when a segment ends.
    return BandedNoise(ledger, ranks.gather(noise.strategy(), module)[0], sampling)
