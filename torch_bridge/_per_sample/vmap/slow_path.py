"""The slow path: runs one call once for each example, outside vmap, and stacks the results.

This uses ordinary autograd on ordinary tensors, so it is correct for any function, even one that a
later torch adds. Stacking loses a tensor's identity and its storage, so a call that depends on
those sends the microbatch to the loop.
"""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from torch_bridge._compat import composites, functorch, pytree, tensors
from torch_bridge._per_sample import repairs
from torch_bridge._per_sample.fallback import (
    DATA_DEPENDENT_SHAPE,
    READ_INTO_PYTHON,
    SHARED_WRITE,
    NeedsLoopError,
    is_fatal,
    runs_users_code,
)
from torch_bridge._per_sample.guards.writes import same_bits
from torch_bridge._per_sample.layers.weight import is_autocasting
from torch_bridge._per_sample.vmap import calls
from torch_bridge._per_sample.vmap.aliases import Aliases
from torch_bridge._per_sample.vmap.branch_vote import BranchVote
from torch_bridge._per_sample.vmap.ragged import Ragged
from torch_bridge._per_sample.vmap.randomness import differs_by_example

_PLAIN_VALUES = (type(None), numbers.Number, str, torch.dtype, torch.device, torch.layout)
_RANDOM = object()

_ById = dict[int, torch.Tensor]


class SlowPath:
    """Runs the calls that the table lacks or declines, and adds their names to `slow_calls`."""

    def __init__(self, vote: BranchVote, aliases: Aliases, slow_calls: dict[str, None]) -> None:
        self.vote, self._aliases, self._slow_calls = vote, aliases, slow_calls

    @runs_users_code
    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs any call. If the examples share all of its operands, once may be enough."""
        leaves = pytree.tree_leaves((args, kwargs))
        if not any(map(differs_by_example, leaves)):
            result = self._run_once(func, args, kwargs, leaves)
            if result is not _RANDOM:
                return result
        if reason := calls.why_only_the_loop_runs(func, args):
            raise NeedsLoopError(reason)
        if sources := calls.operands_that_decide_a_shape(func, leaves):
            self.vote.require_not_random(sources)
        try:
            result = self._run_for_each(func, args, kwargs)
        except RuntimeError as error:
            if isinstance(error, NeedsLoopError) or is_fatal(error):
                raise
            # If the call itself is at fault, the loop raises the error again.
            raise NeedsLoopError(
                f"{calls.name_of(func)} fails on one example's part of a tensor ({error!r:.300}); "
                "write that step in another way"
            ) from error
        if not calls.reads_no_values(func):
            self._slow_calls[calls.name_of(func)] = None
        return result

    @runs_users_code
    def _run_once(self, func: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """Returns `_RANDOM` if the call draws random numbers, which the examples must not share."""
        if any(isinstance(x, torch.Generator) for x in leaves):
            return _RANDOM
        operands = [x for x in leaves if isinstance(x, torch.Tensor)]
        randomness, versions = self.vote.randomness, list(map(tensors.version_of, operands))
        states = randomness.generator_states()
        result = functorch.outside_vmap(functools.partial(repairs.call, func, args, kwargs))
        pairs = zip(operands, versions, strict=True)
        written = [x for x, version in pairs if tensors.version_of(x) != version]
        results = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        if (results or written) and randomness.has_drawn_since(states):
            if written:
                raise NeedsLoopError(SHARED_WRITE)
            return _RANDOM
        for x in written:
            self._aliases.note_write(x)
        for x in operands if results else ():
            if (storage := tensors.storage_of(x)) is not None:
                views = [y for y in results if tensors.storage_of(y) == storage]
                self._aliases.link(x, views, is_certain=True)
        return result

    @runs_users_code
    def _run_for_each(self, func: Any, args: Any, kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        operands = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}
        pieces = {key: self._by_example(x) for key, x in operands.items()}
        ragged = next((x for x in operands.values() if isinstance(x, Ragged)), None)
        written = {id(x): x for x in calls.written_operands(func, args, kwargs)}
        if written and ragged is not None:
            ragged.split_microbatch()
        if not all(map(functorch.is_mapped, written.values())):
            raise NeedsLoopError(SHARED_WRITE)
        storages = [tensors.storage_of(x) for x in operands.values()]
        if len(written) > 1 and len(set(storages)) < len(storages):
            raise NeedsLoopError("it writes into several views of one tensor at once; write each")
        # The examples' views share one version counter, so each writes into a copy of its own.
        pieces |= {key: [x.clone() for x in pieces[key]] for key in written}
        writes = _WriteCheck(func, operands, {key: own[0] for key, own in pieces.items()}, written)

        results = []
        for i in range(self.vote.count):
            own = [pieces[id(x)][i] if id(x) in pieces else x for x in leaves]
            call = functools.partial(repairs.call, func, *pytree.tree_unflatten(own, structure))
            results.append(functorch.outside_vmap(call))
            writes.check()
        for key, x in written.items():
            self.vote.layers.of_all_examples(x).copy_(_stack(pieces[key]))
        return self._joined(func, results, operands, pieces, ragged)

    def _by_example(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        if isinstance(x, Ragged):
            return x.pieces
        if functorch.is_mapped(x):
            return self.vote.layers.of_all_examples(x).unbind()
        return [x] * self.vote.count

    def _joined(
        self,
        func: Any,
        results: list[Any],
        operands: _ById,
        pieces: dict[int, Sequence[torch.Tensor]],
        ragged: Ragged | None,
    ) -> Any:
        """Returns what the call would have returned under vmap."""

        def abort(keys: Sequence[Any]) -> NoReturn:
            if ragged is not None:  # Its values may be random, so split by its shapes.
                ragged.split_microbatch()
            self.vote.split(keys, READ_INTO_PYTHON if has_values else DATA_DEPENDENT_SHAPE)

        others = [x for x in pytree.tree_leaves(results) if not isinstance(x, torch.Tensor)]
        if not all(isinstance(x, (*_PLAIN_VALUES, torch.Size)) for x in others):
            raise NeedsLoopError(
                f"it calls {calls.name_of(func)}, whose result is no tensor; use torch operations"
            )
        has_values = not calls.reads_no_values(func) and any(x is not None for x in others)
        summaries = [repr(pytree.tree_map_only(torch.Tensor, torch.Tensor.dim, x)) for x in results]
        if has_values and ragged is None:
            self.vote.require_not_random(operands.values())
        if len(set(summaries)) > 1 or (has_values and ragged is not None):
            abort(summaries)
        storages = {key: set(map(tensors.storage_of, own)) - {None} for key, own in pieces.items()}

        def join(*values: Any) -> Any:
            if not isinstance(values[0], torch.Tensor):
                return values[0]
            for key, own in pieces.items():
                if all(x is y for x, y in zip(values, own, strict=True)):
                    return operands[key]
            result, own_storages = self._stacked(func, values), set(map(tensors.storage_of, values))
            sources = [key for key, x in storages.items() if not x.isdisjoint(own_storages)]
            if not sources and composites.may_return_a_view(func):
                sources = list(operands)[:1]
            for key in sources:
                self._aliases.link(operands[key], result, is_certain=False)
            return result

        return pytree.tree_map(join, *results)

    def _stacked(self, func: Any, values: Sequence[torch.Tensor]) -> torch.Tensor:
        first = values[0]
        is_ordinary = all(type(x) is torch.Tensor and x.layout == torch.strided for x in values)
        if not is_ordinary or first.is_nested or first.is_quantized:
            raise NeedsLoopError(
                f"it calls {calls.name_of(func)}, whose result is no plain, dense tensor; use one"
            )
        if len({x.dtype for x in values}) > 1:
            raise NeedsLoopError(
                f"{calls.name_of(func)} gives the examples different dtypes; pass a dtype"
            )
        if len({x.shape for x in values}) > 1:
            return Ragged(self, values)
        if first.is_contiguous():
            return functorch.wrap_innermost(_stack(values))
        # The axes keep their order in memory, because a later `view` may rely on it.
        order = sorted(range(first.ndim), key=first.stride().__getitem__, reverse=True)
        stacked = _stack([x.permute(order) for x in values])
        inverse = [1 + order.index(axis) for axis in range(first.ndim)]
        return functorch.wrap_innermost(stacked.permute(0, *inverse))


def _stack(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    if not is_autocasting(pieces[0]):
        return torch.stack(list(pieces))
    # Autocast refuses to stack tensors of the other 16-bit dtype.
    with torch.autocast(pieces[0].device.type, enabled=False):
        return torch.stack(list(pieces))


class _WriteCheck:
    """Checks that a call changes only the operands in `written`, and only their values."""

    def __init__(self, func: Any, operands: _ById, firsts: _ById, written: _ById) -> None:
        """`firsts` has the first example's piece of each operand."""
        self._name, self._written = calls.name_of(func), [firsts[key] for key in written]
        self._read = [x for key, x in firsts.items() if key not in written]
        self._versions, self._layouts = self._read_versions(), self._read_layouts()
        suspects = operands.values() if calls.hides_writes(func) else ()
        vectors = [x.detach() for x in suspects if not differs_by_example(x) and x.ndim == 1]
        self._copies = [(x, x.clone()) for x in vectors]

    def check(self) -> None:
        changed = [(x, copy) for x, copy in self._copies if not same_bits(x, copy)]
        for x, copy in changed:
            x.copy_(copy)
        if changed or self._read_versions() != self._versions:
            raise NeedsLoopError(
                f"it calls {self._name}, which updates an operand, such as running statistics; "
                "call it with options that update nothing"
            )
        if self._read_layouts() != self._layouts:
            raise NeedsLoopError(
                f"it calls {self._name}, which changes a tensor's shape or strides in place; "
                "assign the result of the out-of-place operation"
            )

    def _read_versions(self) -> list[int]:
        return list(map(tensors.version_of, self._read))

    def _read_layouts(self) -> list[Any]:
        return [(x.shape, x.stride(), tensors.storage_of(x)) for x in self._written]
