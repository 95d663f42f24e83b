"""Rules that unwrap their operands, and call the function once on the tensors of all examples.

vmap decomposes these functions before autocast sees them, and hides from them that their operands
need gradients. Outside vmap, they choose the same precision and kernels as in a loop, on any
device. A rule returns NotImplemented for arguments that it does not support.
"""

import functools
import itertools
import string
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_bridge._compat import functorch
from torch_bridge._per_sample import repairs
from torch_bridge._per_sample.fallback import runs_users_code

Rule = Callable[..., Any]


class _Examples:
    """Some operands of a call, with the examples along a new first axis. None stays None."""

    def __init__(self, *operands: torch.Tensor | None) -> None:
        level = functorch.lone_vmap_level()
        if level is None:
            raise NotImplementedError("a nested torch.func transform is running")
        unwrapped = [None if x is None else functorch.unwrap(x, level) for x in operands]
        if not (counts := [len(x) for x in unwrapped if x is not None]):
            raise NotImplementedError("only the call's options differ by example")
        self.count, self._level = counts[0], level
        self.tensors: list[Any] = [
            x.expand(self.count, *x.shape) if own is None and x is not None else own
            for x, own in zip(operands, unwrapped, strict=True)
        ]

    def folded(self) -> list[Any]:
        """Returns the tensors with the examples merged into their batch axis."""
        return [None if x is None else x.flatten(0, 1) for x in self.tensors]

    def mapped(self, x: torch.Tensor) -> torch.Tensor:
        return functorch.wrap(x, self._level)

    def unfolded(self, x: torch.Tensor) -> torch.Tensor:
        return self.mapped(x.unflatten(0, self.tensors[0].shape[:2]))


@runs_users_code
def _call(func: Any, *args: Any, **kwargs: Any) -> Any:
    return functorch.outside_vmap(functools.partial(repairs.call, func, args, kwargs))


def _any_mapped(*operands: Any) -> bool:
    return any(map(functorch.is_mapped, operands))


def over_the_batch_axis(*ranks: int) -> Rule:
    """Returns the rule of a function whose input, of these ranks, has a batch axis first."""

    @runs_users_code
    def rule(func: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if input.ndim not in ranks or _any_mapped(*args, *kwargs.values()):
            return NotImplemented
        examples = _Examples(input)
        return examples.unfolded(_call(func, *examples.folded(), *args, **kwargs))

    return rule


@runs_users_code
def pad(func: Any, input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if _any_mapped(*pad, value) or len(pad) // 2 > input.ndim:
        return NotImplemented
    examples = _Examples(input)
    if mode == "constant":
        return examples.mapped(_call(func, *examples.tensors, pad, mode, value))
    if input.ndim != len(pad) // 2 + 2:
        return NotImplemented
    return examples.unfolded(_call(func, *examples.folded(), pad, mode, value))


@runs_users_code
def along_an_axis(func: Any, input: torch.Tensor, dim: Any = None, *args: Any, **rest: Any) -> Any:
    """The rule for a function such as softmax, whose second argument is a single axis."""
    if type(dim) is not int or not -input.ndim <= dim < input.ndim:
        return NotImplemented
    examples = _Examples(input)
    return examples.mapped(_call(func, *examples.tensors, dim % input.ndim + 1, *args, **rest))


@runs_users_code
def one_hot(func: Any, tensor: torch.Tensor, num_classes: int = -1) -> Any:
    if type(num_classes) is not int or num_classes < 0:  # -1 would look at all examples' labels.
        return NotImplemented
    examples = _Examples(tensor)
    return examples.mapped(_call(func, *examples.tensors, num_classes))


@runs_users_code
def cosine_similarity(func: Any, a: Any, b: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    if a.ndim != b.ndim or not -a.ndim <= dim < a.ndim:
        return NotImplemented
    examples = _Examples(a, b)
    return examples.mapped(_call(func, *examples.tensors, dim % a.ndim + 1, eps))


@runs_users_code
def embedding(func: Any, input: torch.Tensor, weight: torch.Tensor, **options: Any) -> Any:
    """The rule for a constant table. vmap would concatenate tables that differ by example."""
    if functorch.is_mapped(weight) or weight.requires_grad or options.get("max_norm") is not None:
        return NotImplemented
    examples = _Examples(input)
    return examples.mapped(_call(func, *examples.tensors, weight, **options))


@runs_users_code
def over_the_last_axes(
    func: Any, input: torch.Tensor, normalized_shape: Any, **options: Any
) -> Any:
    """The rule for `layer_norm` and `rms_norm`."""
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        return NotImplemented

    def normalise(examples: _Examples, **changes: Any) -> torch.Tensor:
        return examples.mapped(_call(func, *examples.tensors, shape, **options | changes))

    return _with_gain_and_bias(normalise, input, options, shape, shape)


@runs_users_code
def over_the_channels(func: Any, input: torch.Tensor, *args: Any, **options: Any) -> Any:
    """The rule for `group_norm`, `instance_norm` and `batch_norm`, in modes that write nothing."""
    if input.ndim < 2 or _any_mapped(*args) or options.get("training"):
        return NotImplemented
    if options.get("running_mean") is not None or options.get("running_var") is not None:
        return NotImplemented

    def normalise(examples: _Examples, **changes: Any) -> torch.Tensor:
        return examples.unfolded(_call(func, *examples.folded(), *args, **options | changes))

    channels = input.shape[1:2]
    return _with_gain_and_bias(
        normalise, input, options, channels, (*channels, *[1] * (input.ndim - 2))
    )


@runs_users_code
def _with_gain_and_bias(
    normalise: Callable[..., torch.Tensor],
    input: torch.Tensor,
    options: dict[str, Any],
    shape: tuple[int, ...],
    broadcast_shape: tuple[int, ...],
) -> Any:
    """Normalises, and afterwards applies a weight (gain) or a bias that differs by example."""
    gain, bias = options.get("weight"), options.get("bias")
    if not _any_mapped(gain, bias):
        return normalise(_Examples(input))
    given = {name: x for name, x in {"weight": gain, "bias": bias}.items() if x is not None}
    if any(x.shape != shape for x in given.values()):
        return NotImplemented
    examples = _Examples(input, *given.values())
    del examples.tensors[1:]
    # With a float32 gain or bias, torch keeps the statistics of a 16-bit input in float32. Ones and
    # zeros of that dtype have the same effect.
    neutral = {
        name: torch.full(shape, float(name == "weight"), dtype=x.dtype, device=x.device)
        if x.dtype != input.dtype
        else None
        for name, x in given.items()
    }
    out = result = normalise(examples, **neutral)
    if gain is not None:
        result = result * gain.reshape(broadcast_shape)
    if bias is not None:
        result = result + bias.reshape(broadcast_shape)
    return result.to(out.dtype)


@runs_users_code
def einsum(func: Any, equation: Any, *operands: Any) -> Any:
    """Adds a subscript for the example axis to the equation."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) < 2:  # With one, the result may be a view.
        return NotImplemented
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:  # The result has the letters that occur once, in alphabetical order.
        singles = sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1)
        output = "..." * ("..." in inputs) + "".join(singles)
    letter = min(set(string.ascii_letters) - set(equation))
    is_mapped = list(map(functorch.is_mapped, operands))
    examples = _Examples(*itertools.compress(operands, is_mapped))
    terms = [letter * own + term for own, term in zip(is_mapped, inputs.split(","), strict=True)]
    tensors = [
        examples.tensors.pop(0) if own else x for own, x in zip(is_mapped, operands, strict=True)
    ]
    return examples.mapped(_call(func, f"{','.join(terms)}->{letter}{output}", *tensors))


@runs_users_code
def attention(
    func: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **options: Any
) -> Any:
    """Folds the examples into the batch axis of torch's own attention, for unconverted models."""
    operands = query, key, value
    if query.ndim < 3 or any(x.ndim != query.ndim or len(x) != len(query) for x in operands):
        return NotImplemented
    if query.ndim == 3 and options.get("enable_gqa"):  # Its first axis is then the heads'.
        return NotImplemented
    if attn_mask is not None:
        if not 2 <= attn_mask.ndim <= query.ndim:
            return NotImplemented
        attn_mask = attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
        attn_mask = attn_mask.expand(len(query), *attn_mask.shape[1:])
    examples = _Examples(*operands, attn_mask)
    return examples.unfolded(_call(func, *examples.folded(), *rest, **options))


@runs_users_code
def classification_loss(
    func: Any, input: torch.Tensor, target: torch.Tensor, **options: Any
) -> Any:
    """The rule for `cross_entropy` and `nll_loss`, whose mean is over one example's labels."""
    weight, reduction = options.get("weight"), _reduction_of(options)
    if reduction not in ("none", "sum", "mean") or functorch.is_mapped(weight) or not input.ndim:
        return NotImplemented
    if input.ndim > 1 and target.shape[:1] != input.shape[:1]:
        return NotImplemented
    examples, options = _Examples(input, target), options | {"reduction": "none"}
    if input.ndim > 1:
        losses = examples.unfolded(_call(func, *examples.folded(), **options))
    else:
        losses = examples.mapped(_call(func, *examples.tensors, **options))
    if reduction != "mean" or target.is_floating_point():
        return _reduced(losses, reduction)
    labelled = target.long() != options.get("ignore_index", -100)
    weights = labelled if weight is None else weight[(target * labelled).long()] * labelled
    return mean_by_weights(losses, weights)


def mean_by_weights(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Divides the sum of an example's losses by that of its labels' weights."""
    count = weights.sum(dtype=(dtype := torch.promote_types(losses.dtype, torch.float32)))
    # An example with no labels has a loss of NaN and, in torch's own kernels, a zero gradient.
    mean = losses.sum(dtype=dtype) / count.where(count != 0, 1)
    return mean.where(count != 0, torch.nan).to(losses.dtype)


@runs_users_code
def elementwise_loss(func: Any, input: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
    """The rule for a loss that compares `input` and `target` element by element."""
    reduction = _reduction_of(options)
    is_batch_mean = func is F.kl_div and reduction == "batchmean" and input.ndim
    if func is F.kl_div and reduction == "mean":
        return NotImplemented  # torch warns about this reduction, and must still do so.
    if input.shape != target.shape or not (is_batch_mean or reduction in ("none", "sum", "mean")):
        return NotImplemented
    weights = [x for x in options.values() if isinstance(x, torch.Tensor)]
    if weights and func not in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits):
        return NotImplemented  # The others divide their mean by the weights.
    if any(functorch.is_mapped(x) or x.ndim > input.ndim for x in weights):
        return NotImplemented
    examples = _Examples(input, target)
    losses = examples.mapped(_call(func, *examples.tensors, **options | {"reduction": "none"}))
    return _reduced(losses, "sum") / len(input) if is_batch_mean else _reduced(losses, reduction)


def _reduction_of(options: dict[str, Any]) -> str | None:
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    return None if is_legacy else options.get("reduction", "mean")


def _reduced(losses: torch.Tensor, reduction: str | None) -> torch.Tensor:
    if reduction == "none":
        return losses
    # With a dtype, CUDA's autocast leaves a sum as it is.
    return losses.sum(dtype=losses.dtype) if reduction == "sum" else losses.mean()
