"""Cuts a batch into examples, and puts them back into the batch's structure for the loss."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_bridge._compat import pytree
from torch_bridge._per_sample.batch import nests, sparse
from torch_bridge._per_sample.batch.example_axis import ExampleAxis, check_leaf
from torch_bridge._per_sample.fallback import NeedsLoopError

# Some of a batch's examples. Either kind can index a tensor.
Rows = slice | list[int]


def indices_of(rows: Rows) -> list[int]:
    return list(range(rows.start, rows.stop)) if isinstance(rows, slice) else rows


class Examples:
    """A flattened batch, from which any examples can be taken in the batch's own structure.

    vmap maps its tensors. It cannot map per-example lists and NumPy arrays, which we call host
    data, so a loss that reads those falls back to the loop.
    """

    def __init__(self, batch: Any) -> None:
        batch = nests.opened(batch)
        axis = ExampleAxis(batch)
        self.count, self.ambiguous_lists = axis.count, axis.ambiguous
        leaves, self._structure = pytree.tree_flatten_with_path(
            batch, is_leaf=lambda x: id(x) in axis.lists
        )
        self._leaves = [x for _, x in leaves]
        self.host_data: dict[int, str] = {}  # The name of each such leaf, by its position.
        for position, (path, x) in enumerate(leaves):
            name = f"batch{pytree.keystr(path)}"
            if id(x) in axis.lists or isinstance(x, np.ndarray):
                self.host_data[position] = name
            else:
                check_leaf(x, name)
        self.given = [x for x in self._leaves if isinstance(x, torch.Tensor)]
        tensors = [x.detach() for x in self.given]
        self._sources = [x if x.layout == torch.strided else sparse.Source(x) for x in tensors]

    def tensors(self, rows: Rows) -> list[torch.Tensor | sparse.Part]:
        """Returns copies, because a loss may change its input and then be run again."""
        return [
            x[rows].clone() if isinstance(x, torch.Tensor) else x.part(rows) for x in self._sources
        ]

    @property
    def has_sparse_tensors(self) -> bool:
        return any(isinstance(x, sparse.Source) for x in self._sources)

    def plain_values(self) -> list[Any]:
        """Returns the numbers, strings and the like, which every example gets as they are."""
        leaves = (x for i, x in enumerate(self._leaves) if i not in self.host_data)
        return [x for x in leaves if not isinstance(x, torch.Tensor)]

    def form(self) -> tuple[Any, ...]:
        """Returns a key that is equal for batches with the same structure and leaf types."""
        return str(self._structure), *map(type, self._leaves)

    def with_tensors(self, tensors: list[torch.Tensor]) -> "Examples":
        """Returns a batch of this form, for `mapped`, whose examples are those of `tensors`."""
        other = object.__new__(Examples)
        vars(other).update(vars(self), _sources=tensors, count=len(tensors[0]))
        return other

    def one_example(self, tensors: list[torch.Tensor], row: int) -> Any:
        """Returns a batch of `tensors`, and of copies of that example's host data."""

        def own(position: int) -> Any:
            return pytree.tree_map(_copy_of, self._leaves[position][row : row + 1])

        return self._as_batch(tensors, own)

    def mapped(self, tensors: list[torch.Tensor], refuse: Callable[[NeedsLoopError], None]) -> Any:
        """Returns a batch of `tensors`, whose host data calls `refuse` if the loss reads it."""

        def placeholder(position: int) -> Any:
            reason = (
                f"it reads {self.host_data[position]}, which vmap cannot map; put what the loss "
                "needs into a tensor"
            )
            return Placeholder(type(self._leaves[position]), lambda: refuse(NeedsLoopError(reason)))

        return self._as_batch(tensors, placeholder)

    def _as_batch(self, tensors: list[torch.Tensor], host_data_at: Callable[[int], Any]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        for position in self.host_data:
            leaves[position] = host_data_at(position)
        return pytree.tree_unflatten(leaves, self._structure)


class Selection(Examples):
    """A view of a batch in which each of `groups` counts as one example, and is passed whole."""

    def __init__(self, examples: Examples, groups: list[list[int]]) -> None:
        vars(self).update(vars(examples))
        self._all, self._groups, self.count = examples, groups, len(groups)

    def tensors(self, rows: Rows) -> list[torch.Tensor | sparse.Part]:
        return self._all.tensors([row for i in indices_of(rows) for row in self._groups[i]])

    def one_example(self, tensors: list[torch.Tensor], row: int) -> Any:
        def own(position: int) -> Any:
            items, rows = self._leaves[position], self._groups[row]
            if isinstance(items, np.ndarray):
                return items[rows]
            return pytree.tree_map(_copy_of, type(items)(items[i] for i in rows))

        return self._as_batch(tensors, own)


def _copy_of(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.detach().clone()
    return copy.copy(x) if isinstance(x, np.ndarray | set | bytearray) else x


class Placeholder:
    """Stands for one example's list or array under vmap. Only its type and length can be read."""

    def __init__(self, kind: type, refuse: Callable[[], None]) -> None:
        self._kind, self._refuse = kind, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind  # `isinstance` reads this.

    def __len__(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._kind, name):
            self._refuse()
        raise AttributeError(name)

    def read(self, *args: Any) -> Any:
        self._refuse()

    __getitem__ = __iter__ = __contains__ = __eq__ = __ne__ = __repr__ = __bool__ = read
    __add__ = __radd__ = __mul__ = __rmul__ = __reduce_ex__ = __int__ = __float__ = read
    __hash__ = object.__hash__
