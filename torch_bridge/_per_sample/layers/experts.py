"""Layer rules for a mixture of experts whose matrices are fused into one parameter of three axes.

They follow the conventions of `standard`. transformers reaches such a parameter by `grouped_mm`,
or by `bmm` on `weights[expert_ids]`. peft adds a low-rank update to it by `baddbmm` first.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torch_bridge._compat import functorch, operators
from torch_bridge._factors.experts import ExpertFactors
from torch_bridge._factors.gradients import keeps_factors
from torch_bridge._per_sample.fallback import NeedsLoopError, runs_users_code
from torch_bridge._per_sample.layers import expert_products, taps
from torch_bridge._per_sample.layers.deferred import Deferred
from torch_bridge._per_sample.layers.recurrent import cells, sequences
from torch_bridge._per_sample.layers.standard import RULES as LAYER_RULES
from torch_bridge._per_sample.layers.standard import Layers
from torch_bridge._per_sample.layers.weight import Weight, is_autocasting, swaps_last_axes

Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # As `grouped_mm`.


class _Update(NamedTuple):
    """Adds `scale * left[:, e] @ right[:, e].T` to expert e. It may differ by example."""

    left: torch.Tensor  # `[p, experts, rank]`
    right: torch.Tensor  # `[q, experts, rank]`
    scale: Any


class _Matrices(NamedTuple):
    """A parameter `[experts, p, q]` plus its low-rank updates, optionally indexed by `chosen`."""

    weight: Weight
    updates: tuple[_Update, ...] = ()
    chosen: torch.Tensor | None = None  # The expert of each matrix. None means all, in order.

    def flipped(self) -> "_Matrices":
        return _Matrices(
            self.weight.flipped(),
            tuple(_Update(b, a, scale) for a, b, scale in self.updates),
            self.chosen,
        )


def _matrices_of(layers: Layers, given: Any) -> _Matrices | None:
    if isinstance(given, Deferred):
        return given.recipe
    weight = layers.weight(given, 3)
    return _Matrices(weight) if weight else None


def _defer(
    layers: Layers, matrices: _Matrices, source: Any, step: Callable[[Any], Any]
) -> Deferred:
    """Returns a stand-in for `step(source)`, which `matrices` describe."""
    value = matrices.weight.value
    shape = (len(value if matrices.chosen is None else matrices.chosen), *value.shape[1:])
    source = source if isinstance(source, Deferred) else layers.per_example(source)
    result = Deferred.of(matrices, lambda: step(source), shape, value, layers.taps.anchor, source)
    layers.follow(result)
    return result


def _transpose(layers: Layers, func: Any, input: Any, *axes: Any, **rest: Any) -> Any:
    if not isinstance(input, Deferred):
        return layers.transpose(func, input, *axes, **rest)
    if input.recipe is None or rest or not torch.is_grad_enabled():
        return NotImplemented
    if not swaps_last_axes(func, axes, 3):
        return NotImplemented
    return _defer(layers, input.recipe.flipped(), input, lambda x: x.mT)


def _choose(layers: Layers, func: Any, input: Any, index: Any) -> Any:
    """Defers `weights[expert_ids]`, which would copy a matrix for every token."""
    is_ids = isinstance(index, torch.Tensor) and index.dtype in (torch.long, torch.int32)
    matrices = _matrices_of(layers, input) if is_ids and index.ndim == 1 else None
    if not matrices or matrices.chosen is not None or not functorch.is_mapped(index):
        return NotImplemented
    ids = index.long().clone()
    if not torch.is_grad_enabled():
        if matrices.updates:
            return NotImplemented
        matrices, input = _Matrices(matrices.weight._replace(gradients=None)), matrices.weight.value
    return _defer(layers, matrices._replace(chosen=ids), input, lambda x: x[ids])


def _add_update(layers: Layers, func: Any, *operands: Any, alpha: Any = 1, **rest: Any) -> Any:
    """Defers `baddbmm(weights, a, b)`, which would copy the weights for every example."""
    if rest or len(operands) != 3 or not torch.is_grad_enabled():
        return NotImplemented
    matrices, (a, b) = _matrices_of(layers, operands[0]), layers.per_example(operands[1:])
    if not matrices or matrices.chosen is not None or (a.ndim, b.ndim) != (3, 3):
        return NotImplemented
    value = matrices.weight.value
    if is_autocasting(value) or not a.dtype == b.dtype == value.dtype:
        return NotImplemented
    if (*a.shape[:2], b.shape[2]) != value.shape or (len(a), a.shape[2]) != b.shape[:2]:
        return NotImplemented
    left, right = (
        x.clone(memory_format=torch.contiguous_format)
        for x in (a.transpose(0, 1), b.permute(2, 0, 1))
    )
    matrices = matrices._replace(updates=(*matrices.updates, _Update(left, right, alpha)))
    return _defer(
        layers,
        matrices,
        operands[0],
        lambda x: func(x, left.transpose(0, 1), right.permute(1, 2, 0), alpha=alpha),
    )


def _grouped_mm(layers: Layers, func: Any, *args: Any, **options: Any) -> Any:
    is_known = len(args) == 2 and expert_products.is_rows_by_experts(*args, **options)
    matrices = _matrices_of(layers, args[1]) if is_known else None
    if not matrices or matrices.chosen is not None or not len(args[0]):
        return NotImplemented
    x, offsets = layers.per_example(args[0]), layers.of_all_examples(options["offs"])
    expert = layers.mapped(expert_products.expert_of_rows(offsets, len(x)))

    @runs_users_code
    def multiply(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return func(rows, weights, **options | {"offs": ends})

    return _apply_experts(layers, x, expert, matrices, multiply)


def _bmm(layers: Layers, func: Any, *operands: Any, **rest: Any) -> Any:
    if rest or len(operands) != 2 or any(getattr(x, "ndim", 0) != 3 for x in operands):
        return NotImplemented
    if matrices := _matrices_of(layers, operands[1]):
        return _rows_times(layers, layers.per_example(operands[0]), matrices)
    if matrices := _matrices_of(layers, operands[0]):
        out = _rows_times(layers, layers.per_example(operands[1]).mT, matrices.flipped())
        return out if out is NotImplemented else out.mT
    return NotImplemented


def _matmul(layers: Layers, func: Any, *operands: Any, **rest: Any) -> Any:
    out = layers.matmul(func, *operands, **rest)
    return _bmm(layers, func, *operands, **rest) if out is NotImplemented else out


def _rows_times(layers: Layers, x: torch.Tensor, matrices: _Matrices) -> Any:
    """Returns `x[i] @ matrices[i]` for each i."""
    experts, width, outputs = matrices.weight.value.shape
    if matrices.chosen is None:
        is_small = not keeps_factors(x.shape[1], width, outputs)
        if is_small and matrices.weight.gradients and not matrices.updates:
            return NotImplemented  # vmap forms these gradients in one product.
        chosen = torch.arange(experts, device=x.device)
    else:
        chosen = matrices.chosen.where(matrices.chosen >= 0, matrices.chosen + experts)
        chosen = chosen.where(chosen >= 0, experts)  # An id below -experts must raise too.
    if (len(x), x.shape[2]) != (len(chosen), width) or not x.numel():
        return NotImplemented

    def evenly(rows: torch.Tensor, weights: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return torch.bmm(rows.unflatten(0, (experts, -1)), weights).flatten(0, 1)

    multiply = evenly if matrices.chosen is None else expert_products.expert_by_expert
    expert = chosen[:, None].expand(x.shape[:2]).flatten()
    return _apply_experts(layers, x.flatten(0, 1), expert, matrices, multiply).unflatten(
        0, x.shape[:2]
    )


@runs_users_code
def _apply_experts(
    layers: Layers, x: torch.Tensor, expert: torch.Tensor, matrices: _Matrices, multiply: Multiply
) -> torch.Tensor:
    """Returns `x[i] @ matrices[expert[i]]` for each row i, and records the parameter's factors."""
    value, gradients, transposed, subclass, _ = matrices.weight
    if subclass is not None:  # Its product might quantise all examples' tokens with one scale.
        raise NeedsLoopError("its fused experts are quantised; quantise only its linear layers")
    # peft bumps the parameter's version counter in each forward pass. `data` has its own counter.
    weights, (experts, p, q) = value.data, value.shape

    def record_for(segment: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], None]:
        def record(rows: torch.Tensor, out_grad: torch.Tensor) -> None:
            pair = rows.to(out_grad.dtype), out_grad
            if gradients:
                gradients.add_experts(ExpertFactors(*(pair[::-1] if transposed else pair), segment))

        return record

    @runs_users_code
    def product(rows: torch.Tensor, segment: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        if not gradients or not torch.is_grad_enabled():
            return multiply(rows, weights, ends)
        packed, may_wait = taps.pack(rows), keeps_factors(len(x), p, q, experts)
        out = multiply(rows, weights, ends)
        return layers.taps.tap(out, rows, record_for(segment), may_wait, packed)

    tokens, chosen = layers.of_all_examples(x), layers.of_all_examples(expert)
    out = layers.mapped(expert_products.through_experts(tokens, chosen, experts, product))
    for left, right, scale in matrices.updates:
        # Projecting onto all experts' updates and masking the others avoids a sort.
        is_own = expert[:, None] == torch.arange(experts, device=x.device)
        inner = (x @ left.flatten(1)).unflatten(1, left.shape[1:]).where(is_own[..., None], 0)
        out = out + (scale * inner.flatten(1)) @ right.flatten(1).T
    return out


class _BatchedConfig:
    """Wraps a transformers config, to select the `batched_mm` implementation of its experts."""

    _experts_implementation = "batched_mm"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def avoid_loops_over_experts(modules: Iterable[torch.nn.Module]) -> None:
    """Stops transformers from looping over experts in Python, with data-dependent shapes.

    Its eager implementation does so, and so does its `grouped_mm` on a GPU older than Ampere. The
    caller restores the modules' attributes.
    """
    if "transformers.integrations.moe" not in sys.modules:
        return
    for module in modules:
        attributes = vars(module)
        if "is_concatenated" not in attributes or "config" not in attributes:
            continue
        device = next((p.device for p in module.parameters()), torch.device("cpu"))
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        looping = (None, "eager", "grouped_mm", "auto") if is_old else (None, "eager")
        if getattr(attributes["config"], "_experts_implementation", "") in looping:
            attributes["config"] = _BatchedConfig(attributes["config"])


_T: Any = torch.Tensor
RULES: dict[Any, Callable[..., Any]] = {
    **LAYER_RULES,
    **sequences.RULES,
    **cells.RULES,
    operators.grouped_mm: _grouped_mm,
    _T.__getitem__: _choose,
    **dict.fromkeys((torch.baddbmm, _T.baddbmm), _add_update),
    **dict.fromkeys((torch.bmm, _T.bmm), _bmm),
    **dict.fromkeys((torch.matmul, _T.matmul, _T.__matmul__), _matmul),
    **dict.fromkeys((_T.mT.__get__, torch.transpose, _T.transpose), _transpose),
}
