"""Tracks torch's random generators during a trace, since no operator shows a seed or a rewind."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_bridge._per_sample.compiled.operators.graph import Step, Value

SETS_THE_GENERATOR = (
    "it seeds or rewinds a random generator, other than to recompute a checkpoint; do that "
    "outside the loss"
)


def generator_devices(devices: Iterable[torch.device]) -> list[torch.device]:
    """Returns the CPU, and those of `devices` that have a random generator of their own."""
    others = {x for x in devices if x.type not in ("cpu", "meta")}
    return [torch.device("cpu"), *sorted(others, key=str)]


def states_of(devices: Iterable[torch.device]) -> dict[torch.device, torch.Tensor]:
    return {
        x: torch.get_rng_state() if x.type == "cpu" else torch.get_device_module(x).get_rng_state(x)
        for x in devices
    }


def set_states(states: dict[torch.device, torch.Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def draw_again(
    states: dict[torch.device, torch.Tensor], operator: Callable[..., Any], *args: Any, **named: Any
) -> Any:
    """Runs an operator from earlier states of the generators, and then puts them back."""
    current = states_of(states)
    try:
        set_states(states)
        return operator(*args, **named)
    finally:
        set_states(current)


class DrawHistory:
    """Checks that each draw continues the generators' sequence, or repeats an earlier draw."""

    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices
        self._steps: dict[bytes, Step] = {}  # By the generators' position before the draw.
        self._end = self.position()

    def position(self) -> bytes:
        """Returns a hash of the generators' states."""
        states = (bytes(x.tolist()) for x in states_of(self.devices).values())
        return hashlib.blake2b(b"".join(states)).digest()

    def is_at_its_end(self) -> bool:
        return self.position() == self._end

    def record_draw(self, step: Step, start: bytes) -> bool:
        """Records a step that drew from position `start`. Returns whether it can be replayed."""
        if start == self._end:
            self._steps[start], self._end = step, self.position()
            return True
        step.repeats = self._steps.get(start)
        return step.repeats is not None and _signature_of(step) == _signature_of(step.repeats)


def _signature_of(step: Step) -> Any:
    """Returns a step's operator and arguments, with each tensor reduced to its shape and dtype."""

    def describe(x: Any) -> Any:
        return (x.layout.shape, x.layout.element_type) if type(x) is Value else x

    return (
        step.operator,
        list(map(describe, step.args)),
        {n: describe(x) for n, x in step.kwargs.items()},
    )
