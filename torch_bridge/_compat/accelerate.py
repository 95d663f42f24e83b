"""Accelerate's private mark of prepared objects, and the insides of its wrappers."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch_bridge._compat.hooks import library_of, member
from torch_bridge._compat.probes import Probe, expect, probe, unsupported

PREPARED = "_is_accelerate_prepared"  # `accelerator.prepare` returns such an object as it is.


def prepared_mark(on_prepare: Callable[[Any], None]) -> property:
    """Returns the value of `PREPARED` for a class whose instances Accelerate must not wrap."""

    def read(self: Any) -> bool:
        on_prepare(self)
        return True

    return property(read, lambda self, _: None)


def is_running() -> bool:
    """Whether the program has made an `Accelerator`. Merely importing Accelerate does not count."""
    state = getattr(sys.modules.get("accelerate"), "state", None)
    return bool(getattr(state, "is_initialized", bool)())


def state() -> Any:
    """The shared `AcceleratorState`, or None if there is none. Accelerate must be in use."""
    return _shared("AcceleratorState")


def accumulation_steps() -> int | None:
    gradients = _shared("GradientState")
    return gradients and member("accelerate", gradients, "num_steps")


def _shared(name: str) -> Any:
    if not sys.modules.get("accelerate"):  # A prepared loader was unpickled in another program.
        return None
    module = member("accelerate", sys.modules["accelerate"], "state")
    is_initialized = member("accelerate", module, "is_initialized")
    return member("accelerate", module, name)() if is_initialized() else None


def require_mark_honoured() -> None:
    """Raises if `accelerator.prepare` would wrap or shard a marked optimizer or data loader."""
    if is_running():
        accelerator = sys.modules["accelerate"].Accelerator
        for name in ("prepare_optimizer", "prepare_data_loader"):
            _probe_of(name, member("accelerate", accelerator, name)).require()


@functools.cache
def _probe_of(name: str, method: Callable[..., Any]) -> Probe:
    @probe(f"how Accelerator.{name} recognises a prepared object", "accelerate")
    def returns_it_as_it_is() -> None:
        marked = types.SimpleNamespace(**{PREPARED: True})
        # A real Accelerator would overwrite the settings that all of them share.
        expect(method(mock.MagicMock(), marked) is marked, f"it ignores {PREPARED}")

    return returns_it_as_it_is


def is_wrapper(x: Any) -> bool:
    """Whether this optimizer or data loader is one that `accelerator.prepare` made."""
    return library_of(x, "accelerate") is not None


def optimizer_within(wrapper: Any) -> Any:
    member("accelerate", wrapper, "scaler")  # Before anything changes: it is replaced later.
    return member("accelerate", wrapper, "optimizer")


def put_within(wrapper: Any, optimizer: Any) -> None:
    """Makes the wrapper step and save `optimizer`, without a gradient scaler."""
    wrapper.optimizer, wrapper.scaler = optimizer, None
    saved, own = (x.state_dict()["param_groups"][0].keys() for x in (wrapper, optimizer))
    if saved != own:
        raise unsupported("accelerate", "AcceleratedOptimizer", "it does not save its .optimizer")


def global_batch_size(wrapper: Any) -> int:
    """The examples in one step of a prepared loader, over all processes and accumulation steps."""
    steps = member("accelerate", member("accelerate", wrapper, "gradient_state"), "num_steps")
    return member("accelerate", wrapper, "total_batch_size") * steps
