"""Finds how many examples a batch has, and which of its lists have one item per example.

A list may also hold the batch's fields, as `[inputs, labels]` does. Sizes tell the two apart.
"""

import numbers
from typing import Any

import numpy as np
import torch

from torch_bridge._compat import pytree
from torch_bridge._per_sample.batch import advice

_CONSTANTS = (type(None), str, bytes, numbers.Number, np.generic, torch.dtype, torch.device)


class ExampleAxis:
    """Where the examples are in a batch.

    Attributes:
        count: The number of examples.
        lists: The ids of the lists and tuples that have one item per example.
        ambiguous: The names of the lists of tensors that fit both readings. They count as fields.
    """

    def __init__(self, batch: Any) -> None:
        self.lists, self.ambiguous = set[int](), list[str]()
        is_list = _is_list(batch) and any(map(_is_array, pytree.tree_leaves(batch)))
        counts = _counts_as_fields(batch) if is_list else _possible_counts(batch)
        if counts is not None and not counts and is_list and not any(map(_is_array, batch)):
            counts = [len(batch)]  # The examples were not collated.
        if not counts:
            raise _refusal(batch)
        self._counts, self.count = counts, counts[0]
        self._classify(batch, "batch")

    def _classify(self, node: Any, name: str) -> None:
        if _is_list(node) and self._has_one_item_per_example(node, name):
            self.lists.add(id(node))
            return
        for key, child in _children(node):
            self._classify(child, name + key)

    def _has_one_item_per_example(self, items: Any, name: str) -> bool:
        as_fields = _counts_as_fields(items)
        if as_fields is None or self.count not in as_fields:
            return len(items) == self.count
        if name == "batch" or len(items) == 1 or len(items) not in self._counts:
            return False
        if any(map(_is_array, pytree.tree_leaves(items))):
            kinds = {tuple(map(_kind_of, pytree.tree_leaves(x))) for x in items if x is not None}
            if len(kinds) == 1 and type(items) is list:
                self.ambiguous.append(name)
            return False
        if type(items) is list and all(type(x) is list for x in items):
            return True
        # `default_collate` transposes the examples' lists of strings into such tuples.
        raise ValueError(
            f"cannot tell which axis of {name} is the examples'; make it a list of lists, with one "
            "for each example, or a dict of fields"
        )


def _possible_counts(node: Any) -> list[int] | None:
    """The numbers of examples that `node` could hold, the likeliest first. None allows any."""
    if _is_array(node):
        return list(node.shape[:1])
    counts = _counts_as_fields(node)
    if not _is_list(node) or (counts is None and all(_is_flag(x) for x in node)):
        return counts
    return [*(counts or ()), len(node)]


def _counts_as_fields(node: Any) -> list[int] | None:
    """The numbers of examples on which the children of `node` agree."""
    if _is_list(node) and _holds_records(node):
        return []
    by_child = [_possible_counts(child) for _, child in _children(node)]
    # A tensor's size is certain, so it comes before the guesses at a list's meaning.
    limits = sorted((counts for counts in by_child if counts is not None), key=len)
    return [n for n in limits[0] if all(n in x for x in limits)] if limits else None


def _holds_records(items: Any) -> bool:
    """Whether the items look like uncollated examples: like-keyed dicts with a scalar or string."""
    if len(items) < 2 or not all(
        isinstance(x, dict) and x.keys() == items[0].keys() for x in items
    ):
        return False
    return any(isinstance(x, _CONSTANTS) and not _is_flag(x) for x in items[0].values())


def check_leaf(x: Any, name: str) -> None:
    """Raises for a leaf that can neither be split into examples nor be taken for a constant."""
    is_nested = isinstance(x, torch.Tensor) and x.is_nested
    if is_nested or not (_is_array(x) or isinstance(x, _CONSTANTS)):
        kind = "a nested tensor" if is_nested else type(x).__name__
        raise TypeError(
            f"{name} would reach every example whole; it must be a tensor, an array, a list with "
            f"one item per example, a number, a string or None, got {kind}"
            + advice.for_an_object(x)
        )


def _refusal(batch: Any) -> ValueError:
    def is_leaf(x: Any) -> bool:
        return _is_list(x) and x is not batch and not _counts_as_fields(x)

    shapes, lists = {}, set()
    for path, x in pytree.tree_leaves_with_path(batch, is_leaf=is_leaf):
        name = f"batch{pytree.keystr(path)}"
        if not _is_list(x):
            check_leaf(x, name)
        if _is_array(x) or _is_list(x):
            shapes[name] = tuple(x.shape) if _is_array(x) else (len(x),)
        if _is_list(x):
            lists.add(name)
    return ValueError(
        f"batch's tensors and lists must share a leading example axis, got {shapes}; "
        + advice.for_shapes(shapes, lists)
    )


def _children(node: Any) -> list[tuple[str, Any]]:
    if _is_array(node) or isinstance(node, _CONSTANTS):
        return []
    children = pytree.tree_leaves_with_path(node, is_leaf=lambda x: x is not node)
    return [(pytree.keystr(path), x) for path, x in children if path]


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or (isinstance(x, torch.Tensor) and not x.is_nested)


def _is_list(x: Any) -> bool:
    return type(x) is list or type(x) is tuple  # A named tuple holds fields.


def _is_flag(x: Any) -> bool:
    return x is None or isinstance(x, bool)


def _kind_of(x: Any) -> Any:
    return (x.dtype, x.ndim) if _is_array(x) else type(x)
