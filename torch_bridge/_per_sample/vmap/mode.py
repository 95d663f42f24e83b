"""The `TorchFunctionMode` of the vectorised route, which decides how each torch call runs."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import composites, functorch, graph, operators
from torch_bridge._convert import band
from torch_bridge._per_sample.batch import sparse
from torch_bridge._per_sample.computed import other_calls
from torch_bridge._per_sample.computed.rules import OF_FORMED_WEIGHTS
from torch_bridge._per_sample.computed.rules import RULES as COMPUTED_WEIGHT_RULES
from torch_bridge._per_sample.fallback import NeedsLoopError, is_fatal, runs_users_code
from torch_bridge._per_sample.guards import escapes, pitfalls
from torch_bridge._per_sample.guards.loss_mode import (
    BYPASSING_THE_GUARD,
    METADATA_CALLS,
    LossMode,
    Reads,
    operands_of,
)
from torch_bridge._per_sample.guards.writes import WriteGuard
from torch_bridge._per_sample.layers import experts
from torch_bridge._per_sample.layers.deferred import Deferred
from torch_bridge._per_sample.vmap import calls, indexing, packed
from torch_bridge._per_sample.vmap.aliases import Aliases
from torch_bridge._per_sample.vmap.branch_vote import BranchVote
from torch_bridge._per_sample.vmap.checkpoints import Recomputation
from torch_bridge._per_sample.vmap.head import consuming, deferring
from torch_bridge._per_sample.vmap.head.logits import DeferredHeads, Logits, computed
from torch_bridge._per_sample.vmap.randomness import differs_by_example
from torch_bridge._per_sample.vmap.scratch import ScratchTensors
from torch_bridge._per_sample.vmap.slow_path import SlowPath
from torch_bridge._per_sample.vmap.table import PURE, TABLE, Entry, Result

_T: Any = torch.Tensor
_GET_ITEM, _SET_ITEM = _T.__getitem__, _T.__setitem__
_BASIC_INDEX = Entry(Result.VIEW, is_simple=True)
_OWN_INTEGERS = Entry(Result.VIEW_OR_COPY)
_NEW, _VIEW, _VIEWING = Result.NEW, Result.VIEW, (Result.VIEW, Result.VIEW_OR_COPY)
_JUST_TENSORS = (torch.Tensor,)
# None of these holds a tensor.
_SIMPLE_KEYWORDS = frozenset({"dim", "keepdim", "dtype", "device", "p", "training", "inplace"})
_VMAP_ERRORS = (RuntimeError, LookupError, TypeError, ValueError, AttributeError)
# vmap does not know the channels-last formats.
_USUAL_FORMATS = (None, torch.contiguous_format, torch.preserve_format)
_WRITING = (Result.WRITTEN, Result.NEW_BUT_MAY_WRITE)
_PLAIN_TYPES = frozenset({_T, torch.nn.Parameter, Deferred})  # `per_example` computes the last.
# A lazy mask becomes dense, and calls again with the mode on. An escaped tensor raises.
_HANDLING_FIRST = frozenset({band.LazyMask, escapes.Escaped})
_SPARSE_METADATA = {
    _T.layout.__get__: lambda layout: layout,
    _T.is_sparse.__get__: lambda layout: layout == torch.sparse_coo,
    _T.is_sparse_csr.__get__: lambda layout: layout == torch.sparse_csr,
}
# These calls get the parameter itself, and not its per-example copy.
_ON_THE_PARAMETER = frozenset(
    {
        *(getattr(_T, x).__get__ for x in ("data", "grad", "is_leaf", "layout", "requires_grad")),
        *(_T.detach, torch.detach, _T.requires_grad.__set__, _T.requires_grad_, _T.grad_fn.__get__),
        *(_T.data_ptr, _T.untyped_storage, _T.stride, _T.is_contiguous),
        operators.has_compatible_shallow_copy_type,
    }
)
# The rules for a call on a parameter, in the order in which they are tried.
_RULE_TABLES = (COMPUTED_WEIGHT_RULES, experts.RULES, OF_FORMED_WEIGHTS)
_PARAMETER_RULES = {
    func: tuple(x[func] for x in _RULE_TABLES if func in x) for func in set().union(*_RULE_TABLES)
}
_UNSEEN = (
    "it computes where Python cannot see it, as in TorchScript or a C++ extension; use the Python "
    "code, or register the extension with torch.library"
)


class MappedMode(LossMode):
    """Runs a call by a layer's rule, by its entry in the table, or else by the slow path.

    It finds parameters by identity, so also those that a closure or a plain list holds. Every
    operation of the model passes here, so the common case must stay short.
    """

    def __init__(
        self,
        guard: WriteGuard,
        reads: Reads,
        remarks: dict[str, None],
        slow_calls: dict[str, None],
        vote: BranchVote,
        scratch: ScratchTensors,
    ) -> None:
        super().__init__(guard, reads, remarks)
        self._vote, self._scratch = vote, scratch
        self._layers, self._randomness = vote.layers, vote.randomness
        self._heads = DeferredHeads(self._layers, self._run_deferred)
        self.recomputation = Recomputation(self._layers, self._heads)
        self._aliases = Aliases()
        self._slow_path = SlowPath(vote, self._aliases, slow_calls)
        self.results: list[weakref.ref[torch.Tensor]] = []  # Every tensor returned so far.
        # Two sets of ids, which grow during the forward pass.
        self._parameters, self._inputs = self._layers.known, self._randomness.followed
        self._inputs |= reads.awaited
        self._next_node, self._hooks = graph.next_node_number(), graph.saved_tensor_hooks()

    def finish(self, outputs: list[Any]) -> None:
        """Checks the end of the first forward pass, which has returned these tensors."""
        self._require_all_seen()
        self._aliases.require_fresh(computed(outputs))

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA_CALLS:
            return func(*args, **kwargs) if kwargs else func(*args)
        if graph.next_node_number() != self._next_node:
            self._require_all_seen()
        is_view = func is _GET_ITEM and indexing.is_basic(args[1])
        entry = _BASIC_INDEX if is_view else TABLE.get(func)
        # Most calls are on activations alone. For those, this does what `_run_any` would.
        if (
            entry is not None
            and entry.is_simple
            and not self._aliases.stale
            and (not types or types == _JUST_TENSORS)
            and (not kwargs or (_SIMPLE_KEYWORDS.issuperset(kwargs) and not kwargs.get("inplace")))
            and self._parameters.isdisjoint(ids := set(map(id, args)))
            and self._inputs.isdisjoint(ids)
        ):
            kind, rule, _, _ = entry
            try:
                if rule is not None:
                    result = rule(func, *args, **kwargs) if kwargs else rule(func, *args)
                else:
                    result = func(*args, **kwargs) if kwargs else func(*args)
            except _VMAP_ERRORS:
                result = NotImplemented
            if type(result) is _T:
                self._next_node = graph.next_node_number()
                self.results.append(reference := weakref.ref(result))
                if kind is not _NEW:
                    is_certain = kind is _VIEW or not functorch.is_mapped(args[0])
                    self._aliases.links.append((weakref.ref(args[0]), reference, is_certain))
                return result
            if result is NotImplemented:
                result = self._run_any(func, types, args, kwargs or {})
            elif kind is _VIEW:
                self._aliases.link(args[0], result, is_certain=True)
        else:
            result = self._run_any(func, types, args, kwargs or {})
        self._next_node = graph.next_node_number()
        return self._noted(result)

    def _noted(self, result: Any) -> Any:
        if type(result) is _T:
            self.results.append(weakref.ref(result))
        elif isinstance(result, tuple):
            self.results += [weakref.ref(x) for x in result if type(x) is _T]
        return result

    @runs_users_code
    def _run_any(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if types and not _HANDLING_FIRST.isdisjoint(types):
            return NotImplemented
        if Logits in types:
            is_deferred = args and type(args[0]) is Logits and args[0].recipe is not None
            rule = consuming.RULES.get(func) if is_deferred else None
        elif (rule := consuming.HEADS.get(func)) and deferring.has_a_narrow_weight(args):
            rule = None
        if rule and (result := self._run_head(rule, func, args, kwargs)) is not NotImplemented:
            return result
        if Logits in types:
            (args, kwargs), types = computed((args, kwargs)), set(types) - {Logits}
            self._next_node = graph.next_node_number()  # The call may enter this mode again.
        return self._run_on_values(func, types, args, kwargs)

    @runs_users_code
    def _run_head(self, rule: Any, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a head's rule. If that fails, the call runs as usual, and may raise there."""
        operands = operands_of(args, kwargs)
        if functorch.transform_depth() != 1 or self._aliases.any_is_stale(operands):
            return NotImplemented
        try:
            result = rule(self._heads, func, *args, **kwargs)
        except _VMAP_ERRORS as error:
            if is_fatal(error):
                raise
            return NotImplemented
        self.reads.note(operands, func)
        return result

    @runs_users_code
    def _run_deferred(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self._noted(self._run_on_values(func, (), args, kwargs))

    @runs_users_code
    def _run_on_values(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        operands = operands_of(args, kwargs)
        try:
            if self._aliases.stale:
                if func is _SET_ITEM:
                    self._aliases.note_assignment(*args)
                self._aliases.require_fresh(operands)
            if "generator" in kwargs and kwargs["generator"] is not None:
                self._randomness.used_another_generator = True
            ids, is_plain = set(map(id, operands)), not types or _PLAIN_TYPES.issuperset(types)
            if not ids.isdisjoint(self._inputs):
                return self._run_on_inputs(func, args, kwargs, operands, is_plain)
            if not ids.isdisjoint(self._parameters):
                return self._run_on_parameters(func, args, kwargs, operands, is_plain)
            return self._run(func, args, kwargs, operands, is_plain)
        except Exception as error:
            # If the loss caught one example's error, all examples would take its `except` branch.
            is_own = isinstance(error, NeedsLoopError) or any(map(differs_by_example, operands))
            if is_own and not self._layers.taps.is_recomputing:
                self._vote.refusals.note(error)
            raise

    def _require_all_seen(self) -> None:
        """Falls back to the loop if autograd nodes have appeared since the previous call.

        They come from code that bypasses the mode, which would run under vmap without the table's
        checks.
        """
        if graph.next_node_number() == self._next_node or self._layers.taps.is_recomputing:
            return
        hooks, self._hooks = self._hooks, graph.saved_tensor_hooks()
        if self._hooks in (None, hooks):  # Or a checkpoint has just begun, with nodes of its own.
            self._vote.refusals.refuse(NeedsLoopError(_UNSEEN))

    @runs_users_code
    def _run_on_inputs(
        self, func: Any, args: Any, kwargs: Any, operands: Any, is_plain: bool
    ) -> Any:
        """Runs a call on the batch, or on a tensor that `RandomnessTracker` follows."""
        self.reads.note(operands, func)
        if self._randomness.is_never_true(func, args):
            return torch.zeros(args[0].shape, dtype=torch.bool, device=args[0].device)
        if func in _SPARSE_METADATA and isinstance(args[0], sparse.StandIn):
            return _SPARSE_METADATA[func](args[0].part.layout)
        follows = self._randomness.follows_results_of(func, operands)
        has_parameters = not self._parameters.isdisjoint(map(id, operands))
        run = self._run_on_parameters if has_parameters else self._run
        result = run(func, args, kwargs, operands, is_plain)
        if follows:
            self._randomness.follow(args[0] if func is _SET_ITEM else result)
        return result

    @runs_users_code
    def _run_on_parameters(
        self, func: Any, args: Any, kwargs: Any, operands: Any, is_plain: bool
    ) -> Any:
        layers, given = self._layers, operands
        rules = _PARAMETER_RULES.get(func, ())
        for rule in rules if is_plain else (packed.run, *rules):
            if (result := rule(layers, func, *args, **kwargs)) is not NotImplemented:
                return result
        if func in BYPASSING_THE_GUARD and self.skips(func, args):
            return None
        if not _only_reads(func, kwargs):
            other_calls.give_own_memory(layers, operands)
        if torch.is_grad_enabled() and func not in _ON_THE_PARAMETER and not _runs_in_parts(func):
            args = layers.per_example(args)
            kwargs = {name: layers.per_example(x) for name, x in kwargs.items()}
            operands = operands_of(args, kwargs)
        result = self._run(func, args, kwargs, operands, is_plain)
        other_calls.note_result(layers, given, result, func in PURE and "out" not in kwargs)
        return result

    @runs_users_code
    def _run(self, func: Any, args: Any, kwargs: Any, operands: Any, is_plain: bool) -> Any:
        entry = TABLE.get(func) if is_plain else None
        if func is _GET_ITEM or func is _SET_ITEM:
            if indexing.has_tensor_in_a_slice(args[1]):
                args = args[0], indexing.with_plain_slices(self._slow_path, args[1]), *args[2:]
            if entry and func is _GET_ITEM and indexing.is_by_own_integers(args[1]):
                entry = _BASIC_INDEX if indexing.is_basic(args[1]) else _OWN_INTEGERS
        if kwargs:
            if not args and entry and entry.result in _VIEWING:  # The viewed tensor is a keyword.
                entry = None
            if kwargs.get("out") is not None or kwargs.get("memory_format") not in _USUAL_FORMATS:
                entry = None
            elif entry and kwargs.get("inplace"):
                entry = entry._replace(result=Result.WRITTEN)
            if "weight" in kwargs:
                pitfalls.note_class_weights(func, args, kwargs, self.remarks)
        if entry is not None and entry.result not in _WRITING:
            return self._run_listed(entry, func, args, kwargs, operands)
        if _runs_in_parts(func):
            return self.run_in_parts(func, args, kwargs)
        if func in BYPASSING_THE_GUARD and self.skips(func, args):
            return None
        return self._run_writing(entry, func, args, kwargs, operands)

    @runs_users_code
    def _run_writing(
        self, entry: Entry | None, func: Any, args: Any, kwargs: Any, operands: Any
    ) -> Any:
        """Runs a call that writes into an operand, or that the table lacks and so may write."""
        written = calls.written_operands(func, args, kwargs)
        for x in (*written, *_hidden_write_targets(func, operands)):
            self._layers.before_a_write(x)
        if written and (operators.is_random(func) or any(map(differs_by_example, operands))):
            for x in written if functorch.transform_depth() == 1 else ():
                if not differs_by_example(x):
                    self._scratch.make_mapped(x)
        if entry is None:
            result = self._guarded(operands, self._run_unlisted, func, args, kwargs)
        else:
            result = self._guarded(operands, self._run_listed, entry, func, args, kwargs, operands)
        for x in written:
            self._aliases.note_write(x)
        return result

    @runs_users_code
    def _guarded(self, operands: Any, run: Callable[..., Any], *args: Any) -> Any:
        is_covered = any(map(self.guard.covers, operands))
        return self.guard.call(run, args, {}) if is_covered else run(*args)

    @runs_users_code
    def _run_listed(self, entry: Entry, func: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        rule = entry.rule
        try:
            if rule is None or not any(map(functorch.is_mapped, operands)):
                result = func(*args, **kwargs)
            elif entry.takes_runner:
                result = rule(self._slow_path, func, *args, **kwargs)
            else:
                result = rule(func, *args, **kwargs)
        except _VMAP_ERRORS as error:
            if isinstance(error, NeedsLoopError) or is_fatal(error):
                raise
            result = NotImplemented  # If the call itself is at fault, it raises there too.
        if result is NotImplemented:
            return self._run_unlisted(func, args, kwargs)
        if entry.result in _VIEWING:
            # A tensor that all examples share has the strides that it has in a loop.
            is_certain = entry.result is _VIEW or not functorch.is_mapped(result)
            self._aliases.link(args[0], result, is_certain)
            if entry is _OWN_INTEGERS:
                self._aliases.note_selection(args[0], args[1], result)
        elif func is torch.rand:
            self._randomness.note_uniform(result)
        return result

    @runs_users_code
    def _run_unlisted(self, func: Any, args: Any, kwargs: Any) -> Any:
        if functorch.transform_depth() == 1:
            result = self._slow_path.run(func, args, kwargs)
            if func is _GET_ITEM:
                self._aliases.note_selection(args[0], args[1], result)
            return result
        if composites.indexes_a_mask(func, args):
            return func(*args, **kwargs)
        if any(map(self._layers.is_mapped_within, operands_of(args, kwargs))):
            raise NeedsLoopError(
                f"it calls {calls.name_of(func)} under a nested torch.func transform; call it "
                "outside of that"
            )
        return func(*args, **kwargs)


def _only_reads(func: Any, kwargs: Any) -> bool:
    """Whether a call surely makes no view of an operand, and writes into none."""
    if kwargs.get("inplace") or kwargs.get("out") is not None or func is _GET_ITEM:
        return False
    entry = TABLE.get(func)
    return (
        _runs_in_parts(func) if entry is None else entry.result in (_NEW, Result.NEW_BUT_MAY_WRITE)
    )


def _hidden_write_targets(func: Any, operands: Any) -> list[torch.Tensor]:
    """Returns the tensors that a call may change, although `written_operands` lacks them."""
    if func == _T.data.__set__:
        return [operands[0]]
    given = [x for x in operands if type(x) is _T] if calls.hides_writes(func) else []
    return [x for x in given if x.ndim == 1 and not torch.func.debug_unwrap(x).requires_grad]


def _runs_in_parts(func: Any) -> bool:
    if func is F.multi_head_attention_forward:
        return composites.MULTI_HEAD_ATTENTION.holds
    return func is composites.COND
