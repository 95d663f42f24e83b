"""Makes torch's gradient checkpointing work within a per-sample loss.

A checkpoint runs part of the forward pass again during the backward pass, when vmap and our mode
are off. torch has no hook around that, so two names in `torch.utils.checkpoint` are replaced while
a loss runs. The replacements leave the calls of other threads as they are.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Generator
from typing import Any, cast

import torch
import torch.utils.checkpoint

from torch_bridge._cleanup import SharedOverride
from torch_bridge._compat import functorch, graph, modes
from torch_bridge._compat.modes import insert_mode, remove_mode
from torch_bridge._per_sample.fallback import runs_users_code
from torch_bridge._per_sample.guards.watch import current_watch
from torch_bridge._per_sample.layers.standard import Layers

_TORCH: Any = torch.utils.checkpoint
_GENERATOR = "_checkpoint_without_reentrant_generator"
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"  # It imports that by name.
_torchs_generator, _torchs_apply = getattr(_TORCH, _GENERATOR), _TORCH.CheckpointFunction.apply


class Recomputation:
    """Puts the checkpoints of one vectorised microbatch back under its vmap and its mode."""

    def __init__(self, layers: Layers, parameters: list[torch.Tensor]) -> None:
        self._layers, self._parameters = layers, parameters
        self.is_needed = False
        self._depth = len(modes.function_modes())  # The modes below ours.

    @runs_users_code
    def checkpoint(
        self, mode: Any, function: Any, args: Any, kwargs: Any
    ) -> Generator[None, None, None]:
        """Wraps torch's generator, which yields once, while the first forward pass runs.

        torch gets the inputs without vmap's wrappers. It can then offload them, drop them within
        an outer checkpoint, and notice one that is changed in place.
        """
        self.is_needed = True
        if torch.is_grad_enabled() and args[1] is not _TORCH.noop_context_fn:
            # A selective checkpoint counts operators, so both passes must run the same ones.
            self._layers.per_example(self._parameters)
        level, has_hooks = functorch.innermost_transform()[1], bool(graph.saved_tensor_hooks())
        with modes.no_function_handlers():
            unwrapped = [
                self._layers.of_all_examples(x) if functorch.is_mapped(x) else x for x in args
            ]
            # An input is used again as the same object, unless hooks may free an activation.
            kept = {
                i: x
                for i, x in enumerate(args)
                if not (has_hooks and functorch.is_mapped(x) and unwrapped[i].requires_grad)
                or id(x) in self._layers.known
            }
        # The graph holds `recompute`, and a cycle through the graph would never be collected.
        count, owner = len(args), weakref.ref(mode)

        @runs_users_code
        def recompute(*saved: Any, **keywords: Any) -> None:
            inputs = [
                kept[i] if i in kept else functorch.wrap(x, level)
                for i, x in enumerate(saved, count - len(saved))  # torch's options come first.
            ]
            mode = cast(Any, owner())
            mode.recomputation.run(mode, functools.partial(function, *inputs, **keywords))

        steps = _torchs_generator(recompute, *unwrapped, **kwargs)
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
        """Calls `forward` as the first forward pass did."""
        transforms, self._layers.taps.is_recomputing = functorch.transform_depth(), True
        try:
            self._layers.start_vmap()
            insert_mode(mode, self._depth)
            forward()
        finally:
            remove_mode(mode)
            functorch.unwind_to(transforms)


def _generator(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    watch = current_watch()
    if watch is None or watch.recomputation is None:
        return _torchs_generator(function, *args, **kwargs)
    return watch.recomputation.checkpoint(watch, function, args, kwargs)


@runs_users_code
def _apply_reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """Runs a reentrant checkpoint as the other kind, which needs no backward pass of its own."""
    watch = current_watch()
    if watch is None or watch.keeps_reentrant:
        return _torchs_apply(function, preserve_rng_state, *args)
    return _TORCH.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


def _install(is_on: bool) -> None:
    for module in filter(None, (_TORCH, sys.modules.get(_COMPOSABLE))):
        setattr(module, _GENERATOR, _generator if is_on else _torchs_generator)
    if is_on:
        _TORCH.CheckpointFunction.apply = staticmethod(_apply_reentrant)
    elif "apply" in vars(_TORCH.CheckpointFunction):
        del _TORCH.CheckpointFunction.apply  # torch's own is inherited.


CHECKPOINTS = SharedOverride(lambda: False, _install, lambda _: True)
