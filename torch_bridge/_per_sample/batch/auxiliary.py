"""Stacks the auxiliary outputs of a loss with `has_aux` over the examples."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge._compat import pytree
from torch_bridge._per_sample.batch import nests
from torch_bridge._per_sample.batch.examples import Placeholder, Rows, indices_of


class Aux(NamedTuple):
    """A microbatch's aux, flattened. Each leaf is None, or has one entry per example."""

    names: list[str]
    leaves: list[torch.Tensor | list[Any] | None]
    structure: pytree.TreeSpec


def stack_aux(aux: Any, count: int, stack: Callable[[torch.Tensor], torch.Tensor]) -> Aux:
    """`stack` returns a tensor's values for all `count` examples, along a new first axis."""
    flat, structure = pytree.tree_flatten_with_path(nests.opened(aux))
    names, leaves = [f"aux{pytree.keystr(path)}" for path, _ in flat], list[Any]()
    for name, (_, x) in zip(names, flat, strict=True):
        if type(x) is Placeholder:  # Returning the batch's host data counts as reading it.
            x.read()
        elif x is None or _is_generation_cache(x):
            leaves.append(None)
        elif isinstance(x, str | bytes):
            leaves.append([x] * count)
        elif isinstance(x, torch.Tensor | numbers.Number | np.ndarray | np.generic):
            # A copy, because it may be a buffer that is about to be restored.
            tensor = x if isinstance(x, torch.Tensor) else torch.as_tensor(x, device="cpu")
            leaves.append(stack(tensor).detach().clone())
        else:
            raise TypeError(
                f"{name} must be a tensor, a number, a string or None, got {type(x).__name__}"
            )
    return Aux(names, leaves, structure)


def join_aux(parts: Sequence[tuple[Rows, Aux]]) -> Any:
    """Returns the aux of all examples, in the batch's order, or None if there were no examples.

    Tensors and numbers become tensors of shape `[examples, *shape]`, and strings become lists.
    """
    if not parts:
        return None
    first = parts[0][1]
    if other := next((aux for _, aux in parts if aux.structure != first.structure), None):
        raise ValueError(
            f"aux must have one structure for all examples, got {first.names} and {other.names}"
        )
    order = np.argsort([i for rows, _ in parts for i in indices_of(rows)]).tolist()
    columns = zip(first.names, *(aux.leaves for _, aux in parts), strict=True)
    leaves = [_joined(name, pieces, order) for name, *pieces in columns]
    return pytree.tree_unflatten(leaves, first.structure)


def _joined(name: str, pieces: list[Any], order: list[int]) -> Any:
    forms = {tuple(x.shape[1:]) if isinstance(x, torch.Tensor) else type(x) for x in pieces}
    if len(forms) > 1:
        raise ValueError(
            f"{name} must have one shape for all examples, got {sorted(map(str, forms))}; "
            "pad it or reduce it"
        )
    if pieces[0] is None:
        return None
    if isinstance(pieces[0], list):
        strings = [x for piece in pieces for x in piece]
        return [strings[i] for i in order]
    whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    return whole if order == sorted(order) else whole[order]


def _is_generation_cache(x: Any) -> bool:
    """A transformers model returns its key-value cache by default, also in training."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(x, caches.Cache)
