"""Discards what a forward pass stores in a model's buffers and attributes.

Otherwise it would reach later examples, and be released with the weights, without noise.
"""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torch_bridge._compat.modules import own_buffers


class ModelState:
    """A snapshot of the modules' attributes, and of the dicts, lists, sets and deques among them.

    A model has thousands of these, so they are walked by built-in iterators and compared at once.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._classes = modules, list(map(type, modules))
        attributes = list(map(vars, modules))
        self._values = list(itertools.chain.from_iterable(map(dict.values, attributes)))
        self._kinds = set(map(type, self._values))
        containers = attributes + self.attributes_of_type((dict, list, set, collections.deque))
        self._empty = list(itertools.filterfalse(None, containers))
        self._dicts = [x for x in filter(None, containers) if isinstance(x, dict)]
        self._filled = self._dicts + [
            x for x in filter(None, containers) if not isinstance(x, dict)
        ]
        self._sizes, self._contents = list(map(len, self._filled)), self._read_contents()

        holders: list[Any] = list(filter(len, map(own_buffers, modules)))
        if self.attributes_of_type(torch.Tensor):
            holders += attributes
        self._tensors = [
            (holder, name, x)
            for holder in holders
            for name, x in holder.items()
            if isinstance(x, torch.Tensor) and not x.requires_grad
        ]

    def attributes_of_type(self, wanted: type | tuple[type, ...]) -> list[Any]:
        return _of_type(self._values, self._kinds, wanted)

    def all_tensors(self) -> list[torch.Tensor]:
        """Parameters and buffers, and the tensors among the attributes or in their containers."""
        contents = self._contents[len(self._values) :]  # It begins with the attributes' names.
        return _of_type(contents, set(map(type, contents)), torch.Tensor)

    def lend_copies(self) -> None:
        """Replaces the buffers and other tensors by copies, until `restore`."""
        copies = {id(x): x for _, _, x in self._tensors}
        copies = {key: x.clone() for key, x in copies.items()}
        for holder, name, x in self._tensors:
            holder[name] = copies[id(x)]

    def restore(self) -> None:
        for holder, name, x in self._tensors:
            holder[name] = x
        for container in filter(None, self._empty):
            _refill(container, ())
        if list(map(type, self._modules)) != self._classes:  # As by a parametrisation.
            for module, kind in zip(self._modules, self._classes, strict=True):
                object.__setattr__(module, "__class__", kind)
        same_sizes = list(map(len, self._filled)) == self._sizes
        if not same_sizes or not _same_objects(self._read_contents(), self._contents):
            self._refill_changed()

    def _read_contents(self) -> list[Any]:
        """Returns all containers' keys or items, followed by the dicts' values."""
        values = map(operator.methodcaller("values"), self._dicts)
        return list(itertools.chain.from_iterable(itertools.chain(self._filled, values)))

    def _refill_changed(self) -> None:
        start, values_start = 0, sum(self._sizes)
        for container, size in zip(self._filled, self._sizes, strict=True):
            items = self._contents[start : start + size]
            is_same = len(container) == size and _same_objects(container, items)
            if isinstance(container, dict):
                values = self._contents[values_start + start : values_start + start + size]
                is_same = is_same and _same_objects(container.values(), values)
                items = list(zip(items, values, strict=True))
            if not is_same:
                _refill(container, items)
            start += size


def _of_type(values: list[Any], kinds: set[type], wanted: type | tuple[type, ...]) -> list[Any]:
    """`kinds` has the types of `values`. Testing those is faster than testing each value."""
    kinds = {kind for kind in kinds if issubclass(kind, wanted)}
    is_wanted = map(kinds.__contains__, map(type, values))
    return list(itertools.compress(values, is_wanted)) if kinds else []


def _same_objects(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(map(operator.is_, first, second))


def _refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:  # A Counter's `update` would count the pairs.
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
