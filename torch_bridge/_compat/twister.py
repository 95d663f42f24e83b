"""The layout of the CPU generator's state, which torch does not document."""

import numpy as np
import torch

from torch_bridge._compat.probes import expect, probe

WORDS = 624  # A Mersenne Twister's state is this many 32-bit words.
_PLACE = slice(3, 3 + WORDS)  # Within the generator's state, seen as int64.


@probe("the state of its CPU generator, which we must set to seed noise with more than 32 bits")
def _layout() -> None:
    words = torch.Generator("cpu").manual_seed(5).get_state().numpy().view(np.int64)[_PLACE]
    seeded = np.random.RandomState(5).get_state(legacy=False)["state"]["key"]
    expect(np.array_equal(words, seeded), "the Mersenne Twister's words are elsewhere")


def require_known_layout() -> None:
    _layout.require()


def set_words(generator: torch.Generator, words: np.ndarray) -> None:
    """Overwrites the whole state of a CPU generator that has just been seeded."""
    _layout.require()
    state = generator.get_state()
    state.numpy().view(np.int64)[_PLACE] = words
    generator.set_state(state)
