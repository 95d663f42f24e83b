"""Sparse inputs. torch can neither slice nor vmap them, and we never make them dense."""

import math
from typing import Any, NamedTuple

import torch

from torch_bridge._compat import modes, tensors
from torch_bridge._per_sample.fallback import NeedsLoopError


class Part(NamedTuple):
    """Some examples of a sparse input."""

    entries: torch.Tensor  # Coalesced COO.
    layout: torch.layout  # The one that the user gave.
    block: tuple[int, ...] | None

    def as_given(self) -> torch.Tensor:
        return self.entries.to_sparse(layout=self.layout, blocksize=self.block)

    def matrix(self) -> torch.Tensor:
        """Returns the entries as a sparse matrix, with all axes but the last flattened."""
        *leading, columns = self.entries.indices()
        *extents, width = self.entries.shape
        rows = torch.zeros_like(columns)
        for index, extent in zip(leading, extents, strict=True):
            rows = rows * extent + index
        indices = torch.stack([rows, columns])
        return _coalesced(indices, self.entries.values(), (math.prod(extents), width))


class Source:
    """A batch's sparse tensor, from which examples can be cut."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._layout, self._entries = tensor.layout, tensor.to_sparse_coo().coalesce()
        blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        self._block = (1, 1) if blocked else None  # One example need not fill a block.

    def part(self, rows: slice | list[int]) -> Part:
        if isinstance(rows, list):
            chosen = torch.tensor(rows, device=self._entries.device)
            return Part(self._entries.index_select(0, chosen).coalesce(), self._layout, self._block)
        indices, values = self._entries.indices(), self._entries.values()
        ends = torch.searchsorted(indices[0], indices.new_tensor([rows.start, rows.stop]))
        within = slice(*ends.tolist())
        indices = indices[:, within].clone()
        indices[0] -= rows.start
        shape = (rows.stop - rows.start, *self._entries.shape[1:])
        return Part(_coalesced(indices, values[within].clone(), shape), self._layout, self._block)


class StandIn(torch.Tensor):
    """One example's sparse input as the loss sees it under vmap. Only a linear layer can use it."""

    part: Part
    __torch_function__ = modes.NO_HANDLER

    @staticmethod
    def __new__(cls, part: Part) -> "StandIn":
        like = part.entries
        self = tensors.without_data(cls, (1, *like.shape[1:]), like.dtype, like.device)
        self.part = part
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NeedsLoopError(f"a sparse input reaches {func}; pass it straight to a linear layer")


def _coalesced(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    # torch's sparse kernels do not validate indices, and users often do not either.
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=True, check_invariants=True
    )
