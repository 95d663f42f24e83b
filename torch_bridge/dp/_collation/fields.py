"""A batch as named fields, so that rows can be compared, and their padding taken off."""

from typing import Any

import numpy as np
import torch

from torch_bridge._compat import pytree
from torch_bridge._per_sample.for_engine import ExampleAxis, opened

Row = dict[str, Any]  # The fields of a batch of one example, by their paths.
Shapes = dict[str, tuple[int, ...]]  # Of a row's tensors, without the example axis.

SIDES = ("right", "left")


class Fields:
    """A batch's leaves by their paths. Numeric arrays become tensors, and other arrays lists."""

    def __init__(self, batch: Any) -> None:
        nest = opened(batch)
        axis = ExampleAxis(nest)
        pairs, self._structure = pytree.tree_flatten_with_path(
            nest, is_leaf=lambda x: id(x) in axis.lists
        )
        self.count, self._given = axis.count, {pytree.keystr(path): x for path, x in pairs}
        self.values = {path: _comparable(x) for path, x in self._given.items()}

    def row(self, number: int) -> Row:
        return self.rows_from(number, 1)

    def rows(self) -> list[Row]:
        return [self.row(number) for number in range(self.count)]

    def rows_from(self, start: int, count: int) -> dict[str, Any]:
        def cut(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.layout != torch.strided:
                rows = torch.arange(start, start + count, device=x.device)
                return x.to_sparse_coo().index_select(0, rows).to_dense()
            return x[start : start + count] if isinstance(x, torch.Tensor | list | tuple) else x

        return {path: cut(x) for path, x in self.values.items()}

    def as_batch(self, row: Row) -> Any:
        """Returns `row` with this batch's structure, dtypes and devices."""

        def like(x: Any, given: Any) -> Any:
            if isinstance(given, torch.Tensor):
                moved = x.to(given.device, given.dtype)
                return moved if given.layout == torch.strided else moved.to_sparse_coo()
            return np.asarray(x, given.dtype) if isinstance(given, np.ndarray) else x

        leaves = [like(row[path], given) for path, given in self._given.items()]
        return pytree.tree_unflatten(leaves, self._structure)


def _comparable(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return torch.from_numpy(x.copy()) if x.dtype.kind in "biufc" else list(x)
    return x.detach() if isinstance(x, torch.Tensor) else x


def count_and_shapes(batch: Any) -> tuple[int, Shapes]:
    """Returns the number of examples, and the row shape of each field that could be padded."""
    axis = ExampleAxis(nest := opened(batch))
    pairs = pytree.tree_leaves_with_path(nest, is_leaf=lambda x: id(x) in axis.lists)
    arrays = ((path, x) for path, x in pairs if isinstance(x, torch.Tensor | np.ndarray))
    return axis.count, {pytree.keystr(path): tuple(x.shape[1:]) for path, x in arrays}


def row_shapes(row: Row) -> Shapes:
    return {path: tuple(x.shape[1:]) for path, x in row.items() if isinstance(x, torch.Tensor)}


def are_equal(one: Any, other: Any) -> bool:
    """Compares two rows, or two fields. A NaN equals a NaN."""
    leaves = [pytree.tree_leaves(opened(x)) for x in (one, other)]
    return len(leaves[0]) == len(leaves[1]) and all(map(_are_equal_leaves, *leaves))


def _are_equal_leaves(x: Any, y: Any) -> bool:
    x, y = _comparable(x), _comparable(y)
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return type(x) is type(y) and bool(x == y)
    x, y = x.to_dense(), y.to_dense().to(x.device, x.dtype)
    return x.shape == y.shape and bool(((x == y) | (x.isnan() & y.isnan())).all())


def distance(one: Row, other: Row) -> float:
    """Sums over the tensors the fraction of integers that differ, or the floats' relative error."""
    total = 0.0
    for path, x in one.items():
        if not isinstance(x, torch.Tensor) or not x.numel():
            continue
        if not isinstance(y := other.get(path), torch.Tensor) or y.shape != x.shape:
            total += 1
        elif (y := y.to(x.device)).is_floating_point() and x.is_floating_point():
            share = (x - y).abs().float().sum() / (x.abs() + y.abs()).float().sum()
            total += share.nan_to_num(0).item()
        else:
            total += (x != y).float().mean().item()
    return total


def cropped(row: Row, shapes: Shapes, side: str) -> Row:
    """Cuts the tensors down to `shapes`, by taking off their ends on that side."""
    return row | {
        path: row[path][_window(row[path], shape, side)]
        for path, shape in shapes.items()
        if isinstance(row.get(path), torch.Tensor) and row[path].ndim == len(shape) + 1
    }


def is_padded(row: Row, shapes: Shapes, side: str) -> bool:
    """Whether all that `cropped` takes off a tensor is one repeated value."""
    for path, shape in shapes.items():
        outside = torch.ones_like(x := row[path], dtype=torch.bool)
        outside[_window(x, shape, side)] = False
        if not (x[outside] == x[outside][:1]).all():
            return False
    return True


def _window(x: torch.Tensor, shape: tuple[int, ...], side: str) -> tuple[slice, ...]:
    pairs = zip(x.shape[1:], shape, strict=True)
    kept = (slice(n) if side == "right" else slice(max(size - n, 0), None) for size, n in pairs)
    return (slice(None), *kept)
