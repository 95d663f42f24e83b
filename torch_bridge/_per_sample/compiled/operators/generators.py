"""Follows torch's random generators through a trace. No operator shows that one was rewound."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_bridge._per_sample.compiled.operators.graph import Step, Value

SETS_THE_GENERATOR = (
    "it seeds or rewinds a random generator, other than to recompute a checkpoint; do that "
    "outside the loss"
)


def with_generators(devices: Iterable[torch.device]) -> list[torch.device]:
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
    """Each draw must go on where the last new one ended, or else repeat an earlier one."""

    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices
        self._steps: dict[bytes, Step] = {}  # By the position from which each has drawn.
        self._end = self.position()

    def position(self) -> bytes:
        states = (bytes(x.tolist()) for x in states_of(self.devices).values())
        return hashlib.blake2b(b"".join(states)).digest()

    def is_at_its_end(self) -> bool:
        return self.position() == self._end

    def place(self, step: Step, start: bytes) -> bool:
        """Notes a step that has drawn from `start`, and returns whether a replay can do so too."""
        if start == self._end:
            self._steps[start], self._end = step, self.position()
            return True
        step.repeats = self._steps.get(start)
        return step.repeats is not None and _form_of(step) == _form_of(step.repeats)


def _form_of(step: Step) -> Any:
    def form(x: Any) -> Any:
        return (x.layout.shape, x.layout.reading) if type(x) is Value else x

    return step.operator, list(map(form, step.args)), {n: form(x) for n, x in step.kwargs.items()}
