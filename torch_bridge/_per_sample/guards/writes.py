"""Refuses a write to a parameter before it happens, by looking at the target's storage.

Such a write would put data into the released weights without noise. A write that changes nothing is
skipped.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_bridge._compat import modes, operators, pytree
from torch_bridge._compat.modes import enter_mode, leave_mode
from torch_bridge._compat.tensors import stamp_of, storage_of
from torch_bridge._per_sample.fallback import ParameterWriteError, runs_users_code


class WriteGuard(modes.DispatchMode):
    """A dispatch mode that sees every operator below vmap, and reads its schema for writes."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], others: list[torch.Tensor]) -> None:
        """`others` are the model's other tensors. Writes to them are allowed, and later undone."""
        super().__init__()
        self._parameters = parameters
        self.values = {name: p.detach() for name, p in parameters.items()}
        self._trained = [p.requires_grad for p in parameters.values()]
        self._stamps = list(map(stamp_of, parameters.values()))
        self._owners = {storage_of(x): name for name, x in self.values.items()}
        self._others = [x.detach() for x in others]
        self._storages = {*self._owners, *map(storage_of, others)} - {None}
        self._owners.pop(None, None)
        self._backups: dict[int | None, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self.changed: str | None = None  # The parameter of a write that was refused or undone.
        self.on_operands: Callable[[Sequence[Any]], None] | None = None

    def owner_of(self, x: Any) -> str | None:
        """The parameter whose memory `x` shares."""
        return self._owners.get(storage_of(x)) if isinstance(x, torch.Tensor) else None

    def covers(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and storage_of(x) in self._storages

    @runs_users_code
    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs one torch function with the mode on."""
        enter_mode(self)
        try:
            return func(*args, **kwargs)
        finally:
            leave_mode(self)

    def back_up(self, view: torch.Tensor) -> None:
        """Copies the model's tensors in the storage of `view`, for `restore` to put back."""
        if (storage := storage_of(view)) in self._storages and storage not in self._backups:
            sharing = [
                x for x in (*self.values.values(), *self._others) if storage_of(x) == storage
            ]
            self._backups[storage] = [(x, x.clone()) for x in sharing]

    def flags_are_as_found(self) -> bool:
        return [p.requires_grad for p in self._parameters.values()] == self._trained

    def restore(self) -> None:
        """Undoes the writes that no mode could intercept. `changed` names an affected parameter."""
        if not self.flags_are_as_found():
            for p, trained in zip(self._parameters.values(), self._trained, strict=True):
                p.requires_grad = trained
        for storage, backups in self._backups.items():
            for x, backup in backups:
                if not same_bits(x, backup):
                    self.changed = self._owners.get(storage, self.changed)
                    x.copy_(backup)
        for (name, p), stamp in zip(self._parameters.items(), self._stamps, strict=True):
            # The parameter gets other memory by `set_` and by `swap_tensors`.
            if stamp_of(p) != stamp and not p.is_set_to(value := self.values[name]):
                self.changed = self.changed if same_bits(p, value) else name
                p.data = value

    @runs_users_code
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.on_operands:
            self.on_operands(args)
        targets, listed = {}, list[Any]()
        for position, keyword in operators.written_arguments(func):
            given = args[position] if position < len(args) else kwargs.get(keyword)
            listed += given if isinstance(given, list | tuple) else ()
            for x in given if isinstance(given, list | tuple) else (given,):
                if name := self.owner_of(x):
                    targets[id(x)] = name, x
                elif self.covers(x):
                    self.back_up(x)
        if not targets or torch.Tag.inplace_view in func.tags:  # `restore` checks the latter.
            # A foreach operator bumps version counters in its kernel, which has no effect below a
            # dispatch mode. Autograd would then miss a write into a view.
            torch.autograd.graph.increment_version([x for x in listed if x is not None])
            return func(*args, **kwargs)
        return self._try_on_copies(func, args, kwargs, targets)

    @runs_users_code
    def _try_on_copies(
        self, func: Any, args: Any, kwargs: Any, targets: dict[int, tuple[str, torch.Tensor]]
    ) -> Any:
        """Runs the operator on copies of the parameters, and refuses it if it changes one."""
        copies = {key: x.clone() for key, (_, x) in targets.items()}
        args, kwargs = pytree.tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
        result = func(*args, **kwargs)
        for key, (name, x) in targets.items():
            if not same_bits(x, copies[key]):
                self.changed = name
                raise ParameterWriteError(name)
        originals = {id(copies[key]): x for key, (_, x) in targets.items()}
        return pytree.tree_map(lambda x: originals.get(id(x), x), result)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike `torch.equal`, it holds for NaN, and tells the two zeros apart."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return torch.equal(*(x.detach().reshape(-1).contiguous().view(torch.uint8) for x in (a, b)))
