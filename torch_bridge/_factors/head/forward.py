"""The forward pass through a head and its softmax, which also finds the input's gradient.

Each pass is one operator, so a compiler sees a call of fixed shapes and not the loop over tiles.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge._factors.arithmetic import acc_dtype, for_matmul, multiply
from torch_bridge._factors.head.tiles import Head, chunks_of


class Mixture(NamedTuple):
    """The coefficients by which a token's value combines three statistics of its logits.

    These are their logsumexp, the label's logit and their mean. Cross-entropy with a label
    smoothing of `e` is `(1, e - 1, -e)`.
    """

    logsumexp: float
    label: float
    mean: float


class TokenValues(NamedTuple):
    """The results of the forward pass, in float32 or better, and zero for an ignored token.

    Each is `[examples, tokens]`, except that `input_grads` also has the input's width.
    """

    values: torch.Tensor
    logsumexp: torch.Tensor
    label_grads: torch.Tensor  # d value / d label's logit, without the mean's share.
    input_grads: torch.Tensor  # d value / d input. Its width is 0 unless it was asked for.


def token_values(
    x: torch.Tensor,
    labels: torch.Tensor,
    head: Head,
    mixture: Mixture,
    may_ignore: bool,
    with_input_grads: bool,
) -> TokenValues:
    """Returns each token's `mixture` of its logits, such as its loss, without storing those.

    `x` is `[examples, tokens, width]`. With `may_ignore`, tokens with a negative label are skipped.
    """
    operator = torch.ops.jaxattn.token_values.default
    options = list(mixture), may_ignore, with_input_grads
    return TokenValues(*operator(x.detach(), labels, *head, *options))


def top_tokens(x: torch.Tensor, head: Head) -> torch.Tensor:
    """Returns `[examples, tokens]`: the `argmax` of each token's logits."""
    return torch.ops.jaxattn.top_tokens.default(x, *head)


def _allocate_top_tokens(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_zeros(x.shape[:2], dtype=torch.long)


def _find_top_tokens(x: torch.Tensor, *fields: Any) -> torch.Tensor:
    head, tokens = Head(*fields).cast_to(x.dtype), _allocate_top_tokens(x)
    with torch.autocast(x.device.type, enabled=False):
        for chunk in chunks_of(tokens == 0, may_skip=False):
            chunk_tokens, maxima, indices = chunk.of(tokens), [], []
            for tile in head.tiles(chunk.of(x).flatten(0, 1), chunk_tokens.flatten()):
                maximum, index = tile.logits.max(1)
                maxima.append(maximum)
                indices.append(index + tile.columns.start)
            best = torch.stack(indices).gather(0, torch.stack(maxima).argmax(0, keepdim=True))
            tokens[chunk] = best.view(chunk_tokens.shape)
    return tokens


def _allocate_values(x: torch.Tensor, *others: Any) -> list[torch.Tensor]:
    shapes = [x.shape[:2]] * 3 + [x.shape if others[-1] else (*x.shape[:2], 0)]
    return [x.new_zeros(shape, dtype=acc_dtype(x.dtype)) for shape in shapes]


def _compute_token_values(
    x: torch.Tensor, labels: torch.Tensor, *others: Any
) -> list[torch.Tensor]:
    *fields, mixture, may_ignore, with_input_grads = others
    head, results = Head(*fields).cast_to(x.dtype), _allocate_values(x, *others)
    with torch.autocast(x.device.type, enabled=False):
        for chunk in chunks_of(labels >= 0, may_ignore):
            rows, chunk_labels = chunk.of(x).flatten(0, 1), chunk.of(labels)
            parts = _online_softmax(
                rows, chunk_labels.flatten(), head, Mixture(*mixture), with_input_grads
            )
            for result, part in zip(results, parts, strict=False):
                result[chunk] = part.unflatten(0, chunk_labels.shape)
    for result in results:
        result.masked_fill_((labels < 0).view(*labels.shape, *[1] * (result.ndim - 2)), 0)
    return results


def _online_softmax(
    x: torch.Tensor, labels: torch.Tensor, head: Head, mixture: Mixture, with_input_grads: bool
) -> Sequence[torch.Tensor]:
    """Returns the fields of `TokenValues` for the rows of `x`, in one pass over the tiles.

    The label's logit is left out of the running sum, and joins at the end. For a confident
    prediction, `softmax - 1` at the label is then a sum of small numbers. As a difference of two
    numbers near 1 it would be lost in 16 bits.
    """
    labels, vocabulary, dtype = labels.clamp(min=0), len(head.weight), acc_dtype(x.dtype)
    label_weights = head.weight.index_select(0, labels)  # Raises if a label is out of range.
    running_max = x.new_full((len(x), 1), torch.finfo(dtype).min, dtype=dtype)
    sum_exp, logit_sum, label_logit = (torch.zeros_like(running_max) for _ in range(3))
    softmax_grads, sum_grads = (torch.zeros_like(x, dtype=dtype) for _ in range(2))
    for columns, logits, slopes, flat, label_indices, has_label in head.tiles(x, labels):
        weight = head.weight[columns]
        if mixture.mean:
            logit_sum += logits.sum(1, keepdim=True)
            if with_input_grads:
                sum_grads += (
                    weight.sum(0, dtype=dtype) if slopes is None else _times_weight(slopes, weight)
                )
        label_logit = flat[label_indices].where(has_label, label_logit[:, 0])[:, None]
        flat.index_fill_(0, label_indices, -torch.inf)
        previous_max = running_max
        running_max = torch.maximum(previous_max, logits.amax(1, keepdim=True))
        rescale, terms = previous_max.sub_(running_max).exp_(), logits.sub_(running_max).exp_()
        sum_exp = torch.addcmul(terms.sum(1, keepdim=True), sum_exp, rescale)
        if with_input_grads:
            terms = terms if slopes is None else terms.mul_(slopes)
            softmax_grads = _times_weight(terms, weight).addcmul_(softmax_grads, rescale)

    others_logsumexp = running_max + sum_exp.log()
    logsumexp = torch.logaddexp(others_logsumexp, label_logit)
    log_odds = others_logsumexp - label_logit  # Against the label.
    net_coefficient = mixture.logsumexp + mixture.label  # Zero for a plain cross-entropy.
    values = mixture.logsumexp * logsumexp + logit_sum * (mixture.mean / vocabulary)
    if mixture.label:
        values = values + mixture.label * label_logit
    if not net_coefficient and not mixture.mean:
        values = mixture.logsumexp * torch.logaddexp(log_odds, log_odds.new_zeros(()))
    label_grads = mixture.logsumexp * torch.sigmoid(-log_odds) + mixture.label
    if not net_coefficient:
        label_grads = -mixture.logsumexp * torch.sigmoid(log_odds)
    results = values[:, 0], logsumexp[:, 0], label_grads[:, 0]
    if not with_input_grads:
        return results
    if head.cap is not None:
        label_grads = label_grads * (1 - (label_logit / head.cap).square())
    grads = softmax_grads.mul_(mixture.logsumexp * (running_max - logsumexp).exp())
    grads.addcmul_(label_weights, label_grads).add_(sum_grads, alpha=mixture.mean / vocabulary)
    return *results, grads.mul_(head.slope)


def _times_weight(terms: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns `terms @ weight` in float32 or better, since float16 could overflow."""
    if weight.dtype == torch.bfloat16 and weight.is_cpu:
        return torch.mm(terms.bfloat16(), weight).float()
    weight = for_matmul(weight)
    return multiply(terms.to(weight.dtype)[None], weight[None])[0]


def _define(name: str, schema: str, run: Any, allocate: Any) -> None:
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, ("cpu", "cuda"), run)
    torch.library.register_fake(name, allocate)


_HEAD = "Tensor weight, Tensor? bias, float scale, float? cap"
_define(
    "jaxattn::top_tokens", f"(Tensor x, {_HEAD}) -> Tensor", _find_top_tokens, _allocate_top_tokens
)
_define(
    "jaxattn::token_values",
    f"(Tensor x, Tensor labels, {_HEAD}, float[] mixture, bool may_ignore, "
    "bool with_input_grads) -> Tensor[]",
    _compute_token_values,
    _allocate_values,
)
