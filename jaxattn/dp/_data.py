"""Reads examples from the training data, as NumPy arrays with a leading example axis."""

import collections
import hashlib
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

# How much of the data the processes compare when the engine is made. Each step compares its batch.
_COMPARED_BYTES, _COMPARED_ITEMS = 2**28, 64
_ARRAYS_CURE = (
    "Tokenize or encode text first, and for different lengths pass data as a list of examples"
)


class Stack(NamedTuple):
    """Examples of one shape. None is padded to fit another, because the loss could notice."""

    structure: Any
    arrays: list[np.ndarray]
    positions: np.ndarray  # Each example's position in the batch, in ascending order.


class Columns:
    """A pytree of arrays that share their first axis. They are kept on the host."""

    def __init__(self, data: Any) -> None:
        self.given = jax.tree.leaves(data, _is_one_field)
        self._tree = _with_arrays(data, "data")
        named = jax.tree.leaves_with_path(self._tree)
        if len({x.shape[:1] for _, x in named}) > 1 or not named[0][1].ndim:
            shapes = ", ".join(f"data{jax.tree_util.keystr(path)} {x.shape}" for path, x in named)
            raise ValueError(
                f"the arrays of data must share a leading example axis, got {shapes}. Let loss_fn "
                "close over what all examples share, and pass separate examples as a list"
            )

    def __len__(self) -> int:
        return len(jax.tree.leaves(self._tree)[0])

    def read(self, items: np.ndarray) -> list[Stack]:
        arrays, structure = jax.tree.flatten(self._tree)
        return [Stack(structure, [_canonical(x[items]) for x in arrays], np.arange(len(items)))]

    def items_to_compare(self) -> np.ndarray:
        size = sum(x.nbytes for x in jax.tree.leaves(self._tree))
        return np.arange(0, len(self), 1 + size // _COMPARED_BYTES)


class Items:
    """Anything with a length whose item `i` is one example, without an example axis."""

    given = ()

    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def read(self, items: np.ndarray) -> list[Stack]:
        by_shape = collections.defaultdict[Any, dict[int, list[np.ndarray]]](dict)
        for place, item in enumerate(items.tolist()):
            arrays, structure = jax.tree.flatten(_with_arrays(self._data[item], "data[i]"))
            arrays = [_canonical(x).copy() for x in arrays]  # A data set may reuse its buffer.
            by_shape[structure, *((x.shape, x.dtype) for x in arrays)][place] = arrays
        return [
            Stack(structure, [*map(np.stack, zip(*rows.values(), strict=True))], np.array([*rows]))
            for (structure, *_), rows in by_shape.items()
        ]

    def items_to_compare(self) -> np.ndarray:
        return np.arange(0, len(self), 1 + len(self) // _COMPARED_ITEMS)


Source = Columns | Items


def source_of(data: Any, batch_size: int) -> Source:
    """A list holds examples, though it is a pytree too. A tuple or a dict holds fields."""
    is_leaf = jax.tree_util.all_leaves([data])
    if isinstance(data, np.ndarray):
        return Items(data) if data.dtype == object else Columns(data)
    if isinstance(data, jax.Array | Mapping) or not (is_leaf or isinstance(data, list)):
        _refuse_lists_of_examples(data, batch_size)
        return Columns(data)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            "data must be a pytree of arrays, or have a length and be indexed by an example's "
            f"number, got {type(data).__name__}. The engine draws the batches itself, so pass the "
            "data set, and not a loader or an iterator"
        )
    return Items(data)


def digest_of(stacks: Iterable[Stack]) -> str:
    digest = hashlib.sha256()
    for stack in stacks:
        for x in (stack.positions, *stack.arrays):
            digest.update(f"{x.dtype}{x.shape}".encode())
            digest.update(x.tobytes())
    return digest.hexdigest()


class _Unreadable:
    """Replaces a field that is not numeric, such as text. It raises only if the loss reads it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"loss_fn reads {self.name}, which is not an array of numbers. {_ARRAYS_CURE}"
        )

    __getitem__ = __iter__ = __len__ = __eq__ = __hash__ = __str__ = __array__ = _refuse


jax.tree_util.register_pytree_node(
    _Unreadable, lambda x: ((), x.name), lambda name, _: _Unreadable(name)
)


def _refuse_lists_of_examples(data: Any, batch_size: int) -> None:
    """If a list of examples were read as fields, the guarantee would protect the wrong unit."""
    for path, x in jax.tree.leaves_with_path(data, lambda x: type(x) is list):
        if type(x) is list and len(x) >= max(batch_size, 2) and not _is_one_field(x):
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} is a list that could hold fields, or one item "
                "for each example. Use a tuple for fields; and stack examples into an array, or "
                "pass data itself as a list of examples"
            )


def _with_arrays(tree: Any, name: str) -> Any:
    def convert(path: Any, x: Any) -> Any:
        if isinstance(x, Mapping):  # One that is not a pytree, such as a tokenizer's BatchEncoding.
            return jax.tree.map_with_path(convert, dict(x), is_leaf=_is_one_field)
        array = _as_numbers(x, name)
        return _Unreadable(name + jax.tree_util.keystr(path)) if array is None else array

    converted = jax.tree.map_with_path(convert, tree, is_leaf=_is_one_field)
    if not jax.tree.leaves(converted):
        raise ValueError(f"{name} holds no array of numbers. {_ARRAYS_CURE}")
    return converted


def _is_one_field(x: Any) -> bool:
    """Whether `x` is a list of numbers or of strings, at any depth, or a sparse array."""
    if hasattr(x, "todense"):
        return True
    if type(x) is not list or not x:
        return type(x) is list
    if isinstance(x[0], list | tuple):
        return _is_one_field(list(x[0]))
    return isinstance(x[0], numbers.Number | np.generic | str | bytes) and not any(
        getattr(item, "ndim", 0) for item in x
    )


def _as_numbers(x: Any, name: str) -> np.ndarray | None:
    if hasattr(x, "todense"):
        raise TypeError(f"{name} holds a sparse array: pass each row as padded indices and values")
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise ValueError(
            f"{name} is sharded over processes, and each of them must be able to read any example: "
            "give every process the whole data set, or an object that loads example i on demand"
        )
    try:
        array = np.asarray(x)
    except ValueError:  # Its rows have different lengths.
        return None
    is_numeric = array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.floating)
    return array if is_numeric else None


def _canonical(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
