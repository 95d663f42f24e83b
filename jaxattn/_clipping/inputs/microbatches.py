"""Splits a batch into steps, in such a way that every example stays on its device."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """Each of the batch's `shards` gives `width` of its examples to each of the `steps`."""

    shards: int
    shard_size: int
    width: int
    steps: int

    @classmethod
    def of(cls, size: int, shards: int, microbatch_size: int | None) -> "Microbatches":
        shard_size = size // shards
        steps = -(-shard_size // max(1, (microbatch_size or size) // shards))
        return cls(shards, shard_size, -(-shard_size // steps), steps)

    def split(self, x: jax.Array, fill: bool | None = None) -> jax.Array:
        """Reshapes a batch to `[examples in a step, steps, ...]`.

        The padding that this may need holds `fill`, or else repeats examples.
        """
        rest = x.shape[1:]
        x = x.reshape(self.shards, self.shard_size, *rest)
        if spare := self.width * self.steps - self.shard_size:
            extra = x[:, :spare]
            x = jnp.concatenate([x, extra if fill is None else jnp.full_like(extra, fill)], 1)
        return x.reshape(self.shards * self.width, self.steps, *rest)

    @staticmethod
    def take(x: jax.Array, step: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, step, 1, keepdims=False)

    def join(self, x: jax.Array) -> jax.Array:
        """From `[steps, examples in a step, ...]` back to the batch's order."""
        rest = x.shape[2:]
        x = x.swapaxes(0, 1).reshape(self.shards, self.width * self.steps, *rest)
        return x[:, : self.shard_size].reshape(self.shards * self.shard_size, *rest)
