"""A whole batch's clipped sum: traces the loss once, and then runs each microbatch."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn._clipping.factors.products import sum_dtype
from jaxattn._clipping.inputs import arguments
from jaxattn._clipping.inputs.objective import Arrays, Objective, Traced
from jaxattn.dp import _noise
from jaxattn.dp._batches import Batch, Microbatch
from jaxattn.dp._bounds import StepClipping
from jaxattn.dp._devices import Devices
from jaxattn.dp._microbatch import Program, Rows, Shared, Sums


class Loss(NamedTuple):
    """The arguments of `noisy_grads`."""

    loss_fn: Callable[..., Any]
    params: Any
    has_aux: bool
    wrt: Any
    key: jax.Array | None

    def with_key_if_required(self) -> "Loss":
        """Supplies a key if the loss requires a third argument and the user passed no `key`."""
        if self.key is not None:
            arguments.check_key(self.key)
            return self
        if _accepts(self.loss_fn, 2) or not _accepts(self.loss_fn, 3):
            return self
        return self._replace(key=jax.random.key(0))


class ClippedBatch:
    """Sums the clipped gradients of one batch.

    The loss is traced in every step, because nothing else shows whether its closure has changed.
    """

    def __init__(self, loss: Loss, batch: Batch, devices: Devices, size: int, data: Any) -> None:
        self._batch, self._devices, self._parts = batch, devices, batch.microbatches(size)
        self._key = None if loss.key is None else devices.replicate(loss.key)
        self._traced: dict[int, Traced] = {}  # One for each shape of example.
        for stack_index, part in {part.stack: part for part in self._parts}.items():
            examples = batch.stacks[stack_index].structure.unflatten(self._examples(part))
            objective = Objective(
                loss.loss_fn, loss.params, examples, self._key, loss.has_aux, loss.wrt
            )
            traced = objective.trace(data=data, stacklevel=3)
            self._traced[stack_index] = traced._replace(
                consts=[*map(devices.replicate, traced.consts)]
            )
        self._require_equal_aux_shapes()
        self.skeleton, self.given_weights = objective.skeleton, traced.weights
        self._weights = [devices.replicate(x) for x in traced.weights]
        self.specs = {
            name: _noise.Spec(x.shape, np.dtype(sum_dtype(x)), x.sharding if x.committed else None)
            for name, x in zip(self.skeleton.names, self._weights, strict=True)
        }

    def run(self, clipping: StepClipping, secret: np.ndarray) -> tuple[Sums, Any]:
        """Returns the sums, and the real examples' `aux`. `secret` seeds the examples' keys."""
        specs, devices = list(self.specs.values()), self._devices
        by_group = self._batch.group_sizes is not None
        options = clipping.rule, clipping.grouping, tuple(x.sharding for x in specs), devices.shared
        programs = {
            number: Program(x.gradient, x.gradient.fingerprint, x.placement, *options, by_group)
            for number, x in self._traced.items()
        }
        compiled = {number: program.compiled() for number, program in programs.items()}
        with jax.set_mesh(None):
            sums = Sums(
                list(map(_noise.zeros, specs)),
                list(map(_noise.zeros, specs)) if by_group else [],
                _noise.zeros(_noise.Spec((), np.dtype(np.float32), devices.shared)),
            )
        bounds, auxes = np.array(clipping.bounds), []
        for part in self._parts:
            consts = self._traced[part.stack].consts
            shared = Shared(consts, self._weights, bounds, self._key, secret)
            items = self._batch.items[self._positions(part)].astype(np.uint32)
            flags = devices.shard_examples(items), devices.shard_examples(part.is_real)
            rows = Rows(self._examples(part), *flags, 1 / part.group_size, part.ends_group)
            sums, aux = compiled[part.stack](sums, shared, rows)
            auxes.append(aux)
        return sums, self._stack_aux(auxes)

    def _examples(self, part: Microbatch) -> Arrays:
        arrays = self._batch.stacks[part.stack].arrays
        return [self._devices.shard_examples(x[part.rows]) for x in arrays]

    def _positions(self, part: Microbatch) -> np.ndarray:
        return self._batch.stacks[part.stack].positions[part.rows]

    def _require_equal_aux_shapes(self) -> None:
        gradients = [x.gradient for x in self._traced.values()]
        if len({(x.aux, *(leaf.shape for leaf in x.results[1:])) for x in gradients}) > 1:
            raise ValueError(
                "aux has different shapes for examples of different shapes, so it cannot be "
                "stacked: reduce it in loss_fn, for instance to a sum over the tokens"
            )

    def _stack_aux(self, auxes: list[Arrays]) -> Any:
        """Stacks the `aux` on the host. On a device, each new batch size would compile again."""
        structure = next(iter(self._traced.values())).gradient.aux
        real = np.flatnonzero(np.concatenate([part.is_real for part in self._parts]))
        order = real[np.argsort(np.concatenate([*map(self._positions, self._parts)])[real])]
        leaves = zip(*jax.device_get(auxes), strict=True)
        return structure.unflatten(np.concatenate(parts)[order] for parts in leaves)


def _accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True
