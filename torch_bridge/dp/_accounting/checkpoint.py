"""Opacus' checkpoint with one more entry. docs/internals.md gives the format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from jaxattn._accounting.ledger import ACCOUNTANT, COUNTS
from torch_bridge.dp._accounting.ledger import Ledger
from torch_bridge.dp._accounting.sharded import sharded_optimizer_state, sharded_weights

_MODULE, _OPTIMIZER = "module_state_dict", "optimizer_state_dict"
_SAME_OBJECTS = "load it into the same model, optimizer and schedulers that it was saved from"


class Parts(NamedTuple):
    """The objects whose states a checkpoint holds. All but the module may be None."""

    module: torch.nn.Module
    optimizer: Any
    noise_scheduler: Any
    grad_clip_scheduler: Any

    def optional(self) -> dict[str, Any]:
        named = list(self._asdict().items())[1:]
        return {f"{name}_state_dict": part for name, part in named if part is not None}

    def scheduled(self) -> dict[str, Any]:
        """Opacus' schedulers keep their current value on the optimizer, outside its state."""
        settings = {
            "noise_multiplier": self.noise_scheduler,
            "max_grad_norm": self.grad_clip_scheduler,
        }
        return {name: x.optimizer for name, x in settings.items() if x is not None}


def contents_of(parts: Parts, ledger: Ledger, options: dict[str, Any]) -> dict[str, Any]:
    contents = {
        _MODULE: parts.module.state_dict(**options),
        **ledger.state_dict(),
        **{key: part.state_dict() for key, part in parts.optional().items()},
    }
    contents[COUNTS] |= {name: float(getattr(x, name)) for name, x in parts.scheduled().items()}
    return contents


def restore(contents: Any, parts: Parts, ledger: Ledger, options: dict[str, Any]) -> None:
    """Validates everything first. It loads the budget before the weights, in case of Ctrl-C."""
    for key in (_MODULE, ACCOUNTANT, *parts.optional()):
        if not isinstance(contents, dict) or key not in contents:
            raise ValueError(f"the checkpoint has no {key}; {_SAME_OBJECTS}")
    progress, weights = ledger.parse(contents), contents[_MODULE]
    if COUNTS not in contents and all(name.startswith("_module.") for name in weights):
        # Opacus saves the module within its wrapper.
        weights = {name.removeprefix("_module."): x for name, x in weights.items()}
    _require_module_fit(parts.module, weights, options.get("strict", True))
    if parts.optimizer is not None:
        require_optimizer_fit(parts.optimizer, contents[_OPTIMIZER])
        state = sharded_optimizer_state(contents[_OPTIMIZER], parts.optimizer)
        contents = contents | {_OPTIMIZER: state}
    weights = sharded_weights(weights, parts.module)

    ledger.merge(progress)
    for key, part in parts.optional().items():
        part.load_state_dict(contents[key])
    for name, owner in parts.scheduled().items():
        setattr(owner, name, contents.get(COUNTS, {}).get(name, getattr(owner, name)))
    parts.module.load_state_dict(weights, **options)


def require_optimizer_fit(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    own, other = (
        [len(group["params"]) for group in groups]
        for groups in (optimizer.param_groups, saved["param_groups"])
    )
    if own != other:
        raise ValueError(
            "the number of parameter groups and their sizes must match: "
            f"the optimizer has sizes {own}, and the saved one {other}; {_SAME_OBJECTS}"
        )


def _require_module_fit(module: torch.nn.Module, saved: Mapping[str, Any], strict: bool) -> None:
    """Raises before anything changes; `load_state_dict` would first copy the tensors that fit."""
    own = module.state_dict()
    if strict and (different := own.keys() ^ saved.keys()):
        raise ValueError(
            f"only one of module and the checkpoint has {sorted(different)[:5]}; {_SAME_OBJECTS}"
        )
    for name in sorted(own.keys() & saved.keys()):
        shapes = [getattr(x[name], "shape", None) for x in (own, saved)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} is {shapes[0]} in module, and {shapes[1]} in the checkpoint")
