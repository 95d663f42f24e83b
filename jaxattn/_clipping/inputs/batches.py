"""Takes a batch apart into what is traced for each example, and what all examples share.

Arrays have a leading example axis. A list with one item for each example is a column: if its items
are numbers it becomes an array, and otherwise it stays on the host. Scalars are shared.
"""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._clipping.inputs.parameters import ARRAYS

_SHARED = (*ARRAYS, numbers.Number, str, bytes)


class Batch:
    """A checked batch, from which the loss's batches of one example are built."""

    def __init__(self, batch: Any) -> None:
        if isinstance(batch, Mapping) and jax.tree_util.all_leaves([batch]):
            batch = dict(batch)  # Such as a tokenizer's BatchEncoding.
        self.size = _size(batch)
        with_paths, self._structure = jax.tree.flatten_with_path(batch, self._is_column)
        self._leaves = [x for _, x in with_paths]
        self._arrays: dict[int, jax.Array] = {}
        self.columns: dict[int, str] = {}  # Their names, by their indices among the leaves.
        for index, (path, x) in enumerate(with_paths):
            name = f"batch{jax.tree_util.keystr(path)}"
            if self._is_column(x):
                if len(x) != self.size:
                    raise ValueError(
                        f"{name} has {len(x)} items for {self.size} examples: give one for each "
                        "example, or let loss_fn close over what all examples share"
                    )
                self.columns[index] = name
                if (array := _as_array(x)) is not None:
                    self._arrays[index] = array
            elif _has_examples(x):
                self._arrays[index] = jnp.asarray(x)
            elif not isinstance(x, _SHARED):
                raise TypeError(
                    f"{name} must be an array, a list, a number or a string, got "
                    f"{type(x).__name__}: let loss_fn close over what all examples share"
                )
        self.given = [self._leaves[index] for index in self._arrays]  # As the caller holds them.
        self.arrays = list(self._arrays.values())
        self.ambiguous = _ambiguous_lists(batch, self.size)
        self.was_read = False  # Whether the loss has touched a stand-in.

    def one(self, example: Sequence[jax.Array], row: int | None = None) -> Any:
        """A batch of one example, from its slices of `arrays` and this row of the columns.

        Without a row, the columns on the host are stand-ins that report any use.
        """
        leaves = list(self._leaves)
        for index, x in zip(self._arrays, example, strict=True):
            leaves[index] = x[None]
        for index in self.columns:
            if row is not None:
                leaves[index] = self._leaves[index][row : row + 1]
            elif index not in self._arrays:
                leaves[index] = _StandIn(self)
        return jax.tree.unflatten(self._structure, leaves)

    def kinds(self) -> tuple[list[int], np.ndarray]:
        """Finds the columns' distinct rows.

        Returns one example that has each distinct row, and for every example the number of its row.
        """
        rows: dict[Hashable, int] = {}
        items = list(zip(*(self._leaves[index] for index in self.columns), strict=True))
        firsts = [rows.setdefault(_identity(row), i) for i, row in enumerate(items)]
        distinct, kinds = np.unique(firsts, return_inverse=True)
        return distinct.tolist(), kinds.astype(np.int32)

    def _is_column(self, x: Any) -> bool:
        if isinstance(x, np.ndarray):
            return x.ndim > 0 and x.dtype.kind in "OSUTMm"
        if not _is_list(x) or any(map(_has_examples, jax.tree.leaves(x))):
            return False
        # Any other length is a mistake, unless the list holds nothing or only columns.
        inner = [leaf for item in x for leaf in jax.tree.leaves(item, _is_list)]
        return len(x) == self.size or not all(map(_is_list, inner))


class _StandIn:
    """Takes the place of a column while the loss is traced for all examples at once."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return 1

    def _read(self, *_: Any) -> NoReturn:
        self._batch.was_read = True
        raise TypeError("loss_fn reads a list of the batch that cannot be traced")

    __getitem__ = __iter__ = __getattr__ = __eq__ = __hash__ = __repr__ = _read
    __class__ = property(lambda _: list)  # For `isinstance`.


def _is_list(x: Any) -> bool:
    return type(x) in (list, tuple)


def _has_examples(x: Any) -> bool:
    return isinstance(x, ARRAYS) and x.ndim > 0


def _ambiguous_lists(batch: Any, size: int) -> list[str]:
    """The names of the inner lists that could hold fields, or one array for each example."""
    with_paths = jax.tree.leaves_with_path(batch, lambda x: type(x) is list and x is not batch)
    return [
        f"batch{jax.tree_util.keystr(path)}"
        for path, items in with_paths
        if type(items) is list and len(items) == size > 1 and all(map(_has_examples, items))
        if len({(x.dtype, x.ndim) for x in items}) == 1
    ]


def _size(batch: Any) -> int:
    leaves = jax.tree.leaves_with_path(batch, is_leaf=lambda x: hasattr(x, "todense"))
    named = [(f"batch{jax.tree_util.keystr(path)}", x) for path, x in leaves]
    for name, x in named:
        if hasattr(x, "todense"):
            raise TypeError(
                f"{name} is a sparse {type(x).__name__}: pass each row as padded indices and "
                "values, and compute `values @ weights[indices]`"
            )
    arrays = [(name, x) for name, x in named if _has_examples(x)]
    if not arrays:
        raise ValueError(f"batch holds no arrays with a leading example axis, got {batch!r}")
    if len({len(x) for _, x in arrays}) > 1:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays)
        raise ValueError(
            f"the arrays of batch must share their leading axis, got {shapes}; pad ragged "
            "arrays to one length, and let loss_fn close over constants"
        )
    return len(arrays[0][1])


def _as_array(column: Any) -> jax.Array | None:
    """None unless the items are numbers, or lists of numbers of one length, that JAX can hold."""
    leaves = jax.tree.leaves(column, lambda x: x is None)
    if isinstance(column, np.ndarray) or any(isinstance(x, str | bytes | None) for x in leaves):
        return None
    try:
        return jnp.asarray(column)
    except (OverflowError, TypeError, ValueError):
        return None


def _identity(items: Any) -> Any:
    """A key that is equal for two rows only if the loss cannot tell them apart."""
    leaves, structure = jax.tree.flatten(items)
    is_plain = (isinstance(x, str | bytes | numbers.Number) for x in leaves)
    keys = [
        (type(x), repr(x)) if plain else id(x) for x, plain in zip(leaves, is_plain, strict=True)
    ]
    return structure, *keys
