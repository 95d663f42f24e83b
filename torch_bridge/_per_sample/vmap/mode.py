"""The mode under which a loss runs vectorised. It sends each torch call to the rule for it."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch
from torch_bridge._compat.operators import is_random
from torch_bridge._per_sample.batch import sparse
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.guards.watch import (
    BYPASSING_THE_GUARD,
    DESCRIBING,
    READING,
    Reads,
    Watch,
    operands_of,
)
from torch_bridge._per_sample.layers import experts
from torch_bridge._per_sample.objective import Objective
from torch_bridge._per_sample.vmap import batching, branches, corrections
from torch_bridge._per_sample.vmap.agreement import Agreement
from torch_bridge._per_sample.vmap.checkpoints import Recomputation
from torch_bridge._per_sample.vmap.indices import Selections, is_misread
from torch_bridge._per_sample.vmap.scratch import ScratchTensors, writes_in_place

_T: Any = torch.Tensor
# Unless they get a parameter or an input, these need no rule and no guard.
_ORDINARY = READING | {F.dropout, F.silu, F.relu}
_ORDINARY_WITHOUT_LISTS = READING - {torch.cat, torch.einsum, _T.__getitem__}
_UNUSUAL_KEYWORDS = frozenset({"out", "memory_format"})
_SPARSE_FACTS = {
    _T.layout.__get__: lambda layout: layout,
    _T.is_sparse.__get__: lambda layout: layout == torch.sparse_coo,
    _T.is_sparse_csr.__get__: lambda layout: layout == torch.sparse_csr,
}


class MappedMode(Watch):
    """Finds parameters by identity, so also those that a closure or a plain list holds.

    Every operation of the model passes here, so the common case must stay short.
    """

    def __init__(
        self, objective: Objective, reads: Reads, agreement: Agreement, scratch: ScratchTensors
    ) -> None:
        super().__init__(objective.guard, reads)
        self._agreement, self._scratch = agreement, scratch
        self._layers, self._draws = agreement.layers, agreement.draws
        self.recomputation = Recomputation(self._layers, list(objective.parameters.values()))
        self.selections = Selections()
        # Two sets of ids, which grow during the forward pass.
        self._parameters, self._inputs = self._layers.known, self._draws.followed
        self._inputs |= reads.awaited

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIBING:
            return func(*args, **kwargs) if kwargs else func(*args)
        if not kwargs and func in _ORDINARY_WITHOUT_LISTS:
            operands, kwargs, is_ordinary = args, {}, True
        else:
            operands, kwargs = operands_of(args, kwargs), kwargs or {}
            is_ordinary = func in _ORDINARY and _UNUSUAL_KEYWORDS.isdisjoint(kwargs)
            is_ordinary = is_ordinary and not (kwargs.get("inplace"))
            is_ordinary = is_ordinary and not (func is _T.__getitem__ and is_misread(args[1]))
            if "generator" in kwargs and kwargs["generator"] is not None:
                self._draws.used_another_generator = True
            if func in BYPASSING_THE_GUARD and self.skips(func, args):
                return None
        ids = set(map(id, operands))
        if not ids.isdisjoint(self._inputs):
            return self._run_on_inputs(func, args, kwargs, operands)
        if not ids.isdisjoint(self._parameters):
            return self._run_on_parameters(func, args, kwargs, operands, is_ordinary)
        if not is_ordinary:
            return self._run(func, args, kwargs, operands)
        try:  # This is `_call`, without the cost of calling it.
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not branches.can_recover(error):
                raise
        return branches.recover(self._agreement, func, args, kwargs)

    @runs_users_code
    def _run_on_inputs(self, func: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        """Runs a call on the batch, or on a tensor that `Draws` follows."""
        self.reads.note(operands, func)
        if self._draws.is_never_true(func, args):
            return torch.zeros(args[0].shape, dtype=torch.bool, device=args[0].device)
        follows = self._draws.follows_results_of(func, operands)
        has_parameters = not self._parameters.isdisjoint(map(id, operands))
        run = self._run_on_parameters if has_parameters else self._run
        result = run(func, args, kwargs, operands)
        if follows:
            self._draws.follow(args[0] if func is _T.__setitem__ else result)
        return result

    @runs_users_code
    def _run_on_parameters(
        self, func: Any, args: Any, kwargs: Any, operands: Any, is_ordinary: bool = False
    ) -> Any:
        layers, rule = self._layers, experts.RULES.get(func)
        if rule and (result := rule(layers, func, *args, **kwargs)) is not NotImplemented:
            return result
        if torch.is_grad_enabled() and func not in corrections.ON_THE_PARAMETER:
            args = layers.per_example(args)
            kwargs = {name: layers.per_example(x) for name, x in kwargs.items()}
        if is_ordinary:
            return self._call(func, args, kwargs)
        return self._run(func, args, kwargs, operands)

    @runs_users_code
    def _run(self, func: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        if func is _T.__getitem__ and is_misread(args[1]):
            return self.selections.get(self._call, *args)
        if func in READING and _UNUSUAL_KEYWORDS.isdisjoint(kwargs):
            return self._call(func, args, kwargs)
        if rule := corrections.RULES.get(func):
            return rule(func, *args, **kwargs)
        if rule := branches.RULES.get(func):
            return rule(self._agreement, func, *args, **kwargs)
        if func is torch.rand and "out" not in kwargs:
            return self._draws.rand(func, *args, **kwargs)
        if func in _SPARSE_FACTS and isinstance(args[0], sparse.StandIn):
            return _SPARSE_FACTS[func](args[0].part.layout)
        # What remains may write to its operands.
        if writes_in_place(func) and _writes_into_shared(func, args, kwargs):
            self._scratch.make_mapped(args[0])
        if func is _T.__setitem__:
            self.selections.note_assignment(*args)
            func = functools.partial(branches.assign, self._agreement)
        elif rule := batching.RULES.get(func):
            func = functools.partial(rule, func)
        if any(map(self.guard.covers, operands)):
            return self.guard.call(self._call, (func, args, kwargs), {})
        return self._call(func, args, kwargs)

    @runs_users_code
    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not branches.can_recover(error):
                raise
        return branches.recover(self._agreement, func, args, kwargs)


def _writes_into_shared(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether an in-place call gives each example its own values in a tensor that all share."""
    if not args or not isinstance(args[0], torch.Tensor) or functorch.is_mapped(args[0]):
        return False
    if functorch.transform_depth() != 1:
        return False
    return is_random(func) or any(map(functorch.is_mapped, operands_of(args, kwargs)))
