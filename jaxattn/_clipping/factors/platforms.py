"""What differs between a CPU and a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors import products
from jaxattn._clipping.factors.gradients import Gradients
from jaxattn._clipping.factors.stacking import Shared

Result = TypeVar("Result")


class Platform(NamedTuple):
    """The settings with which one kind of device computes norms and sums."""

    gram: Callable[[jax.Array], jax.Array]
    widens_factors: bool  # Without tensor cores, nothing is gained by 16-bit products.
    max_stacked_bytes: int  # Stacking an item saves a launch, and pays off up to about this size.


CPU = Platform(products.gram_on_cpu, widens_factors=True, max_stacked_bytes=2**17)
GPU = Platform(products.gram_on_gpu, widens_factors=False, max_stacked_bytes=2**23)


def on_platform(
    function: Callable[[Platform, Sequence[Gradients]], Result],
    gradients: Sequence[Gradients],
    dtype: Any,
) -> Result:
    """`function(platform, gradients)` for the platform that the program is compiled for."""

    def widen(x: jax.Array) -> jax.Array:
        return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def run(platform: Platform) -> Result:
        if not platform.widens_factors:
            return function(platform, gradients)
        return function(platform, jax.tree.map(widen, Shared.of(gradients)).tree())

    return lax.platform_dependent(cpu=lambda: run(CPU), default=lambda: run(GPU))
