"""Which parameters count as one vector, with one norm and one clipping bound."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Grouping(NamedTuple):
    """Assigns each parameter to a norm. Per-layer clipping and per-parameter norms use several."""

    places: tuple[int, ...]  # For each parameter, the index of its norm.
    norms: int  # How many norms there are. A norm that has no parameter is zero.

    @classmethod
    def whole(cls, parameters: int) -> "Grouping":
        return cls((0,) * parameters, 1)

    def select(self, parameters: Sequence[int]) -> "Grouping":
        """The grouping of only these parameters, in this order."""
        return self._replace(places=tuple(self.places[i] for i in parameters))

    def reduce(self, values: jax.Array, reduction: Callable[..., jax.Array] = jnp.sum) -> jax.Array:
        """From `[parameters, ...]` to `[norms, ...]`, by a reduction that zeros do not change."""
        if self.norms == 1:
            return reduction(values, 0)[None]
        # A segment sum would add serially, and with atomics on a GPU.
        counts = [0] * self.norms
        members = np.full((self.norms, np.bincount(self.places).max()), len(self.places))
        for parameter, norm in enumerate(self.places):
            members[norm, counts[norm]] = parameter
            counts[norm] += 1
        return reduction(jnp.take(values, members, 0, fill_value=0), 1)

    def spread(self, values: jax.Array) -> list[jax.Array]:
        """From `[norms, ...]` to one array for each parameter."""
        rows = jnp.unstack(values)
        return [rows[norm] for norm in self.places]
