"""Runs the GPU's branch of the clipping code on the CPU, with a model of a GPU's rounding."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping import program
from jaxattn._clipping.factors import platforms, products

BLOCK = 8  # Terms that an A100's tensor core adds at once. Later ones add more, and keep more bits.


@contextlib.contextmanager
def patched(module, name, value):
    """Forgets what was traced before and meanwhile."""

    def forget():
        jax.clear_caches()
        program._compiled.cache_clear()

    forget()
    try:
        with mock.patch.object(module, name, value):
            yield
    finally:
        forget()


def gpu_branch():
    return patched(platforms, "CPU", platforms.GPU)


def gpu_rounding():
    return patched(products, "multiply", multiply)


def multiply(x, y, contracted, batch):
    """16-bit products truncate their sums. Others add term by term, as a GPU's threads do."""
    if batch:
        inner = tuple(axis - 1 for axis in batch[1:])
        return jax.vmap(lambda x, y: multiply(x, y, contracted - 1, inner))(x, y)
    size, add = (BLOCK, add_truncated) if x.dtype.itemsize == 2 else (1, lambda s, xs: s + xs[0])

    def blocks(z):
        z = jnp.moveaxis(z, contracted, 0).astype(products.sum_dtype(z))
        return jnp.pad(z, [(0, -len(z) % size), (0, 0)]).reshape(-1, size, z.shape[1])

    def step(total, block):
        return add(total, [a[:, None] * b[None] for a, b in zip(*block, strict=True)]), None

    x, y = blocks(x), blocks(y)
    return lax.scan(step, jnp.zeros((x.shape[2], y.shape[2]), x.dtype), (x, y))[0]


def add_truncated(total, terms):
    """Aligns all to 25 bits of the largest, adds them exactly, and keeps 24 bits of the sum."""
    terms = [total, *terms]
    largest = functools.reduce(jnp.maximum, map(abs, terms))
    unit = jnp.maximum((largest.view(jnp.int32) & 0x7F800000).view(jnp.float32) / 2**24, 2.0**-126)
    exact = sum((x / unit).astype(jnp.int32) for x in terms)
    dropped = jnp.maximum(0, 8 - lax.clz(abs(exact)))
    kept = (jnp.sign(exact) * (abs(exact) >> dropped << dropped)).astype(jnp.float32)
    return jnp.where(jnp.isfinite(sum(terms)), kept * unit, sum(terms))
