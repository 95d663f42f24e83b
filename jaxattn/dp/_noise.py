"""Accounts for a step, and then draws its noise, one parameter at a time."""

import collections
import concurrent.futures
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxattn._accounting.ledger import Ledger
from jaxattn._accounting.mechanism_state import Segment
from jaxattn._mechanisms.randomness import Purpose, Randomness
from jaxattn._mechanisms.sampling import Sampling


class Spec(NamedTuple):
    """The layout of a parameter's gradient, or of its sum and noise, which are float32 or wider."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Sharding | None


Specs = dict[str, Spec]  # By the parameter's name.


class IndependentNoise:
    """The Gaussian noise of DP-SGD."""

    def __init__(self, ledger: Ledger, sampling: Sampling) -> None:
        self._ledger, self._sampling = ledger, sampling

    def account_and_draw(self, multiplier: float, specs: Specs) -> Iterator[jax.Array]:
        """Charges the step now, and returns unit noise for the caller to scale."""
        self._ledger.spend(multiplier, self._sampling.sample_rate)
        randomness = self._ledger.randomness
        return gaussians(randomness, list(specs.values()), Purpose.NOISE, randomness.steps)


class BandedNoise(IndependentNoise):
    """BandMF's noise: row t of `C^-1 z`, by forward substitution.

    The earlier rows would let anyone subtract noise, so they are never saved. They are only a
    cache, which is computed again from the secret after a resume or an interrupt.
    """

    def __init__(self, ledger: Ledger, sampling: Sampling, strategy: Sequence[float]) -> None:
        super().__init__(ledger, sampling)
        self._strategy = strategy
        self._earlier: list[collections.deque[jax.Array]] = []  # By parameter, the newest first.
        self._ready_for: tuple[Segment, int, Specs] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_earlier": [], "_ready_for": None}

    def account_and_draw(self, multiplier: float, specs: Specs) -> Iterator[jax.Array]:
        ledger, sampling = self._ledger, self._sampling
        layout = [(name, spec.shape, spec.dtype.name) for name, spec in specs.items()]
        settings = self._strategy, sampling.summary(), multiplier, layout
        turn, fingerprint = ledger.randomness.turns, ledger.randomness.fingerprint(*settings)
        ledger.spend_turn(multiplier, sampling.rate_in_pool, turn, sampling.bands, fingerprint)
        assert ledger.mechanism.segment
        return self._draw(specs, ledger.mechanism.segment, turn)

    def _draw(self, specs: Specs, segment: Segment, turn: int) -> Iterator[jax.Array]:
        ready_for, self._ready_for = self._ready_for, None
        if ready_for != (segment, turn, specs):
            rows = len(self._strategy) - 1
            self._earlier = [collections.deque([zeros(x)] * rows, rows) for x in specs.values()]
            for missed in range(segment.first_turn, turn):
                jax.block_until_ready(list(self._row(specs, segment, missed)))
        yield from self._row(specs, segment, turn)
        self._ready_for = segment, turn + 1, specs

    def _row(self, specs: Specs, segment: Segment, turn: int) -> Iterator[jax.Array]:
        key = Purpose.CORRELATED_NOISE, segment.first_step, turn
        draws = gaussians(self._ledger.randomness, list(specs.values()), *key)
        for spec, draw, earlier in zip(specs.values(), draws, self._earlier, strict=True):
            strategy = np.asarray(self._strategy, spec.dtype)
            earlier.appendleft(_program(_substitute, spec)(strategy, draw, list(earlier)))
            yield earlier[0]


def gaussians(randomness: Randomness, specs: Sequence[Spec], *key: int) -> Iterator[jax.Array]:
    """Yields standard normal arrays. Their values do not depend on their sharding."""
    if randomness.is_secure:
        for number, spec in enumerate(specs):
            yield _on_devices(_secure_gaussian(randomness, spec, *key, number), spec.sharding)
        return
    words = randomness.hashed_words(4 * len(specs), *key).reshape(-1, 2, 2)
    for keys, spec in zip(words, specs, strict=True):
        yield _program(_normal, spec)(keys)


def host_gaussian(randomness: Randomness, *key: int) -> float:
    """Returns one standard normal number."""
    if randomness.is_secure:
        return float(_secure_gaussian(randomness, Spec((), np.dtype(float), None), *key))
    return float(np.random.default_rng(randomness.hashed_words(8, *key)).standard_normal())


def zeros(spec: Spec) -> jax.Array:
    return _program(_zeros, spec)()


def noisy_mean(
    total: jax.Array, noise: jax.Array, deviation: float, divisor: float, result: Spec
) -> jax.Array:
    """Rounds to the result's dtype only after the noise has been added."""
    return _program(_noisy_mean, result)(total, noise, deviation, float(divisor))


@functools.lru_cache(maxsize=1024)
def _program(function: Callable[..., jax.Array], result: Spec) -> Callable[..., jax.Array]:
    """Parameters that are alike share an executable, so a deep model compiles few of them."""
    return jax.jit(functools.partial(function, result), out_shardings=result.sharding)


def _zeros(result: Spec) -> jax.Array:
    return jnp.zeros(result.shape, result.dtype)


def _normal(result: Spec, words: jax.Array) -> jax.Array:
    """Combines two keys' draws. A single 64-bit key could repeat in a long run, or be guessed."""
    keys = (jax.random.wrap_key_data(pair, impl="threefry2x32") for pair in words)
    first, second = (jax.random.normal(key, result.shape, result.dtype) for key in keys)
    return (first + second) * math.sqrt(0.5)


def _substitute(
    _: Spec, strategy: jax.Array, draw: jax.Array, earlier: list[jax.Array]
) -> jax.Array:
    return (draw - sum(strategy[lag] * x for lag, x in enumerate(earlier, 1))) / strategy[0]


def _noisy_mean(
    result: Spec, total: jax.Array, noise: jax.Array, deviation: float, divisor: float
) -> jax.Array:
    return ((total + deviation * noise) / divisor).astype(result.dtype)


def _secure_gaussian(randomness: Any, spec: Spec, *key: int) -> np.ndarray:
    from jaxattn._mechanisms import secure

    noise, aes_key = np.empty(math.prod(spec.shape), spec.dtype), randomness.aes_key(*key)

    def fill(start: int) -> None:
        secure.fill_with_gaussian(noise[start : start + secure.CHUNK], 1.0, aes_key, nonce=start)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, len(noise), secure.CHUNK)))
    return noise.reshape(spec.shape)


def _on_devices(x: np.ndarray, sharding: Sharding | None) -> jax.Array:
    if sharding is None:
        return jax.device_put(x)
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
