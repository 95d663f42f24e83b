"""Rules for the calls that reduce deferred logits along the vocabulary, one tile at a time.

They follow the conventions of `deferring`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch, graph, modes
from torch_bridge._factors.head.factors import HeadFactors, HeadTokens
from torch_bridge._factors.head.forward import Mixture, token_values, top_tokens
from torch_bridge._per_sample.vmap import folding
from torch_bridge._per_sample.vmap.head import deferring
from torch_bridge._per_sample.vmap.head.deferring import is_vocabulary_axis, result_dtype
from torch_bridge._per_sample.vmap.head.logits import DeferredHeads, Logits, Recipe

_T: Any = torch.Tensor
_UNSUPPORTED_OPTIONS = ("weight", "size_average", "reduce")


def _token_rows(heads: DeferredHeads, recipe: Recipe) -> tuple[torch.Tensor, torch.Size]:
    """Returns the inputs as `[examples, tokens, width]`, and the shape of one example's tokens."""
    inputs = recipe.inputs.movedim(recipe.axis, -1)
    return heads.layers.of_all_examples(inputs.reshape(-1, inputs.shape[-1])), inputs.shape[:-1]


def _values(
    heads: DeferredHeads,
    recipe: Recipe,
    labels: torch.Tensor | None,
    label: float = 0,
    mean: float = 0,
    logsumexp: float = 0,
    may_ignore: bool = False,
) -> torch.Tensor:
    """Reduces what `recipe` stands for along the vocabulary, to one value for each token.

    The value is `label * z[labels] + mean * z.mean() + logsumexp * z.logsumexp()`, where `z` is the
    token's row. With `may_ignore`, a negative label is allowed, and makes the value zero.
    """
    if not torch.is_grad_enabled():
        recipe = recipe.detached()
    mixture, layers = Mixture(logsumexp, label, mean), heads.layers
    if (factor := recipe.times_log_softmax) is not None:
        mixture = Mixture(-factor * (label + mean), factor * label, factor * mean)
    x, shape = _token_rows(heads, recipe)
    if labels is None:
        label_ids = torch.zeros(x.shape[:2], dtype=torch.long, device=x.device)
    else:
        label_ids = layers.of_all_examples(labels.reshape(-1))
    anchor = layers.taps.anchor if recipe.weight.gradients or recipe.bias.gradients else None
    rest = label_ids, recipe._replace(inputs=x), mixture, may_ignore
    values = functorch.outside_vmap(_apply, x, anchor, rest)
    return layers.mapped(values).view(shape)


class _TokenValues(torch.autograd.Function):
    """Computes `_values`, and records the head's factors in its backward pass.

    `anchor` requires a gradient, so that autograd runs that pass even if `x` does not.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: torch.Tensor | None, rest: Any) -> torch.Tensor:
        labels, recipe, mixture, may_ignore = rest
        head = recipe.head
        values, *ctx.statistics = token_values(
            x, labels, head, mixture, may_ignore, ctx.needs_input_grad[0]
        )
        ctx.dtype, ctx.labels, ctx.layer = x.dtype, labels, None
        if anchor is not None:
            if recipe.weight_version is not None:  # The loss may still write into the weight.
                head = head._replace(weight=head.weight.clone())
            targets = recipe.weight.gradients, recipe.bias.gradients
            ctx.layer = head, x.detach(), mixture, targets
        return values

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (logsumexp, label_grads, input_grads), layer = ctx.statistics, ctx.layer
        ctx.statistics = ctx.layer = None
        with modes.no_function_handlers():
            grad = grad.where(ctx.labels >= 0, 0)  # As in torch, even where it is not finite.
            if layer:
                head, x, mixture, targets = layer
                weights = (
                    grad * mixture.logsumexp,
                    grad * label_grads,
                    grad * mixture.mean / len(head.weight),
                )
                tokens = HeadTokens(x, ctx.labels, logsumexp, *weights)
                for gradients, is_for_bias in zip(targets, (False, True), strict=True):
                    if gradients:
                        gradients.heads.append(
                            HeadFactors(head, tokens, bool(mixture.mean), is_for_bias)
                        )
            if not ctx.needs_input_grad[0]:
                return None, None, None
            return (input_grads * grad[..., None]).to(ctx.dtype), None, None


_apply = graph.bare_apply(_TokenValues)


def _are_labels(x: Any, shape: Any, recipe: Recipe) -> bool:
    is_index = type(x) is _T and x.dtype == torch.long and x.layout == torch.strided
    return is_index and x.shape == tuple(shape) and x.device == recipe.inputs.device


def _in_range_or_too_large(labels: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """Moves negative labels out of range, so that they raise as in torch and are not ignored."""
    return labels.where(labels >= 0, len(recipe.weight.value))


def _classification_loss(
    heads: DeferredHeads, func: Any, logits: Logits, target: Any = None, /, **options: Any
) -> Any:
    return _loss(heads, func, logits.recipe, logits.dtype, target, options)


def _loss(
    heads: DeferredHeads, func: Any, recipe: Recipe, dtype: torch.dtype, target: Any, options: Any
) -> Any:
    shape, axis = list(recipe.inputs.shape), recipe.axis
    reduction, ignored = options.get("reduction", "mean"), options.get("ignore_index", -100)
    smoothing = options.get("label_smoothing", 0.0)
    if (
        any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS)
        or type(ignored) is not int
    ):
        return NotImplemented
    if axis != min(len(shape) - 1, 1) or not _are_labels(
        target, shape[:axis] + shape[axis + 1 :], recipe
    ):
        return NotImplemented
    if func is F.cross_entropy:
        if recipe.times_log_softmax not in (None, 1) or type(smoothing) not in (int, float):
            return NotImplemented
        recipe = recipe._replace(times_log_softmax=1.0)
    # A tiny call makes torch validate the options, and shows the result's dtype under autocast.
    single = torch.zeros(1, 1, dtype=dtype, device=target.device)
    dtype = func(single, torch.zeros(1, dtype=torch.long, device=target.device), **options).dtype
    if reduction not in ("none", "sum", "mean"):
        return NotImplemented
    is_labelled = target != ignored
    labels = _in_range_or_too_large(target, recipe).where(is_labelled, -1)
    losses = _values(heads, recipe, labels, label=smoothing - 1, mean=-smoothing, may_ignore=True)
    if reduction != "none":
        losses = (
            losses.sum() if reduction == "sum" else folding.mean_by_weights(losses, is_labelled)
        )
    return losses.to(dtype)


def _linear_cross_entropy(heads: DeferredHeads, func: Any, *operands: Any, **options: Any) -> Any:
    if len(operands) != 3 or operands[0].ndim > 2:
        return NotImplemented
    x, weight, target = operands
    options.pop("options", None)  # These only configure torch's own chunking.
    if options.get("ignore_index") is None:
        options["ignore_index"] = -100
    if not (recipe := deferring.recipe_of_head(heads, x, weight, options.pop("linear_bias", None))):
        return NotImplemented
    return _loss(heads, F.cross_entropy, recipe, recipe.inputs.dtype, target, options)


def _gather(
    heads: DeferredHeads, func: Any, logits: Logits, dim: Any = None, index: Any = None, **rest: Any
) -> Any:
    recipe: Recipe = logits.recipe
    shape = [1 if axis == recipe.axis else size for axis, size in enumerate(logits.shape)]
    if rest or not is_vocabulary_axis(recipe, dim) or not _are_labels(index, shape, recipe):
        return NotImplemented
    labels = _in_range_or_too_large(index, recipe).squeeze(dim)
    return _values(heads, recipe, labels, label=1).unsqueeze(dim).to(logits.dtype, copy=True)


def _reduction(weights_of: Callable[[int], dict[str, float]]) -> Callable[..., Any]:
    """Returns a reduction's rule. `weights_of(vocabulary)` gives the keywords of `_values`."""

    def rule(
        heads: DeferredHeads,
        func: Any,
        logits: Logits,
        dim: Any = None,
        keepdim: Any = False,
        **rest: Any,
    ) -> Any:
        recipe: Recipe = logits.recipe
        weights = weights_of(len(recipe.weight.value))
        if not is_vocabulary_axis(recipe, dim) or set(rest) - {"dtype"}:
            return NotImplemented
        if "logsumexp" in weights and recipe.times_log_softmax is not None:
            return NotImplemented
        if not (dtype := result_dtype(func, logits, dim, keepdim, **rest)):
            return NotImplemented
        values = _values(heads, recipe, None, may_ignore=False, **weights)
        return (values.unsqueeze(dim) if keepdim else values).to(dtype, copy=True)

    return rule


def _argmax(
    heads: DeferredHeads,
    func: Any,
    logits: Logits,
    dim: Any = None,
    keepdim: Any = False,
    **rest: Any,
) -> Any:
    recipe: Recipe = logits.recipe
    if rest or not is_vocabulary_axis(recipe, dim) or recipe.times_log_softmax is not None:
        return NotImplemented
    x, shape = _token_rows(heads, recipe.detached())
    indices = heads.layers.mapped(functorch.outside_vmap(top_tokens, x, recipe.head)).view(shape)
    return indices.unsqueeze(dim) if keepdim else indices


def _where_deferral_is_safe(rule: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(heads: DeferredHeads, func: Any, logits: Logits, *args: Any, **kwargs: Any) -> Any:
        if logits.is_from_outside_the_checkpoint():
            return NotImplemented
        return rule(heads, func, logits, *args, **kwargs)

    return guarded


HEADS = deferring.HEADS.copy()
if hasattr(F, "linear_cross_entropy"):
    HEADS[F.linear_cross_entropy] = _linear_cross_entropy

_RULES = deferring.RULES | {
    **dict.fromkeys((F.cross_entropy, F.nll_loss), _classification_loss),
    **dict.fromkeys((torch.gather, _T.gather), _gather),
    **dict.fromkeys((torch.argmax, _T.argmax), _argmax),
    **dict.fromkeys((torch.logsumexp, _T.logsumexp), _reduction(lambda _: {"logsumexp": 1})),
    **dict.fromkeys((torch.mean, _T.mean), _reduction(lambda _: {"mean": 1})),
    **dict.fromkeys((torch.sum, _T.sum), _reduction(lambda vocabulary: {"mean": vocabulary})),
    _T.requires_grad.__get__: lambda heads, func, logits: logits.recipe.requires_grad,
}
RULES = {func: _where_deferral_is_safe(rule) for func, rule in _RULES.items()}
