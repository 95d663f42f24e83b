"""Clips each group's mean gradient as one, also where a group spans calls of `backward`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torch_bridge._factors.clipping import ClippingAccumulator
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.rules import ClippingRule, make_rule
from torch_bridge._per_sample.for_engine import ClippedBatch, Tensors
from torch_bridge.dp._mechanisms.rows import concatenate_aux, select_examples

# Takes some examples, a rule and the sizes of their groups.
ClipAndSum = Callable[[Any, ClippingRule, list[int]], ClippedBatch]


class _Span(NamedTuple):
    """Adjacent rows of one call: some whole groups, or a fragment of one."""

    rows: range
    sizes: list[int]  # The sizes of the whole groups. It is empty for a fragment.
    share: float = 1.0  # The fraction of its group's examples that a fragment holds.
    ends_group: bool = True


def clip_groups(
    clip_and_sum: ClipAndSum,
    batch: Any,
    rows: range,
    group_sizes: list[int],
    rule: ClippingRule,
    parameters: Mapping[str, torch.Tensor],
    unfinished: Tensors | None,
) -> tuple[ClippedBatch, Tensors | None]:
    """Returns the clipped sum of the groups that end in `batch`, and the new `unfinished`.

    Args:
        rows: Where `batch` lies in the Poisson batch, whose groups have `group_sizes`.
        unfinished: What earlier calls added to the mean gradient of the group that they left open.
    """
    results = []
    for span in _spans(rows, group_sizes):
        examples = select_examples(batch, span.rows)
        if span.sizes:
            results.append(clip_and_sum(examples, rule, span.sizes))
            continue
        unclipped = make_rule("flat", torch.inf, list(parameters))
        fragment = clip_and_sum(examples, unclipped, [len(span.rows)])
        # One non-finite example drops its whole group, wherever the batch was cut.
        share = torch.where(fragment.norms[0].isfinite(), span.share, torch.nan).item()
        mean = {name: x.mul_(share) for name, x in fragment.grads.items()}
        for name, x in mean.items():
            if unfinished and name in unfinished:
                x += unfinished[name]
        total, norms = ClippingAccumulator(parameters, rule), fragment.norms[:0]
        if span.ends_group:
            norms = total.add({name: _formed(parameters[name], x) for name, x in mean.items()}, 1)
        unfinished = None if span.ends_group else mean
        results.append(fragment._replace(grads=total.result(), norms=norms.to(fragment.norms)))
    return _joined(results), unfinished


def _spans(rows: range, group_sizes: list[int]) -> list[_Span]:
    """Cuts `rows` into at most three spans, whose own rows count from `rows.start`."""
    spans, end = list[_Span](), -rows.start
    for size in group_sizes:
        end += size
        own = range(max(end - size, 0), min(end, len(rows)))
        if len(own) == size and spans and spans[-1].sizes:
            spans[-1].sizes.append(size)
            spans[-1] = spans[-1]._replace(rows=range(spans[-1].rows.start, own.stop))
        elif len(own) == size:
            spans.append(_Span(own, [size]))
        elif own:
            spans.append(_Span(own, [], len(own) / size, own.stop == end))
    return spans


def _formed(parameter: torch.Tensor, grad: torch.Tensor) -> Gradients:
    gradients = Gradients(parameter, 1)
    gradients.add_dense(grad.reshape(1, -1))
    return gradients


def _joined(results: list[ClippedBatch]) -> ClippedBatch:
    first, *others = results
    if not others:
        return first
    for name, total in first.grads.items():
        for other in others:
            total += other.grads[name]
    return first._replace(
        norms=torch.cat([x.norms for x in results]),
        losses=torch.cat([x.losses for x in results]),
        aux=concatenate_aux([x.aux for x in results]),
    )
