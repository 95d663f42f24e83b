"""The exact path: materialises an example's gradient if its ghost norm is too inexact to use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors.gradients import (
    Dense,
    Gradients,
    keep,
    map_examples,
    over_groups,
    weighted_sum,
)
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.stacking import Stacks

State = TypeVar("State")


class Formed(NamedTuple):
    """One example's materialised gradient. Its norms are `units * lengths`, both `[norms]`."""

    stacks: list[jax.Array]  # As `Stacks.map` gives them.
    units: jax.Array  # The largest magnitude. Dividing by it keeps the squares in range.
    lengths: jax.Array  # The norms after that division.


def for_each_pending(
    visit: Callable[[State, jax.Array, Formed], State],
    state: State,
    is_pending: jax.Array,
    gradients: Sequence[Gradients],
    stacks: Stacks,
    grouping: Grouping,
    dtype: jnp.dtype,
) -> State:
    """Materialises the gradient of each example in `is_pending`, one at a time.

    Each updates the state by `visit(state, is_this_example, formed)`, where `is_this_example` is a
    one-hot mask over the batch.
    """

    def step(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        state, is_pending = carry
        # For a single example, the comparison alone would be a constant.
        is_next = is_pending & (jnp.arange(len(is_pending)) == jnp.argmax(is_pending))
        formed = _form(gradients, is_next, stacks, dtype)
        return visit(state, is_next, _measure(formed, stacks, grouping)), is_pending & ~is_next

    return lax.while_loop(lambda carry: carry[1].any(), step, (state, is_pending))[0]


def by_stack(values: jax.Array, stacks: Stacks, grouping: Grouping) -> list[jax.Array]:
    """Turns one value for each norm into a vector for each stack, with one value per parameter."""
    return [values[jnp.array(grouping.select(places).places)] for places in stacks.members]


def along_stack(values: jax.Array, stack: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values, stack.shape, [0])


def total_norm(norms: jax.Array) -> jax.Array:
    """Returns the L2 norm of a vector of norms, even if their squares overflow or underflow."""
    if len(norms) == 1:
        return norms[0]
    unit = _as_unit(norms.max())
    return unit * jnp.sqrt(jnp.square(norms / unit).sum())


def _form(
    gradients: Sequence[Gradients], is_next: jax.Array, stacks: Stacks, dtype: jnp.dtype
) -> list[jax.Array]:
    def pick(x: jax.Array, axis: int) -> jax.Array:
        # Indexing would all-gather a sharded batch. A masked sum communicates only one example.
        return keep(x, axis, is_next).sum(axis, x.dtype, keepdims=True)

    def form(example: Gradients) -> jax.Array:
        if isinstance(example, Dense):  # With `one`, XLA would store two scaled copies.
            return weighted_sum(example, jnp.ones(1, dtype))
        # The norm and the sum must read identical bits, so XLA must not compute the product twice.
        return lax.optimization_barrier(weighted_sum(example, one))

    if len(is_next) > 1:
        gradients = [map_examples(pick, g) for g in gradients]
    one = is_next.any().astype(dtype)[None]  # Not a constant, or XLA would hoist the products.
    return stacks.map(form, gradients)


def _measure(formed: list[jax.Array], stacks: Stacks, grouping: Grouping) -> Formed:
    in_order = grouping.select(stacks.order)
    largest = jnp.concatenate([jnp.abs(x).max(range(1, x.ndim)) for x in formed])
    units = _as_unit(in_order.reduce(largest, jnp.max))
    squares = list(map(_squared_lengths, formed, by_stack(units, stacks, grouping)))
    return Formed(formed, units, jnp.sqrt(in_order.reduce(jnp.concatenate(squares))))


def _squared_lengths(stack: jax.Array, units: jax.Array) -> jax.Array:
    def add_up(x: jax.Array, unit: jax.Array) -> jax.Array:
        return jnp.square(x / unit).sum(range(1, x.ndim))

    if len(stack) > 1 or stack.ndim < 4:
        return add_up(stack, along_stack(units, stack))
    # XLA's CPU back end stores the quotient, so the layers of a scan go one at a time.
    return over_groups(lambda x: add_up(x, units[0]), stack[0]).sum(keepdims=True)


def _as_unit(largest: jax.Array) -> jax.Array:
    tiny = jnp.finfo(largest.dtype).tiny
    return jnp.clip(largest, tiny, 1 / tiny)
