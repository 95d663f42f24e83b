"""Decides whether an error under vmap means falling back to the loop, and explains it to users."""

import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

import torch
import torch.utils.checkpoint

from torch_bridge._compat.probes import UnsupportedVersionError

Function = TypeVar("Function", bound=Callable[..., Any])

_OURS = ("jaxattn.", *(f"torch_bridge.{x}." for x in ("_per_sample", "_factors", "_attention")))
_RUNNING_USERS_CODE: set[CodeType] = set()
# Only a GPU's allocator raises `torch.OutOfMemoryError`, so we also match these messages.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")

# A reason for the loop follows the word "because" in a warning. Its "it" is the loss.
DATA_DEPENDENT_BRANCH = (
    "it has data-dependent control flow, on which examples differ; use torch.where"
)
READ_INTO_PYTHON = (
    "it reads a tensor into Python, as .item() does, and the examples' values differ; keep it a "
    "tensor, and return metrics with has_aux"
)
DATA_DEPENDENT_SHAPE = (
    "a shape depends on data and differs between examples, as with a boolean index; use a mask "
    "and torch.where"
)
ESCAPED = (
    "this tensor was computed within a per-sample loss, and kept by a side effect such as "
    "self.log, a metric's update, a list or a cache. The loss runs once for many examples, so its "
    "tensors have no meaning outside. Return (loss, value) from it with has_aux=True, and cache "
    "only tensors that depend on neither the batch nor the parameters"
)
SHARED_WRITE = (
    "it writes an example's values into a tensor that all examples share; use the out-of-place "
    "operation, and return metrics with has_aux"
)


class NeedsLoopError(NotImplementedError):
    """The loss cannot be vectorised. The message gives the cause and how to avoid it."""


class DisagreementError(NeedsLoopError):
    """The examples take different paths through the loss, so each of `groups` must be rerun."""

    def __init__(self, reason: str, groups: list[list[int]]) -> None:
        super().__init__(reason)
        self.groups = groups  # Each lists positions in the microbatch.


class Refusals:
    """Remembers the first error that aborts a microbatch, because the loss may swallow it."""

    def __init__(self) -> None:
        self.first: Exception | None = None

    def note(self, error: Exception) -> None:
        self.first = self.first or error

    def refuse(self, error: NeedsLoopError) -> NoReturn:
        self.note(error)
        raise error


class ParameterWriteError(ValueError):
    """The loss modifies a parameter. This is always raised, since the loop would not help."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the loss changes the parameter {name} in place, so the data would reach it without "
            "noise; do that outside the forward pass"
        )


def runs_users_code(function: Function) -> Function:
    """Marks a function of ours that forwards the user's call, so its errors are not our bugs.

    `reason_for_loop` looks at our innermost frame in a traceback. If that function has this mark,
    the loop takes over. Otherwise the error is raised.
    """
    _RUNNING_USERS_CODE.add(function.__code__)
    return function


def reason_for_loop(error: Exception, outer: BaseException | None) -> str | None:
    """Returns why the loop must take over after `error`, or None if `error` must be raised.

    Our own bugs, writes to parameters, interrupts and out-of-memory errors are raised. `outer` is
    the error that our caller is already handling, such as an earlier out-of-memory error.
    """
    if any(map(is_fatal, _chain(error, outer))):
        return None
    frames = list(traceback.walk_tb(error.__traceback__))
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, UnsupportedVersionError):
        return message
    if isinstance(error, NeedsLoopError):
        return message + _place(frames)
    if "setup_context" in message or "does not have vmap support" in str(error):
        return _describe_function(frames) + _place(frames)
    if isinstance(error, torch.utils.checkpoint.CheckpointError):
        return "a checkpoint runs other operations when it is recomputed; make both runs alike"
    last_of_ours = [frame for frame, _ in frames if _module_of(frame).startswith(_OURS)][-1]
    if last_of_ours.f_code not in _RUNNING_USERS_CODE:
        return None
    # If the loss itself is at fault, the loop raises the error again and this is never shown.
    return (
        f"one of its operations fails under vmap ({type(error).__name__}: "
        f"{message[:300]}); write that step in another way{_place(frames)}"
    )


def _chain(error: BaseException | None, outer: BaseException | None) -> Iterator[BaseException]:
    while error is not None and error is not outer:
        yield error
        error = error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    says_so = any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def is_fatal(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt | ParameterWriteError) or is_out_of_memory(error)


def lacks_a_vmap_rule(name: str | None) -> str:
    subject = f"the autograd.Function {name}" if name else "an autograd.Function"
    return f"{subject} has no vmap rule; give it setup_context and generate_vmap_rule = True"


def _describe_function(frames: list[tuple[FrameType, int]]) -> str:
    """Names the autograd.Function that vmap has refused."""
    classes = [frame.f_locals.get("cls") for frame, _ in frames if frame.f_code.co_name == "apply"]
    if classes:
        return lacks_a_vmap_rule(getattr(classes[-1], "__name__", None))
    frame, line = frames[-1]  # In torch 2.16 `apply` has no frame, so only the source names it.
    named = re.findall(r"(\w+)\.apply\(", linecache.getline(frame.f_code.co_filename, line))
    return lacks_a_vmap_rule(named[0] if len(named) == 1 else None)


def place_of_caller() -> str:
    return _place(list(traceback.walk_stack(inspect.currentframe()))[::-1])


def _place(frames: list[tuple[FrameType, int]]) -> str:
    """Names the innermost line of the user's or a model library's code."""
    for frame, line in reversed(frames):
        if _module_of(frame).partition(".")[0] not in ("torch", "torch_bridge", "contextlib"):
            return f" (at {Path(frame.f_code.co_filename).name}:{line}, in {frame.f_code.co_name})"
    return ""


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
