"""The forward pass through a head and its softmax, which also finds the input's gradient.

Each pass is one operator, so a compiler sees a call of fixed shapes and not the loop over tiles.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge._factors.arithmetic import as_factor, multiply, wide
from torch_bridge._factors.head.tiles import Head, chunks_of


class Mixture(NamedTuple):
    """A token's value is its logits' logsumexp, its label's logit and their mean, so weighted.

    Cross-entropy with a label smoothing of `e` is `(1, e - 1, -e)`.
    """

    logsumexp: float
    label: float
    mean: float


class TokenValues(NamedTuple):
    """Each is `[examples, tokens]`, in float32 or better, and zero for an ignored token."""

    values: torch.Tensor
    logsumexp: torch.Tensor
    label_grads: torch.Tensor  # The value's derivative by the label's logit, but for the mean's.
    input_grads: torch.Tensor  # Its gradient by the token's input, if asked for, on a third axis.


def token_values(
    x: torch.Tensor,
    labels: torch.Tensor,
    head: Head,
    mixture: Mixture,
    may_ignore: bool,
    with_input_grads: bool,
) -> TokenValues:
    """`x` is `[examples, tokens, width]`. With `may_ignore`, a negative label is ignored."""
    operator = torch.ops.jaxattn.token_values.default
    options = list(mixture), may_ignore, with_input_grads
    return TokenValues(*operator(x.detach(), labels, *head, *options))


def top_tokens(x: torch.Tensor, head: Head) -> torch.Tensor:
    """Returns `[examples, tokens]`: the `argmax` of each token's logits."""
    return torch.ops.jaxattn.top_tokens.default(x, *head)


def _allocate_tokens(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_zeros(x.shape[:2], dtype=torch.long)


def _find_top_tokens(x: torch.Tensor, *fields: Any) -> torch.Tensor:
    head, tokens = Head(*fields).cast_to(x.dtype), _allocate_tokens(x)
    with torch.autocast(x.device.type, enabled=False):
        for chunk in chunks_of(tokens == 0, may_skip=False):
            own, tops, places = chunk.of(tokens), [], []
            for tile in head.tiles(chunk.of(x).flatten(0, 1), own.flatten()):
                top, place = tile.logits.max(1)
                tops.append(top)
                places.append(place + tile.columns.start)
            best = torch.stack(places).gather(0, torch.stack(tops).argmax(0, keepdim=True))
            tokens[chunk] = best.view(own.shape)
    return tokens


def _allocate(x: torch.Tensor, *others: Any) -> list[torch.Tensor]:
    shapes = [x.shape[:2]] * 3 + [x.shape if others[-1] else (*x.shape[:2], 0)]
    return [x.new_zeros(shape, dtype=wide(x.dtype)) for shape in shapes]


def _run(x: torch.Tensor, labels: torch.Tensor, *others: Any) -> list[torch.Tensor]:
    *fields, mixture, may_ignore, with_input_grads = others
    head, results = Head(*fields).cast_to(x.dtype), _allocate(x, *others)
    with torch.autocast(x.device.type, enabled=False):
        for chunk in chunks_of(labels >= 0, may_ignore):
            rows, own = chunk.of(x).flatten(0, 1), chunk.of(labels)
            parts = _of_rows(rows, own.flatten(), head, Mixture(*mixture), with_input_grads)
            for result, part in zip(results, parts, strict=False):
                result[chunk] = part.unflatten(0, own.shape)
    for result in results:
        result.masked_fill_((labels < 0).view(*labels.shape, *[1] * (result.ndim - 2)), 0)
    return results


def _of_rows(
    x: torch.Tensor, labels: torch.Tensor, head: Head, mixture: Mixture, with_input_grads: bool
) -> Sequence[torch.Tensor]:
    """An online softmax over all logits but the label's, which joins at the end.

    Where the model is sure of the label, its softmax less one is then a sum of small numbers, and
    not the difference of two large ones, which 16 bits would not resolve.
    """
    labels, vocabulary, dtype = labels.clamp(min=0), len(head.weight), wide(x.dtype)
    label_weights = head.weight.index_select(0, labels)  # This refuses a label out of range.
    top = x.new_full((len(x), 1), torch.finfo(dtype).min, dtype=dtype)
    mass, logit_sum, label_logit = (torch.zeros_like(top) for _ in range(3))
    softmax_grads, sum_grads = (torch.zeros_like(x, dtype=dtype) for _ in range(2))
    for columns, logits, slopes, flat, at_labels, has_label in head.tiles(x, labels):
        weight = head.weight[columns]
        if mixture.mean:
            logit_sum += logits.sum(1, keepdim=True)
            if with_input_grads:
                sum_grads += (
                    weight.sum(0, dtype=dtype) if slopes is None else _times(slopes, weight)
                )
        label_logit = flat[at_labels].where(has_label, label_logit[:, 0])[:, None]
        flat.index_fill_(0, at_labels, -torch.inf)
        earlier, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
        rescale, terms = earlier.sub_(top).exp_(), logits.sub_(top).exp_()
        mass = torch.addcmul(terms.sum(1, keepdim=True), mass, rescale)
        if with_input_grads:
            terms = terms if slopes is None else terms.mul_(slopes)
            softmax_grads = _times(terms, weight).addcmul_(softmax_grads, rescale)

    of_others = top + mass.log()
    logsumexp, odds = torch.logaddexp(of_others, label_logit), of_others - label_logit
    surplus = mixture.logsumexp + mixture.label  # Zero for a plain cross-entropy.
    values = mixture.logsumexp * logsumexp + logit_sum * (mixture.mean / vocabulary)
    if mixture.label:
        values = values + mixture.label * label_logit
    if not surplus and not mixture.mean:
        values = mixture.logsumexp * torch.logaddexp(odds, odds.new_zeros(()))
    label_grads = mixture.logsumexp * torch.sigmoid(-odds) + mixture.label
    if not surplus:
        label_grads = -mixture.logsumexp * torch.sigmoid(odds)
    results = values[:, 0], logsumexp[:, 0], label_grads[:, 0]
    if not with_input_grads:
        return results
    if head.cap is not None:
        label_grads = label_grads * (1 - (label_logit / head.cap).square())
    grads = softmax_grads.mul_(mixture.logsumexp * (top - logsumexp).exp())
    grads.addcmul_(label_weights, label_grads).add_(sum_grads, alpha=mixture.mean / vocabulary)
    return *results, grads.mul_(head.slope)


def _times(terms: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`terms @ weight` in the weight's precision, with a result that cannot overflow float16."""
    if weight.dtype == torch.bfloat16 and weight.is_cpu:
        return torch.mm(terms.bfloat16(), weight).float()
    weight = as_factor(weight)
    return multiply(terms.to(weight.dtype)[None], weight[None])[0]


def _define(name: str, schema: str, run: Any, allocate: Any) -> None:
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, ("cpu", "cuda"), run)
    torch.library.register_fake(name, allocate)


_HEAD = "Tensor weight, Tensor? bias, float scale, float? cap"
_define("jaxattn::top_tokens", f"(Tensor x, {_HEAD}) -> Tensor", _find_top_tokens, _allocate_tokens)
_define(
    "jaxattn::token_values",
    f"(Tensor x, Tensor labels, {_HEAD}, float[] mixture, bool may_ignore, "
    "bool with_input_grads) -> Tensor[]",
    _run,
    _allocate,
)
