"""Traces a clipping function that the user has written."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._core import fingerprint, unstable


@dataclasses.dataclass(frozen=True)
class WeightFunction:
    """A function from one norm to its weight. Two are equal if they compute the same."""

    jaxpr: unstable.ClosedJaxpr = dataclasses.field(compare=False)
    fingerprint: Hashable

    @classmethod
    def trace(cls, function: Callable[[jax.Array], Any]) -> WeightFunction:
        norm = jax.ShapeDtypeStruct((), jnp.result_type(float))
        try:  # The new lambda avoids JAX's trace cache, which would miss a changed closure.
            jaxpr = jax.make_jaxpr(lambda x: jnp.asarray(function(x), x.dtype))(norm)
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                "the clipping function must map one norm, a scalar array, to its weight by "
                "operations that JAX can trace: use jnp.minimum for min, and jnp.where for if"
            ) from error
        if shape := jaxpr.out_avals[0].shape:
            raise ValueError(f"the clipping function must return a scalar, got shape {shape}")
        return cls(jaxpr, fingerprint.of_closed(jaxpr))

    def __call__(self, norms: jax.Array) -> jax.Array:
        """It runs under `vmap`, so no weight can depend on another example."""
        given = norms.ravel().astype(self.jaxpr.in_avals[0].dtype)
        (chosen,) = jax.vmap(unstable.jaxpr_as_fun(self.jaxpr))(given)
        return chosen.reshape(norms.shape).astype(norms.dtype)
