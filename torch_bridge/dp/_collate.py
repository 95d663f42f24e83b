"""Collation of what `default_collate` cannot take: no examples, and sparse ones."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate


class Collate:
    def __init__(self, collate_fn: Any, dataset: Any) -> None:
        self._collate = _with_sparse_rows if collate_fn is default_collate else collate_fn
        self._dataset = dataset

    def __call__(self, examples: Any) -> Any:
        if len(examples):
            return self._collate(examples)
        several = getattr(self._dataset, "__getitems__", None)
        return _emptied(self._collate(several([0]) if several else [self._dataset[0]]))


def _with_sparse_rows(examples: list[Any]) -> Any:
    rules = collate.default_collate_fn_map | {torch.Tensor: _stack}
    return collate.collate(examples, collate_fn_map=rules)


def _stack(tensors: list[torch.Tensor], **options: Any) -> torch.Tensor:
    first = tensors[0]
    if first.layout == torch.strided:
        return collate.collate_tensor_fn(tensors, **options)
    is_a_row = first.layout != torch.sparse_coo and first.shape[:-1] == (1,)  # CSR has no vectors.
    return (torch.cat if is_a_row else torch.stack)([x.to_sparse_coo() for x in tensors])


def _emptied(batch: Any) -> Any:
    """A batch of one example, without it."""
    if isinstance(batch, torch.Tensor):
        if not batch.ndim:
            return batch
        return batch[:0].clone() if batch.layout == torch.strided else _no_sparse_rows(batch)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({name: _emptied(x) for name, x in batch.items()})
        return result
    if isinstance(batch, tuple | list):
        if len(batch) == 1 and isinstance(batch[0], str | bytes | int | float):
            return batch[:0]
        items = [_emptied(x) for x in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if batch is None or isinstance(batch, bool):
        return batch
    if getattr(batch, "ndim", 0):
        return batch[:0]
    raise TypeError(f"cannot make an empty batch with a {type(batch).__name__} in it")


def _no_sparse_rows(batch: torch.Tensor) -> torch.Tensor:
    nothing = torch.zeros(0, dtype=torch.long, device=batch.device)
    return batch.to_sparse_coo().index_select(0, nothing)
