"""Traces the caller's loss on one example, and warns of what looks like a mistake in it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._clipping import manual
from jaxattn._clipping.inputs import arguments, modules, parameters, pitfalls
from jaxattn._clipping.inputs.batches import Batch
from jaxattn._clipping.inputs.placement import Placement
from jaxattn._clipping.jaxpr import tracing
from jaxattn._clipping.jaxpr.tracing import Gradient
from jaxattn._core.varying import vary, varying_axes

Arrays = list[jax.Array]


class Traced(NamedTuple):
    """The gradient for one example, and its arguments for all examples."""

    gradient: Gradient
    placement: Placement
    consts: Arrays
    weights: Arrays
    examples: Arrays


class Objective:
    """The checked arguments that `clipped_grad_sum` and `factored_grads` share."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        batch: Any,
        key: Any,
        has_aux: bool,
        wrt: Any,
    ) -> None:
        self.skeleton, self._weights, self._leaves = parameters.split(params, wrt)
        self.batch, self._loss_fn, self._has_aux = Batch(batch), loss_fn, has_aux
        self._keys, self._messages = [], list[str]()
        if key is not None:
            arguments.check_key(key)
            axes = varying_axes(self.batch.arrays)
            self._keys.append(manual.example_keys(key, self.batch.size, axes))

    def trace(self, *others: Any, data: Sequence[Any] = (), stacklevel: int = 2) -> Traced:
        """Traces one example's gradient, and warns of likely mistakes in the loss.

        `others` are the program's other arguments, which may be traced or vary over devices. `data`
        holds the arrays that the batch was drawn from, which the loss must not close over.
        """
        try:
            traced = self._trace(self._loss, [], others)
        except Exception:
            if not (self.batch.columns and self.batch.size):
                raise
            traced = None  # If the lists were not the cause, the error comes again.
        if traced is None or self.batch.was_read:
            self._messages.clear()
            traced = self._trace_each_kind(others)
        manual.refuse_collectives(traced.gradient.jaxpr)
        reads = traced.gradient.reads
        data_inputs = slice(-len(traced.examples), -len(self._keys) or None)
        given = [*self.batch.given, *data]
        self._messages += pitfalls.check_reads(reads, traced.consts, given, data_inputs)
        self._messages += [
            f"{name} is taken for a list of fields, each with a leading example axis, but could "
            "also hold one array per example; use a tuple or a dict for fields, and pad and stack "
            "the examples' arrays"
            for name in self.batch.ambiguous
        ]
        for message in dict.fromkeys(self._messages):
            warnings.warn(message, stacklevel=stacklevel + 1)
        return traced

    def _trace_each_kind(self, others: Any) -> Traced:
        """Traces a loss that reads a column's Python values, with one branch per distinct row."""
        rows, kinds = self.batch.kinds()
        branches = [functools.partial(self._loss, row=row) for row in rows]
        if len(rows) == 1:
            return self._trace(branches[0], [], others)
        self._messages.append(
            f"loss_fn needs the Python values in {' or '.join(self.batch.columns.values())}, so "
            f"it runs {len(rows)} times for each example, and holds every example's whole "
            "gradient. Put what it reads into an array, such as an index for each string"
        )

        def loss(weights: Arrays, example: Arrays) -> Any:
            return lax.switch(example[0], branches, weights, example[1:])

        return self._trace(loss, [jnp.asarray(kinds)], others)

    def _trace(self, loss: Callable[..., Any], first: Arrays, others: Any) -> Traced:
        inputs = self._weights, [*first, *self.batch.arrays, *self._keys]
        weights, examples = vary(inputs, varying_axes([inputs, others]))
        placement = Placement.of(weights, examples)
        with placement.context():
            gradient, consts = tracing.trace(
                loss,
                [placement.loss_type(x, x.shape, placement.shared_spec(x)) for x in weights],
                [
                    placement.loss_type(x, x.shape[1:], P(*placement.batch_spec(x)[1:]))
                    for x in examples
                ],
                is_eager=tracing.is_concrete([inputs, others]),
            )
        return Traced(gradient, placement, consts, weights, examples)

    def _loss(self, weights: Arrays, example: Arrays, row: int | None = None) -> tuple[Any, Any]:
        """The loss and its `aux`. `example` is one slice of each array, and then the key."""
        count = len(self.batch.arrays)
        params, one = (
            self.skeleton.fill(weights, self._leaves),
            self.batch.one(example[:count], row),
        )
        with (
            modules.watching_state(params, self._messages),
            pitfalls.watching_generators(self._loss_fn, self._messages),
        ):
            result = self._loss_fn(params, one, *example[count:])
        if not self._has_aux:
            if isinstance(result, tuple) and len(result) == 2:
                raise TypeError("loss_fn must return a scalar, got a pair: pass has_aux=True")
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            shapes = jax.tree.map(jnp.shape, result)
            raise TypeError(f"with has_aux, loss_fn must return (loss, aux), got shapes {shapes}")
        return result[0], result[1]
