"""Accelerate's private flag for prepared objects, and the internals of its wrappers."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch_bridge._compat.hooks import library_of, member
from torch_bridge._compat.probes import Probe, expect, probe, unsupported

# `accelerator.prepare` does not wrap an object with this flag.
PREPARED = "_is_accelerate_prepared"


def prepared_mark(on_prepare: Callable[[Any], None]) -> property:
    """Returns a property to use as `PREPARED`. It is always true, and reading it calls back."""

    def read(self: Any) -> bool:
        on_prepare(self)
        return True

    return property(read, lambda self, _: None)


def is_running() -> bool:
    """Whether the program has made an `Accelerator`. Merely importing Accelerate does not count."""
    state = getattr(sys.modules.get("accelerate"), "state", None)
    return bool(getattr(state, "is_initialized", bool)())


def state() -> Any:
    """Returns the shared `AcceleratorState`, or None if no `Accelerator` has been made."""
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
    def skips_prepared_objects() -> None:
        marked = types.SimpleNamespace(**{PREPARED: True})
        # A real Accelerator would overwrite the settings that all of them share.
        expect(method(mock.MagicMock(), marked) is marked, f"it ignores {PREPARED}")

    return skips_prepared_objects


def is_wrapper(x: Any) -> bool:
    """Whether this optimizer or data loader is one that `accelerator.prepare` made."""
    return library_of(x, "accelerate") is not None


def wrapped_optimizer(wrapper: Any) -> Any:
    member("accelerate", wrapper, "scaler")  # Check now that it exists, since it is replaced later.
    return member("accelerate", wrapper, "optimizer")


def replace_wrapped_optimizer(wrapper: Any, optimizer: Any) -> None:
    """Makes the wrapper step and save `optimizer`, without a gradient scaler."""
    wrapper.optimizer, wrapper.scaler = optimizer, None
    saved, own = (x.state_dict()["param_groups"][0].keys() for x in (wrapper, optimizer))
    if saved != own:
        raise unsupported("accelerate", "AcceleratedOptimizer", "it does not save its .optimizer")


def global_batch_size(wrapper: Any) -> int:
    """Returns a prepared loader's batch size, summed over processes and accumulation steps."""
    steps = member("accelerate", member("accelerate", wrapper, "gradient_state"), "num_steps")
    return member("accelerate", wrapper, "total_batch_size") * steps
