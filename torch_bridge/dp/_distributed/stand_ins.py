"""Plain tensors that replace sharded parameters, and are gathered when an operator reads them.

Each stays the same object throughout, so clipping sees an ordinary model. Watching operators, not
modules, also covers backward passes, recomputation and a loss that reads a weight directly.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from torch_bridge._compat.modes import DispatchMode
from torch_bridge._compat.modules import own_parameters
from torch_bridge._compat.tensors import storage_of
from torch_bridge._per_sample.for_engine import operands_of
from torch_bridge.dp._distributed.fsdp import Replacement, Unit

_GATHERED_UNITS = 2  # The current layer's unit, and an enclosing one that may be read in between.
_aten: Any = torch.ops.aten
_READING_NO_VALUES = {
    *(_aten.detach, _aten.alias, _aten.is_set_to, _aten.empty_like, _aten.zeros_like),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full),
}


class StandIns(DispatchMode):
    """A dispatch mode that gathers a unit's weights when they are read, and frees older units."""

    def __init__(self, units: list[Unit], gather: Callable[[int], object]) -> None:
        """`gather(number)` must call `fill` for each sharded parameter of that unit."""
        super().__init__()
        self._units, self._gather = units, gather
        self._gathered: list[int] = []  # The most recently read unit comes last.
        self._stand_ins: dict[int, nn.Parameter] = {}  # By the sharded parameter's id.
        self._names: dict[int, str] = {}
        self._unit_by_storage: dict[int | None, int] = {}
        for number, unit in enumerate(units):
            for name, p in unit.parameters.items():
                if isinstance(p, DTensor):
                    empty = torch.empty(p.shape, dtype=unit.dtype_of(p), device=p.device)
                    self._stand_ins[id(p)] = nn.Parameter(empty, p.requires_grad)
                    self._names[id(p)], self._unit_by_storage[storage_of(empty)] = name, number
                    empty.untyped_storage().resize_(0)

    def in_place_of_shards(self, model: nn.Module) -> Iterator[Replacement]:
        for module in model.modules():
            for name, p in own_parameters(module).items():
                if id(p) in self._stand_ins:
                    yield own_parameters(module), name, self._stand_ins[id(p)]

    def fill(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        """Writes through `.data`, so that autograd sees no change to the weights that it saved."""
        stand_in = self._stand_ins[id(parameter)]
        stand_in.untyped_storage().resize_(stand_in.nbytes)
        stand_in.data.copy_(whole)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "overloadpacket", None) not in _READING_NO_VALUES:
            tensors = [x for x in operands_of(args, kwargs) if isinstance(x, torch.Tensor)]
            if types and (names := [self._names[id(x)] for x in tensors if id(x) in self._names]):
                raise ValueError(
                    f"the loss reads one shard of {names[0]}; take the parameter from the model "
                    "within loss_fn, not from a variable that was set before"
                )
            needed = {self._unit_by_storage.get(storage_of(x), -1) for x in tensors} - {-1}
            if needed and needed != set(self._gathered[-1:]):
                self._make_readable(sorted(needed))
        return func(*args, **kwargs)

    def _make_readable(self, needed: list[int]) -> None:
        others = [number for number in self._gathered if number not in needed]
        releasable = [number for number in others if not self._units[number].stays_gathered]
        for number in releasable[: max(0, len(releasable) + len(needed) - _GATHERED_UNITS)]:
            others.remove(number)
            self._gathered.remove(number)
            for p in self._units[number].parameters.values():
                self._stand_ins[id(p)].untyped_storage().resize_(0)
        for number in needed:
            if number not in self._gathered:
                self._gather(number)
        self._gathered = others + needed
