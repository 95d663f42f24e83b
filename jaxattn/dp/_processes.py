"""Under `jax.distributed`, shares one secret and checks that all processes take the same step."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxattn._accounting.ledger import Ledger
from jaxattn._core import unstable
from jaxattn.dp._batches import Batch
from jaxattn.dp._clipped_batch import ClippedBatch
from jaxattn.dp._data import Source, digest_of

# Every message has one size, so processes that are out of step get an error and do not hang.
_ENTRIES, _BYTES = 24, 32

_DATA = "examples or their order"
_CURES = {
    _DATA: "Give every process the whole data set in the same order, and the engine divides each "
    "batch. Draw random augmentations in loss_fn, from its key",
    "call": "Make the engine, and call noisy_grads, in every process alike",
    "budget or position": "Load the same state in every process",
    "parameters' values": "Initialise them from the same key in every process",
}


class Processes:
    """Each process draws the whole batch and the same noise, and computes its devices' share.

    If they differed, one example could count twice, or the same noise could be added to different
    sums. With a single process, these methods do nothing.
    """

    def __init__(self, ledger: Ledger, source: Source, settings: Mapping[str, Any]) -> None:
        self._ledger, self._source, self._settings = ledger, source, settings
        self._shared_secret: str | None = None  # Its fingerprint. A copy has another secret.
        self._has_compared_weights = False

    def share_secret(self) -> None:
        """Compares the settings and the data. Unseeded processes take the first one's secret."""
        randomness, source = self._ledger.randomness, self._source
        if jax.process_count() == 1 or self._shared_secret == randomness.fingerprint():
            return
        seed = randomness.fingerprint() if randomness.is_seeded else None
        data = digest_of(source.read(source.items_to_compare()))
        facts = {"call": "PrivacyEngine", "seed": seed, "length of data": len(source)}
        own = b"" if seed else randomness.secret.to_bytes(_BYTES)
        first = _exchange({**facts, **self._settings, _DATA: data}, own)
        if not seed:
            randomness.secret = int.from_bytes(first)
        self._shared_secret = randomness.fingerprint()

    def require_same_step(
        self, batch: Batch, clipped: ClippedBatch, bounds: Any, key: jax.Array | None
    ) -> None:
        """Raises in every process unless all are about to take the same step."""
        if jax.process_count() == 1:
            return
        local = [x for x in clipped.given_weights if x.is_fully_addressable]
        values = [] if self._has_compared_weights else [_digest(np.asarray(x)) for x in local]
        facts = {
            "call": "noisy_grads",
            "budget or position": self._ledger.progress(),
            _DATA: digest_of(batch.stacks),
            "trained parameters": [(name, *spec[:2]) for name, spec in clipped.specs.items()],
            "parameters' values": values,
            "max_grad_norm": bounds,
            "key": None if key is None else np.asarray(jax.random.key_data(key)).tolist(),
        }
        _exchange(facts, b"")
        self._has_compared_weights = True


def _digest(x: np.ndarray) -> str:
    return hashlib.sha256(x.tobytes()).hexdigest()


def _exchange(facts: Mapping[str, Any], payload: bytes) -> bytes:
    """Raises in every process unless their `facts` are equal. Returns process 0's payload."""
    entries = [hashlib.sha256(repr(x).encode()).digest() for x in facts.values()]
    assert len(entries) < _ENTRIES
    message = b"".join([payload.ljust(_BYTES, b"\0"), *entries]).ljust(_ENTRIES * _BYTES, b"\0")
    with jax.set_mesh(None):
        gathered = unstable.process_allgather(np.frombuffer(message, np.uint8))
    payloads, *digests = gathered.reshape(-1, _ENTRIES, _BYTES).swapaxes(0, 1)
    for name, by_process in zip(facts, digests, strict=False):
        if len(others := np.flatnonzero((by_process != by_process[0]).any(1))):
            raise ValueError(
                f"processes 0 and {others[0]} disagree about the {name}, so their step could not "
                f"be accounted for. {_CURES.get(name, 'Pass the same in every process')}"
            )
    return payloads[0].tobytes()
