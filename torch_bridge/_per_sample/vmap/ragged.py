"""Tensors whose shape differs between examples, such as `logits[mask]`.

Only the operations on such a tensor run in a loop. Once the shapes agree again, as after a mean,
the result is stacked and vmap goes on. If the loss needs the shape itself, as a layer does, the
microbatch is split into groups of one shape.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch

from torch_bridge._compat import functorch, pytree
from torch_bridge._compat.tensors import storage_of, version_of, without_data
from torch_bridge._per_sample.fallback import DATA_DEPENDENT_SHAPE, runs_users_code
from torch_bridge._per_sample.guards.watch import DESCRIBING
from torch_bridge._per_sample.vmap.agreement import Agreement
from torch_bridge._per_sample.vmap.scratch import writes_in_place

_T: Any = torch.Tensor
_ANSWERING = DESCRIBING | {_T.requires_grad.__get__, _T.is_complex}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "bincount"}


class Ragged(torch.Tensor):
    """Holds one tensor for each example. Its own shape is never shown."""

    is_ragged = True
    pieces: Sequence[torch.Tensor]
    agreement: weakref.ref[Agreement]

    @staticmethod
    def __new__(cls, agreement: Agreement, pieces: Sequence[torch.Tensor]) -> "Ragged":
        like = pieces[0]
        self = without_data(cls, like.shape, like.dtype, like.device)
        # A checkpoint may hold this tensor, and a cycle through the graph is never collected.
        self.pieces, self.agreement = pieces, weakref.ref(agreement)
        return self

    def split_microbatch(self) -> NoReturn:
        cast(Agreement, self.agreement()).split(
            [x.shape for x in self.pieces], DATA_DEPENDENT_SHAPE
        )

    @classmethod
    @runs_users_code
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = _first_ragged((args, kwargs)), kwargs or {}
        if writes_in_place(func) or kwargs.get("inplace") or "out" in kwargs:
            first.split_microbatch()
        agreement = cast(Agreement, first.agreement())
        if sources := _deciding_the_shape(func, args, kwargs):
            agreement.require_not_random(sources)
        return for_each_example(agreement, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        _first_ragged((args, kwargs)).split_microbatch()


@runs_users_code
def for_each_example(agreement: Agreement, func: Any, args: Any, kwargs: Any) -> Any:
    """Runs one call in a loop over the examples, and joins its results."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    ragged = [x for x in leaves if isinstance(x, Ragged)]

    def give_up(keys: Sequence[Any] = ()) -> NoReturn:
        if ragged:
            ragged[0].split_microbatch()
        agreement.split(keys or [None], DATA_DEPENDENT_SHAPE)

    columns = [_by_example(agreement, x) for x in leaves]
    inputs = [column[0] for column in columns if isinstance(column[0], torch.Tensor)]
    versions, results = [version_of(x) for x in inputs], []
    for own in zip(*columns, strict=True):
        args, kwargs = pytree.tree_unflatten(own, structure)
        results.append(functorch.outside_vmap(functools.partial(func, *args, **kwargs)))
        if versions != [version_of(x) for x in inputs]:
            give_up()

    facts = [repr(pytree.tree_map_only(torch.Tensor, _T.dim, x)) for x in results]
    if len(set(facts)) > 1:
        give_up(facts)
    storages = set(map(storage_of, inputs))

    def join(*values: Any) -> Any:
        if not isinstance(values[0], torch.Tensor):
            if ragged and func not in _ANSWERING:  # The values may be random; the shapes are not.
                give_up()
            return values[0]
        if len({x.shape for x in values}) > 1:
            return Ragged(agreement, values)
        if storage_of(values[0]) in storages:  # Stacking would turn a view into a copy.
            give_up()
        return functorch.wrap_innermost(torch.stack(values))

    return pytree.tree_map(join, *results)


def _deciding_the_shape(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """Returns the operands on whose values the shape of the call's result depends."""
    name, operands = getattr(func, "__name__", ""), pytree.tree_leaves((args, kwargs))
    if name in _SHAPED_BY_VALUES or (name == "where" and len(operands) == 1):
        return operands
    if name == "one_hot" and operands[1:] in ([], [-1]):
        return operands
    others = [x for x in operands[1:] if isinstance(x, torch.Tensor)]
    if name == "repeat_interleave":
        return others if operands[1:] else operands
    if name in ("__getitem__", "masked_select"):
        return [x for x in others if x.dtype is torch.bool]
    # An integer without axes may be a size, as in topk.
    return [x for x in others if functorch.is_mapped(x) and not (x.ndim or x.is_floating_point())]


def _by_example(agreement: Agreement, x: Any) -> Sequence[Any]:
    if isinstance(x, Ragged):
        return x.pieces
    if functorch.is_mapped(x):
        return agreement.layers.of_all_examples(x).unbind()
    return [x] * agreement.count


def _first_ragged(arguments: Any) -> Ragged:
    return next(x for x in pytree.tree_leaves(arguments) if isinstance(x, Ragged))
