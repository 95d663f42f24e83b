"""Selects examples from a batch, for groups and reruns that need only some of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_bridge._compat import pytree
from torch_bridge._per_sample.for_engine import ExampleAxis, opened


def count_examples(batch: Any) -> int:
    return ExampleAxis(opened(batch)).count


def select_examples(batch: Any, rows: Sequence[int]) -> Any:
    """Returns a batch of the same structure that has only these examples, in ascending order."""
    nest = opened(batch)
    axis = ExampleAxis(nest)
    if len(rows) == axis.count:
        return batch

    def select(x: Any) -> Any:
        if id(x) in axis.lists:
            return type(x)(x[row] for row in rows)
        if isinstance(x, torch.Tensor):
            whole = x if x.layout == torch.strided else x.to_sparse_coo()
            return whole.index_select(0, torch.tensor(rows, dtype=torch.long, device=x.device))
        return x[list(rows)] if isinstance(x, np.ndarray) else x

    return pytree.tree_map(select, nest, is_leaf=lambda x: id(x) in axis.lists)


def concatenate_aux(parts: list[Any]) -> Any:
    """Joins the `aux` of consecutive runs of examples."""

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], torch.Tensor):
            return torch.cat(leaves)
        return leaves[0] and [string for leaf in leaves for string in leaf]

    def is_strings(x: Any) -> bool:
        return isinstance(x, list) and bool(x) and isinstance(x[0], str | bytes)

    return pytree.tree_map(join, *map(opened, parts), is_leaf=is_strings)
