"""Checks that an index means the same example on every rank.

Each rank takes its own indices of a batch. If the ranks order the data differently, two of them
can take one example, which then moves the step by twice the clip norm.
"""

import contextlib
import hashlib
import numbers
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torch_bridge.dp._distributed import ranks

_PROBED_ITEMS = 256
_DEPTH = 6  # How deep an item's containers are searched. The limit also ends reference cycles.

Digests = dict[str, bytes]  # By the field's path within an item.


def require_same_examples(dataset: Any, model: torch.nn.Module) -> None:
    """Compares evenly spaced items, a `Subset`'s indices and a `TensorDataset`'s tensors."""
    if ranks.rank_and_count()[1] == 1:
        return
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), _PROBED_ITEMS)).round().tolist()
    once, again = (_probe(dataset, map(int, indices)) for _ in range(2))
    # Augmentation with a generator of its own changes some fields with each fetch.
    changing = {name for name in once.keys() | again.keys() if once.get(name) != again.get(name)}
    by_rank = ranks.gather((once | _order_of(dataset), changing), model)
    changing = changing.union(*(theirs for _, theirs in by_rank))
    comparable = {name for digests, _ in by_rank for name in digests} - changing
    for name in sorted(comparable):
        if len({digests.get(name) for digests, _ in by_rank}) > 1:
            raise ValueError(
                f"every rank needs the same examples in the same order, but {name} differs between "
                "them, so one example could be counted twice in a step. Shuffle or split the data "
                "with a seed that all ranks share, before any seed that depends on the rank"
            )
    if not comparable:
        warnings.warn(
            "cannot check that all ranks hold the examples in the same order, because no field of "
            "an item is the same each time it is read. Epsilon holds only if they do.",
            stacklevel=3,
        )


def _probe(dataset: Any, indices: Iterator[int]) -> Digests:
    hashes: dict[str, Any] = {}
    get_items = getattr(dataset, "__getitems__", None)
    with _fixed_global_generators():
        for index in indices:
            item = get_items([index]) if get_items else [dataset[index]]
            item = item[0] if isinstance(item, list) and len(item) == 1 else item
            for name, value in _fields("dataset[i]", item, _DEPTH):
                hashes.setdefault(name, hashlib.sha256()).update(value)
    return {name: x.digest() for name, x in hashes.items()}


def _order_of(dataset: Any, name: str = "dataset") -> Digests:
    if isinstance(dataset, data.Subset):
        own = {f"{name}.indices": _digest(np.asarray(dataset.indices, np.int64))}
        return own | _order_of(dataset.dataset, f"{name}.dataset")
    if type(dataset) is data.TensorDataset:
        return {f"{name}.tensors[{i}]": _digest(x) for i, x in enumerate(dataset.tensors)}
    return {}


def _fields(name: str, x: Any, depth: int) -> Iterator[tuple[str, bytes]]:
    if isinstance(x, str | bytes | numbers.Number):
        yield name, repr(x).encode()
    elif isinstance(x, torch.Tensor) or hasattr(x, "__array_interface__"):
        yield name, _digest(x)
    elif isinstance(x, list) and all(isinstance(y, numbers.Number) for y in x):
        yield name, repr(x).encode()  # Token ids.
    elif depth and isinstance(x, Mapping | list | tuple):
        for key, value in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from _fields(f"{name}[{key!r}]", value, depth - 1)
    elif depth:
        for key, value in getattr(x, "__dict__", {}).items():
            yield from _fields(f"{name}.{key}", value, depth - 1)


def _digest(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8)
    array = np.ascontiguousarray(array)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return hashlib.sha256(content).digest()


@contextlib.contextmanager
def _fixed_global_generators() -> Iterator[None]:
    """Lets all ranks augment an item alike, and leaves the run's own draws as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
