"""Finds losses that run, but do not do for each example what their author meant."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxattn._clipping.jaxpr.reads import Reads, Source
from jaxattn._core.generators import HostGenerators

_KEY_CURE = "pass key=, and loss_fn gets a third argument, each example's key"
NNX_RANDOMNESS_CURE = (
    f"{_KEY_CURE}: call the model with rngs=nnx.Rngs(key), or pass it as params and "
    "nnx.reseed(model, default=key, dropout=key) inside loss_fn"
)
_UNBOUNDED = (
    "clipping does not bound any one example's influence: use only the batch that it is given"
)


def check_reads(
    reads: Reads, consts: Sequence[Any], batch: Sequence[Any], data_inputs: slice
) -> Iterator[str]:
    """Yields warnings about the keys and the data that the loss uses.

    `batch` holds the caller's arrays, and `data_inputs` selects the example among `reads.inputs`.
    """
    if Source.NNX_STREAM | Source.SHARED in reads.shared_draws:
        raise ValueError(
            "loss_fn draws from an NNX random stream, such as a Dropout layer's own, that would "
            f"give every example the same numbers, on every step: {NNX_RANDOMNESS_CURE}"
        )
    if reads.shared_draws:
        yield (
            "loss_fn draws from a key that all examples share, so they get the same numbers: "
            f"{_KEY_CURE}. Draw what they should share outside loss_fn"
        )
    used = itertools.compress(consts, reads.inputs)
    if not any(reads.inputs[data_inputs]):
        yield f"loss_fn ignores its example. If it reads the data in another way, {_UNBOUNDED}"
    elif any(_is_same_array(x, leaf) for x in used for leaf in batch):
        yield f"loss_fn closes over the whole batch, so {_UNBOUNDED}"


@contextlib.contextmanager
def watching_generators(loss_fn: Callable[..., Any], messages: list[str]) -> Iterator[None]:
    """Adds a warning to `messages` if the loss draws from a NumPy or Python generator.

    It does not raise, because the draw may have come from another thread.
    """
    generators = HostGenerators.of_loss(loss_fn)
    yield
    messages += (
        f"{name} was drawn from while loss_fn was traced. All examples share that draw, and under "
        f"jit so do all steps. Use jax.random: {_KEY_CURE}"
        for name in generators.used()
    )


def _is_same_array(x: Any, y: Any) -> bool:
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):  # JAX keeps a view of it.
        return x.shape == y.shape and np.shares_memory(x, y)
    return x is y
