"""Collates what `default_collate` cannot take: empty batches, and sparse examples."""

import copy
import numbers
from typing import Any

import torch
from torch.utils.data import default_collate

from torch_bridge._compat import pytree
from torch_bridge._compat.collate import collate
from torch_bridge._per_sample.for_engine import opened

_PROBED_ITEMS = 16
_CONSTANTS = (str, bytes, numbers.Number, torch.Tensor, torch.dtype, torch.device)


class CollatesAlone:
    """Marks a collate function that needs no checks, as it collates each example by itself."""


class Collate:
    """The user's collate function, extended to the empty batches of Poisson sampling."""

    def __init__(self, collate_fn: Any, dataset: Any) -> None:
        self._collate = _with_sparse_rows if collate_fn is default_collate else collate_fn
        self._dataset = dataset

    @property
    def function(self) -> Any:
        return self._collate

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def is_default(self) -> bool:
        return self._collate is _with_sparse_rows

    def __call__(self, examples: Any) -> Any:
        if len(examples):
            return self._collate(examples)
        return _emptied(self._collate(self.fetch([0])))

    def require_order_kept(self) -> None:
        """Raises if the collator sorts its examples, since rows are matched to groups by order."""
        if isinstance(self._collate, CollatesAlone):
            return
        for other in range(1, min(len(self._dataset), _PROBED_ITEMS)):
            if not isinstance(pair := self.fetch([0, other]), list):
                return  # The data set collates by itself.
            one, swapped = (
                _dense_tensors(self._collate(copy.deepcopy(x))) for x in (pair, pair[::-1])
            )
            if all(map(torch.equal, one, swapped)) and any(not x.equal(x.flip(0)) for x in one):
                raise ValueError(
                    "group_by needs a collate_fn that keeps the examples in the order given, but "
                    "this one reorders them, as sorting by length does; pad without sorting"
                )

    def fetch(self, indices: list[int]) -> Any:
        get_items = getattr(self._dataset, "__getitems__", None)
        return get_items(indices) if get_items else [self._dataset[i] for i in indices]


def _dense_tensors(batch: Any) -> list[torch.Tensor]:
    tensors = [x for x in pytree.tree_leaves(opened(batch)) if isinstance(x, torch.Tensor)]
    return [x for x in tensors if x.layout == torch.strided and x.ndim]


def _with_sparse_rows(examples: list[Any]) -> Any:
    return collate(examples, _stack_sparse)


def _stack_sparse(tensors: list[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    is_a_row = first.layout != torch.sparse_coo and first.shape[:-1] == (1,)  # CSR has no vectors.
    return (torch.cat if is_a_row else torch.stack)([x.to_sparse_coo() for x in tensors])


def _emptied(batch: Any) -> Any:
    """Turns a batch of one example into an empty batch with the same structure."""
    return pytree.tree_map(_emptied_leaf, opened(batch), is_leaf=_lists_one_example)


def _lists_one_example(x: Any) -> bool:
    """Tells a list of examples from a list with one field, whose first axis has length 1."""
    if type(x) not in (list, tuple) or len(x) != 1:
        return False
    is_column = type(x[0]) is tuple and len(x[0]) == 1  # How `default_collate` lists strings.
    leaves = pytree.tree_leaves(x)
    return not is_column and not any(getattr(y, "shape", ())[:1] == (1,) for y in leaves)


def _emptied_leaf(x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.ndim:
        return x[:0].clone() if x.layout == torch.strided else _no_sparse_rows(x)
    if isinstance(x, list | tuple) or getattr(x, "ndim", 0) > 0:
        return x[:0]
    if x is None or isinstance(x, _CONSTANTS):
        return x
    raise TypeError(
        f"cannot make an empty batch with a {type(x).__name__} in it, and a Poisson batch may be "
        "empty; let collate_fn return only tensors, arrays, lists, mappings and dataclasses"
    )


def _no_sparse_rows(batch: torch.Tensor) -> torch.Tensor:
    nothing = torch.zeros(0, dtype=torch.long, device=batch.device)
    return batch.to_sparse_coo().index_select(0, nothing)
