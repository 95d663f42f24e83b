"""Makes torch's gradient checkpointing work within a per-sample loss.

A checkpoint runs part of the forward pass again during the backward pass, when vmap and our mode
are off. So checkpoints are intercepted while a loss runs. Those of other threads stay as they are.
"""

import dataclasses
import functools
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from torch_bridge._compat import checkpoints, functorch, graph, modes, pytree
from torch_bridge._compat.checkpoints import Checkpoint, Steps
from torch_bridge._compat.modes import enter_mode, insert_mode, remove_mode
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code
from torch_bridge._per_sample.guards.loss_mode import LossMode, current_loss_mode
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.vmap.head.logits import DeferredHeads


class Recomputation:
    """Turns vmap and our mode back on while a microbatch's checkpoints are recomputed."""

    def __init__(self, layers: Layers, heads: DeferredHeads) -> None:
        self._layers, self._heads, self._is_needed = layers, heads, False
        self._refusal = None
        if failure := checkpoints.failure():
            self._refusal = _RefusingCheckpoints(f"it uses a checkpoint, and {failure}")
            enter_mode(self._refusal)
        self._depth = len(modes.function_modes())  # How many modes were entered before ours.

    @property
    def is_needed(self) -> bool:
        """Whether the backward pass will recompute. It is read before that pass starts."""
        if self._refusal:
            self._refusal.raise_if_seen()  # The loss may have caught the error.
        return self._is_needed

    @runs_users_code
    def checkpoint(self, mode: Any, checkpoint: Checkpoint) -> Steps:
        """Wraps torch's generator, which yields once, while the first forward pass runs.

        torch gets the inputs without vmap's wrappers. It can then offload them, drop them within
        an outer checkpoint, and notice one that is changed in place.
        """
        self._is_needed, function, args = True, checkpoint.function, checkpoint.args
        if torch.is_grad_enabled() and checkpoint.has_contexts:
            # A selective checkpoint counts operators, so both passes must run the same ones.
            self._layers.per_example(self._layers.trained)
            self._heads.before_a_checkpoint()
        level, has_hooks = functorch.innermost_transform()[1], bool(graph.saved_tensor_hooks())
        with modes.no_function_handlers():
            unwrapped = [
                self._layers.of_all_examples(x) if functorch.is_mapped(x) else x for x in args
            ]
            # The recomputation gets the original objects, since rules know tensors by identity.
            # Activations that saved-tensor hooks may free are not kept, and are wrapped again.
            kept = {
                i: x
                for i, x in enumerate(args)
                if not (has_hooks and functorch.is_mapped(x) and unwrapped[i].requires_grad)
                or id(x) in self._layers.known
            }
        # The graph holds `recompute`, and a cycle through the graph would never be collected.
        owner = weakref.ref(mode)

        @runs_users_code
        def recompute(*saved: Any, **keywords: Any) -> None:
            inputs = [
                kept[i] if i in kept else functorch.wrap(x, level) for i, x in enumerate(saved)
            ]
            mode = cast(Any, owner())
            mode.recomputation.run(mode, functools.partial(function, *inputs, **keywords))

        steps = checkpoint.start(recompute, tuple(unwrapped))
        with modes.no_function_handlers():
            functorch.outside_vmap(next, steps)
        try:
            yield
        except BaseException as error:
            steps.throw(error)
            raise
        next(steps, None)

    @runs_users_code
    def run(self, mode: Any, forward: Callable[[], Any]) -> None:
        """Calls `forward` under vmap and `mode`, as in the first forward pass."""
        transforms, self._layers.taps.is_recomputing = functorch.transform_depth(), True
        self._heads.before_a_recomputation()
        try:
            self._layers.start_vmap()
            insert_mode(mode, self._depth)
            forward()
        finally:
            remove_mode(mode)
            functorch.unwind_to(transforms)


class _RefusingCheckpoints(TorchFunctionMode):
    """Sends a loss that checkpoints to the loop, if this torch's checkpoints cannot be patched.

    Every kind of checkpoint either runs from `torch.utils.checkpoint`, or installs saved-tensor
    hooks. The loop keeps its guards on in both passes, so it needs no patch.
    """

    def __init__(self, reason: str) -> None:
        super().__init__()
        self._reason, self._outer_hooks, self._has_seen = reason, graph.saved_tensor_hooks(), False

    @runs_users_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(None))
        self._has_seen |= any(x is vars(torch.utils.checkpoint) for x in callers)
        self._has_seen |= graph.saved_tensor_hooks() != self._outer_hooks
        self.raise_if_seen()
        return func(*args, **(kwargs or {}))

    def raise_if_seen(self) -> None:
        if self._has_seen:
            raise NeedsLoopError(self._reason)


class _Interceptor:
    """Handles every checkpoint in the process while any thread runs a per-sample loss."""

    @runs_users_code
    def non_reentrant(self, checkpoint: Checkpoint) -> Steps:
        loss_mode = current_loss_mode()
        if loss_mode is not None and checkpoint.preserves_rng_state:
            devices = _accelerators(loss_mode, (checkpoint.args, checkpoint.kwargs))
            function = _with_current_rng_state(checkpoint.function, devices)
            checkpoint = dataclasses.replace(checkpoint, function=function)
        if loss_mode is None or loss_mode.recomputation is None:
            return checkpoint.start(checkpoint.function, checkpoint.args)
        return loss_mode.recomputation.checkpoint(loss_mode, checkpoint)

    @runs_users_code
    def reentrant(self, apply: Any, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        """Runs it as a non-reentrant checkpoint, which needs no nested backward pass."""
        loss_mode = current_loss_mode()
        if loss_mode is None:
            return apply(function, preserve_rng_state, *args)
        if not loss_mode.keeps_reentrant:
            return torch.utils.checkpoint.checkpoint(
                function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
            )
        devices = _accelerators(loss_mode, args) if preserve_rng_state else ()
        first, later = [function], _with_current_rng_state(function, devices)
        return apply(lambda *x: (first.pop() if first else later)(*x), preserve_rng_state, *args)


CHECKPOINTS = checkpoints.Interception(_Interceptor())

_devices_of_model: weakref.WeakKeyDictionary[Any, set[torch.device]] = weakref.WeakKeyDictionary()


def _accelerators(loss_mode: LossMode, arguments: Any) -> set[torch.device]:
    """Returns the devices that hold the model or the arguments, or else the GPU in use."""
    with modes.no_function_handlers():
        if loss_mode.guard not in _devices_of_model:
            _devices_of_model[loss_mode.guard] = {x.device for x in loss_mode.guard.values.values()}
        given = {x.device for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)}
    devices = {
        x for x in _devices_of_model[loss_mode.guard] | given if x.type not in ("cpu", "meta")
    }
    if not devices and torch.cuda.is_initialized():
        return {torch.device("cuda", torch.cuda.current_device())}
    return devices


def _with_current_rng_state(function: Any, devices: Iterable[torch.device]) -> Any:
    """Returns `function`, to be run with these devices' generators as they are now.

    torch saves a GPU's generator only if a positional argument lies on that GPU. Without one, a
    recomputation would draw other dropout masks than the loss did.
    """
    if not (states := _generator_states(devices)):
        return function

    @runs_users_code
    def replay(*args: Any, **kwargs: Any) -> Any:
        current = _generator_states(states)
        try:
            _set_generator_states(states)
            return function(*args, **kwargs)
        finally:
            _set_generator_states(current)

    return replay


def _generator_states(devices: Iterable[torch.device]) -> dict[torch.device, torch.Tensor]:
    with modes.no_function_handlers():
        return {x: torch.get_device_module(x).get_rng_state(x) for x in devices}


def _set_generator_states(states: dict[torch.device, torch.Tensor]) -> None:
    with modes.no_function_handlers():
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)
