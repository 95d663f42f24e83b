"""Collates each example alone, so that no example's row can depend on the other examples.

Rows of equal shapes are then concatenated. Each result, called a stack, is an ordinary batch.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from torch_bridge._compat import pytree, trainers
from torch_bridge._per_sample.for_engine import ExampleAxis, opened
from torch_bridge.dp._mechanisms.rows import select_examples
from torch_bridge.dp._sampling.collate import Collate, CollatesAlone
from torch_bridge.dp._trainer import pairs
from torch_bridge.dp._trainer.padding import Padding

_PLAIN = (type(None), str, bytes, bool, int, float, torch.dtype, torch.device)


class FetchedAlone(Subset[Any]):
    """Fetches each example by itself, because a data set's transform can pad a batch too."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, range(len(dataset)))

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if get_items := getattr(self.dataset, "__getitems__", None):
            return [get_items([i])[0] for i in indices]
        return [self.dataset[i] for i in indices]


class CollateInStacks(CollatesAlone):
    """A collate function that returns a list of stacks.

    The stacks with the largest rows come first. With `keeps_order`, only adjacent rows are stacked.
    """

    def __init__(self, loader: DataLoader[Any], keeps_order: bool, takes_pairs: bool) -> None:
        self._collate, self._dataset = Collate(loader.collate_fn, loader.dataset), loader.dataset
        self._keeps_order, self._takes_pairs = keeps_order, takes_pairs
        self.padding: Padding | None = None

    def __call__(self, examples: list[Any]) -> list[Any]:
        rows = (self.padding(x) if self.padding else x for x in map(self._alone, examples))
        flat = [_flattened(self.as_batch_of_one(x)) for x in rows]
        if self._keeps_order:
            return [_stacked(list(x)) for _, x in itertools.groupby(flat, lambda row: row.kind)]
        by_kind: dict[Hashable, list[_Row]] = {}
        for row in sorted(flat, key=lambda row: -row.size):
            by_kind.setdefault(row.kind, []).append(row)
        return list(map(_stacked, by_kind.values()))

    def first_row(self) -> Any:
        """Returns the data set's first example, collated alone and not yet padded."""
        return self._alone(self._dataset[0])

    def as_batch_of_one(self, row: Any) -> Any:
        return pairs.as_one_row(row) if self._takes_pairs else row

    def _alone(self, example: Any) -> Any:
        row = self._collate([example])
        if not self._takes_pairs and (count := trainers.find_batch_size(row)) != 1:
            raise ValueError(
                f"the data_collator must make one row for each example, but made {count} of one; "
                "use one that does not repeat examples"
            )
        return row


class _Row(NamedTuple):
    """One collated example, flattened as a pytree."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    kind: Hashable  # Rows of one kind can be stacked.
    size: int


def _flattened(row: Any) -> _Row:
    nest = opened(row)
    lists = ExampleAxis(nest).lists
    named, structure = pytree.tree_flatten_with_path(nest, is_leaf=lambda x: id(x) in lists)
    leaves = [x for _, x in named]
    kind = tuple((pytree.keystr(path), _kind_of(x)) for path, x in named)
    return _Row(leaves, structure, kind, sum(math.prod(getattr(x, "shape", ())) for x in leaves))


def _kind_of(x: Any) -> Any:
    """Returns a key that is equal for two fields if they can be concatenated."""
    if isinstance(x, torch.Tensor) and x.layout in (torch.strided, torch.sparse_coo):
        return x.shape, x.dtype, x.layout, x.device
    if isinstance(x, np.ndarray):
        return x.shape, x.dtype
    if isinstance(x, _PLAIN):  # A stack has one such value for all of its rows.
        return type(x), x
    if type(x) in (list, tuple) and isinstance(x[0], _PLAIN):
        return type(x), type(x[0])
    # This row is not stacked: a list of several rows' tensors could be mistaken for their fields.
    return object()


def _stacked(rows: list[_Row]) -> Any:
    def join(column: tuple[Any, ...]) -> Any:
        first = column[0]
        if len(column) == 1 or isinstance(first, _PLAIN):
            return first
        if isinstance(first, torch.Tensor):
            return torch.cat(column)
        if isinstance(first, np.ndarray):
            return np.concatenate(column)
        return type(first)(itertools.chain(*column))

    columns = zip(*(row.leaves for row in rows), strict=True)
    return pytree.tree_unflatten(list(map(join, columns)), rows[0].structure)


class Part(Mapping[str, Any]):
    """The stacks of one gradient accumulation step. A part without examples has one empty stack.

    Trainer treats a part as a batch when it counts tokens, so looking up a field returns the values
    of all stacks as one long row.
    """

    def __init__(self, *stacks: Any) -> None:
        self.stacks = stacks
        self.examples: int = sum(map(trainers.find_batch_size, stacks))

    def __getitem__(self, name: str) -> Any:
        values = [stack[name] for stack in self.stacks if name in stack]
        if len(values) > 1 and all(isinstance(x, torch.Tensor) for x in values):
            return torch.cat([x.flatten() for x in values])[None]
        return self.stacks[0][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stacks[0])

    def __len__(self) -> int:
        return len(self.stacks[0])


def cut_into_parts(stacks: list[Any], count: int, microbatch: int) -> list[Part]:
    """Divides the stacks' microbatches evenly among `count` parts, keeping the rows in order."""
    microbatches = [
        (number, range(size)[start : start + microbatch])
        for number, size in enumerate(map(trainers.find_batch_size, stacks))
        for start in range(0, size, microbatch)
    ]
    ends = [len(microbatches) * i // count for i in range(count + 1)]
    parts = []
    for start, stop in itertools.pairwise(ends):
        runs = itertools.groupby(microbatches[start:stop], lambda x: x[0])
        selected = [
            select_examples(stacks[n], [i for _, rows in run for i in rows]) for n, run in runs
        ]
        parts.append(Part(*selected or [select_examples(stacks[0], [])]))
    return parts


def for_each_stack(training_step: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Makes `training_step` run once for each stack, since overrides expect an ordinary batch."""

    @functools.wraps(training_step)
    def step(model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        stacks = inputs.stacks if isinstance(inputs, Part) else [inputs]
        return torch.stack([training_step(model, x, *args, **kwargs) for x in stacks]).sum(0)

    return step
