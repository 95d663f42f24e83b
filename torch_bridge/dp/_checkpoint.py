"""Opacus' checkpoint with one more entry. docs/internals.md gives the format."""

import copy
import os
import pickle
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from torch_bridge.dp._loader import Position

Destination = str | os.PathLike[str] | IO[bytes]

_FORMAT_VERSION = 1
_ACCOUNTANT, _MODULE, _OWN = "privacy_accountant_state_dict", "module_state_dict", "jaxattn"


class Parts(NamedTuple):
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


class Progress(NamedTuple):
    accountant: Any
    steps: int
    position: Position


def contents_of(parts: Parts, progress: Progress, options: dict[str, Any]) -> dict[str, Any]:
    own = {"version": _FORMAT_VERSION, "steps": progress.steps, **progress.position._asdict()}
    own |= {name: float(getattr(owner, name)) for name, owner in parts.scheduled().items()}
    return {
        _MODULE: parts.module.state_dict(**options),
        _ACCOUNTANT: progress.accountant.state_dict(),
        _OWN: own,
        **{key: part.state_dict() for key, part in parts.optional().items()},
    }


def write(contents: dict[str, Any], destination: Destination, options: dict[str, Any]) -> None:
    """A file is replaced whole or not at all, because it may be the one record of the budget."""
    if not isinstance(destination, str | os.PathLike):
        torch.save(contents, destination, **options)
        return
    path = Path(destination).resolve()
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file, **options)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(source: Destination, options: dict[str, Any]) -> Any:
    options = {"map_location": "cpu", **options}
    try:
        return torch.load(source, **options)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "the checkpoint is damaged, or holds more than tensors and plain values; if you trust "
            "it, pass torch_load_kwargs={'weights_only': False}"
        ) from error


def restore(contents: Any, parts: Parts, accountant: Any, options: dict[str, Any]) -> Progress:
    """Loads `parts`, after all checks. The progress holds a copy of `accountant`."""
    for key in (_MODULE, _ACCOUNTANT, *parts.optional()):
        if not isinstance(contents, dict) or key not in contents:
            raise ValueError(f"the checkpoint has no {key}")
    accountant = copy.copy(accountant)
    accountant.load_state_dict(contents[_ACCOUNTANT])
    steps = sum(count for _, _, count in accountant.history)
    own = contents.get(
        _OWN, {"version": 1, "steps": steps, "next_batch": steps, "left_in_epoch": 0}
    )
    if own["version"] > _FORMAT_VERSION:
        raise ValueError(f"the checkpoint has format {own['version']}; upgrade jaxattn")
    progress = Progress(accountant, own["steps"], Position(own["next_batch"], own["left_in_epoch"]))
    weights = contents[_MODULE]
    if _OWN not in contents and all(name.startswith("_module.") for name in weights):
        weights = {
            name.removeprefix("_module."): x for name, x in weights.items()
        }  # Opacus' wrapper.
    _require_fit(parts.module, weights, options.get("strict", True))

    for (
        key,
        part,
    ) in parts.optional().items():  # The optimizer is first, and checks before it loads.
        part.load_state_dict(contents[key])
    for name, owner in parts.scheduled().items():
        setattr(owner, name, own.get(name, getattr(owner, name)))
    parts.module.load_state_dict(weights, **options)
    return progress


def _require_fit(module: torch.nn.Module, saved: Mapping[str, Any], strict: bool) -> None:
    """`load_state_dict` copies what fits before it raises."""
    own = module.state_dict()
    if strict and (different := own.keys() ^ saved.keys()):
        raise ValueError(f"only one of module and the checkpoint has {sorted(different)[:5]}")
    for name in sorted(own.keys() & saved.keys()):
        shapes = [getattr(x[name], "shape", None) for x in (own, saved)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} is {shapes[0]} in module, and {shapes[1]} in the checkpoint")
