"""Validates a model and its loss, and runs them without leaving side effects."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from jaxattn._core import generators
from jaxattn._core.callables import variables_of_loss
from torch_bridge._cleanup import Result, with_cleanup
from torch_bridge._compat import dynamo
from torch_bridge._compat.modes import ThreadState, enter_mode
from torch_bridge._compat.modules import (
    BatchNorm,
    NormWithStatistics,
    modules_by_name,
    own_parameters,
)
from torch_bridge._per_sample import compiled_loss
from torch_bridge._per_sample.fallback import ParameterWriteError, runs_users_code
from torch_bridge._per_sample.guards.loss_mode import current_loss_mode
from torch_bridge._per_sample.guards.state import ModelState
from torch_bridge._per_sample.guards.writes import WriteGuard
from torch_bridge._per_sample.layers import quantised
from torch_bridge._per_sample.vmap.checkpoints import CHECKPOINTS

LossFn = Callable[[Any, Any], Any]  # It returns the loss, or with `has_aux` a pair (loss, aux).

_EAGER = dynamo.eager_while(current_loss_mode)


class Objective:
    """A loss function and its model, for the length of one call.

    It lists the modules and parameters once, because for a deep model that takes as long as running
    several layers.
    """

    def __init__(
        self,
        loss_fn: LossFn,
        model: nn.Module,
        has_aux: bool = False,
        mode: TorchFunctionMode | None = None,
        scale: float = 1.0,
    ) -> None:
        """Both passes run under `mode`, if one is given. The loss is multiplied by `scale`."""
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, got {type(loss_fn).__name__}")
        self.loss_fn, self.model, self._mode = loss_fn, model, mode
        self.has_aux, self._scale = has_aux, scale
        self.variant = has_aux, scale, type(mode)  # Part of a compiled trace's cache key.
        self.compile_settings = compiled_loss.settings_of(loss_fn)
        self.modules, all_parameters = check_model(model)
        self._all_parameters = all_parameters
        self.parameters = {name: p for name, p in all_parameters.items() if p.requires_grad}
        self.names_by_id = {id(p): name for name, p in all_parameters.items()}
        self.devices = {p.device for p in self.parameters.values()}
        self.thread = ThreadState(x.type for x in self.devices)
        # The names of the calls that ran once for each example, outside vmap.
        self.slow_calls: dict[str, None] = {}
        self.remarks: dict[str, None] = {}  # Warnings about the loss, as an ordered set.
        self.shares_computed_weights = True  # Until the loss raises `SharedWeightError`.

    # These two are lazy, because replaying a compiled loss needs neither.
    @functools.cached_property
    def _state(self) -> ModelState:
        return ModelState(list(self.modules.values()))

    @functools.cached_property
    def guard(self) -> WriteGuard:
        others = [x for x in self._state.all_tensors() if id(x) not in self.names_by_id]
        return WriteGuard(self._all_parameters, others)

    @runs_users_code
    def loss(self, batch: Any) -> tuple[torch.Tensor, Any]:
        """Returns the scalar loss, and the aux, which is None without `has_aux`."""
        try:
            result = self.loss_fn(self.model, batch)
        finally:
            if self.compile_settings:
                self.remarks.pop(compiled_loss.NOT_RECOGNISED, None)
        if not self.has_aux:
            return self._scaled(_as_scalar(result)), None
        if not isinstance(result, tuple | list) or len(result) != 2:
            kind = type(result).__name__
            kind += f" of {len(result)}" if isinstance(result, tuple | list) else ""
            raise TypeError(f"with has_aux, loss_fn must return a pair (loss, aux), got {kind}")
        return self._scaled(_as_scalar(result[0])), result[1]

    def host_generators(self) -> generators.HostGenerators:
        held = self._state.attributes_of_type(generators.TYPES)
        return generators.HostGenerators.of_loss(self.loss_fn, held)

    def torch_generators(self) -> list[torch.Generator]:
        """Returns the generators that a module holds, or that the loss function itself names."""
        variables = variables_of_loss(self.loss_fn).values()
        named = [x for x in variables if isinstance(x, torch.Generator)]
        return self._state.attributes_of_type(torch.Generator) + named

    def run_and_restore(self, passes: Callable[[], Result]) -> Result:
        """Runs a forward and a backward pass, then restores the model and torch's state."""

        def with_the_model() -> Result:
            torch.set_grad_enabled(True)
            _EAGER.acquire(self)
            CHECKPOINTS.acquire(self)
            self._state.lend_copies()
            quantised.prepare_bitsandbytes(self.modules.values())
            for module in self.modules.values():
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    module.require_backward_grad_sync = False
            if self._mode:
                enter_mode(self._mode)
            return passes()

        def outside_inference_mode() -> Result:
            with torch.inference_mode(False):
                return with_the_model()

        body = outside_inference_mode if torch.is_inference_mode_enabled() else with_the_model
        guard = self.guard  # It is made before the loss can change anything.
        try:
            result = with_cleanup(body, self._restore)
        except Exception as error:
            if guard.changed and not isinstance(error, ParameterWriteError):
                raise ParameterWriteError(guard.changed) from error  # TorchScript rewraps it.
            raise
        if guard.changed:
            raise ParameterWriteError(guard.changed)
        return result

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self._scale == 1 else loss * self._scale

    def _restore(self) -> None:
        self.thread.restore()
        _EAGER.release(self)
        CHECKPOINTS.release(self)
        self._state.restore()
        self.guard.restore()


def _as_scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        cure = "; pass has_aux=True to return (loss, aux)" if isinstance(loss, tuple) else ""
        raise TypeError(f"loss_fn must return a scalar tensor, got {type(loss).__name__}{cure}")
    if loss.numel() != 1:
        raise ValueError(f"loss_fn must return a scalar, got shape {tuple(loss.shape)}")
    return loss.reshape(()) if loss.ndim else loss


def check_model(model: nn.Module) -> tuple[Mapping[str, nn.Module], Mapping[str, nn.Parameter]]:
    """Returns a model's modules and parameters by name, or raises if it cannot be clipped."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules = modules_by_name(model)
    parameters = _parameters_of(model, modules)
    for name, module in modules.items():
        kind: Any = type(module)
        if _may_be_refused(kind) and (reason := _reason_to_refuse(module)):
            raise ValueError(f"{name or 'model'} is a {type(module).__name__} {reason}")
    for name, p in parameters.items():
        if type(p) is nn.Parameter and p.layout is torch.strided:
            continue
        if nn.parameter.is_lazy(p):
            raise ValueError(f"{name} is not initialised; run the model once on public data")
        if p.requires_grad and p.layout != torch.strided:
            raise ValueError(f"{name} must be dense and whole, got a sparse parameter")
        if p.requires_grad and hasattr(p, "placements"):
            raise ValueError(
                f"{name} must be dense and whole, got a sharded parameter; train a model under "
                "fully_shard through dp.PrivacyEngine"
            )
    if not any(p.requires_grad for p in parameters.values()):
        raise ValueError("model must have a parameter that requires grad, got none")
    return modules, parameters


def _parameters_of(model: nn.Module, modules: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    """`dict(model.named_parameters())`, without walking the modules again."""
    if type(model).named_parameters is not nn.Module.named_parameters:
        return dict(model.named_parameters())
    named: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in modules.items():
        for name, p in own_parameters(module).items():
            if p is not None and id(p) not in named:
                named[id(p)] = f"{prefix}.{name}" if prefix else name, p
    return dict(named.values())


@functools.lru_cache(1024)
def _may_be_refused(kind: type) -> bool:
    suspects = (NormWithStatistics, nn.Embedding, nn.EmbeddingBag)
    return issubclass(kind, suspects) or kind.__name__ == "FullyShardedDataParallel"


def _reason_to_refuse(module: nn.Module) -> str | None:
    if isinstance(module, BatchNorm) and module.training:
        return (
            "in training mode, which mixes the examples of a batch; put it in eval mode or replace "
            "it with GroupNorm"
        )
    if isinstance(module, NormWithStatistics) and module.training and module.track_running_stats:
        return "whose running statistics would hold the data; set track_running_stats=False"
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
        return "with max_norm, which rewrites the rows that the data looks up; set max_norm=None"
    if type(module).__name__ == "FullyShardedDataParallel":
        return (
            "which sums gradients over ranks before they can be clipped; shard it with "
            "fully_shard, or pass an unsharded model"
        )
    return None
