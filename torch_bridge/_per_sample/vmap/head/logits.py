"""The lazy tensor that a large head returns. It is materialised only if no rule handles a use."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from torch_bridge._compat import functorch, graph, modes, pytree, tensors
from torch_bridge._factors.head.tiles import Head
from torch_bridge._per_sample.fallback import ESCAPED, NeedsLoopError, runs_users_code
from torch_bridge._per_sample.guards.escapes import Escaped
from torch_bridge._per_sample.layers.deferred import Deferred
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.weight import Weight

Run = Callable[[Any, Any, Any], Any]  # Runs a torch function on its args and kwargs, as usual.


class Recipe(NamedTuple):
    """Says how to compute deferred logits: as `Head` does, then optionally `log_softmax`."""

    inputs: torch.Tensor  # In the logits' shape, but with the head's width along `axis`.
    axis: int  # The vocabulary axis.
    weight: Weight
    bias: Weight
    scale: float = 1.0
    cap: float | None = None
    times_log_softmax: float | None = None  # If set, the values are this times the `log_softmax`.
    # The version counter of a weight outside the model, which nothing guards against writes.
    weight_version: int | None = None

    @property
    def requires_grad(self) -> bool:
        inputs = torch.func.debug_unwrap(self.inputs)  # vmap's wrapper never requires a gradient.
        return inputs.requires_grad or bool(self.weight.gradients or self.bias.gradients)

    @property
    def head(self) -> Head:
        self.require_unchanged()
        return Head(self.weight.value, self.bias.value, self.scale, self.cap)

    def detached(self) -> "Recipe":
        weight, bias = (x._replace(gradients=None) for x in (self.weight, self.bias))
        return self._replace(inputs=self.inputs.detach(), weight=weight, bias=bias)

    def require_unchanged(self) -> None:
        version = self.weight_version
        if version is not None and version != tensors.version_of(self.weight.value):
            raise NeedsLoopError("it changes a head's weight after using it; change a copy")


class Logits(Deferred):
    """A deferred tensor whose `recipe` is a `Recipe`."""

    pack_hook: weakref.ref[Any] | None  # The saved-tensor hook under which it was made.

    def is_from_outside_the_checkpoint(self) -> bool:
        """Whether the running checkpoint began after these logits were made.

        They may be materialised by the time it is recomputed. Both of its passes must run the same
        operations, so the first must materialise them too.
        """
        return _is_under_another_hook(self.pack_hook)


class DeferredHeads:
    """The deferred logits of one microbatch."""

    def __init__(self, layers: Layers, run: Run) -> None:
        """`run` is a method of the mode. Autograd's graph may hold logits, so it is held weakly."""
        self.layers, self._run = layers, weakref.WeakMethod(run)
        self._pending: list[weakref.ref[Logits]] = []

    def defer(
        self,
        recipe: Recipe,
        dtype: torch.dtype,
        call: tuple[Any, Any, Any],
        item: int | None = None,
    ) -> Logits:
        """Returns a stand-in for the result of a call, or for an `item` of its results."""
        run, device = self._run, recipe.inputs.device
        is_grad_enabled, autocast = torch.is_grad_enabled(), _autocast_of(device.type)
        func, *arguments = call
        args, kwargs = pytree.tree_map(lambda x: x, arguments)  # The caller may change its lists.
        pack_hook = weakref.ref(hooks[0]) if (hooks := graph.saved_tensor_hooks()) else None
        recipe = recipe if is_grad_enabled else recipe.detached()
        # This view goes through the mode, so it becomes `Escaped` when the microbatch ends.
        inputs = cast(Run, run())(torch.Tensor.view_as, (recipe.inputs, recipe.inputs), {})

        @runs_users_code
        def compute() -> torch.Tensor:
            if (run_as_usual := run()) is None or type(inputs) is Escaped:
                raise RuntimeError(ESCAPED)
            recipe.require_unchanged()
            operands = computed((args, kwargs))
            with torch.set_grad_enabled(is_grad_enabled), autocast(), _saving_as_under(pack_hook):
                result = _outside_nested_transforms(run_as_usual, func, *operands)
            return result if item is None else result[item]

        shape = list(recipe.inputs.shape)
        shape[recipe.axis] = len(recipe.weight.value)
        like, anchor = torch.empty(0, dtype=dtype, device=device), self.layers.taps.anchor
        own_recipe = recipe._replace(inputs=inputs)
        result = Logits.of(own_recipe, compute, tuple(shape), like, anchor, args[0])
        result.pack_hook = pack_hook
        self._pending.append(weakref.ref(result))
        return result

    @runs_users_code
    def before_a_checkpoint(self) -> None:
        """Materialises all logits now, or a selective checkpoint would count those operators."""
        pending, self._pending = self._pending, []
        with modes.no_function_handlers():
            for reference in pending:
                if (logits := reference()) is not None:
                    logits.computed()

    def before_a_recomputation(self) -> None:
        self._pending = []  # These logits were made later in the forward pass.


@runs_users_code
def computed(tree: Any) -> Any:
    """Returns the pytree with all deferred logits materialised."""
    return pytree.tree_map_only(Logits, Logits.computed, tree)


@runs_users_code
def _outside_nested_transforms(run: Callable[..., Any], *args: Any) -> Any:
    """Steps out of the loss's own torch.func transforms, since the logits predate them."""
    if functorch.transform_depth() > 1:
        return functorch.outside_vmap(_outside_nested_transforms, run, *args)
    return run(*args)


def _is_under_another_hook(pack_hook: weakref.ref[Any] | None) -> bool:
    hooks = graph.saved_tensor_hooks()
    return bool(hooks) and (pack_hook is None or pack_hook() is not hooks[0])


def _saving_as_under(pack_hook: weakref.ref[Any] | None) -> contextlib.AbstractContextManager[Any]:
    """Hides a computation from a checkpoint that began later, and so will not repeat it."""
    if not _is_under_another_hook(pack_hook):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    with modes.no_function_handlers():
        return x.detach(), tensors.version_of(x)


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    x, version = packed
    if tensors.version_of(x) != version:  # torch does not check this for what a hook keeps.
        raise NeedsLoopError("it changes logits in place that autograd needs; change a copy")
    return x


def _autocast_of(kind: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    dtype, is_enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return lambda: torch.autocast(kind, dtype if is_enabled else None, is_enabled)
