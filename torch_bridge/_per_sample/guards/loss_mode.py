"""The base `TorchFunctionMode` of a running loss. It guards parameters, and notes data reads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._compat import composites, functorch, modes
from torch_bridge._per_sample import repairs
from torch_bridge._per_sample.fallback import NeedsLoopError, ParameterWriteError, runs_users_code
from torch_bridge._per_sample.guards import pitfalls
from torch_bridge._per_sample.guards.writes import WriteGuard, same_bits

_T: Any = torch.Tensor

# These read only metadata, which is the same for a parameter and its per-example copy.
METADATA_CALLS = frozenset(
    {
        *(getattr(_T, x).__get__ for x in ("shape", "dtype", "device", "ndim", "is_nested")),
        *(getattr(_T, x).__get__ for x in ("is_cuda", "is_cpu", "is_meta")),
        *(_T.size, _T.dim, _T.numel, _T.is_floating_point, _T.__len__, torch.is_floating_point),
    }
)
# These hand a tensor's memory to code that runs no torch operator.
_EXPOSING = frozenset(
    {_T.numpy, _T.__array__, _T.__dlpack__, _T.untyped_storage, _T.storage}
    | {_T.apply_, _T.map_, _T.map2_}
)
# How many leading operands' values each of these reads. The others give only a dtype or device.
_OPERANDS_READ = {_T.to: 1, _T.type_as: 1} | dict.fromkeys(
    (_T.new_ones, _T.new_zeros, _T.new_full, _T.new_empty), 0
)
_ASSIGN_DATA = _T.data.__set__
BYPASSING_THE_GUARD = _EXPOSING | {_ASSIGN_DATA}


class Reads:
    """Detects a loss that reads the caller's whole batch, or never reads the example it is given.

    Either happens if `loss_fn` closes over the batch, and then clipping bounds nothing.
    """

    def __init__(self, batch: list[torch.Tensor]) -> None:
        self._batch, self._example = set(map(id, batch)), set[int]()
        self.awaited = set(self._batch)  # The ids of the tensors whose reads still matter.
        self.of_batch = self.of_example = False

    def add(self, of_batch: bool, of_example: bool) -> None:
        """Merges in what another run of the same loss has detected."""
        self.of_batch |= of_batch
        self.of_example |= of_example

    def expect(self, example: list[torch.Tensor]) -> None:
        """Registers the example's tensors, which the loss is about to get."""
        self._example = set() if self.of_example else set(map(id, example))
        self.awaited = self._batch | self._example

    def note(self, operands: Sequence[Any], func: Any = None) -> None:
        """Notes a call's operands. Without `func` they never count as a read of the whole batch."""
        if seen := self.awaited.intersection(map(id, operands)):
            read = operands[: _OPERANDS_READ.get(func)] if func else ()
            self.of_batch |= not self._batch.isdisjoint(map(id, read))
            self.of_example |= not seen.isdisjoint(self._example)
            if self.of_example:
                self.expect([])


class LossMode(TorchFunctionMode):
    """The mode of the loop, and the base class of the vectorised route's mode.

    It also catches the writes that dispatch no operator, which `WriteGuard` therefore misses.
    """

    recomputation: Any = None  # Under vmap, the microbatch's `checkpoints.Recomputation`.

    def __init__(
        self,
        guard: WriteGuard,
        reads: Reads,
        remarks: dict[str, None],
        keeps_reentrant: bool = False,
    ) -> None:
        """Warnings about the loss are added to `remarks`.

        With `keeps_reentrant`, reentrant checkpoints are not turned into non-reentrant ones.
        """
        super().__init__()
        self.guard, self.reads, self.keeps_reentrant = guard, reads, keeps_reentrant
        self.remarks = remarks

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in METADATA_CALLS:
            self.reads.note(operands_of(args, kwargs), func)
        if func in BYPASSING_THE_GUARD and self.skips(func, args):
            return None
        if func is composites.COND:
            return self.run_in_parts(func, args, kwargs)
        if composites.takes_functions(func) and torch.is_grad_enabled():
            args = [pitfalls.refusing_captures(func, x) if callable(x) else x for x in args]
        if "weight" in kwargs:
            pitfalls.note_class_weights(func, args, kwargs, self.remarks)
        return repairs.call(func, args, kwargs)

    @runs_users_code
    def run_in_parts(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a composite function's body under this mode, which then sees each inner call."""
        modes.enter_mode(self)
        try:
            if func is composites.COND:
                condition, if_true, if_false, operands = args
                return (if_true if condition else if_false)(*operands)
            return composites.without_mode_check(func)(*args, **kwargs)
        finally:
            modes.remove_mode(self)

    def skips(self, func: Any, args: Any) -> bool:
        """Checks a call in `BYPASSING_THE_GUARD`, and returns True if it is a no-op to skip."""
        if func in _EXPOSING:
            self.guard.back_up(args[0])
            return False
        name = self.guard.owner_of(args[0])
        if name is None or not isinstance(args[0], torch.nn.Parameter):
            return False  # Reassigning a view or a buffer's copy leaves the model unchanged.
        if functorch.is_mapped(args[1]):
            raise NeedsLoopError(f"it assigns to {name}.data; do that outside the forward pass")
        if args[1] is not args[0] and not same_bits(*args):
            raise ParameterWriteError(name)
        return True


def operands_of(args: Any, kwargs: Any) -> Any:
    """The arguments of a torch function, and the items of those that are lists or tuples."""
    operands = (*args, *kwargs.values()) if kwargs else args
    for x in operands:
        if type(x) is tuple or type(x) is list:
            operands = (*operands, *x)
    return operands


def current_loss_mode() -> LossMode | None:
    """The mode of the loss that this thread is running, if any."""
    return next(
        (mode for mode in reversed(modes.function_modes()) if isinstance(mode, LossMode)), None
    )
