"""Names training runs, so that steps with equal names are known to be the same steps."""

import hashlib
from collections.abc import Iterable

import numpy as np

from jaxattn._accounting.history import BRANCH
from jaxattn._mechanisms.randomness import Randomness

_SEEDED, _SECURE = "seeded", "secure"


def name_of(randomness: Randomness, first_noise: int, start: object) -> str:
    """Two runs may share a seed, so a seeded run's name also hashes its weights and settings."""
    kind = _SECURE if randomness.is_secure else ""
    if randomness.is_seeded:
        kind = _SEEDED + hashlib.sha256(repr(start).encode()).hexdigest()[:8]
    return f"{_secret_part(randomness)}-{first_noise}-{kind}".rstrip("-")


def has_secret_of(name: str, randomness: Randomness) -> bool:
    return name.startswith(_secret_part(randomness))


def is_seeded(name: str) -> bool:
    return _SEEDED in name


def is_secure(name: str) -> bool:
    return _SECURE in name


def share_their_noise(names: Iterable[str]) -> bool:
    """Whether two different runs began with the same noise."""
    runs = {name.partition(BRANCH)[0] for name in names if is_seeded(name)}
    return len({run.rpartition("-")[0] for run in runs}) < len(runs)


def digest_of_weights(samples: Iterable[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(x.tobytes() for x in samples)).hexdigest()


def _secret_part(randomness: Randomness) -> str:
    return randomness.fingerprint("run")[:16]
