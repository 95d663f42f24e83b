"""Clips each rank's own examples, and leaves every rank with its shard of the sum over all."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from torch_bridge._cleanup import Result, with_cleanup
from torch_bridge._compat import dispatch, modes
from torch_bridge._factors.arithmetic import acc_dtype
from torch_bridge.dp._distributed import collectives, fsdp
from torch_bridge.dp._distributed.lockstep import Lockstep, Need, Request
from torch_bridge.dp._distributed.stand_ins import StandIns

Sums = dict[torch.Tensor, torch.Tensor]  # By parameter, and sharded like it.

_ABSENT = object()


class ShardedSums:
    """Computes clipped sums for a model under `fully_shard`.

    All ranks must take part in each step, but they may call `compute` a different number of times.
    """

    def __init__(self, model: nn.Module) -> None:
        dispatch.require_suspension()
        self._model, self._units = model, fsdp.units_of(model)
        self._lockstep = Lockstep()
        self._stand_ins: StandIns | None = None
        self._sums: Sums = {}

    @property
    def parts(self) -> list[list[str]]:
        """The trained parameters' names, in the groups whose sums may exist whole at one time."""
        return [[n for n, p in unit.parameters.items() if p.requires_grad] for unit in self._units]

    def compute(self, clip: Callable[[], Result]) -> tuple[Result, Sums]:
        """Runs `clip`, which sees an unsharded model and must hand all its sums to `add`."""
        self._start()
        self._units = fsdp.units_of(self._model)  # Loading with assign=True replaces parameters.
        try:
            result = self.as_unsharded(clip)
        except Exception:
            self._lockstep.report_failure()
            raise
        self._wait_for(Request(Need.END_OF_BACKWARD))
        return result, self._take_sums()

    def add(self, part: int, sums: Mapping[str, torch.Tensor]) -> None:
        self._wait_for(Request(Need.REDUCE, part), sums)

    def join_for_step(self) -> Iterator[Sums]:
        """Serves the ranks that have more calls of `compute`, and yields each call's shards."""
        self._start()
        while self._wait_for(Request(Need.STEP)).need != Need.STEP:
            yield self._take_sums()

    def reshard(self) -> None:
        fsdp.reshard(self._model)

    def as_unsharded(self, function: Callable[[], Result]) -> Result:
        stand_ins = StandIns(self._units, lambda unit: self._wait_for(Request(Need.GATHER, unit)))
        changes = [*stand_ins.in_place_of_shards(self._model)]
        changes += fsdp.without_communication(self._model)
        originals = [(holder, key, holder.get(key, _ABSENT)) for holder, key, _ in changes]
        thread = modes.ThreadState(())

        def install() -> Result:
            self._stand_ins = stand_ins
            _replace(changes)
            modes.enter_mode(stand_ins)
            return function()

        def restore() -> None:
            thread.restore()
            _replace(originals)
            self._stand_ins = None

        return with_cleanup(install, restore)

    def _start(self) -> None:
        self._sums = {}
        self._lockstep.start_call()

    def _take_sums(self) -> Sums:
        """Has zeros if no rank had an example, because a step adds noise all the same."""
        sums, self._sums = self._sums, {}
        for unit in self._units:
            for p in unit.parameters.values():
                if p.requires_grad and p not in sums:
                    sums[p] = torch.zeros_like(p, dtype=acc_dtype(p.dtype))
        return sums

    def _wait_for(self, own: Request, sums: Mapping[str, torch.Tensor] | None = None) -> Request:
        def serve(request: Request) -> None:
            unit, is_own = self._units[request.unit], request == own
            if request.need == Need.GATHER:
                self._gather(unit, self._stand_ins if is_own else None)
            elif request.need == Need.REDUCE:
                self._reduce(unit, sums if sums and is_own else {})

        with torch.no_grad(), dispatch.no_dispatch_modes(), modes.no_function_handlers():
            return self._lockstep.wait_for(own, serve)

    def _gather(self, unit: fsdp.Unit, stand_ins: StandIns | None) -> None:
        parameters = list(unit.parameters.values())
        for i, whole in collectives.gather(parameters, list(map(unit.dtype_of, parameters))):
            if stand_ins:
                stand_ins.fill(parameters[i], whole)

    def _reduce(self, unit: fsdp.Unit, sums: Mapping[str, torch.Tensor]) -> None:
        trained = {name: p for name, p in unit.parameters.items() if p.requires_grad}
        parameters, wholes = list(trained.values()), [sums.get(name) for name in trained]
        shards = collectives.shards_of_sums(
            parameters, wholes, [acc_dtype(p.dtype) for p in parameters]
        )
        for p, shard in zip(parameters, shards, strict=True):
            self._sums[p] = self._sums[p].add_(shard) if p in self._sums else shard


def _replace(changes: list[fsdp.Replacement]) -> None:
    for holder, key, value in changes:
        if value is _ABSENT:
            holder.pop(key, None)
        else:
            holder[key] = value
